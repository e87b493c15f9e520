"""A callback made of plain functions."""

from collections.abc import Callable
from typing import Any

from kerastorch.callbacks.callback import HOOKS, Callback
from kerastorch.utils.errors import unknown


class LambdaCallback(Callback):
    """Calls the given functions as the hooks of the same names. Any hook of `Callback` may be named.

    >>> model = kt.Model(nn.Linear(2, 1))
    >>> model.compile("sgd", "mse")
    >>> report = kt.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print(epoch, list(logs)))
    >>> _ = model.fit(np.ones((4, 2)), np.ones(4), verbose=0, callbacks=[report])
    0 ['loss']
    """

    def __init__(
        self,
        on_epoch_begin: Callable[..., Any] | None = None,
        on_epoch_end: Callable[..., Any] | None = None,
        on_train_begin: Callable[..., Any] | None = None,
        on_train_end: Callable[..., Any] | None = None,
        on_train_batch_begin: Callable[..., Any] | None = None,
        on_train_batch_end: Callable[..., Any] | None = None,
        **hooks: Callable[..., Any] | None,
    ) -> None:
        hooks |= {
            "on_epoch_begin": on_epoch_begin,
            "on_epoch_end": on_epoch_end,
            "on_train_begin": on_train_begin,
            "on_train_end": on_train_end,
            "on_train_batch_begin": on_train_batch_begin,
            "on_train_batch_end": on_train_batch_end,
        }
        for name, function in hooks.items():
            if name not in HOOKS:
                raise unknown("hook", name, HOOKS)
            if function is None:
                continue
            if not callable(function):
                raise TypeError(f"{name} must be a function, but it is {function!r}. Pass it without calling it.")
            setattr(self, name, function)

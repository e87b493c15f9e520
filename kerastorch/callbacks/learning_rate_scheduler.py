"""Sets the learning rate from a function or a torch scheduler."""

import inspect
import math
import numbers
from collections.abc import Mapping
from typing import Any

from torch.optim import lr_scheduler

from kerastorch.callbacks.callback import only_if
from kerastorch.callbacks.monitor import MonitorCallback
from kerastorch.callbacks.reporting import learning_rates, plain, say
from kerastorch.protocols import Logs, State
from kerastorch.utils.errors import unknown


def _takes_rate(function: Any) -> bool:
    try:
        inspect.signature(function).bind(0, 0.0)
    except TypeError:
        return False
    return True


class LearningRateScheduler(MonitorCallback):
    """Sets the learning rate each epoch or, with `interval="step"`, for each real update, and logs it.

    `schedule` is a function `(index, rate)` or `(index)` that returns the rate for that epoch or update, counted from
    0, or a scheduler from `torch.optim.lr_scheduler` on the optimizer given to `compile`. torch's `ReduceLROnPlateau`
    is fed `monitor`.

    >>> net = nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(net.parameters(), lr=0.25)
    >>> model = kt.Model(net)
    >>> model.compile(optimizer, "mse")
    >>> halve = kt.callbacks.LearningRateScheduler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    >>> model.fit(np.ones((4, 2)), np.ones(4), epochs=2, verbose=0, callbacks=[halve]).history["learning_rate"]
    [0.25, 0.125]
    """

    def __init__(self, schedule: Any, verbose: int = 0, *, interval: str | None = None, monitor: str = "val_loss"):
        super().__init__(monitor)
        self._is_torch = hasattr(schedule, "step") and hasattr(schedule, "optimizer")
        if not self._is_torch and (isinstance(schedule, type) or not callable(schedule)):
            raise TypeError(f"schedule must be a function or an instance of a torch scheduler, but it is {schedule!r}.")
        if interval is None:
            # These two are defined per update. By epoch they would barely leave their starting rate.
            interval = "step" if isinstance(schedule, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR) else "epoch"
        if interval not in ("epoch", "step"):
            raise unknown("interval", interval, ("epoch", "step"))
        self._on_plateau = isinstance(schedule, lr_scheduler.ReduceLROnPlateau)
        if self._on_plateau and interval == "step":
            raise ValueError("torch's ReduceLROnPlateau follows an epoch's result. Pass interval=\"epoch\".")
        self.schedule, self.verbose, self.interval = schedule, verbose, interval
        self.needs_every_batch = interval == "step"
        self._takes_rate = not self._is_torch and _takes_rate(schedule)
        self._optimizers: dict[str, Any] = {}
        # By optimizer: the last epoch or update acted on. A resumed epoch, or an accumulated batch, must not act again.
        self._position: dict[str, int] = {}

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        self._optimizers, self._position = dict(self.model.optimizers), {}
        if not self._is_torch:
            return
        target = self.schedule.optimizer
        self._optimizers = {key: own for key, own in self._optimizers.items() if own.torch_optimizer is target}
        if not self._optimizers:
            raise ValueError(
                f"This {type(self.schedule).__name__} schedules an optimizer that the model does not use. "
                "Give compile the same torch optimizer as the scheduler."
            )
        self._position = {key: optimizer.updates for key, optimizer in self._optimizers.items()}

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self.interval == "step":
            self._follow_updates()
        elif not self._is_torch:
            for key in self._optimizers:
                self._apply_function(key, epoch)
        if self.verbose:
            rates = ", ".join(f"{key} is {rate:g}" for key, rate in learning_rates(self.model).items())
            say(self.model, f"Epoch {epoch + 1}: {rates}")

    @only_if(lambda self: self.interval == "step")
    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self.interval == "step":
            self._follow_updates()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        if self.interval == "step":
            self._follow_updates()  # The epoch's end may have applied a short accumulation window.
        logs.update(learning_rates(self.model) | logs)
        if self._on_plateau:
            if (value := self.get_monitor_value(logs)) is not None:
                self.schedule.step(value)
        elif self._is_torch and self.interval == "epoch":
            self.schedule.step()

    def state_dict(self) -> State:
        inner = self.schedule.state_dict() if hasattr(self.schedule, "state_dict") else None
        return {"position": self._position, "schedule": inner}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._position = dict(state["position"])
        if state["schedule"] is not None and hasattr(self.schedule, "load_state_dict"):
            self.schedule.load_state_dict(state["schedule"])

    def _follow_updates(self) -> None:
        for key, optimizer in self._optimizers.items():
            if not self._is_torch:
                self._apply_function(key, optimizer.updates)
                continue
            for _ in range(optimizer.updates - self._position[key]):
                self.schedule.step()
            self._position[key] = optimizer.updates

    def _apply_function(self, key: str, index: int) -> None:
        if self._position.get(key) == index:
            return
        optimizer = self._optimizers[key]
        rate = plain(self.schedule(index, optimizer.learning_rate) if self._takes_rate else self.schedule(index))
        if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < math.inf:
            raise ValueError(f"The schedule must return a rate of 0 or more, but for {index} it returned {rate!r}.")
        optimizer.learning_rate = float(rate)
        self._position[key] = index

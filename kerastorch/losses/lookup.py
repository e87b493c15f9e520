"""From whatever a user passes as a loss to a `Loss`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from kerastorch.losses.crossentropy import Crossentropy
from kerastorch.losses.function_loss import FunctionLoss
from kerastorch.losses.functions import CLASSES
from kerastorch.losses.loss import BoundLoss, Loss
from kerastorch.losses.outputs import OutputInfo
from kerastorch.losses.torch_loss import TorchLoss, as_functional
from kerastorch.utils.errors import unknown

ABBREVIATIONS = {
    "bce": "binary_crossentropy",
    "kld": "kl_divergence",
    "mae": "mean_absolute_error",
    "mape": "mean_absolute_percentage_error",
    "mse": "mean_squared_error",
    "msle": "mean_squared_logarithmic_error",
}
NAMES: dict[str, type[Loss]] = {function.__name__: kind for function, kind in CLASSES.items()}
NAMES |= {spelling: NAMES[name] for short, name in ABBREVIATIONS.items() for spelling in (short, short.upper())}
NAMES |= {kind.__name__: kind for kind in CLASSES.values()}
NAMES |= {"crossentropy": Crossentropy, "ce": Crossentropy, "huber_loss": NAMES["huber"], "logcosh": NAMES["log_cosh"]}


def get(identifier: Any) -> Loss:
    """The `Loss` for a name, a class, one of PyTorch's losses, or any function or module.

    >>> kt.losses.get("mse")
    <MeanSquaredError name=mean_squared_error>
    """
    if isinstance(identifier, str):
        if identifier not in NAMES:
            raise unknown("loss", identifier, NAMES)
        identifier = NAMES[identifier]
    if isinstance(identifier, type):
        identifier = identifier()
    if isinstance(identifier, Loss):
        return identifier
    if not callable(identifier):
        raise TypeError(f"A loss is a name, a kt.losses.Loss, a torch loss or a function, not {identifier!r}.")
    for function, kind in CLASSES.items():
        if identifier is function:
            return kind()
    return TorchLoss(identifier) if as_functional(identifier) else FunctionLoss(identifier)


class Sum(Loss):
    """Several losses on one output. Each is logged as `<key>_loss`, before its weight.

    A term is a loss, or a `(loss, weight)` pair. `weights` can give the weights by key instead.

    >>> loss = kt.losses.Sum({"l2": "mse", "l1": ("mae", 0.5)})
    >>> loss([0.0], [2.0])
    tensor(5.)
    """

    def __init__(
        self, terms: Mapping[str, Any], weights: Mapping[str, float] | None = None, name: str | None = None
    ) -> None:
        super().__init__(name)
        if not isinstance(terms, Mapping) or not terms:
            raise ValueError(f'Sum takes a dict of named losses, such as {{"l1": "mae", "l2": "mse"}}, not {terms!r}.')
        weights = weights or {}
        for key in weights:
            if key not in terms:
                raise unknown("term", key, terms)
        self.terms: dict[str, tuple[Loss, float]] = {}
        for key, term in terms.items():
            loss, weight = term if isinstance(term, tuple | list) else (term, 1.0)
            self.terms[key] = (get(loss), float(weight) * float(weights.get(key, 1.0)))

    def get_config(self) -> dict[str, Any]:
        plain = {
            key: (loss.function if isinstance(loss, FunctionLoss) else loss, weight)
            for key, (loss, weight) in self.terms.items()
        }
        return {"terms": plain, "name": self.name}

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        first, *rest = (weight * loss(y_true, y_pred, sample_weight) for loss, weight in self.terms.values())
        return sum(rest, first)

    def settle(self, y_true: Any, y_pred: Any, info: OutputInfo) -> BoundLoss:
        bound = [(loss.settle(y_true, y_pred, info), weight) for loss, weight in self.terms.values()]

        def total(y_true: Any, y_pred: Any, sample_weight: Tensor | None = None) -> Tensor:
            first, *rest = (weight * loss(y_true, y_pred, sample_weight)[0] for loss, weight in bound)
            return sum(rest, first)

        def check(y_true: Any) -> None:
            for loss, _ in bound:
                loss.check_targets(y_true)

        info = combine_infos([loss.info for loss, _ in bound])
        return BoundLoss(info, lambda *pair: (total(*pair), None), check_targets=check, weighted=total)


def combine_infos(infos: list[OutputInfo]) -> OutputInfo:
    """What several losses on one output have decided about it: the word of the one that knows most."""
    return max(
        infos, key=lambda info: (info.ignore_class is not None, info.class_axis is not None, bool(info.activation))
    )

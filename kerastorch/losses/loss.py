"""The base classes of the losses, and the one place where values are weighted and reduced."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kerastorch._torch import is_tracing
from kerastorch.losses.outputs import OutputInfo, OutputMemory, attach_info
from kerastorch.losses.shapes import as_arguments, count_rows, match_weights, require_tensors
from kerastorch.losses.targets import TargetShaper
from kerastorch.utils.config import Configurable
from kerastorch.utils.errors import unknown

Count = int | Tensor
Values = tuple[Tensor, Tensor | None]
DEFAULT_REDUCTION = "sum_over_batch_size"
REDUCTIONS = (DEFAULT_REDUCTION, "mean", "mean_with_sample_weight", "sum", "none", None)


def snake_case(name: str) -> str:
    """A class's name as Keras spells it in logs: `MeanIoU` is `mean_io_u`."""
    name = re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", re.sub(r"\W", "", name))
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def divide(total: Tensor, count: Count) -> Tensor:
    """`total / count`, where a total over nothing gives 0."""
    return total / (torch.where(count == 0, 1, count) if isinstance(count, Tensor) else count or 1)


@dataclass(frozen=True, slots=True)
class BoundLoss:
    """A loss that has been settled for one output, and from then on only computes."""

    info: OutputInfo
    # The unreduced values, and what each counts for in their mean (0 where it is ignored), or None if all count for 1.
    values: Callable[[Any, Any], Values]
    # A quicker way to the unweighted mean and its count.
    mean: Callable[[Any, Any], tuple[Tensor, Count]] | None = None
    check_targets: Callable[[Any], None] = lambda y_true: None
    # Keras's values are these averaged along this axis. Waiting lets a weight apply to each element.
    inner_axis: int | None = None
    # Takes the place of `values` for a loss that applies the weights itself.
    weighted: Callable[[Any, Any, Tensor], Tensor] | None = None
    reduction: str | None = DEFAULT_REDUCTION

    @property
    def summed(self) -> bool:
        """Whether the gradients of several batches add up, where those of a mean are averaged."""
        return self.reduction == "sum"

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Tensor | None = None) -> tuple[Tensor, Count]:
        """The scalar to differentiate, and the count that it is a mean over."""
        try:
            if self.reduction == "sum":
                # The gradient is the sum's. The value is the sum for one row, which the batch size does not change.
                total, rows = self.reduce(y_true, y_pred, sample_weight), count_rows(y_pred, y_true)
                return divide(total.detach(), rows) + (total - total.detach()), rows
            if sample_weight is None and self.mean is not None:
                return self.mean(y_true, y_pred)
            return self._weighted_mean(y_true, y_pred, sample_weight)
        except (IndexError, RuntimeError):
            if isinstance(y_true, Tensor) and y_true.is_cpu and not is_tracing():
                self.check_targets(y_true)  # A label out of range in a late batch gets the same clear error.
            raise

    def reduce(self, y_true: Any, y_pred: Any, sample_weight: Tensor | None) -> Tensor:
        """The loss as a direct call returns it."""
        if self.reduction not in ("sum", "none", None):
            return self._weighted_mean(y_true, y_pred, sample_weight)[0]
        values = self._weighted_values(y_true, y_pred, sample_weight)[0]
        if self.inner_axis is not None and values.ndim > 1:
            values = self._average_inner_axis(values, y_true)
        return values.sum() if self.reduction == "sum" else values

    def unreduced(self, y_true: Any, y_pred: Any) -> Tensor:
        """The values that Keras's function of the same name returns."""
        values = self.values(y_true, y_pred)[0]
        return values if self.inner_axis is None else self._average_inner_axis(values, y_true)

    def _average_inner_axis(self, values: Tensor, y_true: Tensor) -> Tensor:
        # Keras keeps a trailing axis of size one that only one side has for a column, and drops it at higher ranks.
        if min(values.ndim, y_true.ndim) == 1 and values.ndim != y_true.ndim and len(values) == values.numel():
            return values.reshape(-1)
        if values.ndim == y_true.ndim + 1 and values.shape[-1] == 1:
            values = values.squeeze(-1)
        return values.mean(self.inner_axis)

    def _weighted_values(self, y_true: Any, y_pred: Any, weights: Tensor | None) -> Values:
        if weights is not None and self.weighted is not None:
            return self.weighted(y_true, y_pred, weights), None
        values, counts = self.values(y_true, y_pred)
        if weights is None:
            return values, counts
        if values.ndim == 0 and weights.numel() > 1:
            raise ValueError(
                "The loss returns one number for the whole batch, so sample_weight and class_weight cannot apply. "
                'Return one value for each row (reduction="none"), or give the loss a sample_weight parameter.'
            )
        weights = match_weights(weights, values)
        if self.reduction == "mean_with_sample_weight":
            counts = weights if counts is None else counts * weights
        return values * weights, counts

    def _weighted_mean(self, y_true: Any, y_pred: Any, weights: Tensor | None) -> tuple[Tensor, Count]:
        values, counts = self._weighted_values(y_true, y_pred, weights)
        if counts is not None:
            count = counts.sum()
            return divide(values.sum(), count), count.detach()
        if values.ndim == 0:
            return values, count_rows(y_pred, y_true)
        return values.mean() if values.numel() else values.sum(), values.numel()


class Loss(Configurable):
    """The base class of the losses. Define `call(y_true, y_pred)`, and return one value for each row or element.

    >>> class Cubic(kt.losses.Loss):
    ...     def call(self, y_true, y_pred):
    ...         return (y_pred - y_true).abs() ** 3
    >>> Cubic()([0.0, 0.0], [1.0, 2.0], sample_weight=[1.0, 0.5])
    tensor(2.5000)
    """

    def __init__(self, name: str | None = None, reduction: str | None = DEFAULT_REDUCTION, dtype: Any = None) -> None:
        if reduction not in REDUCTIONS:
            raise unknown("reduction", reduction, REDUCTIONS)
        self.name = name or snake_case(type(self).__name__)
        self.reduction = reduction
        self.dtype = torch_dtype(dtype)
        self._memory = OutputMemory()

    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        """The loss before weights and reduction."""
        raise NotImplementedError(f"{type(self).__name__} must define call(y_true, y_pred).")

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        info = self._memory.describe(y_pred)
        y_true, y_pred, sample_weight = as_arguments(y_true, y_pred, sample_weight, self.dtype)
        bound = self._bind(y_true, y_pred, info)
        bound.check_targets(y_true)
        return replace(bound, reduction=self.reduction).reduce(y_true, y_pred, sample_weight)

    def settle(self, y_true: Any, y_pred: Any, info: OutputInfo) -> BoundLoss:
        """Decide, from a first batch, all that computing the loss on this output needs."""
        if not hasattr(self, "_memory"):
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__().")
        if type(self).__call__ is not Loss.__call__:
            bound = bind_function(self, info, weighted=self)
        else:
            bound = self._bind(y_true, y_pred, info)
        bound.check_targets(y_true)
        return replace(bound, reduction=self.reduction)

    def _bind(self, y_true: Any, y_pred: Any, info: OutputInfo) -> BoundLoss:
        return bind_function(self.call, info)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={self.name}>"


class BuiltinLoss(Loss):
    """A loss whose `formula` looks at a first batch. The function and the metric of the same name use it too."""

    # Whether a value depends on the other rows of its batch, or is found on the host.
    compares_rows = False

    def formula(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> BoundLoss:
        raise NotImplementedError

    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        info = self._memory.describe(y_pred)
        y_true, y_pred, _ = as_arguments(y_true, y_pred, None, self.dtype)
        require_tensors(y_true, y_pred, info, self.name)
        bound = self.formula(y_true, y_pred, info)
        bound.check_targets(y_true)
        return bound.unreduced(y_true, y_pred)

    def _bind(self, y_true: Any, y_pred: Any, info: OutputInfo) -> BoundLoss:
        if type(self).call is not BuiltinLoss.call:
            return super()._bind(y_true, y_pred, info)
        require_tensors(y_true, y_pred, info, self.name)
        return self.formula(y_true, y_pred, info)


def bind_function(
    function: Callable[..., Any], info: OutputInfo, weighted: Callable[..., Any] | None = None
) -> BoundLoss:
    """Bind a user's `function(y_true, y_pred)`, and perhaps its form that takes a `sample_weight`."""
    shaped = TargetShaper()

    def run(function: Callable[..., Any], y_true: Any, y_pred: Any, **options: Any) -> Tensor:
        values = shaped(function, y_true, attach_info(y_pred, info), **options)
        if not isinstance(values, Tensor):
            advice = " For several terms, use kt.losses.Sum." if isinstance(values, Mapping | tuple | list) else ""
            raise TypeError(f"A loss must return a tensor, but this one returned a {type(values).__name__}.{advice}")
        return values if values.is_floating_point() else values.float()

    return BoundLoss(
        info,
        lambda y_true, y_pred: (run(function, y_true, y_pred), None),
        weighted=weighted and (lambda y_true, y_pred, weights: run(weighted, y_true, y_pred, sample_weight=weights)),
    )


def torch_dtype(dtype: Any) -> torch.dtype | None:
    """A dtype given by name, or as NumPy's or PyTorch's."""
    if dtype is None:
        return None
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    found = getattr(torch, name, None)
    if not isinstance(found, torch.dtype):
        raise unknown("dtype", dtype, ("float16", "bfloat16", "float32", "float64", "int32", "int64"))
    return found

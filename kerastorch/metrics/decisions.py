"""From a module's scores to probabilities and to yes-or-no decisions, as the loss reads them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kerastorch.losses.outputs import FromLogits, OutputInfo, settle_kind, to_probabilities
from kerastorch.losses.shapes import (
    check_binary_targets,
    check_labels,
    match_labels,
    match_targets,
    match_weights,
    meets,
    settle_activation,
    settle_class_axis,
)


def settle_labels(y_true: Tensor, y_pred: Tensor, info: OutputInfo, axis: int | None, who: str) -> int:
    """The class axis for integer labels, which are checked against it."""
    axis = settle_class_axis(y_true, y_pred, info, axis, who, sparse=True)
    check_labels(match_labels(y_true, y_pred, axis), y_pred.shape, y_pred.shape[axis], info)
    return axis


def settle_scale(y_true: Tensor, y_pred: Tensor, info: OutputInfo, from_logits: FromLogits, who: str) -> OutputInfo:
    """Decide how the output becomes probabilities, for a metric that compares them with thresholds."""
    if info.regressed and from_logits is None and info.kind != "log_probabilities":
        return replace(info, kind="probabilities")
    info = settle_kind(info, y_pred, from_logits, who)
    if not meets(y_true.shape, y_pred.shape):
        return replace(info, activation="softmax")
    return settle_activation(y_true, y_pred, info, from_logits, who)


def above(info: OutputInfo, threshold: float, *, or_equal: bool = False) -> Callable[[Tensor], Tensor]:
    """Whether the output's probability exceeds `threshold`. A logit is compared as it is, which is exact and quick."""
    compare = torch.ge if or_equal else torch.gt
    if info.kind == "logits" and info.activation != "softmax" and 0 < threshold < 1:
        logit = math.log(threshold / (1 - threshold))
        return lambda y_pred: compare(y_pred, logit)
    probabilities = to_probabilities(info)
    return lambda y_pred: compare(probabilities(y_pred), threshold)


def is_raw(threshold: float) -> bool:
    """Whether a threshold is meant for the output as it is. Keras code passes 0 for logits."""
    return threshold <= 0 or threshold > 1


@dataclass(frozen=True)
class Table:
    """Lays a batch out with a column for each class, whatever its shape and whether its labels are sparse."""

    info: OutputInfo
    sparse: bool
    axis: int | None  # None where the output has one value for each row, or for each position

    @classmethod
    def settle(cls, y_true: Tensor, y_pred: Tensor, info: OutputInfo, who: str, by_column: bool) -> "Table":
        """`by_column` says whether the metric tells the columns apart, and so must be sure of the class axis."""
        if not meets(y_true.shape, y_pred.shape) and y_pred.shape[1:].numel() > 1:
            axis = settle_labels(y_true, y_pred, info, None, who)
            return cls(replace(info, class_axis=axis), True, axis)
        match_targets(y_true, y_pred)
        check_binary_targets(y_true, who, lowest=-1)
        if y_pred.ndim < 2 or y_pred.shape[-1] == 1 or (y_pred.shape[1] == 1 and not info.features_last):
            return cls(info, False, None)
        axis = info.class_axis or -1
        if info.class_axis is None and by_column and not info.features_last:
            axis = settle_class_axis(y_true, y_pred, info, None, who, sparse=False)
        return cls(info, False, axis)

    def columns(self, values: Tensor) -> Tensor:
        """Values in the output's shape, as `(positions, classes)`."""
        if self.axis is None:
            return values.reshape(-1, 1)
        return values if values.ndim == 2 else values.movedim(self.axis, -1).reshape(-1, values.shape[self.axis])

    def truth(self, y_true: Tensor, y_pred: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The targets as a table of booleans, and the weights as a table or a column. An ignored label weighs 0."""
        if not self.sparse:
            truth = self.columns(match_targets(y_true, y_pred)) > 0.5
            return truth, None if weights is None else self.columns(match_weights(weights, y_pred)).double()
        assert self.axis is not None
        labels = match_labels(y_true, y_pred, self.axis)
        weights = None if weights is None else match_weights(weights, labels).reshape(-1, 1).double()
        labels = labels.reshape(-1, 1)
        if self.info.ignore_class is not None:
            kept = labels != self.info.ignore_class
            weights = kept.double() if weights is None else weights * kept
        return labels == torch.arange(y_pred.shape[self.axis], device=labels.device), weights

"""Losses on probabilities that Keras gives no `from_logits`. Here they accept logits too."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kerastorch.losses.loss import DEFAULT_REDUCTION, BoundLoss, BuiltinLoss, Values
from kerastorch.losses.outputs import EPSILON, FromLogits, OutputInfo, settle_kind, to_probabilities
from kerastorch.losses.shapes import check_labels, match_targets, settle_activation, settle_class_axis

Axes = int | Sequence[int] | None


class KLDivergence(BuiltinLoss):
    """`sum(y_true * log(y_true / y_pred))` over the classes."""

    def __init__(
        self,
        reduction: str | None = DEFAULT_REDUCTION,
        name: str | None = None,
        dtype: Any = None,
        *,
        from_logits: bool | None = None,
        axis: int | None = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        self.from_logits, self.axis = from_logits, axis

    def formula(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> BoundLoss:
        match_targets(y_true, y_pred)
        info = settle_kind(info, y_pred, self.from_logits, self.name)
        axis = -1
        if info.kind == "logits" or y_pred.ndim > 2 or self.axis is not None:
            axis = settle_class_axis(y_true, y_pred, info, self.axis, self.name, sparse=False)
            info = replace(info, activation="softmax", class_axis=axis)
        probabilities = to_probabilities(info)

        def values(y_true: Tensor, y_pred: Tensor) -> Values:
            y_true = match_targets(y_true, y_pred).clamp(EPSILON, 1)
            return (y_true * (y_true / probabilities(y_pred).clamp(EPSILON, 1)).log()).sum(axis), None

        return BoundLoss(info, values)


class Tversky(BuiltinLoss):
    """One minus the overlap, with false positives weighted by `alpha` and false negatives by `beta`.

    Without `axis`, the overlap is that of the whole batch. Pass the axes of one row for a value that does not
    depend on the batch size.
    """

    epsilon = EPSILON

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        reduction: str | None = DEFAULT_REDUCTION,
        name: str | None = None,
        axis: Axes = None,
        dtype: Any = None,
        *,
        from_logits: FromLogits = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        self.alpha, self.beta, self.axis, self.from_logits = alpha, beta, axis, from_logits
        self.compares_rows = axis is None or 0 in (axis if isinstance(axis, Sequence) else [axis])

    def formula(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> BoundLoss:
        match_targets(y_true, y_pred)
        info = settle_kind(info, y_pred, self.from_logits, self.name)
        info = settle_activation(y_true, y_pred, info, self.from_logits, self.name)
        probabilities = to_probabilities(info)
        axes = None if self.axis is None else [self.axis] if isinstance(self.axis, int) else list(self.axis)

        def values(y_true: Tensor, y_pred: Tensor) -> Values:
            y_true, y_pred = match_targets(y_true, y_pred), probabilities(y_pred)
            both = (y_true * y_pred).sum(axes)
            wrong = self.alpha * (y_pred.sum(axes) - both) + self.beta * (y_true.sum(axes) - both)
            return 1 - both / (both + wrong + self.epsilon), None

        def scaled(y_true: Tensor, y_pred: Tensor, weights: Tensor) -> Tensor:
            warnings.warn(
                f"{self.name} is one number for the whole batch, so weights only scale it. Pass axis= to weigh rows.",
                stacklevel=2,
            )
            value = values(y_true, y_pred)[0]
            return value if self.reduction == "mean_with_sample_weight" else value * weights.to(value.dtype)

        return BoundLoss(info, values, weighted=scaled if axes is None else None)


class Dice(Tversky):
    """`1 - 2 * sum(y_true * y_pred) / (sum(y_true) + sum(y_pred))`, over the whole batch or along `axis`.

    >>> kt.losses.Dice()([[1, 1, 0]], [[1.0, 0.0, 1.0]])
    tensor(0.5000)
    """

    epsilon = EPSILON / 2

    def __init__(
        self,
        reduction: str | None = DEFAULT_REDUCTION,
        name: str | None = None,
        axis: Axes = None,
        dtype: Any = None,
        *,
        from_logits: FromLogits = None,
    ) -> None:
        super().__init__(0.5, 0.5, reduction, name, axis, dtype, from_logits=from_logits)


class CTC(BuiltinLoss):
    """Connectionist temporal classification of `(N, T, classes)` scores. Class 0 is the blank, and pads the labels."""

    compares_rows = True

    def __init__(self, reduction: str | None = DEFAULT_REDUCTION, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name, reduction, dtype)

    def formula(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> BoundLoss:
        if y_true.ndim != 2 or y_pred.ndim != 3 or len(y_true) != len(y_pred):
            raise ValueError(
                f"{self.name} takes labels of shape (N, length) and scores of shape (N, time, classes), but y has "
                f"shape {tuple(y_true.shape)} and {info.subject} has shape {tuple(y_pred.shape)}."
            )
        shape = tuple(y_pred.shape)

        def check(y_true: Any) -> None:
            check_labels(y_true, shape, shape[-1], info)

        def values(y_true: Tensor, y_pred: Tensor) -> Values:
            check(y_true)  # PyTorch's kernel would read out of bounds. It reads the lengths on the host anyway.
            logits = y_pred.clamp(min=EPSILON).log() if info.kind == "probabilities" else y_pred
            steps, lengths = y_true.new_full((len(y_true),), y_pred.shape[1], dtype=torch.int64), (y_true != 0).sum(1)
            return F.ctc_loss(
                logits.log_softmax(-1).transpose(0, 1), y_true.long(), steps, lengths, reduction="none"
            ), None

        return BoundLoss(info, values, check_targets=check)

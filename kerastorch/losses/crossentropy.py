"""The cross-entropies, which take logits or probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kerastorch.losses.loss import DEFAULT_REDUCTION, BoundLoss, BuiltinLoss, Count, Values, divide
from kerastorch.losses.outputs import EPSILON, OutputInfo, settle_kind
from kerastorch.losses.shapes import (
    check_binary_targets,
    check_labels,
    label_axes,
    match_labels,
    match_targets,
    meets,
    one_hot_axes,
    settle_class_axis,
)

# PyTorch always ignores one label, -100 unless told otherwise. Nobody's data has this one.
NO_LABEL = -(2**62)
Alpha = float | Sequence[float] | Tensor


def _smoothing(value: float) -> float:
    if isinstance(value, bool) or not 0 <= value <= 1:
        raise ValueError(f"label_smoothing must lie between 0 and 1, but it is {value!r}.")
    return float(value)


class BinaryCrossentropy(BuiltinLoss):
    """The cross-entropy of outputs that are each a yes or a no.

    >>> kt.losses.BinaryCrossentropy()([0, 1], [0.5, 0.5])
    tensor(0.6931)
    """

    def __init__(
        self,
        from_logits: bool | None = None,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = DEFAULT_REDUCTION,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        self.from_logits, self.label_smoothing, self.axis = from_logits, _smoothing(label_smoothing), axis

    def errors(self, y_true: Tensor, logits: Tensor, reduction: str) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, y_true, reduction=reduction)

    def formula(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> BoundLoss:
        match_targets(y_true, y_pred)
        info = settle_kind(info, y_pred, self.from_logits, self.name)
        kind, smoothing = info.kind, self.label_smoothing

        def compute(y_true: Tensor, y_pred: Tensor, reduction: str) -> Tensor:
            y_true = match_targets(y_true, y_pred)
            if smoothing:
                y_true = y_true * (1 - smoothing) + smoothing / 2
            if kind != "logits":
                # Not F.binary_cross_entropy: it raises on NaN, and a run that diverges should log NaN.
                y_pred = torch.logit(y_pred if kind == "probabilities" else y_pred.exp(), EPSILON)
            return self.errors(y_true, y_pred, reduction)

        return BoundLoss(
            as_binary(info),
            lambda y_true, y_pred: (compute(y_true, y_pred, "none"), None),
            lambda y_true, y_pred: (compute(y_true, y_pred, "mean"), y_pred.numel()),
            partial(check_binary_targets, who=self.name),
            inner_axis=self.axis,
        )


class BinaryFocalCrossentropy(BinaryCrossentropy):
    """Binary cross-entropy, scaled by `(1 - p) ** gamma`, where `p` is the probability given to the truth."""

    def __init__(
        self,
        apply_class_balancing: bool = False,
        alpha: float = 0.25,
        gamma: float = 2.0,
        from_logits: bool | None = None,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = DEFAULT_REDUCTION,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype)
        self.apply_class_balancing, self.alpha, self.gamma = apply_class_balancing, alpha, gamma

    def errors(self, y_true: Tensor, logits: Tensor, reduction: str) -> Tensor:
        missed = torch.lerp(logits.sigmoid(), (-logits).sigmoid(), y_true)
        errors = _focus(missed, self.gamma) * super().errors(y_true, logits, "none")
        if self.apply_class_balancing:
            errors = errors * (y_true * self.alpha + (1 - y_true) * (1 - self.alpha))
        return errors.mean() if reduction == "mean" else errors


class CategoricalCrossentropy(BuiltinLoss):
    """The cross-entropy between one-hot or soft targets and a score for each class.

    >>> kt.losses.CategoricalCrossentropy(from_logits=True)([[0, 1]], [[3.0, 3.0]])
    tensor(0.6931)
    """

    def __init__(
        self,
        from_logits: bool | None = None,
        label_smoothing: float = 0.0,
        axis: int | None = None,
        reduction: str | None = DEFAULT_REDUCTION,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        self.from_logits, self.label_smoothing, self.axis = from_logits, _smoothing(label_smoothing), axis

    def formula(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> BoundLoss:
        info, axis = settle_classes(self, y_true, y_pred, info, sparse=False)
        scores, smoothing = self.scores(y_pred, info, axis), self.label_smoothing

        def values(y_true: Tensor, y_pred: Tensor) -> Values:
            y_true = match_targets(y_true, y_pred)
            if smoothing:
                y_true = y_true * (1 - smoothing) + smoothing / y_pred.shape[axis]
            # A class masked out with a logit of minus infinity must not give 0 * inf.
            return -(y_true * scores(y_pred).clamp(min=torch.finfo(y_pred.dtype).min)).sum(axis), None

        return BoundLoss(info, values)

    def scores(self, y_pred: Tensor, info: OutputInfo, axis: int) -> Callable[[Tensor], Tensor]:
        """The function that gives, for each class, minus the loss if it were the true one."""
        return _log_probabilities(info, axis)


class CategoricalFocalCrossentropy(CategoricalCrossentropy):
    """Categorical cross-entropy, scaled by `alpha * (1 - p) ** gamma`. `alpha` may hold a number for each class."""

    def __init__(
        self,
        alpha: Alpha = 0.25,
        gamma: float = 2.0,
        from_logits: bool | None = None,
        label_smoothing: float = 0.0,
        axis: int | None = None,
        reduction: str | None = DEFAULT_REDUCTION,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype)
        self.alpha, self.gamma = alpha, gamma

    def scores(self, y_pred: Tensor, info: OutputInfo, axis: int) -> Callable[[Tensor], Tensor]:
        return _focal_scores(y_pred, info, axis, self.alpha, self.gamma)


class SparseCategoricalCrossentropy(BuiltinLoss):
    """The cross-entropy between integer labels and a score for each class.

    >>> loss = kt.losses.SparseCategoricalCrossentropy(ignore_class=-1)
    >>> loss([1, -1], [[0.5, 0.5], [0.9, 0.1]])
    tensor(0.6931)
    """

    def __init__(
        self,
        from_logits: bool | None = None,
        ignore_class: int | None = None,
        reduction: str | None = DEFAULT_REDUCTION,
        axis: int | None = None,
        label_smoothing: float = 0.0,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        self.from_logits, self.ignore_class, self.axis = from_logits, ignore_class, axis
        self.label_smoothing = _smoothing(label_smoothing)

    def formula(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> BoundLoss:
        if self.ignore_class is not None:
            info = replace(info, ignore_class=self.ignore_class)
        info, axis = settle_classes(self, y_true, y_pred, info, sparse=True)
        ignored = NO_LABEL if info.ignore_class is None else info.ignore_class
        return bind_labels(self.kernel(y_true, y_pred, info, ignored), y_true, y_pred, info, axis)

    def kernel(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo, ignored: int) -> Callable[..., Tensor]:
        """A function of `(scores, labels, reduction=)`, with the classes along axis 1, as in PyTorch."""
        smoothing = self.label_smoothing
        if info.kind != "probabilities":
            return partial(F.cross_entropy, ignore_index=ignored, label_smoothing=smoothing)
        log = _log_probabilities(info, 1)
        # Smoothing comes with cross_entropy alone, whose log-softmax leaves log-probabilities as they are.
        kernel = partial(F.cross_entropy, label_smoothing=smoothing) if smoothing else F.nll_loss
        return lambda scores, labels, reduction: kernel(log(scores), labels, ignore_index=ignored, reduction=reduction)


class SparseCategoricalFocalCrossentropy(SparseCategoricalCrossentropy):
    """`CategoricalFocalCrossentropy` for integer labels."""

    def __init__(
        self,
        alpha: Alpha = 0.25,
        gamma: float = 2.0,
        from_logits: bool | None = None,
        ignore_class: int | None = None,
        axis: int | None = None,
        reduction: str | None = DEFAULT_REDUCTION,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(from_logits, ignore_class, reduction, axis, name=name, dtype=dtype)
        self.alpha, self.gamma = alpha, gamma

    def kernel(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo, ignored: int) -> Callable[..., Tensor]:
        focal = _focal_scores(_classes_second(y_pred, info.class_axis or -1), info, 1, self.alpha, self.gamma)
        return lambda scores, labels, reduction: F.nll_loss(focal(scores), labels, None, None, ignored, None, reduction)


class CategoricalGeneralizedCrossEntropy(SparseCategoricalCrossentropy):
    """`(1 - p ** q) / q` for the probability `p` of an integer label. It resists noisy labels."""

    def __init__(
        self,
        q: float = 0.5,
        reduction: str | None = DEFAULT_REDUCTION,
        name: str | None = None,
        dtype: Any = None,
        *,
        from_logits: bool | None = None,
        axis: int | None = None,
    ) -> None:
        super().__init__(from_logits, None, reduction, axis, name=name, dtype=dtype)
        if not 0 < q < 1:
            raise ValueError(f"q must lie strictly between 0 and 1, but it is {q!r}.")
        self.q = q

    def kernel(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo, ignored: int) -> Callable[..., Tensor]:
        def kernel(scores: Tensor, labels: Tensor, reduction: str) -> Tensor:
            powers = _focus(scores if info.kind == "probabilities" else scores.softmax(1), self.q)
            return F.nll_loss((powers - 1) / self.q, labels, ignore_index=ignored, reduction=reduction)

        return kernel


class Crossentropy(BuiltinLoss):
    """What the name `"crossentropy"` stands for: the binary, sparse or categorical one, by the shapes."""

    def formula(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> BoundLoss:
        family = classification_family(y_true, y_pred, info)
        losses = {"binary": BinaryCrossentropy, "sparse": SparseCategoricalCrossentropy}
        return losses.get(family, CategoricalCrossentropy)(name=self.name).formula(y_true, y_pred, info)


def classification_family(y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> str:
    """`"sparse"` for labels, `"categorical"` for one-hot targets, and `"binary"` for outputs that stand alone."""
    if not meets(y_true.shape, y_pred.shape):
        return "sparse" if label_axes(y_true, y_pred) or info.class_axis is not None else "binary"
    if y_pred.shape[1:].numel() == 1:
        return "binary"
    if info.class_axis is not None:
        return "categorical"
    if info.activation == "sigmoid" and not info.regressed:
        return "binary"
    return "categorical" if one_hot_axes(y_true) else "binary"


def as_binary(info: OutputInfo) -> OutputInfo:
    """The output as a binary loss reads it. Classes that a softmax has set against each other stay so."""
    competing = info.kind != "logits" and info.activation == "softmax"
    return info if competing else replace(info, activation="sigmoid", class_axis=None)


def settle_classes(loss: Any, y_true: Tensor, y_pred: Tensor, info: OutputInfo, sparse: bool) -> tuple[OutputInfo, int]:
    """Settle the class axis and the kind of output for a `loss` with an `axis` and a `from_logits`."""
    axis = settle_class_axis(y_true, y_pred, info, loss.axis, loss.name, sparse=sparse)
    if not sparse:
        match_targets(y_true, y_pred)
    info = settle_kind(info, y_pred, loss.from_logits, loss.name, renormalized=True)
    return replace(info, activation="softmax", class_axis=axis), axis


def bind_labels(
    kernel: Callable[..., Tensor],
    y_true: Tensor,
    y_pred: Tensor,
    info: OutputInfo,
    axis: int,
    class_weights: Tensor | None = None,
) -> BoundLoss:
    """Bind a `kernel(scores, labels, reduction=)` in PyTorch's layout, and count what its mean is over."""
    match_labels(y_true, y_pred, axis)
    ignored = info.ignore_class

    def run(labels: Tensor, y_pred: Tensor, reduction: str) -> Tensor:
        if axis == -1 and y_pred.ndim != 2:
            return kernel(y_pred.reshape(-1, y_pred.shape[-1]), labels.reshape(-1), reduction=reduction)
        return kernel(y_pred if axis in (1, -1) else y_pred.movedim(axis, 1), labels, reduction=reduction)

    def counts(labels: Tensor) -> Tensor:
        kept: Tensor = labels != ignored  # type: ignore[assignment]
        return kept if class_weights is None else class_weights[labels * kept] * kept

    def values(y_true: Tensor, y_pred: Tensor) -> Values:
        labels = match_labels(y_true, y_pred, axis)
        return run(labels, y_pred, "none").reshape(labels.shape), None if ignored is None else counts(labels)

    def mean(y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Count]:
        labels = match_labels(y_true, y_pred, axis)
        if ignored is None:
            return run(labels, y_pred, "mean"), labels.numel()
        total, count = run(labels, y_pred, "sum"), counts(labels).sum()
        return total / count.clamp(min=1) if class_weights is None else divide(total, count), count

    check = partial(check_labels, shape=tuple(y_pred.shape), classes=y_pred.shape[axis], info=info)
    return BoundLoss(info, values, mean, check)


def _classes_second(y_pred: Tensor, axis: int) -> Tensor:
    return y_pred.reshape(-1, y_pred.shape[-1]) if axis == -1 else y_pred.movedim(axis, 1)


def _log_probabilities(info: OutputInfo, axis: int) -> Callable[[Tensor], Tensor]:
    if info.kind != "probabilities":
        return lambda y_pred: y_pred.log_softmax(axis)
    return lambda y_pred: (y_pred / y_pred.sum(axis, keepdim=True)).clamp(EPSILON, 1 - EPSILON).log()


def _focus(base: Tensor, power: float) -> Tensor:
    """`base ** power`, whose gradient at 0 would be infinite for a power below 1."""
    return base.clamp(min=1e-30).pow(power)


def _focal_scores(
    y_pred: Tensor, info: OutputInfo, axis: int, alpha: Alpha, gamma: float
) -> Callable[[Tensor], Tensor]:
    log = _log_probabilities(info, axis)
    factors = torch.as_tensor(alpha, dtype=y_pred.dtype, device=y_pred.device)
    if factors.ndim:
        if factors.shape != (y_pred.shape[axis],):
            raise ValueError(f"alpha has shape {tuple(factors.shape)}, but there are {y_pred.shape[axis]} classes.")
        factors = factors.reshape(-1, *[1] * (y_pred.ndim - 1 - axis % y_pred.ndim))

    def scores(y_pred: Tensor) -> Tensor:
        logs = log(y_pred).clamp(min=-1e30)
        return factors * _focus(-logs.expm1(), gamma) * logs

    return scores

"""The function form of each loss: its values before weights and reduction.

>>> kt.losses.mean_absolute_error([[0.0, 0.0], [1.0, 1.0]], [[1.0, 3.0], [1.0, 1.0]])
tensor([2., 0.])
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kerastorch.losses.crossentropy import (
    Alpha,
    BinaryCrossentropy,
    BinaryFocalCrossentropy,
    CategoricalCrossentropy,
    CategoricalFocalCrossentropy,
    CategoricalGeneralizedCrossEntropy,
    SparseCategoricalCrossentropy,
    SparseCategoricalFocalCrossentropy,
)
from kerastorch.losses.embedding import Circle
from kerastorch.losses.loss import BuiltinLoss
from kerastorch.losses.outputs import FromLogits
from kerastorch.losses.probabilistic import CTC, Axes, Dice, KLDivergence, Tversky
from kerastorch.losses.regression import (
    CategoricalHinge,
    CosineSimilarity,
    Hinge,
    Huber,
    LogCosh,
    MeanAbsoluteError,
    MeanAbsolutePercentageError,
    MeanSquaredError,
    MeanSquaredLogarithmicError,
    Poisson,
    SquaredHinge,
)
from kerastorch.losses.shapes import as_arguments, as_tensor


def mean_squared_error(y_true: Any, y_pred: Any) -> Tensor:
    """`MeanSquaredError`, unreduced."""
    return MeanSquaredError().call(y_true, y_pred)


def mean_absolute_error(y_true: Any, y_pred: Any) -> Tensor:
    """`MeanAbsoluteError`, unreduced."""
    return MeanAbsoluteError().call(y_true, y_pred)


def mean_absolute_percentage_error(y_true: Any, y_pred: Any) -> Tensor:
    """`MeanAbsolutePercentageError`, unreduced."""
    return MeanAbsolutePercentageError().call(y_true, y_pred)


def mean_squared_logarithmic_error(y_true: Any, y_pred: Any) -> Tensor:
    """`MeanSquaredLogarithmicError`, unreduced."""
    return MeanSquaredLogarithmicError().call(y_true, y_pred)


def huber(y_true: Any, y_pred: Any, delta: float = 1.0) -> Tensor:
    """`Huber`, unreduced."""
    return Huber(delta=delta).call(y_true, y_pred)


def log_cosh(y_true: Any, y_pred: Any) -> Tensor:
    """`LogCosh`, unreduced."""
    return LogCosh().call(y_true, y_pred)


def poisson(y_true: Any, y_pred: Any) -> Tensor:
    """`Poisson`, unreduced."""
    return Poisson().call(y_true, y_pred)


def hinge(y_true: Any, y_pred: Any) -> Tensor:
    """`Hinge`, unreduced."""
    return Hinge().call(y_true, y_pred)


def squared_hinge(y_true: Any, y_pred: Any) -> Tensor:
    """`SquaredHinge`, unreduced."""
    return SquaredHinge().call(y_true, y_pred)


def categorical_hinge(y_true: Any, y_pred: Any) -> Tensor:
    """`CategoricalHinge`, unreduced."""
    return CategoricalHinge().call(y_true, y_pred)


def cosine_similarity(y_true: Any, y_pred: Any, axis: int = -1) -> Tensor:
    """`CosineSimilarity`, unreduced."""
    return CosineSimilarity(axis=axis).call(y_true, y_pred)


def binary_crossentropy(
    y_true: Any, y_pred: Any, from_logits: bool | None = None, label_smoothing: float = 0.0, axis: int = -1
) -> Tensor:
    """`BinaryCrossentropy`, unreduced."""
    return BinaryCrossentropy(from_logits=from_logits, label_smoothing=label_smoothing, axis=axis).call(y_true, y_pred)


def binary_focal_crossentropy(
    y_true: Any,
    y_pred: Any,
    apply_class_balancing: bool = False,
    alpha: float = 0.25,
    gamma: float = 2.0,
    from_logits: bool | None = None,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    """`BinaryFocalCrossentropy`, unreduced."""
    return BinaryFocalCrossentropy(
        apply_class_balancing=apply_class_balancing,
        alpha=alpha,
        gamma=gamma,
        from_logits=from_logits,
        label_smoothing=label_smoothing,
        axis=axis,
    ).call(y_true, y_pred)


def categorical_crossentropy(
    y_true: Any, y_pred: Any, from_logits: bool | None = None, label_smoothing: float = 0.0, axis: int | None = None
) -> Tensor:
    """`CategoricalCrossentropy`, unreduced."""
    return CategoricalCrossentropy(from_logits=from_logits, label_smoothing=label_smoothing, axis=axis).call(
        y_true, y_pred
    )


def categorical_focal_crossentropy(
    y_true: Any,
    y_pred: Any,
    alpha: Alpha = 0.25,
    gamma: float = 2.0,
    from_logits: bool | None = None,
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Tensor:
    """`CategoricalFocalCrossentropy`, unreduced."""
    return CategoricalFocalCrossentropy(
        alpha=alpha, gamma=gamma, from_logits=from_logits, label_smoothing=label_smoothing, axis=axis
    ).call(y_true, y_pred)


def sparse_categorical_crossentropy(
    y_true: Any,
    y_pred: Any,
    from_logits: bool | None = None,
    ignore_class: int | None = None,
    axis: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`SparseCategoricalCrossentropy`, unreduced."""
    return SparseCategoricalCrossentropy(
        from_logits=from_logits, ignore_class=ignore_class, axis=axis, label_smoothing=label_smoothing
    ).call(y_true, y_pred)


def sparse_categorical_focal_crossentropy(
    y_true: Any,
    y_pred: Any,
    alpha: Alpha = 0.25,
    gamma: float = 2.0,
    from_logits: bool | None = None,
    ignore_class: int | None = None,
    axis: int | None = None,
) -> Tensor:
    """`SparseCategoricalFocalCrossentropy`, unreduced."""
    return SparseCategoricalFocalCrossentropy(
        alpha=alpha, gamma=gamma, from_logits=from_logits, ignore_class=ignore_class, axis=axis
    ).call(y_true, y_pred)


def categorical_generalized_cross_entropy(
    y_true: Any, y_pred: Any, q: float = 0.5, from_logits: bool | None = None
) -> Tensor:
    """`CategoricalGeneralizedCrossEntropy`, unreduced."""
    return CategoricalGeneralizedCrossEntropy(q=q, from_logits=from_logits).call(y_true, y_pred)


def kl_divergence(y_true: Any, y_pred: Any, from_logits: bool | None = None) -> Tensor:
    """`KLDivergence`, unreduced."""
    return KLDivergence(from_logits=from_logits).call(y_true, y_pred)


def dice(y_true: Any, y_pred: Any, axis: Axes = None, from_logits: FromLogits = None) -> Tensor:
    """`Dice`, unreduced."""
    return Dice(axis=axis, from_logits=from_logits).call(y_true, y_pred)


def tversky(
    y_true: Any, y_pred: Any, alpha: float = 0.5, beta: float = 0.5, axis: Axes = None, from_logits: FromLogits = None
) -> Tensor:
    """`Tversky`, unreduced."""
    return Tversky(alpha=alpha, beta=beta, axis=axis, from_logits=from_logits).call(y_true, y_pred)


def ctc(y_true: Any, y_pred: Any) -> Tensor:
    """`CTC`, unreduced."""
    return CTC().call(y_true, y_pred)


def circle(
    y_true: Any,
    y_pred: Any,
    ref_labels: Any = None,
    ref_embeddings: Any = None,
    remove_diagonal: bool = True,
    gamma: float = 80.0,
    margin: float = 0.4,
) -> Tensor:
    """`Circle`, unreduced. The rows are compared with each other, or with the reference rows if they are given."""
    y_true, y_pred, _ = as_arguments(y_true, y_pred, None, None)
    labels = y_true if ref_labels is None else as_tensor(ref_labels, y_pred.device)
    embeddings = y_pred if ref_embeddings is None else as_tensor(ref_embeddings, y_pred.device).to(y_pred.dtype)
    return Circle(gamma, margin, remove_diagonal).compare(y_true, y_pred, labels, embeddings)


CLASSES: dict[Callable[..., Tensor], type[BuiltinLoss]] = {
    mean_squared_error: MeanSquaredError,
    mean_absolute_error: MeanAbsoluteError,
    mean_absolute_percentage_error: MeanAbsolutePercentageError,
    mean_squared_logarithmic_error: MeanSquaredLogarithmicError,
    huber: Huber,
    log_cosh: LogCosh,
    poisson: Poisson,
    hinge: Hinge,
    squared_hinge: SquaredHinge,
    categorical_hinge: CategoricalHinge,
    cosine_similarity: CosineSimilarity,
    binary_crossentropy: BinaryCrossentropy,
    binary_focal_crossentropy: BinaryFocalCrossentropy,
    categorical_crossentropy: CategoricalCrossentropy,
    categorical_focal_crossentropy: CategoricalFocalCrossentropy,
    sparse_categorical_crossentropy: SparseCategoricalCrossentropy,
    sparse_categorical_focal_crossentropy: SparseCategoricalFocalCrossentropy,
    categorical_generalized_cross_entropy: CategoricalGeneralizedCrossEntropy,
    kl_divergence: KLDivergence,
    dice: Dice,
    tversky: Tversky,
    ctc: CTC,
    circle: Circle,
}

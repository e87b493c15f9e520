"""An output may carry a `keras_mask`, as a ported model's does. Steps where it is false count for nothing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from kerastorch.losses.loss import BoundLoss
from kerastorch.losses.shapes import match_weights


def has_mask(y_pred: Any) -> bool:
    return hasattr(y_pred, "keras_mask")


def masked_loss(bound: BoundLoss) -> BoundLoss:
    """The loss with masked steps left out of both its sum and its count."""

    def values(y_true: Any, y_pred: Any) -> tuple[Tensor, Tensor | None]:
        found, counts = bound.values(y_true, y_pred)
        if found.ndim < y_pred.keras_mask.ndim:  # A loss over whole sequences has no steps to leave out.
            return found, counts
        mask = match_weights(y_pred.keras_mask, found)
        return found * mask, mask if counts is None else counts * mask

    return replace(bound, values=values, mean=None)


def masked_update(update: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any, Any], Any]:
    """A metric's update that gives masked steps no weight."""

    def masked(y_true: Any, y_pred: Any, weight: Any) -> Any:
        mask = y_pred.keras_mask.to(y_pred.dtype)
        return update(y_true, y_pred, mask if weight is None else mask * match_weights(weight, mask))

    return masked

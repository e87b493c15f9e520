"""Updates metrics once for many small batches, since on each of them the calls cost more than the arithmetic."""

from typing import Any

import torch
from torch import Tensor

from kerastorch.engine.masks import has_mask
from kerastorch.engine.objective import MetricTerm, update_metrics

_MAX_BATCH_ELEMENTS = 16_384
_MAX_BATCHES = 128
_MAX_ELEMENTS = 1 << 18


class DeferredMetrics:
    """Stands in for `update_metrics`. Only for metrics whose state is a sum over rows."""

    def __init__(self) -> None:
        self._terms: list[MetricTerm] = []
        self._shapes: Any = None
        self._batches: list[tuple[Tensor, ...]] = []

    def __call__(self, terms: list[MetricTerm], y: Any, y_pred: Any, weight: Any) -> None:
        plain = type(y) is Tensor and type(y_pred) is Tensor and (weight is None or type(weight) is Tensor)
        shapes = plain and (y.shape, y.dtype, y_pred.shape, weight is None or weight.shape)
        if shapes != self._shapes or terms is not self._terms:
            self.flush()
            parts = (y, y_pred) if weight is None else (y, y_pred, weight)
            if not plain or has_mask(y_pred) or y_pred.numel() > _MAX_BATCH_ELEMENTS or not _share_rows(parts):
                update_metrics(terms, y, y_pred, weight)
                return
            self._terms, self._shapes = terms, shapes
            self._limit = min(_MAX_BATCHES, _MAX_ELEMENTS // max(y_pred.numel(), 1))
        # An output may be a view of a parameter, which the update is about to change.
        kept = y, y_pred.detach().clone()
        self._batches.append(kept if weight is None else (*kept, weight))
        if len(self._batches) >= self._limit:
            self.flush()

    def flush(self) -> None:
        """Bring the metrics up to date."""
        if self._batches:
            batches, self._batches = self._batches, []
            y, y_pred, *weight = batches[0] if len(batches) == 1 else map(torch.cat, zip(*batches, strict=True))
            update_metrics(self._terms, y, y_pred, weight[0] if weight else None)


def _share_rows(parts: tuple[Tensor, ...]) -> bool:
    return all(part.ndim and part.shape[0] == parts[0].shape[0] for part in parts)

"""Holding rows out, and reading `validation_data`."""

import math
import warnings
from typing import Any

import numpy as np
from torch import Tensor

from kerastorch.data.batch import Batch
from kerastorch.data.columns import as_table, columns_of, map_columns, row_bytes, take
from kerastorch.data.opening import holds_arrays

_MOST_LABEL_BYTES = 64 << 20  # Larger targets are pictures or sequences, and not worth a pass to look for classes.
_ROWS_AT_ONCE = 1 << 16


def split_validation(x: Any, y: Any, sample_weight: Any, fraction: float) -> tuple[Batch, Batch]:
    """Hold out the last `fraction` of the rows, without shuffling or copying them, as Keras does."""
    if not 0 < fraction < 1:
        raise ValueError(f"validation_split should be between 0 and 1, not {fraction!r}.")
    if not holds_arrays(x, y):
        raise ValueError(
            f"validation_split needs arrays, but x is a {type(x).__name__}. Pass validation_data; "
            "torch.utils.data.random_split divides a Dataset."
        )
    table, rows = as_table(x, y, sample_weight)
    cut = math.floor(rows * (1.0 - fraction))
    if cut in (0, rows):
        raise ValueError(
            f"validation_split={fraction} of {rows} rows leaves {cut} to train on and {rows - cut} to validate on. "
            "Both must have at least one."
        )
    for column in columns_of(table[1]):
        _warn_of_unseen_classes(column, cut, rows)
    return _rows(table, 0, cut), _rows(table, cut, rows)


def _rows(table: Any, start: int, stop: int) -> Batch:
    def cut(column: Any) -> Any:
        is_sparse = isinstance(column, Tensor) and column.is_sparse
        return column.narrow_copy(0, start, stop - start) if is_sparse else column[start:stop]

    return map_columns(cut, table)


def _warn_of_unseen_classes(column: Any, cut: int, rows: int) -> None:
    if len(column.shape) > 2 or rows * row_bytes(column) > _MOST_LABEL_BYTES:
        return
    seen: set[int] = set()
    held_out: set[int] = set()
    for found, start, stop in ((held_out, cut, rows), (seen, 0, cut)):
        for first in range(start, stop, _ROWS_AT_ONCE):
            labels = _labels(take(column, np.arange(first, min(first + _ROWS_AT_ONCE, stop))))
            if labels is None:
                return
            found.update(labels.unique().tolist())
    # Whole numbers that are nearly all different are quantities, not classes.
    if (unseen := sorted(held_out - seen)) and len(seen | held_out) <= rows // 2:
        warnings.warn(
            f"validation_split holds out the last rows, and with them every row of class {str(unseen[:10])[1:-1]}, "
            "which the model will never train on. Shuffle the data first, or pass validation_data.",
            stacklevel=2,
        )


def _labels(y: Any) -> Tensor | None:
    """Each row's class, if the targets look like classes."""
    if not isinstance(y, Tensor) or y.is_complex() or not y.numel():
        return None
    y = y.cpu().reshape(len(y), -1)
    if y.shape[1] > 1:
        is_one_hot = bool((y >= 0).all()) and bool(((y.sum(1) - 1).abs() < 1e-3).all())
        return y.float().argmax(1) if is_one_hot else None
    labels = y[:, 0].long()
    return labels if bool((labels == y[:, 0]).all()) else None


def unpack_validation(validation_data: Any) -> Batch:
    """`validation_data` as `(x, y, sample_weight)`."""
    # A list may also be [[a, b], y], which is no list of batches: its last item is not a sequence like its first.
    is_source = isinstance(validation_data, list) and not holds_arrays(validation_data, None)
    if not isinstance(validation_data, tuple | list) or (is_source and isinstance(validation_data[-1], tuple | list)):
        return validation_data, None, None
    if not 1 <= len(validation_data) <= 3:
        raise ValueError(
            "validation_data should be (x, y), (x, y, sample_weight), a Dataset, a DataLoader or a generator, "
            f"but it has {len(validation_data)} items."
        )
    x, y, weight = (*validation_data, None, None)[:3]
    return x, y, weight

"""The `data` argument of a custom step."""

from typing import Any


def pack_x_y_sample_weight(x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """The shortest of `x`, `(x, y)` and `(x, y, sample_weight)` that holds what was given.

    >>> kt.utils.pack_x_y_sample_weight("x", "y")
    ('x', 'y')
    """
    if sample_weight is not None:
        return x, y, sample_weight
    if y is not None:
        return x, y
    return (x,) if isinstance(x, (tuple, list)) else x


def unpack_x_y_sample_weight(data: Any) -> tuple[Any, Any, Any]:
    """All three of `x`, `y` and `sample_weight`, with None for what is absent.

    >>> kt.utils.unpack_x_y_sample_weight(("x", "y"))
    ('x', 'y', None)
    """
    if not isinstance(data, (tuple, list)):
        return data, None, None
    if len(data) == 2:
        return data[0], data[1], None
    if len(data) == 3:
        return data[0], data[1], data[2]
    if len(data) == 1:
        return data[0], None, None
    raise ValueError(
        f"A batch should be x, (x, y) or (x, y, sample_weight), but this one has {len(data)} items. Group several "
        "inputs as ((a, b), y), or override Model.prepare_batch(batch) to return (x, y, sample_weight)."
    )

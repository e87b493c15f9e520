"""The argument that says how often a callback acts."""

from typing import Any

from kerastorch.utils.checks import whole_number
from kerastorch.utils.errors import unknown


def frequency(name: str, value: Any) -> str | int:
    """The word "epoch", or a number of batches."""
    if not isinstance(value, str):
        return whole_number(name, value)
    if value not in ("epoch", "batch"):
        raise unknown(name, value, ("epoch", "batch"))
    return 1 if value == "batch" else value

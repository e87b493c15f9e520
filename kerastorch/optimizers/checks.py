"""Checks of the arguments that optimizers and schedules share."""

import math
from numbers import Integral
from typing import Any


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`."""
    if isinstance(value, str) or not hasattr(value, "__float__") or not low <= value <= high or math.isinf(value):
        raise ValueError(f"{name} must be a finite number in [{low:g}, {high:g}], but it is {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value) == 0:
        raise ValueError(f"{name} must be greater than 0, but it is {value!r}.")
    return float(value)


def below_one(name: str, value: Any) -> float:
    """A decay rate whose bias correction divides by `1 - value`."""
    if number(name, value, high=1) == 1:
        raise ValueError(f"{name} must be less than 1, but it is {value!r}.")
    return float(value)


def count(name: str, value: Any, low: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < low:
        raise ValueError(f"{name} must be an integer of at least {low}, but it is {value!r}.")
    return int(value)

"""Learning rates that change at every batch. Pass one as an optimizer's `learning_rate`."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

from kerastorch.optimizers.checks import number, positive
from kerastorch.utils.config import Configurable

__all__ = [
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LearningRateSchedule",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
]


class LearningRateSchedule(Configurable):
    """Subclass this and write `__call__`. As in Keras, `step` arrives as a 0-d integer tensor, counted from 0.

    >>> class Warmup(kt.optimizers.schedules.LearningRateSchedule):
    ...     def __call__(self, step):
    ...         return min(step + 1, 4) / 8
    >>> kt.optimizers.SGD(Warmup()).learning_rate
    0.125
    """

    def __call__(self, step: Any) -> SupportsFloat:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, step), returning the rate.")


class _PeriodicDecay(LearningRateSchedule):
    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        decay_rate: float,
        staircase: bool = False,
        name: str | None = None,
    ) -> None:
        self.initial_learning_rate = number("initial_learning_rate", initial_learning_rate)
        self.decay_steps = positive("decay_steps", decay_steps)
        self.decay_rate = number("decay_rate", decay_rate)
        self.staircase = staircase
        self.name = name or type(self).__name__

    def _periods(self, step: SupportsFloat) -> float:
        return float(step) // self.decay_steps if self.staircase else float(step) / self.decay_steps


class ExponentialDecay(_PeriodicDecay):
    """Multiplies the rate by `decay_rate` every `decay_steps`: smoothly, or at once with `staircase`.

    >>> kt.optimizers.schedules.ExponentialDecay(0.1, decay_steps=10, decay_rate=0.5)(20)
    0.025
    """

    def __call__(self, step: SupportsFloat) -> float:
        return self.initial_learning_rate * self.decay_rate ** self._periods(step)


class InverseTimeDecay(_PeriodicDecay):
    """Divides the rate by `1 + decay_rate * step / decay_steps`.

    >>> kt.optimizers.schedules.InverseTimeDecay(0.1, decay_steps=10, decay_rate=0.5)(20)
    0.05
    """

    def __call__(self, step: SupportsFloat) -> float:
        return self.initial_learning_rate / (1 + self.decay_rate * self._periods(step))


class PiecewiseConstantDecay(LearningRateSchedule):
    """Gives `values[i]` up to and including step `boundaries[i]`, and the last value from then on.

    >>> schedule = kt.optimizers.schedules.PiecewiseConstantDecay([10], [0.1, 0.01])
    >>> schedule(10), schedule(11)
    (0.1, 0.01)
    """

    def __init__(self, boundaries: Sequence[float], values: Sequence[float], name: str = "PiecewiseConstant") -> None:
        if len(values) != len(boundaries) + 1:
            raise ValueError(f"{len(boundaries)} boundaries need {len(boundaries) + 1} values, not {len(values)}.")
        if list(boundaries) != sorted(boundaries):
            raise ValueError(f"boundaries must be in increasing order, but they are {list(boundaries)}.")
        self.boundaries = list(boundaries)
        self.values = [number("Each of values", value) for value in values]
        self.name = name

    def __call__(self, step: SupportsFloat) -> float:
        return self.values[bisect.bisect_left(self.boundaries, float(step))]


class PolynomialDecay(LearningRateSchedule):
    """Falls to `end_learning_rate` over `decay_steps`. With `cycle`, the end then moves out by `decay_steps`.

    >>> kt.optimizers.schedules.PolynomialDecay(0.1, decay_steps=10, end_learning_rate=0)(5)
    0.05
    """

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        end_learning_rate: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        name: str = "PolynomialDecay",
    ) -> None:
        self.initial_learning_rate = number("initial_learning_rate", initial_learning_rate)
        self.decay_steps = positive("decay_steps", decay_steps)
        self.end_learning_rate = number("end_learning_rate", end_learning_rate)
        self.power = number("power", power)
        self.cycle = cycle
        self.name = name

    def __call__(self, step: SupportsFloat) -> float:
        done = float(step) / self.decay_steps
        done /= max(math.ceil(done), 1) if self.cycle else max(done, 1)
        return self.end_learning_rate + (self.initial_learning_rate - self.end_learning_rate) * (1 - done) ** self.power


class CosineDecay(LearningRateSchedule):
    """Half a cosine down to `alpha` times its start, after a linear rise to `warmup_target` if that is given.

    >>> schedule = kt.optimizers.schedules.CosineDecay(0, decay_steps=10, warmup_target=0.1, warmup_steps=4)
    >>> schedule(2), schedule(4), schedule(14)
    (0.05, 0.1, 0.0)
    """

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        alpha: float = 0.0,
        name: str = "CosineDecay",
        warmup_target: float | None = None,
        warmup_steps: float = 0,
    ) -> None:
        self.initial_learning_rate = number("initial_learning_rate", initial_learning_rate)
        self.decay_steps = positive("decay_steps", decay_steps)
        self.alpha = number("alpha", alpha)
        self.name = name
        self.warmup_target = None if warmup_target is None else number("warmup_target", warmup_target)
        self.warmup_steps = number("warmup_steps", warmup_steps)

    def __call__(self, step: SupportsFloat) -> float:
        step, start = float(step), self.initial_learning_rate
        if self.warmup_target is not None:
            if step < self.warmup_steps:
                return start + (self.warmup_target - start) * step / self.warmup_steps
            step, start = step - self.warmup_steps, self.warmup_target
        return start * (self.alpha + (1 - self.alpha) * _cosine(min(step / self.decay_steps, 1)))


class CosineDecayRestarts(LearningRateSchedule):
    """Cosine decays in a row, each `t_mul` times as long and `m_mul` times as high as the one before.

    >>> schedule = kt.optimizers.schedules.CosineDecayRestarts(0.1, first_decay_steps=10)
    >>> schedule(5), schedule(10), schedule(20)
    (0.05, 0.1, 0.05)
    """

    def __init__(
        self,
        initial_learning_rate: float,
        first_decay_steps: float,
        t_mul: float = 2.0,
        m_mul: float = 1.0,
        alpha: float = 0.0,
        name: str = "SGDRDecay",
    ) -> None:
        self.initial_learning_rate = number("initial_learning_rate", initial_learning_rate)
        self.first_decay_steps = positive("first_decay_steps", first_decay_steps)
        self.t_mul = positive("t_mul", t_mul)
        self.m_mul = number("m_mul", m_mul)
        self.alpha = number("alpha", alpha)
        self.name = name

    def __call__(self, step: SupportsFloat) -> float:
        done = float(step) / self.first_decay_steps
        if self.t_mul == 1:
            restarts, done = divmod(done, 1)
        else:
            growth = 1 + done * (self.t_mul - 1)
            if growth <= 0:  # Shrinking periods add up to a finite length, and this is past it.
                return self.initial_learning_rate * self.alpha
            # The margin keeps rounding in the logarithm from putting a restart one step late.
            restarts = math.floor(math.log(growth, self.t_mul) + 1e-12)
            length = self.t_mul**restarts
            done = (done - (length - 1) / (self.t_mul - 1)) / length
        return self.initial_learning_rate * (self.alpha + (1 - self.alpha) * self.m_mul**restarts * _cosine(done))


def _cosine(done: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * done))

"""Rules that scale each weight's step by the history of its squared gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from kerastorch._torch import foreach
from kerastorch.optimizers import checks
from kerastorch.optimizers.base import LearningRate
from kerastorch.optimizers.rule import Group, RuleOptimizer, average_squares_, subtract_scaled_
from kerastorch.optimizers.tensors import Slot


class RMSprop(RuleOptimizer):
    """Divides by the root of a running mean of squared gradients, or with `centered` of their variance.

    >>> kt.optimizers.RMSprop().rho
    0.9
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **options)
        self.rho = checks.number("rho", rho, high=1)
        self.momentum = checks.number("momentum", momentum, high=1)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.centered = centered

    def _rule_slots(self, index: int) -> dict[str, Slot]:
        wanted = {"velocity": True, "momentum": self.momentum, "average_gradient": self.centered}
        return {slot: Slot() for slot, used in wanted.items() if used}

    def _step(self, group: Group, grads: list[Tensor]) -> None:
        spreads = group.slots["velocity"]
        average_squares_(spreads, grads, self.rho)
        if self.centered:
            means = group.slots["average_gradient"]
            foreach.lerp_(means, grads, 1 - self.rho)
            spreads = foreach.addcmul(spreads, means, means, value=-1)
            foreach.clamp_min_(spreads, 0)  # Under a steady gradient, rounding can take the variance below 0.
        rates = _rates(spreads, self.epsilon, group.scalars["rate"])
        if self.momentum:
            foreach.mul_(group.slots["momentum"], self.momentum)
            foreach.addcmul_(group.slots["momentum"], grads, rates)
            foreach.sub_(group.weights, group.slots["momentum"])
        else:
            foreach.addcmul_(group.weights, grads, rates, value=-1)


class Adagrad(RuleOptimizer):
    """Divides by the root of the sum of all squared gradients so far.

    >>> kt.optimizers.Adagrad().initial_accumulator_value
    0.1
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **options)
        self.initial_accumulator_value = checks.number("initial_accumulator_value", initial_accumulator_value)
        self.epsilon = checks.number("epsilon", epsilon)

    def _rule_slots(self, index: int) -> dict[str, Slot]:
        return {"accumulator": Slot(self.initial_accumulator_value)}

    def _step(self, group: Group, grads: list[Tensor]) -> None:
        sums = group.slots["accumulator"]
        foreach.addcmul_(sums, grads, grads)
        foreach.addcmul_(group.weights, grads, _rates(sums, self.epsilon, group.scalars["rate"]), value=-1)


class Adadelta(RuleOptimizer):
    """Scales by the ratio of recent steps' size to recent gradients'. The paper's form has a rate of 1.

    >>> kt.optimizers.Adadelta(learning_rate=1).rho
    0.95
    """

    def __init__(
        self, learning_rate: LearningRate = 0.001, rho: float = 0.95, epsilon: float = 1e-7, *args: Any, **options: Any
    ) -> None:
        super().__init__(learning_rate, *args, **options)
        self.rho = checks.number("rho", rho, high=1)
        self.epsilon = checks.number("epsilon", epsilon)

    def _rule_slots(self, index: int) -> dict[str, Slot]:
        return {"accumulated_grad": Slot(), "accumulated_delta_var": Slot()}

    def _step(self, group: Group, grads: list[Tensor]) -> None:
        grad_squares, step_squares = group.slots["accumulated_grad"], group.slots["accumulated_delta_var"]
        average_squares_(grad_squares, grads, self.rho)
        steps = _roots(step_squares, self.epsilon)
        foreach.mul_(steps, grads)
        foreach.div_(steps, _roots(grad_squares, self.epsilon))
        average_squares_(step_squares, steps, self.rho)
        subtract_scaled_(group.weights, steps, group.scalars["rate"])


class Ftrl(RuleOptimizer):
    """Follow the regularized leader: Adagrad's rates, with an L1 penalty that gives exact zeros.

    >>> weight = nn.Parameter(torch.ones(1))
    >>> _ = kt.optimizers.Ftrl(0.1, l1_regularization_strength=50).apply([torch.tensor([0.5])], [weight])
    >>> weight.item()
    0.0
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **options)
        self.learning_rate_power = checks.number("learning_rate_power", learning_rate_power, low=-math.inf, high=0)
        self.initial_accumulator_value = checks.number("initial_accumulator_value", initial_accumulator_value)
        self.l1_regularization_strength = checks.number("l1_regularization_strength", l1_regularization_strength)
        self.l2_regularization_strength = checks.number("l2_regularization_strength", l2_regularization_strength)
        self.l2_shrinkage_regularization_strength = checks.number(
            "l2_shrinkage_regularization_strength", l2_shrinkage_regularization_strength
        )
        self.beta = checks.number("beta", beta)

    def _rule_slots(self, index: int) -> dict[str, Slot]:
        return {"accumulator": Slot(self.initial_accumulator_value), "linear": Slot()}

    def _step(self, group: Group, grads: list[Tensor]) -> None:
        rate, power, l1 = group.scalars["rate"], -self.learning_rate_power, self.l1_regularization_strength
        moves = rate > 0  # The formula divides by the rate, which a warm-up starts at 0.
        slots = group.slots["accumulator"], group.slots["linear"]
        for weight, grad, total, linear in zip(group.weights, grads, *slots, strict=True):
            before = total**power
            after = total.addcmul_(grad, grad) ** power
            pull = (after - before) / rate - 2 * self.l2_shrinkage_regularization_strength
            linear.add_(torch.where(moves, grad - pull * weight, 0.0))
            curvature = (after + self.beta) / rate + 2 * self.l2_regularization_strength
            weight.copy_(torch.where(moves & (curvature > 0), (linear.clamp(-l1, l1) - linear) / curvature, weight))


def _roots(squares: list[Tensor], epsilon: float) -> list[Tensor]:
    roots = foreach.add(squares, epsilon)
    foreach.sqrt_(roots)
    return roots


def _rates(squares: list[Tensor], epsilon: float, rate: Tensor) -> list[Tensor]:
    """Each weight's own rate, `rate / sqrt(square + epsilon)`, with one temporary a tensor."""
    rates = foreach.add(squares, epsilon)
    foreach.sqrt_(rates)
    foreach.reciprocal_(rates)  # PyTorch 2.11 has no rsqrt over lists of sharded tensors.
    foreach.mul_(rates, rate)
    return rates

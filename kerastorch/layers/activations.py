"""Activations."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def hard_sigmoid_keras2(x: Tensor) -> Tensor:
    """The hard sigmoid of Keras 2. Its slope is 0.2, where F.hardsigmoid's is 1/6."""
    return (0.2 * x + 0.5).clamp(0.0, 1.0)


def general_relu(x: Tensor, negative_slope: float, max_value: float | None, threshold: float) -> Tensor:
    """A ReLU that opens at `threshold`, stops at `max_value`, and leaks below the threshold."""
    return F.threshold(x, threshold, 0.0).clamp(0.0 if max_value is not None else -torch.inf, max_value) - (
        negative_slope * F.relu(threshold - x)
    )


def l2_normalize(x: Tensor, dim: int | tuple[int, ...], epsilon: float) -> Tensor:
    """Scale to unit length. `epsilon` is the least squared length to divide by."""
    return x * x.square().sum(dim, keepdim=True).clamp(min=epsilon).rsqrt()


def masked_softmax(x: Tensor, mask: Tensor | None, zero_masked: bool, dim: int = -1) -> Tensor:
    """A softmax over the places where `mask` is true. A row with none is zero if `zero_masked`, and else uniform."""
    if mask is None:
        return x.softmax(dim)
    weights = torch.where(mask, x, torch.finfo(x.dtype).min).softmax(dim)
    return weights * mask if zero_masked else weights


class PReLU(nn.Module):
    """A leaky ReLU whose learnt slopes may have any shape that broadcasts."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x) - self.weight * F.relu(-x)

"""Dropout whose mask comes from whole words of random bits: PyTorch draws a number for each element, on one core."""

import numpy as np
import torch
from torch import Tensor

from kerastorch._torch import safe_softmax


def dropout(x: Tensor, rate: float) -> Tensor:
    """`F.dropout` in training, on another random stream. The seed comes from PyTorch's generator.

    Each element gets 16 bits, so the share that is dropped is within 1e-5 of `rate`.
    """
    kept = torch.ops.kerastorch.random_mask(torch.randint(1 << 62, ()), x.numel(), rate)
    like = torch.empty_like(x)
    return x * kept.as_strided(like.shape, like.stride()).to(x.dtype).mul_(1 / (1 - rate))


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, scale: float) -> Tensor:
    """`F.scaled_dot_product_attention`, which on a CPU has no fused kernel with dropout."""
    scores = (query * scale) @ key.transpose(-2, -1)
    if mask is None:
        return dropout(scores.softmax(-1), rate) @ value
    scores = scores.where(mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    return dropout(safe_softmax(scores, -1), rate) @ value


def _random_mask(seed: Tensor, count: int, rate: float) -> Tensor:
    words = np.random.SFC64(int(seed)).random_raw((count + 3) // 4).view(np.uint16)[:count]
    # As uint8, which converts to float several times as fast as bool does, and which Inductor can vectorize.
    return torch.from_numpy((words >= round(rate * 2**16)).view(np.uint8))


torch.library.define("kerastorch::random_mask", "(Tensor seed, SymInt count, float rate) -> Tensor")
torch.library.impl("kerastorch::random_mask", "cpu", _random_mask)
torch.library.impl("kerastorch::random_mask", "Meta", lambda seed, count, _: seed.new_empty(count, dtype=torch.uint8))

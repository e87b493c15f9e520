"""Dropout whose mask comes from whole words of random bits: PyTorch draws a number for each element, on one core."""

import numpy as np
import torch
from torch import Tensor

from kerastorch._torch import safe_softmax


def dropout(x: Tensor, rate: float) -> Tensor:
    """`F.dropout` in training, on another random stream. The seed comes from PyTorch's generator.

    Each element gets 16 bits, so the share that is dropped is within 1e-5 of `rate`.
    """
    bits = torch.ops.kerastorch.random_words(torch.randint(1 << 62, ()), x.numel())
    like = torch.empty_like(x)
    kept = bits.as_strided(like.shape, like.stride()) >= round(rate * 2**16) - 2**15
    # Through uint8, which converts to float several times as fast as bool does.
    return x * kept.view(torch.uint8).to(x.dtype).mul_(1 / (1 - rate))


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, scale: float) -> Tensor:
    """`F.scaled_dot_product_attention`, which on a CPU has no fused kernel with dropout."""
    scores = (query * scale) @ key.transpose(-2, -1)
    if mask is None:
        return dropout(scores.softmax(-1), rate) @ value
    scores = scores.where(mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    return dropout(safe_softmax(scores, -1), rate) @ value


def _random_words(seed: Tensor, count: int) -> Tensor:
    return torch.from_numpy(np.random.SFC64(int(seed)).random_raw((count + 3) // 4).view(np.int16)[:count])


torch.library.define("kerastorch::random_words", "(Tensor seed, SymInt count) -> Tensor")
torch.library.impl("kerastorch::random_words", "cpu", _random_words)
torch.library.impl("kerastorch::random_words", "Meta", lambda seed, count: seed.new_empty(count, dtype=torch.int16))

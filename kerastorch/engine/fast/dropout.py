"""Dropout whose mask comes from whole words of random bits: PyTorch draws a number for each element, on one core."""

import numpy as np
import torch
from torch import Tensor


def dropout(x: Tensor, rate: float) -> Tensor:
    """`F.dropout` in training, on another random stream. The seed comes from PyTorch's generator.

    Each element gets 16 bits, so the share that is dropped is within 1e-5 of `rate`.
    """
    bits = torch.ops.kerastorch.random_words(torch.randint(1 << 62, ()), x.numel())
    like = torch.empty_like(x)
    kept = bits.as_strided(like.shape, like.stride()) >= round(rate * 2**16) - 2**15
    # Through uint8, which converts to float several times as fast as bool does.
    return x * kept.view(torch.uint8).to(x.dtype).mul_(1 / (1 - rate))


def _random_words(seed: Tensor, count: int) -> Tensor:
    return torch.from_numpy(np.random.SFC64(int(seed)).random_raw((count + 3) // 4).view(np.int16)[:count])


torch.library.define("kerastorch::random_words", "(Tensor seed, SymInt count) -> Tensor")
torch.library.impl("kerastorch::random_words", "cpu", _random_words)
torch.library.impl("kerastorch::random_words", "Meta", lambda seed, count: seed.new_empty(count, dtype=torch.int16))

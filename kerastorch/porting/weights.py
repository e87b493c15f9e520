"""One Keras weight, and where it goes in the PyTorch module."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(eq=False)
class Weight:
    """Keras's array becomes PyTorch's by `rearrange`, then a permutation by `axes`, then an even split over `targets`.

    Optimizer slots take the same way.
    """

    name: str
    shape: tuple[int, ...]
    targets: tuple[str, ...]  # Keys of the module's state dict.
    axes: tuple[int, ...]
    rearrange: Callable[[Tensor], Tensor] | None = None
    folder: str = ""  # Its group within the layer's, in a .weights.h5 file.
    learnt: bool = True  # False for statistics.
    frozen: bool = False
    initializer: Any = None
    forget_bias: bool = False  # An LSTM's bias whose forget gate starts at one.
    stored_name: str = ""  # What an .h5 file calls it.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def trainable(self) -> bool:
        return self.learnt and not self.frozen

    def convert(self, array: np.ndarray | Tensor, like: dict[str, Any]) -> dict[str, Tensor]:
        """`array` by target, with the shapes and dtypes that the state dict `like` has."""
        if not self.targets:
            return {}
        tensor = torch.as_tensor(array).reshape(self.shape)
        tensor = (self.rearrange(tensor) if self.rearrange else tensor).permute(self.axes)
        pieces = tensor.reshape(len(self.targets), -1)
        return {
            target: piece.reshape(like[target].shape).to(like[target].dtype).contiguous()
            for target, piece in zip(self.targets, pieces, strict=True)
        }


def kernel_axes(rank: int) -> tuple[int, ...]:
    """The permutation from Keras's (*window, in, out) to PyTorch's (out, in, *window), for any number of axes."""
    return (rank - 1, rank - 2, *range(rank - 2))

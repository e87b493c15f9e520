"""Quicker ways to the same convolutions on a CPU."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kerastorch._torch import convolution_backward

Pair = tuple[int, int]


def channels_last(x: Tensor) -> Tensor:
    """The layout that oneDNN and the pooling kernels compute in, which saves a reorder around each of them."""
    if x.shape[1] == 1:  # Both layouts hold the same bytes, and only the strides tell the kernel which is meant.
        return x.contiguous().view(x.shape[0], *x.shape[2:], 1).permute(0, 3, 1, 2)
    return x.contiguous(memory_format=torch.channels_last)


def on_tiny_maps(
    x: Tensor, weight: Tensor, stride: Pair, padding: Pair, size: Pair, product: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """A convolution with a few output positions, as `product(patches, kernels)`, which is a linear layer.

    On such maps oneDNN spends several times the arithmetic's time on laying out the weights.
    """
    rows, channels, height, width = x.shape
    if (height, width) == size == (1, 1):  # Every tap but one sees only padding.
        tap = weight.flatten(2)[:, :, padding[0] * weight.shape[3] + padding[1]]
        return product(x.flatten(1), tap.contiguous())[:, :, None, None]
    positions = F.pad(x.permute(2, 3, 0, 1).reshape(height * width, -1), (0, 0, 0, 1))
    sources = torch.tensor(_sources((height, width), (weight.shape[2], weight.shape[3]), stride, padding, size))
    patches = positions.index_select(0, sources).view(size[0] * size[1], -1, rows * channels).transpose(1, 2)
    y = product(patches.reshape(size[0] * size[1] * rows, -1), weight.flatten(1))
    return y.view(*size, rows, -1).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


@functools.lru_cache(maxsize=256)
def _sources(shape: Pair, kernel: Pair, stride: Pair, padding: Pair, size: Pair) -> list[int]:
    """The input position that each tap sees from each output position. Padding is the one after the last."""
    found = []
    for row, column, down, across in itertools.product(*map(range, (*size, *kernel))):
        top, left = row * stride[0] + down - padding[0], column * stride[1] + across - padding[1]
        found.append(top * shape[1] + left if 0 <= top < shape[0] and 0 <= left < shape[1] else shape[0] * shape[1])
    return found


class SequenceConvolution(torch.autograd.Function):
    """A plain 1-D convolution in channels-last, whose backward pass skips the zeros that a max over time leaves."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        differentiable = torch.is_grad_enabled()
        backward = _dense_backward if differentiable else torch.ops.kerastorch.sequence_convolution_backward
        x_grad, weight_grad = backward(grad, x, weight, needs_x)
        bias_grad = grad.sum((0, 2, 3)) if needs_bias else None
        return x_grad if needs_x else None, weight_grad if needs_weight else None, bias_grad


def over_sequences(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """`F.conv1d` with a stride of 1."""
    x = F.pad(x.transpose(1, 2), (0, 0, padding, padding)).transpose(1, 2) if padding else x
    return SequenceConvolution.apply(as_maps(x), weight.unsqueeze(2), bias).squeeze(2)


def as_maps(x: Tensor) -> Tensor:
    """Sequences as channels-last maps of height one."""
    return x.transpose(1, 2).contiguous().unsqueeze(1).permute(0, 3, 1, 2)


def _dense_backward(grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool) -> tuple[Tensor, Tensor]:
    x_grad, weight_grad = convolution_backward(grad, x, weight, needs_x)
    return channels_last(x_grad) if needs_x else x.new_empty(0), weight_grad.contiguous()


def _sparse_backward(grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool) -> tuple[Tensor, Tensor]:
    if grad[0].count_nonzero() * 16 > grad[0].numel():
        return _dense_backward(grad, x, weight, needs_x)
    rows, channels, _, length = x.shape
    filters, width = weight.shape[0], weight.shape[3]
    windows = length - width + 1
    # The indices are worked out in NumPy, which is several times as quick on arrays this small.
    flat = grad.permute(0, 2, 3, 1).reshape(-1).numpy()
    found = np.flatnonzero(flat != 0)
    if len(found) * 8 > len(flat):
        return _dense_backward(grad, x, weight, needs_x)
    values, window = flat[found], found // filters
    chosen, starts = found - window * filters, window + window // windows * (width - 1)
    steps = x.permute(0, 2, 3, 1).reshape(-1, channels)
    order = chosen.astype(np.min_scalar_type(filters)).argsort(kind="stable")
    by_filter = _row_sums(starts[order], values[order], chosen, filters)
    weight_grad = torch.stack([by_filter(steps[tap:]) for tap in range(width)], 2).unsqueeze(2)
    if not needs_x:
        return x.new_empty(0), weight_grad
    by_start = _row_sums(chosen, values, starts, rows * length)
    first, *later = weight.squeeze(2).permute(2, 0, 1).contiguous()
    x_grad = by_start(first)
    for tap, kernel in enumerate(later, 1):
        x_grad[tap:].add_(by_start(kernel)[:-tap])
    return x_grad.view(rows, 1, length, channels).permute(0, 3, 1, 2), weight_grad


def _row_sums(picks: np.ndarray, factors: np.ndarray, owners: np.ndarray, sums: int) -> Callable[[Tensor], Tensor]:
    """A function that adds up `factors * table[picks]` for each owner. The picks come in the order of their owners."""
    counts = np.bincount(owners, minlength=sums)
    indices, offsets, weights = map(torch.from_numpy, (picks, counts.cumsum() - counts, factors))
    return lambda table: torch.embedding_bag(table, indices, offsets, per_sample_weights=weights)[0]


def _backward_shapes(grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x) if needs_x else x.new_empty(0), weight.new_empty(weight.shape)


# An operator of its own, since a trace cannot follow a choice that depends on the data.
_OPERATOR = "kerastorch::sequence_convolution_backward"
torch.library.define(_OPERATOR, "(Tensor grad, Tensor x, Tensor weight, bool needs_x) -> (Tensor, Tensor)")
torch.library.impl(_OPERATOR, "cpu", _sparse_backward)
torch.library.impl(_OPERATOR, "Meta", _backward_shapes)

"""Quicker ways to the same convolutions on a CPU."""

import functools
import itertools
from typing import Any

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


def on_tiny_maps(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, size: Pair) -> Tensor:
    """A convolution with a few output positions, as matrix products that skip the taps which see only padding.

    oneDNN's weight gradient takes up to thirty times the arithmetic's time on such maps.
    """
    rows, channels, height, width = x.shape
    if size == (1, 1):
        seen = weight[:, :, padding[0] : padding[0] + height, padding[1] : padding[1] + width]
        x = x[:, :, : seen.shape[2], : seen.shape[3]]
        return F.linear(x.flatten(1), seen.flatten(1).contiguous(), bias)[:, :, None, None]
    taps, sources, sums = _connections((height, width), (weight.shape[2], weight.shape[3]), stride, padding, size)
    kernels = (taps @ weight.reshape(-1, taps.shape[1]).t()).view(len(sources), -1, channels)
    inputs = x.permute(2, 3, 0, 1).reshape(-1, rows, channels).index_select(0, sources)
    products = torch.bmm(inputs, kernels.transpose(1, 2))
    y = products.new_zeros(size[0] * size[1], *products.shape[1:]).index_add(0, sums, products)
    y = y.view(*size, rows, -1).permute(2, 3, 0, 1)
    return (y if bias is None else y + bias[:, None, None]).contiguous(memory_format=torch.channels_last)


def _connections(shape: Pair, kernel: Pair, stride: Pair, padding: Pair, size: Pair) -> tuple[Tensor, Tensor, Tensor]:
    """For each tap that meets a real input: the tap (one-hot), the input position and the output position."""
    taps, sources, sums = torch.tensor(_list_connections(shape, kernel, stride, padding, size))
    return torch.eye(kernel[0] * kernel[1], dtype=torch.float32)[taps], sources, sums


@functools.lru_cache(maxsize=256)
def _list_connections(shape: Pair, kernel: Pair, stride: Pair, padding: Pair, size: Pair) -> list[Any]:
    found = []
    for row, column, down, across in itertools.product(*map(range, (*size, *kernel))):
        top, left = row * stride[0] + down - padding[0], column * stride[1] + across - padding[1]
        if 0 <= top < shape[0] and 0 <= left < shape[1]:
            found.append((down * kernel[1] + across, top * shape[1] + left, row * size[1] + column))
    return list(zip(*found, strict=True))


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
    flat = grad.permute(0, 2, 3, 1).reshape(-1)
    found = torch.from_numpy((flat.numpy() != 0).nonzero()[0])
    if len(found) * 8 > len(flat):
        return _dense_backward(grad, x, weight, needs_x)
    values, window, chosen = flat[found], found // filters, found % filters
    steps = x.permute(0, 2, 3, 1).reshape(-1, channels)
    starts = window + window // windows * (width - 1)
    order = chosen.argsort(stable=True)
    bags = torch.searchsorted(chosen[order], torch.arange(filters))
    starts, by_filter = starts[order], values[order]
    taps = [F.embedding_bag(starts, steps[i:], bags, mode="sum", per_sample_weights=by_filter) for i in range(width)]
    weight_grad = torch.stack(taps, 2).unsqueeze(2)
    if not needs_x:
        return x.new_empty(0), weight_grad
    bags = torch.searchsorted(window, torch.arange(rows * windows))
    x_grad = x.new_zeros(rows, length, channels)
    for tap, kernel in enumerate(weight.squeeze(2).permute(2, 0, 1).contiguous()):
        spread = F.embedding_bag(chosen, kernel, bags, mode="sum", per_sample_weights=values)
        x_grad[:, tap : tap + windows] += spread.view(rows, windows, channels)
    return x_grad.unsqueeze(1).permute(0, 3, 1, 2), weight_grad


def _backward_shapes(grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x) if needs_x else x.new_empty(0), weight.new_empty(weight.shape)


# An operator of its own, since a trace cannot follow a choice that depends on the data.
_OPERATOR = "kerastorch::sequence_convolution_backward"
torch.library.define(_OPERATOR, "(Tensor grad, Tensor x, Tensor weight, bool needs_x) -> (Tensor, Tensor)")
torch.library.impl(_OPERATOR, "cpu", _sparse_backward)
torch.library.impl(_OPERATOR, "Meta", _backward_shapes)

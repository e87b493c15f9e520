"""Convolutions and pooling. They leave the channels at dim 1, so a stack of them permutes once."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kerastorch import layers
from kerastorch.layers.padding import dilated
from kerastorch.porting.builder import Builder, compact
from kerastorch.porting.options import Options, as_tuple
from kerastorch.porting.rules.activations import activate
from kerastorch.porting.rules.registry import rule
from kerastorch.porting.signals import Signal
from kerastorch.porting.weights import Weight, kernel_axes

Pairs = list[tuple[int, int]]  # Padding before and after, for each spatial axis in order.

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def spatial(b: Builder, o: Options, x: Signal) -> tuple[Signal, int]:
    """`x` with its channels at dim 1, and the number of spatial axes that the layer's class works on."""
    rank = next(int(letter) for letter in b.layer.kind if letter.isdigit())
    if x.rank != rank + 2:
        raise ValueError(f"it needs an input of {rank + 2} axes, but gets the shape {x.keras_shape}")
    return b.channels_first(x, o.channel_axis()), rank


def pad(b: Builder, x: Signal, pairs: Pairs, **value: float) -> Signal:
    if not any(map(any, pairs)):
        return x
    sizes = [size and size + sum(pair) for size, pair in zip(x.shape[2:], pairs, strict=True)]
    return b.make((*x.shape[:2], *sizes), F.pad, x, _torch_order(pairs), **value)


@rule("Conv#D Convolution#D")
def convolution(b: Builder, o: Options, x: Signal) -> Signal:
    x, rank = spatial(b, o, x)
    filters, groups, window = o.size("filters"), o.size("groups", 1), o.sizes("kernel_size", rank)
    kernel = _kernel(b, "kernel", (*window, x.size(1) // groups, filters), flip=b.release.backend == "theano")
    return activate(b, _convolve(b, o, x, filters, groups, [kernel, *_bias(b, o, filters)]), o.get("activation"))


@rule("DepthwiseConv#D SeparableConv#D")
def depthwise(b: Builder, o: Options, x: Signal) -> Signal:
    x, rank = spatial(b, o, x)
    channels, multiplier = x.size(1), o.size("depth_multiplier", 1)
    o.choice("groups", 1)
    shape, width = (*o.sizes("kernel_size", rank), channels, multiplier), channels * multiplier
    kernel = b.weight("depthwise", shape, "weight", axes=(rank, rank + 1, *range(rank)))
    if b.layer.kind.startswith("Depthwise"):
        return activate(b, _convolve(b, o, x, width, channels, [kernel, *_bias(b, o, width)]), o.get("activation"))
    x, filters = _convolve(b, o, x, width, channels, [kernel], "depthwise"), o.size("filters")
    weights = [_kernel(b, "pointwise", (*[1] * rank, width, filters), flip=False), *_bias(b, o, filters)]
    mix = b.module(CONVOLUTIONS[rank - 1], width, filters, 1, bias=len(weights) > 1, role="pointwise", weights=weights)
    return activate(b, b.make((x.shape[0], filters, *x.shape[2:]), mix, x), o.get("activation"))


def _convolve(
    b: Builder, o: Options, x: Signal, filters: int, groups: int, weights: list[Weight], role: str = ""
) -> Signal:
    rank = x.rank - 2
    kernel, stride, dilation = (o.sizes(key, rank, 1) for key in ("kernel_size", "strides", "dilation_rate"))
    window = dilated(kernel, dilation)
    mode = o.choice("padding", "valid", "same", "causal")
    shape = (x.shape[0], filters, *output_sizes(x, window, stride, mode))
    if mode == "same" and b.release.backend == "theano":
        pairs: Pairs | None = [(size // 2, (size - 1) // 2) for size in window]
    else:
        pairs = _padding(x, window, stride, mode)
    inside = [0] * rank
    if pairs is None:
        x = b.same(layers.pad_same, x, window, stride)
    elif max(stride) == 1 and all(before == after for before, after in pairs):
        inside = [before for before, _ in pairs]
    else:  # With a stride, padding depends on the size, which a shared layer's calls may differ in.
        x = pad(b, x, pairs)
    x = _avoid_crash(b, x, kernel, stride, x.size(1))
    module = b.module(
        CONVOLUTIONS[rank - 1],
        *(x.size(1), filters, compact(kernel)),
        stride=compact(stride),
        padding=compact(inside),
        dilation=compact(dilation),
        groups=groups,
        bias=len(weights) > 1,
        role=role,
        weights=weights,
    )
    return b.make(shape, module, x)


@rule("Conv#DTranspose Convolution#DTranspose")
def transposed(b: Builder, o: Options, x: Signal) -> Signal:
    x, rank = spatial(b, o, x)
    o.choice("groups", 1)
    filters, same = o.size("filters"), o.choice("padding", "valid", "same") == "same"
    kernel, stride, dilation = (o.sizes(key, rank, 1) for key in ("kernel_size", "strides", "dilation_rate"))
    given = as_tuple(o.get("output_padding"))
    sizes, crops = [], []
    for size, width, step, gap, extra in zip(x.shape[2:], kernel, stride, dilation, given * rank, strict=False):
        window = (width - 1) * gap + 1
        last = step if same else max(window, step)  # How many outputs the last input accounts for.
        if extra is not None:
            last = (window % 2 if same else window) + int(extra)
        before = window // 2 if same and b.release.backend == "theano" else max(window - last, 0) // 2
        crops.append((before, window - last - before))
        sizes.append(size and (size - 1) * step + last)
    flip = b.release.backend == "theano" and rank == 2
    weights = [_kernel(b, "kernel", (*kernel, filters, x.size(1)), flip), *_bias(b, o, filters)]
    module = b.module(
        (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)[rank - 1],
        *(x.size(1), filters, compact(kernel)),
        stride=compact(stride),
        padding=compact([before for before, _ in crops]),
        output_padding=compact([max(before - after, 0) for before, after in crops]),
        dilation=compact(dilation),
        bias=len(weights) > 1,
        weights=weights,
    )
    y = b.make((x.shape[0], filters, *sizes), module, _avoid_crash(b, x, kernel, stride, filters))
    if any(after > before for before, after in crops):
        y = b.same(operator.getitem, y, (..., *(slice(min(before - after, 0) or None) for before, after in crops)))
    return activate(b, y, o.get("activation"))


@rule("LocallyConnected1D LocallyConnected2D")
def locally_connected(b: Builder, o: Options, x: Signal) -> Signal:
    """A convolution with a kernel of its own at each place."""
    for key, only in (("padding", "valid"), ("data_format", "channels_last"), ("implementation", 1)):
        o.choice(key, only)
    x, rank, filters = b.plain(x), x.rank - 2, o.size("filters")
    for dim, window in enumerate(zip(o.sizes("kernel_size", rank), o.sizes("strides", rank, 1), strict=True), 1):
        x = b.infer("unfold", x, dim, *window)
    places = tuple(x.size(dim) for dim in range(1, rank + 1))
    x = b.infer("flatten", b.infer("flatten", b.infer("movedim", x, rank + 1, -1), rank + 1), 1, rank)
    weights = [b.weight("kernel", (x.size(1), x.size(2), filters), "weight")]
    weights += [b.weight("bias", (*places, filters), "bias")] if o.get("use_bias", True) else []
    bias_shape = (x.size(1), filters) if len(weights) > 1 else None
    module = b.module(layers.EinsumDense, "bpk,pkf->bpf", weights[0].shape, bias_shape, weights=weights)
    y = b.make((*x.shape[:2], filters), module, x)
    return activate(b, b.infer("unflatten", y, 1, places), o.get("activation"))


@rule("MaxPooling#D AveragePooling#D MaxPool#D AvgPool#D")
def pooling(b: Builder, o: Options, x: Signal) -> Signal:
    x, rank = spatial(b, o, x)
    window = o.sizes("pool_size", rank)
    stride, mode = o.sizes("strides", rank, window), o.choice("padding", "valid", "same")
    shape = (*x.shape[:2], *output_sizes(x, window, stride, mode))
    pairs, maximum = _padding(x, window, stride, mode), b.layer.kind.startswith("Max")
    theano = mode == "same" and b.release.backend == "theano"
    if theano:
        pairs = [(size - 2, 1) if size > 2 and size % 2 else (size - 1, 0) for size in window]
    inside, uneven = [0] * rank, False
    # ceil_mode lets the last window hang over the end, which stands in for one more cell of padding there.
    if pairs and not theano and _fits_kernel(x, pairs, window, stride):
        inside, uneven = [before for before, _ in pairs], any(before != after for before, after in pairs)
    elif not maximum:
        return b.make(shape, layers.average_pool_padded, x, window, stride, pairs and _torch_order(pairs))
    else:
        x = pad(b, x, pairs, value=-math.inf) if pairs else b.same(layers.pad_same, x, window, stride, -math.inf)
    settings: dict[str, Any] = {"padding": compact(inside), "ceil_mode": uneven}
    settings |= {} if stride == window else {"stride": compact(stride)}
    settings |= {} if maximum or not any(inside) else {"count_include_pad": False}
    kinds = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d) if maximum else (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
    return b.make(shape, b.module(kinds[rank - 1], compact(window), **settings), x)


def _fits_kernel(x: Signal, pairs: Pairs, window: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether a pooling module's own `padding` and `ceil_mode` can do this padding."""
    if x.rank == 5 and any(size and size < width for size, width in zip(x.shape[2:], window, strict=True)):
        return False
    return all(before == after or step > 1 for (before, after), step in zip(pairs, stride, strict=True))


@rule("GlobalAveragePooling#D GlobalMaxPooling#D GlobalAvgPool#D GlobalMaxPool#D")
def global_pooling(b: Builder, o: Options, x: Signal) -> Signal:
    channels, keep = x.dim(o.channel_axis()), bool(o.get("keepdims"))
    dims = tuple(dim for dim in range(1, x.rank) if dim != channels)
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape) if keep or dim not in dims)
    keepdim = {"keepdim": True} if keep else {}
    if "Max" in b.layer.kind:
        return b.make(shape, "amax", x, dims, **keepdim)
    if x.mask and x.rank == 3 and b.release.since(2, 2, 3):
        return b.make(shape, layers.masked_mean, x, b.call("unsqueeze", x.mask, channels), dims[0], **keepdim)
    return b.make(shape, "mean", x, dims, **keepdim)


@rule("AdaptiveAveragePooling#D AdaptiveMaxPooling#D")
def adaptive_pooling(b: Builder, o: Options, x: Signal) -> Signal:
    x, rank = spatial(b, o, x)
    sizes = o.sizes("output_size", rank)
    maximum = (nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d)
    kinds = maximum if "Max" in b.layer.kind else (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)
    return b.make((*x.shape[:2], *sizes), b.module(kinds[rank - 1], compact(sizes)), x)


def _avoid_crash(b: Builder, x: Signal, kernel: Sequence[int], stride: Sequence[int], channels: int) -> Signal:
    """In PyTorch 2.14 on CPUs, a strided 1x1 convolution's backward corrupts memory on a few channels stored last."""
    if max(kernel) == 1 < max(stride) and channels < 16:
        return b.same("clone", x, memory_format=torch.contiguous_format)
    return x


def _kernel(b: Builder, name: str, shape: tuple[int, ...], flip: bool) -> Weight:
    """Theano convolves where the others correlate, so its kernels are mirrored."""
    weight = b.weight(name, shape, "weight", axes=kernel_axes(len(shape)))
    return replace(weight, rearrange=_mirror) if flip else weight


def _mirror(kernel: Tensor) -> Tensor:
    return torch.flip(kernel, tuple(range(kernel.ndim - 2)))


def _bias(b: Builder, o: Options, filters: int) -> list[Weight]:
    return [b.weight("bias", (filters,), "bias")] if o.get("use_bias", True) else []


def output_sizes(x: Signal, window: Sequence[int], stride: Sequence[int], mode: str) -> list[int | None]:
    return [
        size and (size - (width if mode == "valid" else 1)) // step + 1
        for size, width, step in zip(x.shape[2:], window, stride, strict=True)
    ]


def _padding(x: Signal, window: Sequence[int], stride: Sequence[int], mode: str) -> Pairs | None:
    """None if it depends on a size that is not known."""
    if mode != "same":
        return [(width - 1 if mode == "causal" else 0, 0) for width in window]
    if any(size is None and step > 1 for size, step in zip(x.shape[2:], stride, strict=True)):
        return None
    flat = layers.same_padding([size or 1 for size in x.shape[2:]], window, stride)
    return list(zip(flat[::2], flat[1::2], strict=True))[::-1]


def _torch_order(pairs: Pairs) -> tuple[int, ...]:
    return tuple(amount for pair in reversed(pairs) for amount in pair)

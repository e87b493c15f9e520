"""Layers that move values about."""

import math
import operator
from typing import Any

import torch.nn.functional as F

from kerastorch import layers
from kerastorch.porting.builder import Builder, compact
from kerastorch.porting.options import Options, as_tuple
from kerastorch.porting.rules.convolution import Pairs, pad, spatial
from kerastorch.porting.rules.images import interpolation
from kerastorch.porting.rules.registry import rule
from kerastorch.porting.signals import Signal


@rule("Flatten", floats=False)
def flatten(b: Builder, o: Options, x: Signal) -> Signal:
    x = b.plain(x)
    if o.channel_axis() == 1 and x.rank > 2:
        x = b.make((x.shape[0], *x.shape[2:], x.shape[1]), "movedim", x, 1, -1)
    return b.make((x.shape[0], _count(x)), "flatten" if x.rank > 1 else "unsqueeze", x, 1)


@rule("Reshape", floats=False)
def reshape(b: Builder, o: Options, x: Signal) -> Signal:
    x, target = b.plain(x), tuple(-1 if size is None else int(size) for size in as_tuple(o["target_shape"]))
    if -1 not in target:
        if _count(x) not in (None, math.prod(target)):
            raise ValueError(f"the shape {x.shape} cannot become {target}")
        return b.make((x.shape[0], *target), "reshape", x, -1, *target)
    rest = (count := _count(x)) and count // -math.prod(target)
    shape = (x.shape[0], *(rest if size == -1 else size for size in target))
    return b.make(
        shape, "reshape", x, b.call("size", x, 0), *(rest if size == -1 and rest else size for size in target)
    )


def _count(x: Signal) -> int | None:
    return math.prod(size or 0 for size in x.shape[1:]) or None


@rule("Permute", floats=False)
def permute(b: Builder, o: Options, x: Signal) -> Signal:
    dims = [0, *(x.dim(axis) for axis in o.sizes("dims", x.rank - 1))]
    return Signal(b.call("permute", x, *dims), tuple(x.shape[dim] for dim in dims), x.dtype)


@rule("RepeatVector", floats=False)
def repeat_vector(b: Builder, o: Options, x: Signal) -> Signal:
    rows, width = x.shape
    return b.make(
        (rows, o.size("n"), width), "expand", b.make((rows, 1, width), "unsqueeze", x, 1), -1, o.size("n"), -1
    )


@rule("ZeroPadding#D", floats=False)
def zero_padding(b: Builder, o: Options, x: Signal) -> Signal:
    x, rank = spatial(b, o, x)
    return pad(b, x, _pairs(o["padding"], rank))


@rule("Cropping#D", floats=False)
def cropping(b: Builder, o: Options, x: Signal) -> Signal:
    x, rank = spatial(b, o, x)
    pairs = _pairs(o["cropping"], rank)
    sizes = [size and size - sum(pair) for size, pair in zip(x.shape[2:], pairs, strict=True)]
    slices = (slice(before or None, -after or None) for before, after in pairs)
    return b.make((*x.shape[:2], *sizes), operator.getitem, x, (..., *slices))


def _pairs(value: Any, rank: int) -> Pairs:
    by_axis = [value] if rank == 1 and not isinstance(as_tuple(value)[0], list | tuple) else as_tuple(value) * rank
    return [(int(as_tuple(pair)[0]), int(as_tuple(pair)[-1])) for pair in by_axis[:rank]]


@rule("UpSampling#D")
def upsampling(b: Builder, o: Options, x: Signal) -> Signal:
    x, rank = spatial(b, o, x)
    factors = o.sizes("size", rank)
    shape = (*x.shape[:2], *(size and size * factor for size, factor in zip(x.shape[2:], factors, strict=True)))
    settings = interpolation(b, o, "nearest", enlarges=True)
    if settings["mode"] == "bilinear" and (b.release.multi_backend or not b.release.since(2, 2, 4)):
        return b.make(shape, layers.upsample_tf1, x, factors)
    return b.make(shape, F.interpolate, x, scale_factor=compact(factors), **settings)

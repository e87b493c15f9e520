"""Resizing, cropping and augmenting images."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from kerastorch import layers
from kerastorch.porting.builder import Builder
from kerastorch.porting.options import Options, as_tuple
from kerastorch.porting.rules.registry import rule
from kerastorch.porting.signals import Signal


def interpolation(b: Builder, o: Options, default: str, enlarges: bool = False) -> dict[str, Any]:
    """F.interpolate's settings."""
    mode, antialias = o.choice("interpolation", default, "nearest", "bilinear", "bicubic"), bool(o.get("antialias"))
    if mode == "bicubic" and not antialias and b.release.backend != "torch":
        # The other backends use the cubic curve that PyTorch uses when it antialiases, which enlarging never needs.
        if not enlarges or (b.release.since(3) and not b.release.backend):
            raise ValueError("bicubic interpolation differs between Keras's backends, and cannot be matched here")
        antialias = True
    if mode == "nearest":
        return {"mode": "nearest-exact"}
    return {"mode": mode} | ({"antialias": True} if antialias else {})


def _images(b: Builder, o: Options, x: Signal) -> Signal:
    if x.rank != 4:
        raise ValueError(f"it needs a batch of images, but gets the shape {x.keras_shape}")
    o.skip("bounding_box_format")
    return b.channels_first(x, o.channel_axis())


def _size(o: Options) -> tuple[int, int]:
    return o.size("height"), o.size("width")


def _bounds(factor: Any) -> tuple[float, float]:
    values = [float(value) for value in as_tuple(factor)]
    return (min(values), max(values)) if len(values) > 1 else (-abs(values[0]), abs(values[0]))


def _limits(o: Options) -> tuple[float, float]:
    return _bounds(o.get("value_range", (0, 255)))


@rule("Resizing")
def resizing(b: Builder, o: Options, x: Signal) -> Signal:
    x, size = _images(b, o, x), _size(o)
    o.skip("fill_mode", "fill_value")  # For pad_to_aspect_ratio, which is refused.
    enlarges = all(old and old <= new for old, new in zip(x.shape[2:], size, strict=True))
    if o.get("crop_to_aspect_ratio"):
        x = b.same(layers.crop_to_aspect, x, size)
    return b.make((*x.shape[:2], *size), F.interpolate, x, size, **interpolation(b, o, "bilinear", enlarges))


@rule("CenterCrop")
def center_crop(b: Builder, o: Options, x: Signal) -> Signal:
    x = _images(b, o, x)
    return b.make((*x.shape[:2], *_size(o)), layers.center_crop, x, _size(o))


@rule("RandomCrop")
def random_crop(b: Builder, o: Options, x: Signal) -> Signal:
    x, size = _images(b, o, x), _size(o)
    if not b.release.since(2, 7) or (b.release.since(3, 6) and not b.release.since(3, 8)):
        raise ValueError(f"what it does in inference in Keras {b.release.version} is not supported")
    resize = not b.release.since(3, 8)  # Since then it does nothing in inference.
    y = b.make((*x.shape[:2], *size), b.module(layers.RandomCrop, size, resize=resize), x)
    return y if resize or y.shape == x.shape else replace(y, shape=(*x.shape[:2], None, None))


@rule("RandomFlip")
def random_flip(b: Builder, o: Options, x: Signal) -> Signal:
    x, mode = _images(b, o, x), o.choice("mode", "horizontal_and_vertical", "horizontal", "vertical")
    dims = tuple(dim for dim, word in ((-1, "horizontal"), (-2, "vertical")) if word in mode)
    for together in [dims] if b.release.since(3) else [(dim,) for dim in dims]:
        x = b.same(b.module(layers.RandomFlip, together), x)
    return x


@rule("RandomRotation RandomZoom RandomTranslation")
def random_affine(b: Builder, o: Options, x: Signal) -> Signal:
    if b.layer.kind == "RandomRotation":
        keys = {"turn": "factor"}
    else:
        what = "zoom" if b.layer.kind == "RandomZoom" else "shift"
        keys = {f"{what}_y": "height_factor", f"{what}_x": "width_factor"}
    settings: dict[str, Any] = {name: _bounds(o[key]) for name, key in keys.items() if o.get(key) is not None}
    settings["mode"] = o.choice("interpolation", "bilinear", "nearest")
    settings["fill"] = o.choice("fill_mode", "reflect", "nearest", "wrap", "constant")
    return b.same(b.module(layers.RandomAffine, fill_value=o.number("fill_value", 0), **settings), _images(b, o, x))


@rule("RandomContrast")
def random_contrast(b: Builder, o: Options, x: Signal) -> Signal:
    factor = as_tuple(o["factor"])
    bounds = (1 - float(factor[0]), 1 + float(factor[-1]))
    return b.same(b.module(layers.RandomContrast, bounds, _limits(o)), _images(b, o, x))


@rule("RandomBrightness")
def random_brightness(b: Builder, o: Options, x: Signal) -> Signal:
    return b.same(b.module(layers.RandomBrightness, _bounds(o["factor"]), _limits(o)), _images(b, o, x))

"""Cropping, resizing and augmenting batches of channels-first images."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def crop_middle(x: Tensor, height: int, width: int) -> Tensor:
    """The middle part of that size."""
    return x.narrow(-2, (x.shape[-2] - height) // 2, height).narrow(-1, (x.shape[-1] - width) // 2, width)


def crop_to_aspect(x: Tensor, size: tuple[int, int]) -> Tensor:
    """The largest middle part that has the proportions of `size`."""
    height, width = x.shape[-2:]
    return crop_middle(
        x, max(min(height, width * size[0] // size[1]), 1), max(min(width, height * size[1] // size[0]), 1)
    )


def center_crop(x: Tensor, size: tuple[int, int]) -> Tensor:
    """The middle part. An image that is too small is enlarged."""
    if x.shape[-2] >= size[0] and x.shape[-1] >= size[1]:
        return crop_middle(x, *size)
    return F.interpolate(crop_to_aspect(x, size), size, mode="bilinear")


def upsample_tf1(x: Tensor, factors: tuple[int, int]) -> Tensor:
    """Bilinear upsampling as in TensorFlow 1, which lines up the first pixels and repeats the last."""
    height, width = x.shape[-2] * factors[0], x.shape[-1] * factors[1]
    x = F.pad(x, (0, 1, 0, 1), mode="replicate")
    return F.interpolate(x, (height + 1, width + 1), mode="bilinear", align_corners=True)[..., :-1, :-1]


def uniform_per_image(x: Tensor, bounds: tuple[float, float]) -> Tensor:
    """One random number for each image, shaped to broadcast."""
    return bounds[0] + (bounds[1] - bounds[0]) * torch.rand(x.shape[0], 1, 1, 1, device=x.device)


class RandomFlip(nn.Module):
    """In training, flips half of the images along `dims`."""

    def __init__(self, dims: tuple[int, ...]) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(uniform_per_image(x, (0, 1)) < 0.5, x.flip(self.dims), x) if self.training else x


class RandomCrop(nn.Module):
    """In training, cuts one random window from a batch. In inference, fits images to that size if `resize`."""

    def __init__(self, size: tuple[int, int], resize: bool = True) -> None:
        super().__init__()
        self.size, self.resize = size, resize

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.shape[-2] >= self.size[0] and x.shape[-1] >= self.size[1]:
            for dim, size in zip((-2, -1), self.size, strict=True):
                start = torch.randint(x.shape[dim] - size + 1, (), device=x.device)
                x = x.index_select(dim, start + torch.arange(size, device=x.device))
            return x
        if self.training or self.resize:
            return F.interpolate(crop_to_aspect(x, self.size), self.size, mode="bilinear")
        return x


class RandomAffine(nn.Module):
    """In training, turns, zooms or shifts each image by an amount drawn between two bounds.

    `turn` counts full turns anticlockwise, and shifts count image sizes. A zoom of 0.2 shows 20% more of the scene.
    Without `zoom_x`, the width follows the height. `fill` is "reflect", "nearest", "wrap" or "constant".
    """

    def __init__(
        self,
        turn: tuple[float, float] = (0.0, 0.0),
        zoom_y: tuple[float, float] = (0.0, 0.0),
        zoom_x: tuple[float, float] | None = None,
        shift_y: tuple[float, float] = (0.0, 0.0),
        shift_x: tuple[float, float] = (0.0, 0.0),
        mode: str = "bilinear",
        fill: str = "reflect",
        fill_value: float = 0.0,
    ) -> None:
        super().__init__()
        self.turn, self.zoom_y, self.zoom_x, self.shift_y, self.shift_x = turn, zoom_y, zoom_x, shift_y, shift_x
        self.mode, self.fill, self.fill_value = mode, fill, fill_value

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        height, width = x.shape[-2:]
        angle = 2 * math.pi * uniform_per_image(x, self.turn)
        zoom_y = 1 + uniform_per_image(x, self.zoom_y)
        zoom_x = zoom_y if self.zoom_x is None else 1 + uniform_per_image(x, self.zoom_x)
        # Where each output pixel is read from, measured from the middle and then from the corner.
        down = zoom_y * (torch.arange(height, device=x.device)[:, None] - (height - 1) / 2)
        across = zoom_x * (torch.arange(width, device=x.device) - (width - 1) / 2)
        rows = (
            angle.sin() * across + angle.cos() * down + (height - 1) / 2 - height * uniform_per_image(x, self.shift_y)
        )
        columns = (
            angle.cos() * across - angle.sin() * down + (width - 1) / 2 - width * uniform_per_image(x, self.shift_x)
        )
        if self.fill == "wrap":
            x, rows, columns = F.pad(x, (0, 1, 0, 1), mode="circular"), rows % height, columns % width
        grid = torch.stack([(2 * columns + 1) / x.shape[-1] - 1, (2 * rows + 1) / x.shape[-2] - 1], -1)[:, 0]
        padding = {"reflect": "reflection", "constant": "zeros"}.get(self.fill, "border")
        return F.grid_sample(x - self.fill_value, grid.to(x.dtype), self.mode, padding, False) + self.fill_value


class RandomContrast(nn.Module):
    """In training, scales each channel's distance from its mean by a factor drawn for the image, and clips."""

    def __init__(self, factor: tuple[float, float], limits: tuple[float, float]) -> None:
        super().__init__()
        self.factor, self.limits = factor, limits

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        mean = x.mean((-2, -1), keepdim=True)
        return (mean + (x - mean) * uniform_per_image(x, self.factor)).clamp(*self.limits)


class RandomBrightness(nn.Module):
    """In training, adds a random fraction of the value range to each image, and clips."""

    def __init__(self, factor: tuple[float, float], limits: tuple[float, float]) -> None:
        super().__init__()
        self.factor, self.limits = factor, limits

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return (x + uniform_per_image(x, self.factor) * (self.limits[1] - self.limits[0])).clamp(*self.limits)

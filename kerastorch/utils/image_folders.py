"""Images in a folder for each class."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from kerastorch.protocols import PathLike
from kerastorch.utils.errors import require, unknown
from kerastorch.utils.timeseries import batched

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_COLOR_MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA"}
_INTERPOLATIONS = {"bilinear": "bilinear", "bicubic": "bicubic", "nearest": "nearest-exact"}


def image_dataset_from_directory(
    directory: PathLike,
    labels: str | Sequence[int] | None = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    color_mode: str = "rgb",
    batch_size: int | None = 32,
    image_size: int | Sequence[int] = (256, 256),
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    interpolation: str = "bilinear",
    follow_links: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    data_format: str | None = None,
    verbose: bool = True,
) -> Any:
    """A DataLoader of `(images, labels)`, with `class_names` and `file_paths`. It needs the "vision" extra.

    Images are float32 from 0 to 255, channels first unless `data_format="channels_last"`. A `validation_split` with
    a `seed` chooses the same files as Keras does; `subset="both"` gives two loaders. With `batch_size=None` the
    result is the Dataset.

    >>> import os, PIL.Image
    >>> for name in ("cat", "dog"):
    ...     os.makedirs(f"pets/{name}")
    ...     PIL.Image.new("L", (9, 7)).save(f"pets/{name}/1.PNG")
    >>> pets = kt.utils.image_dataset_from_directory("pets", image_size=4)
    Found 2 files belonging to 2 classes.
    >>> pets.class_names, next(iter(pets))[0].shape
    (['cat', 'dog'], torch.Size([2, 3, 4, 4]))
    """
    require("torchvision", "vision")
    for name, value, choices in (
        ("label_mode", label_mode, ("int", "categorical", "binary", None)),
        ("color_mode", color_mode, _COLOR_MODES),
        ("interpolation", interpolation.lower(), _INTERPOLATIONS),
        ("subset", subset, ("training", "validation", "both", None)),
        ("data_format", data_format, ("channels_first", "channels_last", None)),
    ):
        if value not in choices:
            raise unknown(name, value, choices)
    size = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)
    if len(size) != 2:
        raise ValueError(f"image_size should be (height, width), not {image_size!r}.")
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ValueError("Pass crop_to_aspect_ratio or pad_to_aspect_ratio, not both.")
    _check_split(validation_split, subset, shuffle and seed is None)

    paths, indices, names = _index(
        os.fspath(directory), None if label_mode is None else labels, class_names, follow_links
    )
    if label_mode == "binary" and names is not None and len(names) != 2:
        raise ValueError(f'label_mode="binary" needs exactly 2 classes, but there are {len(names)}: {names[:10]}.')
    if verbose:
        print(f"Found {len(paths)} files{'' if names is None else f' belonging to {len(names)} classes'}.")
    order = np.arange(len(paths))
    if shuffle and validation_split:
        np.random.RandomState(seed).shuffle(order)
    cut = len(paths) - int((validation_split or 0) * len(paths))
    fit = "crop" if crop_to_aspect_ratio else "pad" if pad_to_aspect_ratio else "stretch"
    resizing = _INTERPOLATIONS[interpolation.lower()]
    images = _Images(paths, indices, names, label_mode, _COLOR_MODES[color_mode], size, fit, resizing, data_format)

    def load(name: str, shuffled: bool) -> Any:
        chosen = order[:cut] if name == "training" else order[cut:]
        if not len(chosen):
            raise ValueError(f"validation_split={validation_split} of {len(paths)} files leaves no {name} images.")
        part = replace(images, file_paths=[paths[i] for i in chosen], labels=[indices[i] for i in chosen])
        loader = batched(part, batch_size, shuffled, seed)
        loader.class_names, loader.file_paths = names, part.file_paths
        return loader

    return (
        [load("training", shuffle), load("validation", False)]
        if subset == "both"
        else load(subset or "training", shuffle)
    )


def _check_split(fraction: float | None, subset: str | None, is_unseeded: bool) -> None:
    if bool(fraction) != bool(subset):
        raise ValueError("validation_split and subset go together: pass both or neither.")
    if fraction and not 0 < fraction < 1:
        raise ValueError(f"validation_split should be between 0 and 1, not {fraction!r}.")
    if fraction and is_unseeded:
        raise ValueError("A shuffled validation_split needs a seed, or the two subsets would overlap.")


def _index(
    directory: str, labels: Any, class_names: Sequence[str] | None, follow_links: bool
) -> tuple[list[str], list[int], list[str] | None]:
    """The image files, the label of each, and the classes' names."""
    folders = sorted(entry.name for entry in os.scandir(directory) if entry.is_dir() and _is_visible(entry.name))
    names: list[str] | None
    if isinstance(labels, str) and labels == "inferred":
        names = list(folders if class_names is None else class_names)
        for name in names:
            if name not in folders:
                raise unknown("class folder", name, folders)
        found = [_images_under(os.path.join(directory, name), follow_links) for name in names]
        paths = [path for files in found for path in files]
        indices = [index for index, files in enumerate(found) for _ in files]
    else:
        if isinstance(labels, str) or class_names is not None:
            raise ValueError('labels should be "inferred", a list or None, and class_names goes only with "inferred".')
        paths = _images_under(directory, follow_links)
        indices = [0] * len(paths) if labels is None else list(labels)
        names = None if labels is None else [str(label) for label in sorted(set(indices))]
    if not paths:
        raise ValueError(
            f"There are no images ({', '.join(_SUFFIXES)}) in {directory!r}, which should have a folder for each "
            "class. If it holds the images themselves, pass labels=None or a list."
        )
    if len(indices) != len(paths):
        raise ValueError(f"There are {len(indices)} labels for the {len(paths)} images in {directory!r}.")
    return paths, indices, names


def _is_visible(name: str) -> bool:
    """False for what other programs leave behind: `.ipynb_checkpoints`, `._cat.jpg`, `__MACOSX`."""
    return not name.startswith(".") and name != "__MACOSX"


def _images_under(folder: str, follow_links: bool) -> list[str]:
    found = []
    for root, folders, files in os.walk(folder, followlinks=follow_links):
        folders[:] = filter(_is_visible, folders)
        found += [(root, name) for name in files if _is_visible(name) and name.lower().endswith(_SUFFIXES)]
    return [os.path.join(root, name) for root, name in sorted(found)]


@dataclass(repr=False, eq=False)
class _Images(Dataset[Any]):
    file_paths: list[str]
    labels: list[int]
    class_names: list[str] | None
    label_mode: str | None
    mode: str
    size: tuple[int, ...]
    fit: str
    interpolation: str
    data_format: str | None

    def __len__(self) -> int:
        return len(self.file_paths)

    def __getitem__(self, index: int) -> Any:
        image = self._resize(self._read(self.file_paths[index]))
        if self.data_format == "channels_last":
            image = image.permute(1, 2, 0).contiguous()
        if self.class_names is None:
            return image
        label = torch.tensor(self.labels[index])
        if self.label_mode == "categorical":
            return image, torch.nn.functional.one_hot(label, len(self.class_names)).float()
        return image, label.float()[None] if self.label_mode == "binary" else label

    def _read(self, path: str) -> torch.Tensor:
        from PIL import Image
        from torchvision.transforms.functional import pil_to_tensor

        try:
            with Image.open(path) as opened:
                image: Image.Image = opened
                if image.mode.startswith("I;16"):  # Converting would clip these at 255.
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                elif "transparency" in image.info:
                    image = image.convert("RGBA")
                return pil_to_tensor(image.convert(self.mode)).float()
        except OSError as error:
            raise ValueError(f"Cannot read the image {path!r}: {error}. Repair or remove the file.") from error

    def _resize(self, image: torch.Tensor) -> torch.Tensor:
        from torchvision.transforms import InterpolationMode, functional

        if self.fit != "stretch":  # A crop that is larger than the image pads it with zeros.
            scales = [have / want for have, want in zip(image.shape[1:], self.size, strict=True)]
            scale = min(scales) if self.fit == "crop" else max(scales)
            image = functional.center_crop(image, [max(1, round(side * scale)) for side in self.size])
        return functional.resize(image, list(self.size), InterpolationMode(self.interpolation), antialias=False)

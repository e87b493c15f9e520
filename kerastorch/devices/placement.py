"""Choosing devices, and moving batches to them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

DeviceLike: TypeAlias = str | int | torch.device
Path: TypeAlias = tuple[Any, ...]


def available_devices() -> list[str]:
    """The devices of this machine, fastest kind first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    return [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def resolve_devices(requested: DeviceLike | Sequence[DeviceLike], module: nn.Module) -> list[torch.device]:
    """The devices that `Model(device=...)` names. "auto" leaves a module on the accelerator where it already is."""
    if isinstance(requested, str) and requested == "auto":
        current = next((p.device for p in module.parameters() if p.device.type not in ("cpu", "meta")), None)
        return [current or _existing(available_devices()[0].partition(":")[0])]
    names = [requested] if isinstance(requested, str | int | torch.device) else list(requested)
    if not names:
        raise ValueError(f"device is an empty list. Available devices: {', '.join(available_devices())}.")
    return [_existing(name) for name in names]


def _existing(requested: DeviceLike) -> torch.device:
    name = f"cuda:{requested}" if isinstance(requested, int) else str(requested)
    name = {"cpu:0": "cpu", "mps:0": "mps"}.get(name, name)
    if name == "cuda" and torch.cuda.is_available():
        name = f"cuda:{torch.cuda.current_device()}"
    if name not in available_devices():
        raise ValueError(f"There is no device {requested!r} here. Available devices: {', '.join(available_devices())}.")
    return torch.device("mps:0" if name == "mps" else name)


def map_tensors(
    function: Callable[[Tensor, Path], Any], value: Any, device: torch.device | None = None, path: Path = ()
) -> Any:
    """Apply `function` to each tensor in a batch. Given a device, other things with a `.to()` are moved to it."""
    if isinstance(value, Tensor):
        return function(value, path)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return function(torch.tensor(np.ascontiguousarray(value)).reshape(value.shape), path)
    if hasattr(value, "to"):
        return value if device is None else value.to(device)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item, device, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item, device, (*path, index)) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class Placement:
    """Moves `(x, y, weight)` to the device, in the dtypes that the module and the losses need."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.device = device
        dtypes = {p.dtype for p in module.parameters() if p.is_floating_point()} or {torch.get_default_dtype()}
        # A half-precision module often keeps its normalisation layers in float32; its inputs are still half.
        self.float_dtype = min(dtypes, key=lambda dtype: (dtype.itemsize, str(dtype)))
        self.target_dtype = torch.promote_types(self.float_dtype, torch.float32)
        self.integer_casts: dict[Path, torch.dtype] = {}
        self._witness = [(p, p.dtype, p.device) for p in itertools.islice(module.parameters(), 1)]

    def still_fits(self) -> bool:
        """Whether the module has been neither moved nor cast since."""
        return all(p.dtype is dtype and p.device == device for p, dtype, device in self._witness)

    def __call__(self, x: Any, y: Any, weight: Any) -> tuple[Any, Any, Any]:
        return (
            map_tensors(self._input, x, self.device),
            None if y is None else map_tensors(self._target, y, self.device),
            None if weight is None else map_tensors(self._weight, weight, self.device),
        )

    def _input(self, tensor: Tensor, path: Path) -> Tensor:
        dtype = tensor.dtype
        return self._move(tensor, self.float_dtype if dtype.is_floating_point else self.integer_casts.get(path, dtype))

    def _target(self, tensor: Tensor, path: Path) -> Tensor:
        dtype = tensor.dtype
        if dtype.is_floating_point:
            return self._move(tensor, self.target_dtype)
        return self._move(tensor, dtype if dtype is torch.bool or dtype.is_complex else torch.int64)

    def _weight(self, tensor: Tensor, path: Path) -> Tensor:
        return self._move(tensor, self.target_dtype)

    def _move(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.dtype is dtype and tensor.device == self.device:
            return tensor
        if self.device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
            tensor = _upload(tensor, self.device)
        return tensor.to(self.device, dtype)


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory on a stream of its own. The host runs ahead, so this overlaps the previous step."""
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        moved = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)
    return moved


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

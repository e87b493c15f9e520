"""State as JSON plus a list of tensors, and back. Every JSON object in the result is a tag with one key."""

import collections
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

MAX_DEPTH = 100

_DTYPE_NAMES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex32
    complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu""".split()  # noqa: SIM905
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _DTYPE_NAMES}


def dtype_name(dtype: torch.dtype) -> str:
    """The tag of `dtype` in a file."""
    return str(dtype).removeprefix("torch.")


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors: those that are the same view of the same memory."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj())


class Encoder:
    """Turns state into JSON values, and collects its tensors, each once, with the place where it first appeared."""

    def __init__(self) -> None:
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self._indices: dict[Hashable, int] = {}

    def encode(self, value: Any, place: tuple[Any, ...] = ()) -> Any:
        if len(place) > MAX_DEPTH:
            raise ValueError(f"Cannot save {_name(place[:5])}: it is nested past the limit of {MAX_DEPTH} levels.")
        if type(value) is int or (type(value) is float and math.isfinite(value)):  # The commonest, so it goes first.
            return value
        match value:
            case torch.Tensor(layout=torch.sparse_coo):
                value = value.coalesce()
                return {"sparse": self._items([value.indices(), value.values(), list(value.shape)], place)}
            case torch.Tensor():
                return {"tensor": self._index(value, place)}
            case np.ndarray() | np.generic() if value.dtype.kind in "biufc":
                array = np.array(value, dtype=value.dtype.newbyteorder("=").str, order="C")
                kind = "array" if isinstance(value, np.ndarray) else "number"
                return {kind: self._index(torch.from_numpy(array), place)}
            case np.ndarray() if value.dtype.kind in "UO":
                return {"objects": [list(value.shape), self._items(value.ravel().tolist(), place)]}
            case float() if not math.isfinite(value):
                return {"float": repr(value)}
            case None | bool() | int() | float() | str():
                return value
            case Mapping() if all(isinstance(key, str) for key in value):
                return {"dict": {key: self.encode(item, (*place, key)) for key, item in value.items()}}
            case Mapping():
                return {"pairs": [[self.encode(k, (*place, k)), self.encode(v, (*place, k))] for k, v in value.items()]}
            case list():
                return self._items(value, place)
            case tuple():
                return {"tuple": self._items(value, place)}
            case set() | frozenset():
                return {"set": self._items(value, place)}
            case collections.deque():
                return {"deque": [self._items(value, place), value.maxlen]}
            case bytes():
                return {"bytes": value.hex()}
            case torch.dtype() if dtype_name(value) in DTYPES:
                return {"dtype": dtype_name(value)}
        raise TypeError(
            f"Cannot save {_name(place)}, a {type(value).__name__}: nothing is pickled. "
            "State may hold tensors, arrays, numbers, strings, None, and dicts, lists and tuples of these."
        )

    def _items(self, items: Any, place: tuple[Any, ...]) -> list[Any]:
        return [self.encode(item, (*place, index)) for index, item in enumerate(items)]

    def _index(self, tensor: torch.Tensor, place: tuple[Any, ...]) -> int:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"Cannot save {_name(place)}: it has no values yet. Call the model on a batch first.")
        if dtype_name(tensor.dtype) not in DTYPES or tensor.layout != torch.strided:
            raise TypeError(f"Cannot save {_name(place)}: the format has no {tensor.dtype}, {tensor.layout} tensors.")
        index = self._indices.setdefault(identity(tensor), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append((_name(place), tensor))
        return index


def decode(value: Any, tensors: Sequence[torch.Tensor], depth: int = 0) -> Any:
    """Undo `Encoder.encode`. Tied tensors come back as one object."""

    def inner(item: Any) -> Any:
        return decode(item, tensors, depth + 1)

    if depth > MAX_DEPTH:
        raise ValueError(f"its state is nested past the limit of {MAX_DEPTH} levels.")
    if isinstance(value, list):
        return [inner(item) for item in value]
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("tensor", int(index))]:
            return tensors[index]
        case [("dict", dict(items))]:
            return {key: inner(item) for key, item in items.items()}
        case [("pairs", list(pairs))]:
            return {inner(key): inner(item) for key, item in pairs}
        case [("tuple", list(items))]:
            return tuple(map(inner, items))
        case [("set", list(items))]:
            return set(map(inner, items))
        case [("deque", [list(items), length])]:
            return collections.deque(map(inner, items), length)
        case [("array", int(index))]:
            return tensors[index].numpy()
        case [("number", int(index))]:
            return tensors[index].numpy()[()]
        case [("objects", [list(shape), list(items)])]:
            return np.fromiter(map(inner, items), dtype=object).reshape(shape)
        case [("sparse", [indices, values, list(shape)])]:
            return torch.sparse_coo_tensor(inner(indices), inner(values), shape, check_invariants=True)
        case [("float", str(text))]:
            return float(text)
        case [("bytes", str(text))]:
            return bytes.fromhex(text)
        case [("dtype", str(name))]:
            return DTYPES[name]
    raise ValueError(f"its manifest has an entry of an unknown kind, {str(list(value))[:80]}.")


def _name(place: tuple[Any, ...]) -> str:
    return "/".join(map(str, place))

"""Weights in other people's formats: safetensors, and PyTorch's own files."""

import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from kerastorch.protocols import PathLike, State
from kerastorch.saving.atomic import atomic_write
from kerastorch.saving.encoding import identity
from kerastorch.saving.file_format import raw_bytes
from kerastorch.saving.hdf5_check import byte_budget

_CHECKSUMS = "kerastorch.crc32"


def write_safetensors(path: PathLike, weights: Mapping[str, Any], overwrite: bool = True) -> None:
    """Write a file that any safetensors reader opens: tied tensors are repeated, and checksums go in its metadata."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors, storages = {}, set()
    for name, value in weights.items():
        if torch.nn.parameter.is_lazy(value):
            raise ValueError(f"Cannot save {name}: it has no values yet. Call the model on a batch first.")
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise TypeError(f"Cannot save {name} as safetensors, which holds only dense tensors. Use the suffix .h5.")
        tensor = value.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(tensors[name].untyped_storage().data_ptr())
    checksums = json.dumps({name: _checksum(tensor) for name, tensor in tensors.items()})
    with atomic_write(path, overwrite) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            save_file(tensors, temporary, metadata={"format": "pt", _CHECKSUMS: checksums})
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        temporary.chmod(mode)  # safetensors makes its files private, whatever the umask.


def is_safetensors(path: PathLike) -> bool:
    """Whether the file starts with the length of a JSON header, and then the header."""
    with open(path, "rb") as file:
        head = file.read(9)
    return head[8:] == b"{" and int.from_bytes(head[:8], "little") < 1 << 32


def read_safetensors(path: PathLike) -> State:
    """The file's tensors, compared with our checksums if it has them."""
    from safetensors import safe_open

    with safe_open(os.fspath(path), framework="pt") as file:
        names, metadata = file.keys(), file.metadata() or {}
        weights = {name: file.get_tensor(name) for name in names}
    if _CHECKSUMS in metadata:
        checksums = json.loads(metadata[_CHECKSUMS])
        for name, tensor in weights.items():
            if checksums.get(name) != _checksum(tensor):
                raise ValueError(f"it is damaged: the tensor {name!r} does not match its checksum.")
    return weights


def read_torch_file(path: PathLike) -> State:
    """A plain state dict, through PyTorch's restricted unpickler."""
    with open(path, "rb") as file:
        if file.read(2) == b"PK":
            _check_archive(path)
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "it is damaged, or holds pickled objects, which are never run. Write it with "
            "torch.save(module.state_dict(), path)."
        ) from error
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise ValueError(f"it holds a {type(weights).__name__}, not a state dict.")
    if nested := [key for key, value in weights.items() if isinstance(value, Mapping) and "_extra_state" not in key]:
        raise ValueError(
            f"it is not a plain state dict: it has dicts under {nested[:5]}. Use "
            "model.module.load_state_dict(torch.load(path, weights_only=True)[key])."
        )
    distinct = {identity(value): value for value in weights.values() if isinstance(value, torch.Tensor)}
    if sum(t.numel() * t.element_size() for t in distinct.values()) > byte_budget(os.path.getsize(path)):
        raise ValueError("its tensors are past the size limit for a file of its size.")
    return dict(weights)


def _check_archive(path: PathLike) -> None:
    """torch.load reads neither the sizes nor the checksums that its ZIP files carry."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > byte_budget(os.path.getsize(path)):
            raise ValueError("it expands past the size limit for a file of its size.")
        for member in archive.infolist():
            if member.external_attr & 0x10:  # PyTorch takes it for a folder, and returns uninitialised memory.
                raise ValueError(f"it is damaged: {member.filename!r} is marked as a folder.")
            if member.CRC:  # torch.save can be told to leave them out.
                with archive.open(member) as stream:
                    while stream.read(1 << 22):
                        pass


def _checksum(tensor: torch.Tensor) -> int:
    description = f"{tensor.dtype}{list(tensor.shape)}".encode()
    return zlib.crc32(raw_bytes(tensor).data, zlib.crc32(description))

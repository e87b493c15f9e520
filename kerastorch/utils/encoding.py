"""Labels and sequences as arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kerastorch.utils.checks import optional_number
from kerastorch.utils.errors import unknown


def to_categorical(x: Any, num_classes: int | None = None) -> Any:
    """Class indices as one-hot rows: an array, or a tensor if `x` is one. A last axis of size one is dropped.

    >>> kt.utils.to_categorical([0, 2], num_classes=3)
    array([[1., 0., 0.],
           [0., 0., 1.]])
    """
    if isinstance(x, torch.Tensor):
        return torch.from_numpy(to_categorical(x.detach().cpu().numpy(), num_classes)).float().to(x.device)
    given = np.asarray(x)
    labels = given.astype(np.int64)
    if given.dtype.kind == "f" and not np.array_equal(labels, given):
        raise ValueError(f"to_categorical needs whole numbers, but got {given[labels != given].flat[0]}.")
    if labels.ndim > 1 and labels.shape[-1] == 1:
        labels = labels[..., 0]
    lowest, highest = labels.min(initial=0), labels.max(initial=-1)
    classes = optional_number("num_classes", num_classes or None) or highest + 1
    if lowest < 0 or highest >= classes:
        raise ValueError(f"The labels run from {labels.min()} to {highest}, but should be 0 to {classes - 1}.")
    one_hot = np.zeros((*labels.shape, classes))
    np.put_along_axis(one_hot, labels[..., None], 1.0, axis=-1)
    return one_hot


def pad_sequences(
    sequences: Sequence[Any],
    maxlen: int | None = None,
    dtype: Any = "int32",
    padding: str = "pre",
    truncating: str = "pre",
    value: Any = 0.0,
) -> np.ndarray:
    """Sequences cut or padded to one length, at their start ("pre") or their end ("post").

    >>> kt.utils.pad_sequences([[1], [2, 3, 4]], maxlen=2).tolist()
    [[0, 1], [3, 4]]
    """
    for name, side in (("padding", padding), ("truncating", truncating)):
        if side not in ("pre", "post"):
            raise unknown(name, side, ("pre", "post"))
    if not hasattr(sequences, "__len__") or not all(hasattr(sequence, "__len__") for sequence in sequences):
        raise ValueError("sequences should be a list of sequences, such as [[1, 2], [3]].")
    if isinstance(value, str) and np.dtype(dtype).kind not in "OSU":
        raise ValueError(f"value={value!r} is a string, which dtype {dtype} cannot hold. Pass dtype=object.")
    width = max(map(len, sequences), default=0) if maxlen is None else optional_number("maxlen", maxlen, 0) or 0
    item_shape = next((np.shape(sequence)[1:] for sequence in sequences if len(sequence)), ())
    is_text = np.dtype(dtype).kind in "SU"  # Built from objects, since a bare `str` dtype holds one character.
    padded = np.full((len(sequences), width, *item_shape), value, dtype=object if is_text else dtype)
    for index, sequence in enumerate(sequences):
        length = min(len(sequence), width)
        if not length:
            continue
        kept = np.asarray(sequence[-length:] if truncating == "pre" else sequence[:length], dtype=padded.dtype)
        if kept.shape[1:] != item_shape:
            raise ValueError(f"The items of sequence {index} have shape {kept.shape[1:]}, and others {item_shape}.")
        padded[index, slice(-length, None) if padding == "pre" else slice(length)] = kept
    return padded.astype(dtype, copy=False)

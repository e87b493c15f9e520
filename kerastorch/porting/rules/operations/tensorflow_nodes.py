"""The graph nodes that tf.keras stored for plain operations until TensorFlow 2.3."""

import base64
from collections.abc import Mapping
from typing import Any

# Attributes that only repeat the inputs' types and number.
_TYPING = {"T", "N", "SrcT", "Tidx", "Tshape", "Tperm", "Tdim", "Tmultiples", "Tpaddings", "Tlen", "Index", "num_split"}
_TYPING |= {"Tindices", "Tparams", "Taxis", "incompatible_shape_error", "out_type", "output_type", "num"}
_NAMES = {"DstT": "dtype", "squeeze_dims": "axis", "adj_x": "transpose_a", "adj_y": "transpose_b"}


def read_node(
    node: Mapping[str, Any], constants: Mapping[str, Any], tensors: list[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A node's arguments, as the Python function of the same name takes them."""
    given = iter(tensors)
    args = [constants[str(n)] if str(n) in constants else next(given) for n in range(len(tensors) + len(constants))]
    attributes = {key: _attribute(value) for key, value in node.get("attr", {}).items() if key not in _TYPING}
    match node["op"]:
        case "ConcatV2":
            args = [args[:-1], args[-1]]
        case "Pack":
            args = [args]
        case "Split":
            args = [args[1], int(node["attr"]["num_split"]["i"]), args[0]]
        case "StridedSlice":
            return (args[0], _slices(*args[1:], **attributes)), {}
    kwargs = {_NAMES.get(key, key): value for key, value in attributes.items() if not key.startswith("_")}
    return tuple(args), {key: value for key, value in kwargs.items() if value or key != "Truncate"}


def _attribute(value: Mapping[str, Any]) -> Any:
    ((kind, item),) = value.items()
    if kind == "list":
        return [int(number) for number in item.get("i", [])]
    return int(item) if kind == "i" else base64.b64decode(item).decode() if kind == "s" else item


def _slices(begin: Any, end: Any, strides: Any, **masks: int) -> tuple[Any, ...]:
    items: list[Any] = []
    for number, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        flags = {name.removesuffix("_mask") for name, bits in masks.items() if bits >> number & 1}
        if "ellipsis" in flags or "new_axis" in flags:
            items.append(... if "ellipsis" in flags else None)
        elif "shrink_axis" in flags:
            items.append(start)
        else:
            items.append(slice(None if "begin" in flags else start, None if "end" in flags else stop, step))
    return tuple(items)

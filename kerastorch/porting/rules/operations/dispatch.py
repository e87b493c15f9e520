"""Finds an operation's entry, and gives its arguments the names that the entry has for them.

The three spellings of an operation (`Mean`, `math.reduce_mean`, a graph's `Mean` node) share one entry here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kerastorch.porting.architecture import Layer, flatten
from kerastorch.porting.builder import Builder
from kerastorch.porting.options import Options, as_tuple, unsupported
from kerastorch.porting.rules.operations.tensorflow_nodes import read_node
from kerastorch.porting.rules.registry import RULES, Rule
from kerastorch.porting.signals import Signal

_WRAPPERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer", "InstanceMethod", "InstanceProperty")
# What TensorFlow and Keras call the arguments that have one name here. Leading arguments pass by position.
_ARGUMENTS = {
    **dict.fromkeys(("x1", "a", "input", "input_tensor", "tensor", "features", "logits", "t", "value"), "x"),
    **dict.fromkeys(("values", "xs", "params", "images"), "x"),
    **dict.fromkeys(("x2", "b"), "y"),
    **{"keep_dims": "keepdims", "newshape": "shape", "perm": "axes", "multiples": "repeats", "slice_spec": "key"},
    **{"clip_value_min": "x_min", "clip_value_max": "x_max", "paddings": "pad_width", "alpha": "negative_slope"},
}
OPERATIONS: dict[str, Callable[..., Any]] = {}


class Sizes(tuple):
    """What tf.shape returns: numbers, and Signals for the sizes that are not known."""


def is_operation(layer: Layer) -> bool:
    parts = layer.package.split(".")
    own = layer.from_keras and "layers" not in parts and ("ops" in parts or "activations" in parts)
    # In an .h5 file a few of Keras 3's layers, such as SpatialDropout1D, lack the settings that mark a layer.
    return (own and (layer.kind not in RULES or _key(layer.kind) in OPERATIONS)) or layer.kind in _WRAPPERS


def name_of(layer: Layer) -> str:
    values = layer.options.values
    node = values.get("node_def") or {}
    return str(
        node.get("op") or values.get("function") or values.get("method") or values.get("attr_name") or layer.kind
    )


def _key(name: str) -> str:
    return name.rpartition(".")[2].lower().replace("_", "").removeprefix("reduce").removesuffix("v2")


def find(layer: Layer) -> Rule | None:
    return Rule(_write, floats=False) if _key(name_of(layer)) in OPERATIONS else None


def _write(b: Builder, o: Options, /, *args: Any, **kwargs: Any) -> Any:
    o.skip(*o.values)  # Each is passed on, and an operation refuses those that it does not know.
    if b.layer.kind == "TensorFlowOpLayer":
        args, kwargs = read_node(o["node_def"], o.get("constants", {}), flatten(args))
    elif b.layer.kind not in _WRAPPERS:
        own_dtype = _key(b.layer.kind) in ("cast", "zeroslike", "oneslike", "onehot", "converttotensor")
        kwargs = {key: value for key, value in o.values.items() if key != "dtype" or own_dtype} | kwargs
        if kwargs.get("axis", 0) is None and b.layer.kind in ("Softmax", "LogSoftmax", "Concatenate"):
            raise unsupported("axis", None)
    kwargs = {_ARGUMENTS.get(key, key): value for key, value in kwargs.items() if value is not None and key != "name"}
    return OPERATIONS[_key(name_of(b.layer))](b, *args, **kwargs)


def operation(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATIONS.update(dict.fromkeys(map(_key, names.split()), function))
        return function

    return register


def as_signal(b: Builder, x: Any) -> Signal:
    if not isinstance(x, Signal):
        return b.constant(x)
    return b.infer(torch.tensor, x) if x.sizes else x


def integers(value: Any) -> tuple[Any, ...]:
    items = as_tuple(value.tolist() if isinstance(value, np.ndarray) else value)
    return tuple(item if isinstance(item, Signal) else -1 if item is None else int(item) for item in items)

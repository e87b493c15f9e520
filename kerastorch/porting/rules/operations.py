"""Plain operations in a graph: keras.ops, and the TensorFlow functions that tf.keras wrapped in layers.

The three spellings of an operation (`Mean`, `math.reduce_mean`, a graph's `Mean` node) share one entry here.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from kerastorch import layers
from kerastorch.porting.architecture import Layer, flatten
from kerastorch.porting.builder import Builder
from kerastorch.porting.options import Options, as_tuple, unsupported
from kerastorch.porting.rules import activations, images, merging
from kerastorch.porting.rules.registry import Rule
from kerastorch.porting.rules.tensorflow_nodes import read_node
from kerastorch.porting.signals import Signal, read_dtype

MAX_PIECES = 4096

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
    return own or layer.kind in _WRAPPERS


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


def _tensor(b: Builder, x: Any) -> Signal:
    if not isinstance(x, Signal):
        return b.constant(x)
    return b.infer(torch.tensor, x) if x.sizes else x


def _integers(value: Any) -> tuple[Any, ...]:
    items = as_tuple(value.tolist() if isinstance(value, np.ndarray) else value)
    return tuple(item if isinstance(item, Signal) else -1 if item is None else int(item) for item in items)


# Element-wise operations


def _unary(function: Any, b: Builder, x: Any) -> Signal:
    x = _tensor(b, x)
    exact = function in (operator.neg, torch.abs, torch.square, torch.sign, torch.logical_not, "detach")
    return b.same(function, x if exact else b.cast(x, b.dtype))


def _binary(function: Any, dtype: Any, b: Builder, x: Any, y: Any) -> Any:
    x, y = (item.item() if isinstance(item, np.ndarray) and not item.ndim else item for item in (x, y))
    if all(isinstance(item, int | float) for item in (x, y)) and function in _ON_NUMBERS:
        return function(x, y)
    if function.__module__ != "_operator" or not any(isinstance(item, Signal) for item in (x, y)):
        x, y = _tensor(b, x), _tensor(b, y)
    return b.combine(function, x, y, dtype=b.dtype if function is operator.truediv else dtype)


_ON_NUMBERS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod)
_POWERS = ("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "rsqrt", "square", "reciprocal")
_OTHER_FUNCTIONS = ("sign", "floor", "ceil", "sin", "cos", "tan", "sinh", "cosh", "erf", "logical_not")
_UNARY: dict[str, Any] = {
    **activations.ELEMENTWISE,
    **{name: getattr(torch, name) for name in _POWERS + _OTHER_FUNCTIONS},
    **{"abs absolute": torch.abs, "neg negative": operator.neg, "stop_gradient": "detach", "atan arctan": torch.atan},
}
_ARITHMETIC = {
    "add": operator.add,
    "sub subtract": operator.sub,
    "mul multiply": operator.mul,
    "div divide truediv true_divide real_div": operator.truediv,
    "floordiv floor_divide": operator.floordiv,
    "mod floormod": operator.mod,
    "pow power": operator.pow,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
}
_COMPARISONS = {
    "equal eq": operator.eq,
    "not_equal ne": operator.ne,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
    "logical_and": torch.logical_and,
    "logical_or": torch.logical_or,
}
for _names, _function in _UNARY.items():
    operation(_names)(partial(_unary, _function))
for _table, _dtype in ((_ARITHMETIC, None), (_COMPARISONS, torch.bool)):
    for _names, _function in _table.items():
        operation(_names)(partial(_binary, _function, _dtype))


@operation("relu")
def relu(b: Builder, x: Signal, negative_slope: float = 0.0, max_value: Any = None, threshold: float = 0.0) -> Signal:
    return activations.relu_of(b, x, negative_slope, max_value, threshold)


@operation("leaky_relu")
def leaky_relu(b: Builder, x: Signal, negative_slope: float = 0.2) -> Signal:
    return activations.relu_of(b, x, negative_slope)


@operation("elu")
def elu(b: Builder, x: Signal, negative_slope: float = 1.0) -> Signal:
    return b.same(F.elu, x, float(negative_slope))


@operation("gelu")
def gelu(b: Builder, x: Signal, approximate: bool = False) -> Signal:
    return b.same(F.gelu, x, approximate="tanh" if approximate else "none")


@operation("bias_add")
def bias_add(b: Builder, x: Signal, bias: Any, data_format: str = "NHWC") -> Signal:
    if not data_format.endswith("C"):
        raise unsupported("data_format", data_format)
    return b.combine(operator.add, x, bias)


@operation("round")
def round_to(b: Builder, x: Signal, decimals: int = 0) -> Signal:
    return b.same(torch.round, x, decimals=int(decimals))


@operation("squared_difference")
def squared_difference(b: Builder, x: Any, y: Any) -> Signal:
    return b.same(torch.square, b.combine(operator.sub, x, y))


@operation("clip clip_by_value")
def clip(b: Builder, x: Signal, x_min: Any, x_max: Any) -> Signal:
    if isinstance(x_min, int | float) and isinstance(x_max, int | float):
        return b.same("clamp", x, x_min, x_max)
    return b.combine(torch.clamp, x, _tensor(b, x_min), _tensor(b, x_max))


@operation("where select")
def where(b: Builder, condition: Any, x: Any, y: Any) -> Signal:
    return b.combine(torch.where, b.as_mask(condition), x, y)


@operation("cast convert_to_tensor identity copy")
def cast(b: Builder, x: Any, dtype: Any = None, sparse: bool = False) -> Any:
    if dtype is None or isinstance(x, Sizes):
        return x
    target = b.dtype if read_dtype(dtype).is_floating_point else read_dtype(dtype)
    if isinstance(x, Signal) and x.sizes:
        return b.combine(operator.mul, x, 1.0) if target.is_floating_point else b.infer(int, x)
    if isinstance(x, int | float):
        return float(x) if target.is_floating_point else int(x)
    return b.cast(_tensor(b, x), target)


@operation("zeros_like ones_like")
def filled_like(b: Builder, x: Signal, dtype: Any = None) -> Signal:
    return cast(b, b.same(torch.zeros_like if "zeros" in name_of(b.layer).lower() else torch.ones_like, x), dtype)


# Operations along axes


def _reduce(method: str, extra: dict[str, Any], b: Builder, x: Signal, axis: Any = None, keepdims: bool = False) -> Any:
    dims = tuple(range(x.rank)) if axis is None else _integers(axis)
    x = b.cast(x, b.dtype) if method in ("mean", "std", "var") else x
    if method == "prod":
        for dim in sorted((range(x.rank)[dim] for dim in dims), reverse=True):
            x = b.infer(method, x, dim, keepdim=bool(keepdims))
        return x
    return b.infer(method, x, dims, **extra, **({"keepdim": True} if keepdims else {}))


for _names in ("sum", "mean", "prod", "any", "all", "logsumexp", "amax max", "amin min", "std", "var variance"):
    _method = _names.split()[0]
    operation(_names)(partial(_reduce, _method, {"correction": 0} if _method in ("std", "var") else {}))


@operation("argmax argmin")
def arg_extreme(b: Builder, x: Signal, axis: Any = None, keepdims: bool = False, output_type: Any = None) -> Signal:
    axis = 0 if axis is None and not b.release.since(3) else axis
    return b.infer("argmax" if "max" in name_of(b.layer).lower() else "argmin", x, axis, keepdim=bool(keepdims))


@operation("softmax log_softmax")
def softmax(b: Builder, x: Signal, axis: int = -1) -> Signal:
    return b.same(F.log_softmax if "log" in name_of(b.layer).lower() else F.softmax, b.plain(x), dim=int(axis))


@operation("cumsum")
def cumsum(b: Builder, x: Signal, axis: Any = None) -> Signal:
    if axis is None and b.release.since(3):
        x = b.infer("flatten", x)
    return b.infer("cumsum", x, int(axis or 0))


@operation("l2_normalize normalize")
def l2_normalize(b: Builder, x: Signal, axis: Any = None, order: int = 2, epsilon: Any = None) -> Signal:
    if order != 2:
        raise unsupported("order", order)
    least = (epsilon or 1e-7) ** 2 if b.release.since(3) else epsilon or 1e-12
    dims = tuple(range(x.rank)) if axis is None else _integers(axis)
    return b.same(layers.l2_normalize, b.plain(x), dims, float(least))


@operation("norm")
def norm(b: Builder, x: Signal, ord: Any = "euclidean", axis: Any = None, keepdims: bool = False) -> Signal:
    dims = None if axis is None else _integers(axis)
    if ord not in ("euclidean", "fro") and (x.rank if dims is None else len(dims)) != 1:
        raise unsupported("ord", ord)
    order = 2 if isinstance(ord, str) else float(ord)
    return b.infer(torch.linalg.vector_norm, x, order, dims, bool(keepdims))


# Products


@operation("matmul batch_matmul")
def matmul(b: Builder, x: Any, y: Any, transpose_a: bool = False, transpose_b: bool = False) -> Signal:
    x, y = (
        b.infer("transpose", _tensor(b, item), -1, -2) if transpose else _tensor(b, item)
        for item, transpose in ((x, transpose_a), (y, transpose_b))
    )
    return b.infer(operator.matmul, x, y)


@operation("einsum")
def einsum(b: Builder, *operands: Any, subscripts: str) -> Signal:
    return b.infer(torch.einsum, str(subscripts), *(_tensor(b, x) for x in operands))


# Shapes


@operation("shape")
def shape_of(b: Builder, x: Signal, out_type: Any = None) -> Sizes:
    x = b.plain(x)
    return Sizes(size if size and dim else b.infer("size", x, dim) for dim, size in enumerate(x.shape))


@operation("getitem strided_slice")
def get_item(b: Builder, x: Any, key: Any) -> Any:
    def index(item: Any) -> Any:
        item = slice(item["start"], item["stop"], item["step"]) if isinstance(item, dict) else item
        return b.constant(item) if isinstance(item, list | np.ndarray) else item

    items = [index(item) for item in as_tuple(key)]
    if isinstance(x, Sizes):
        return Sizes(x[items[0]]) if isinstance(items[0], slice) else x[items[0]]
    x, dim = _tensor(b, x), 0
    for number, item in enumerate(items):
        if isinstance(item, slice) and isinstance(item.step, int) and item.step < 0:  # PyTorch has no negative steps.
            start, stop = (None if end is None else -1 - end for end in (item.start, item.stop))
            x, item = b.infer("flip", x, dim), slice(start, stop, -item.step)
        if isinstance(item, slice):
            parts = (item.start, item.stop, item.step)
            items[number] = b.infer(slice, *parts) if any(isinstance(part, Signal) for part in parts) else item
        dim += x.rank - sum(other is not None for other in items) + 1 if item is ... else item is not None
    return b.infer(operator.getitem, x, tuple(items))


@operation("reshape")
def reshape(b: Builder, x: Any, shape: Any) -> Signal:
    return b.infer("reshape", _tensor(b, x), _integers(shape))


@operation("broadcast_to")
def broadcast_to(b: Builder, x: Any, shape: Any) -> Signal:
    return b.infer("expand", _tensor(b, x), _integers(shape))


@operation("transpose")
def transpose(b: Builder, x: Signal, axes: Any = None, conjugate: bool = False) -> Signal:
    return b.infer("permute", x, *(reversed(range(x.rank)) if axes is None else _integers(axes)))


@operation("swapaxes")
def swap_axes(b: Builder, x: Signal, axis1: int, axis2: int) -> Signal:
    return b.infer("transpose", x, int(axis1), int(axis2))


@operation("moveaxis")
def move_axis(b: Builder, x: Signal, source: Any, destination: Any) -> Signal:
    return b.infer("movedim", x, _integers(source), _integers(destination))


@operation("expand_dims")
def expand_dims(b: Builder, x: Any, axis: Any) -> Signal:
    x, axes = _tensor(b, x), _integers(axis)
    for dim in sorted(range(x.rank + len(axes))[axis] for axis in axes):
        x = b.infer("unsqueeze", x, dim)
    return x


@operation("squeeze")
def squeeze(b: Builder, x: Signal, axis: Any = ()) -> Signal:
    return b.infer("squeeze", x, _integers(axis) or tuple(d for d, size in enumerate(x.keras_shape) if size == 1))


@operation("concat concatenate")
def concatenate(b: Builder, x: Any, axis: int = 0) -> Any:
    if any(isinstance(item, Sizes) for item in x):
        return Sizes(size for item in x for size in item)
    return merging.concatenate(b, x, int(axis))


@operation("stack pack")
def stack(b: Builder, x: Any, axis: int = 0) -> Any:
    if all(isinstance(item, int) or getattr(item, "sizes", None) for item in x):
        return Sizes(x)
    return b.infer(torch.stack, [_tensor(b, item) for item in x], int(axis))


@operation("split unstack unpack")
def split(
    b: Builder,
    x: Signal,
    num_or_size_splits: Any = None,
    axis: int = 0,
    indices_or_sections: Any = None,
    num: Any = None,
) -> Any:
    size, given = x.keras_shape[axis], num_or_size_splits if indices_or_sections is None else indices_or_sections
    count = size if given is None else given if isinstance(given, int) else len(given)
    if count is None or count > MAX_PIECES:
        raise ValueError(f"it needs a known number of pieces, up to {MAX_PIECES}")
    if given is None:
        return b.infer("unbind", x, int(axis))
    if isinstance(given, int) or indices_or_sections is not None:
        return b.infer("tensor_split", x, given if isinstance(given, int) else _integers(given), int(axis))
    sizes = _integers(given)
    return b.infer("split", x, [(size or 0) - sum(sizes) - 1 if part == -1 else part for part in sizes], int(axis))


@operation("tile")
def tile(b: Builder, x: Any, repeats: Any) -> Signal:
    return b.infer("tile", _tensor(b, x), _integers(repeats))


@operation("repeat")
def repeat(b: Builder, x: Any, repeats: Any, axis: Any = None) -> Signal:
    (count,) = _integers(repeats)
    return b.infer("repeat_interleave", _tensor(b, x), count, axis)


@operation("flip reverse")
def flip(b: Builder, x: Signal, axis: Any = None) -> Signal:
    return b.infer("flip", x, tuple(range(x.rank)) if axis is None else _integers(axis))


@operation("take gather")
def take(b: Builder, x: Any, indices: Any, axis: Any = None) -> Signal:
    x = b.infer("flatten", _tensor(b, x)) if axis is None and b.release.since(3) else _tensor(b, x)
    index = indices if isinstance(indices, int) else b.cast(_tensor(b, indices), torch.int64)
    return b.infer(operator.getitem, x, (*[slice(None)] * range(x.rank)[axis or 0], index))


@operation("pad mirror_pad")
def pad(b: Builder, x: Signal, pad_width: Any, constant_values: Any = 0, mode: str = "constant") -> Signal:
    pairs = [tuple(map(int, pair)) for pair in np.broadcast_to(pad_width, (x.rank, 2))]
    if mode.lower() == "constant":
        return b.infer(F.pad, x, tuple(n for pair in reversed(pairs) for n in pair), value=float(constant_values))
    if mode.lower() != "reflect" or any(pairs[0]) or any(pairs[-1]):
        raise unsupported("mode", mode)
    x = b.channels_first(x)
    sizes = [size and size + sum(pair) for size, pair in zip(x.shape[2:], pairs[1:-1], strict=True)]
    return b.make((*x.shape[:2], *sizes), F.pad, x, tuple(n for pair in pairs[-2:0:-1] for n in pair), "reflect")


@operation("resize")
def resize(b: Builder, x: Signal, size: Any, method: Any = None, **settings: Any) -> Signal:
    height, width = _integers(size)
    options = Options({"height": height, "width": width, "interpolation": method} | settings)
    y = images.resizing(b, options, b.cast(x, b.dtype))
    options.check_all_read()
    return y


@operation("depth_to_space")
def depth_to_space(b: Builder, x: Signal, block_size: int) -> Signal:
    x = b.infer("unflatten", x, -1, (int(block_size), int(block_size), -1))
    return b.infer("flatten", b.infer("flatten", b.infer("transpose", x, 2, 3), 3, 4), 1, 2)


@operation("one_hot")
def one_hot(
    b: Builder,
    x: Signal,
    num_classes: Any = None,
    depth: Any = None,
    axis: int = -1,
    dtype: Any = None,
    sparse: bool = False,
) -> Signal:
    classes = int(num_classes or depth)
    y = Signal(b.call(F.one_hot, b.cast(b.plain(x), torch.int64), classes), (*x.keras_shape, classes), torch.int64)
    return cast(b, y if axis == -1 else b.infer("movedim", y, -1, int(axis)), dtype or "float32")

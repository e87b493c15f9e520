"""Operations along axes, and products."""

import operator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from kerastorch import layers
from kerastorch.porting.builder import Builder
from kerastorch.porting.options import unsupported
from kerastorch.porting.rules.operations.dispatch import as_signal, integers, name_of, operation
from kerastorch.porting.signals import Signal


def _reduce(method: str, extra: dict[str, Any], b: Builder, x: Signal, axis: Any = None, keepdims: bool = False) -> Any:
    dims = tuple(range(x.rank)) if axis is None else integers(axis)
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
    dims = tuple(range(x.rank)) if axis is None else integers(axis)
    return b.same(layers.l2_normalize, b.plain(x), dims, float(least))


@operation("norm")
def norm(b: Builder, x: Signal, ord: Any = "euclidean", axis: Any = None, keepdims: bool = False) -> Signal:
    dims = None if axis is None else integers(axis)
    if ord not in ("euclidean", "fro") and (x.rank if dims is None else len(dims)) != 1:
        raise unsupported("ord", ord)
    order = 2 if isinstance(ord, str) else float(ord)
    return b.infer(torch.linalg.vector_norm, x, order, dims, bool(keepdims))


@operation("matmul batch_matmul")
def matmul(b: Builder, x: Any, y: Any, transpose_a: bool = False, transpose_b: bool = False) -> Signal:
    x, y = (
        b.infer("transpose", as_signal(b, item), -1, -2) if transpose else as_signal(b, item)
        for item, transpose in ((x, transpose_a), (y, transpose_b))
    )
    return b.infer(operator.matmul, x, y)


@operation("einsum")
def einsum(b: Builder, *operands: Any, subscripts: str) -> Signal:
    return b.infer(torch.einsum, str(subscripts), *(as_signal(b, x) for x in operands))

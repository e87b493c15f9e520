"""Hides operations from Inductor where PyTorch's own CPU kernel beats the code that it would generate."""

import hashlib
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
_POOLS = {aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default}
# Inductor scatters with atomic additions, and fills a gradient around a selection one element at a time.
_SCATTERS = {aten.embedding_dense_backward.default, aten.index_add.default, aten.select_backward.default}
MIN_ELEMENTS = 1 << 15  # Below this, the call costs more than it saves.
_calls: dict[str, tuple[Any, list[Any], list[Any]]] = {}  # by name: the operation, its arguments, its results' layouts


def keep_stock_kernels(graph: fx.Graph) -> None:
    """Replace each such operation by a call to an operator that the compiler cannot see into."""
    for node in [node for node in graph.nodes if _is_better_as_it_is(node)]:
        call = node.target, [... if isinstance(arg, fx.Node) else arg for arg in node.args], node.meta["results"]
        # The compiler's cache on disk tells graphs apart by their text, so the name must stand for the whole call.
        name = hashlib.sha256(repr(call).encode()).hexdigest()[:16]
        _calls[name] = call
        node.args = name, [arg for arg in node.args if isinstance(arg, fx.Node)]
        node.target = torch.ops.kerastorch.stock.default
        if len(node.meta["results"]) == 1:
            with graph.inserting_after(node):
                only = graph.call_function(operator.getitem, (node, 0))
            node.replace_all_uses_with(only, lambda user, only=only: user is not only)


def _is_better_as_it_is(node: Any) -> bool:
    # Inductor walks a sum over rows column by column, and takes the operations before it along.
    sums_rows = node.target is aten.sum.dim_IntList and node.args[1] == [0]
    if node.kwargs or not (sums_rows or node.target in _SCATTERS):
        return node.target in _POOLS
    return any(math.prod(end.meta.get("layout", [()])[0]) >= MIN_ELEMENTS for end in (node, node.args[0]))


def _run(name: str, tensors: list[Tensor]) -> list[Tensor]:
    operation, arguments, layouts = _calls[name]
    remaining = iter(tensors)
    results = operation(*(next(remaining) if argument is ... else argument for argument in arguments))
    # The compiled code relies on the promised strides, and may have laid the inputs out in its own way.
    return [
        result if result.stride() == stride else result.new_empty_strided(shape, stride).copy_(result)
        for result, (shape, stride, _) in zip(
            [results] if isinstance(results, Tensor) else results, layouts, strict=True
        )
    ]


def _shapes(name: str, tensors: list[Tensor]) -> list[Tensor]:
    return [tensors[0].new_empty_strided(shape, stride, dtype=dtype) for shape, stride, dtype in _calls[name][2]]


torch.library.define("kerastorch::stock", "(str name, Tensor[] tensors) -> Tensor[]")
torch.library.impl("kerastorch::stock", "cpu", _run)
torch.library.impl("kerastorch::stock", "Meta", _shapes)

"""Small steps run on one thread, since handing half of each operation to another costs more than it saves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


def on_threads(count: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function with PyTorch set to this many threads."""
    before = torch.get_num_threads()
    if count == before:
        return function(*args, **kwargs)
    torch.set_num_threads(count)
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_num_threads(before)


def keep_split_sums(graph: fx.Graph) -> None:
    """Leave their threads to those products that round otherwise on one, because MKL splits their sums."""
    threads, generator = torch.get_num_threads(), torch.Generator()
    products: list[Any] = [node for node in graph.nodes if node.target in PRODUCTS and threads > 1]
    for node in products:
        dtype = node.meta["results"][0][2]
        operands = [_random(argument.meta["layout"], dtype, generator) for argument in node.args]
        if not torch.equal(node.target(*operands), on_threads(1, node.target, *operands)):
            node.target, node.args = on_threads, (threads, node.target, *node.args)


def _random(layout: Any, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    shape, stride = layout
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, stride, strict=True))
    return torch.randn(span, generator=generator, device="cpu").to(dtype).as_strided(shape, stride)

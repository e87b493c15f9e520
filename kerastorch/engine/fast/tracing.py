"""Turns one run of the step into a graph, and the graph into a program that Inductor has compiled."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kerastorch._torch import compile_graph, trace_graph
from kerastorch.engine.fast.purity import Impure
from kerastorch.utils.randomness import preserved_random_state

Function = Callable[..., Sequence[Tensor]]
_READS = {"tolist", "numpy", "__array__", "__dlpack__", "item", "__bool__", "__int__", "__float__", "__index__"}


class _RefuseReads(TorchFunctionMode):
    """A value that Python has read would be frozen into the graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS:
            raise Impure(f"it reads a tensor's value in Python ({func.__name__})")
        return func(*args, **(kwargs or {}))


@contextmanager
def rehearsal(state: Sequence[Tensor]) -> Iterator[None]:
    """Undo what the block does to these tensors and to the random generators."""
    saved = [tensor.detach().clone() for tensor in state]
    try:
        with preserved_random_state():
            yield
    finally:
        for tensor, copy in zip(state, saved, strict=True):
            tensor.data.copy_(copy)


def build_program(
    step: Function, inputs: Sequence[Tensor], state: Sequence[Tensor], compiled: dict[str, Function], may_compile: bool
) -> Function:
    """A quick equivalent of `step` for inputs like these. `compiled` holds earlier graphs, by their code."""

    def watched(*leaves: Tensor) -> Sequence[Tensor]:
        with _RefuseReads():
            return step(*leaves)

    with rehearsal(state):
        graph = trace_graph(watched, [tensor.clone() for tensor in inputs])
        captured = _lift_tensors(graph)
        arguments = [*captured, *inputs]
        key = graph.code + str([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in arguments])
        if key not in compiled:
            if not may_compile:
                raise Impure("Python values that it reads keep changing, and each change would compile it again")
            compiled[key] = compile_graph(graph, arguments)
        run = compiled[key]

        def program(*leaves: Tensor) -> Sequence[Tensor]:
            return run(*captured, *leaves)

        # Some failures, such as a missing compiler, wait for the first call.
        program(*(tensor.clone() for tensor in inputs))
        return _as_cuda_graph(program, inputs) if inputs[0].is_cuda else program


def _lift_tensors(graph: Any) -> list[Tensor]:
    """Make inputs of the parameters, slots and sums that the trace met: a compiler may inline a constant's value."""
    first = next(iter(graph.graph.nodes))
    lifted: dict[Tensor, Any] = {}
    for node in list(graph.graph.nodes):
        value = getattr(graph, node.target, None) if node.op == "get_attr" else None
        if isinstance(value, Tensor) and not all("lift_fresh" in str(user.target) for user in node.users):
            if value not in lifted:
                with graph.graph.inserting_before(first):
                    lifted[value] = graph.graph.placeholder(f"state_{len(lifted)}")
            node.replace_all_uses_with(lifted[value])
            graph.graph.erase_node(node)
    graph.recompile()
    return [tensor.detach() for tensor in lifted]


def _as_cuda_graph(program: Function, inputs: Sequence[Tensor]) -> Function:
    """Record the program's kernels once, and replay them on inputs that are copied into place."""
    places = [tensor.clone() for tensor in inputs]
    with torch.cuda.device(inputs[0].device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(2):
                program(*places)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # A loader's thread may pin memory meanwhile, which must not end the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = program(*places)

    def replay(*leaves: Tensor) -> Sequence[Tensor]:
        for place, leaf in zip(places, leaves, strict=True):
            place.copy_(leaf)
        graph.replay()
        return [output.clone() for output in outputs]

    replay.keeps_alive = program  # type: ignore[attr-defined]
    return replay

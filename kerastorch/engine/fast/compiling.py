"""Compiles a recording with Inductor, and on a GPU captures the result as a CUDA graph."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn

from kerastorch._torch import compile_graph
from kerastorch.engine.fast import opaque, pooling, rewriting
from kerastorch.engine.fast.purity import Impure
from kerastorch.engine.fast.recording import Function, Recording

MAX_COMPILATIONS = 8  # for one `compile` call, over all phases


def build_compiled(recording: Recording, inputs: Sequence[Tensor], known: dict[str, Function]) -> Function:
    """A function of the step's inputs, which is run here to try it. `known` holds earlier graphs, by their code."""
    rewriting.pool_before_relu(recording.graph)
    if inputs[0].is_cpu:
        pooling.spell_out_pools(recording.graph)
        opaque.keep_stock_kernels(recording.graph)
    module, arguments = fx.GraphModule(nn.Module(), recording.graph), [*recording.state, *inputs]
    key = module.code + str([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in arguments])
    if key not in known:
        if len(known) >= MAX_COMPILATIONS:
            raise Impure("Python values that it reads keep changing, and each change would compile it again")
        known[key] = compile_graph(module, arguments)
    program = functools.partial(known[key], *recording.state)
    # Some failures, such as a missing compiler, wait for the first call.
    program(*(tensor.clone() for tensor in inputs))
    # A CUDA graph would freeze whatever the step computes or reads on the host.
    return _as_cuda_graph(program, inputs) if inputs[0].is_cuda and not recording.uses_cpu else program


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

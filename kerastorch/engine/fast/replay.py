"""Runs a recording as straight-line Python: the same kernels, without modules, autograd or argument checks."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from kerastorch._torch import python_binding, without_autograd
from kerastorch.engine.fast import rewriting, threads
from kerastorch.engine.fast.recording import Function, Recording

aten = torch.ops.aten


def build_replay(recording: Recording, training: bool) -> Function:
    """A function of the step's inputs."""
    graph = recording.graph
    rewriting.pool_before_relu(graph)
    rewriting.drop_idle_views(graph)
    rewriting.reuse_memory(graph)
    if recording.is_small:
        threads.keep_split_sums(graph)
    state = _with_transposes(recording)
    for node in graph.nodes:
        if node.op == "call_function" and (binding := python_binding(node.target)):
            node.op, node.target = "call_method" if isinstance(binding, str) else node.op, binding
    # A GraphModule would keep this source for the life of the process.
    code = graph.python_code("self")
    exec(code.src, code.globals)
    run = functools.partial(code.globals.pop("forward"), None, *state)

    def replay(*inputs: Tensor) -> Sequence[Tensor]:
        # oneDNN's LSTM keeps what its backward pass needs only in grad mode.
        with without_autograd(), torch.set_grad_enabled(training):
            return run(*inputs)

    return replay


def _with_transposes(recording: Recording) -> list[Tensor]:
    """Transpose each weight once and for all: the view follows its updates."""
    graph, transposes = recording.graph, []
    first = next(iter(graph.nodes))
    for place, tensor in zip(graph.find_nodes(op="placeholder"), recording.state, strict=False):
        if users := [user for user in place.users if user.target is aten.t.default]:
            with graph.inserting_before(first):
                transposed = graph.placeholder(f"{place.name}_transposed")
            transposes.append(tensor.t())
            for user in users:
                user.replace_all_uses_with(transposed)
                graph.erase_node(user)
    return [*transposes, *recording.state]

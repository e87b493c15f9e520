"""Rewrites of a recorded graph that leave every bit of its results as it was."""

import operator
from typing import Any

import torch
from torch import fx

from kerastorch._torch import aliases_input

aten = torch.ops.aten
_IN_PLACE = {
    aten.relu.default: aten.relu_.default,
    aten.tanh.default: aten.tanh_.default,
    aten.sigmoid.default: aten.sigmoid_.default,
    aten.threshold_backward.default: aten.threshold_backward.grad_input,
}


def pool_before_relu(graph: fx.Graph) -> None:
    """A ReLU and a max pool commute, and pooling first leaves the ReLU and its gradient a fraction of the elements."""
    for pool in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices.default):
        relu: Any = pool.args[0]
        if relu.target not in (aten.relu.default, aten.relu_.default) or not _is_private(relu.args[0], relu):
            continue
        later = [user for user in relu.users if user is not pool]
        targets = [aten.max_pool2d_with_indices_backward.default, aten.threshold_backward.default]
        if later and not ([user.target for user in later] == targets and list(later[0].users) == later[1:]):
            continue
        pooled, indices = sorted(pool.users, key=lambda user: user.args[1])
        if not set(indices.users) <= set(later):  # Among negative inputs, another one wins.
            continue
        if any(aliases_input(user.target) and user.target not in _VIEWS for user in pooled.users):
            continue
        with graph.inserting_after(pooled):
            rectified = graph.call_function(aten.relu.default, (pooled,))
        rectified.meta.update(pooled.meta)
        pooled.replace_all_uses_with(rectified, lambda user, rectified=rectified: user is not rectified)
        if later:
            unpool, mask = later
            with graph.inserting_before(unpool):
                masked = graph.call_function(aten.threshold_backward.default, (unpool.args[0], rectified, 0))
            masked.meta.update(pooled.meta)
            unpool.update_arg(0, masked)
            _replace(mask, unpool)
        _replace(relu, relu.args[0])


def drop_idle_views(graph: fx.Graph) -> None:
    """Autograd transposes each weight's gradient twice, and reshapes each bias's."""
    for node in reversed(graph.nodes):
        if node.target in _VIEWS or node.target is operator.getitem:
            source = node.args[0]
            if not node.users:
                graph.erase_node(node)
            elif node.target is source.target is aten.t.default:
                _replace(node, source.args[0])
            elif node.target is aten.view.default and node.meta["layout"] == source.meta.get("layout"):
                _replace(node, source)
            elif node.target is aten.view.default and source.target is aten.sum.dim_IntList and _drops_ones(node):
                source.args = source.args[:2]
                source.meta.update(node.meta)
                _replace(node, source)


def reuse_memory(graph: fx.Graph) -> None:
    """Write an activation over its input where nothing else reads that, so that it stays in the cache."""
    for node in graph.nodes:
        if node.target in _IN_PLACE and _is_private(source := node.args[0], node):
            if node.meta["layout"] != source.meta.get("layout"):
                continue
            if node.target is aten.threshold_backward.default:
                node.kwargs = {"grad_input": source}
            node.target = _IN_PLACE[node.target]


_VIEWS = (aten.t.default, aten.view.default, aten.transpose.int, aten.permute.default, aten.unsqueeze.default)


def _drops_ones(view: Any) -> bool:
    """Whether a view only removes the first axis, which the sum before it was told to keep."""
    total = view.args[0]
    kept_first = len(total.users) == 1 and list(total.args[1:]) == [[0], True]
    return kept_first and view.meta["layout"][0] == total.meta["layout"][0][1:]


def _is_private(node: Any, user: fx.Node) -> bool:
    """Whether this is new memory that only `user` sees."""
    maker = node.args[0] if node.target is operator.getitem else node
    return list(node.users) == [user] and maker.op == "call_function" and not aliases_input(maker.target)


def _replace(node: fx.Node, other: Any) -> None:
    node.replace_all_uses_with(other)
    node.graph.erase_node(node)

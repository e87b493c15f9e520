"""Every use of PyTorch's private API, so that an upgrade has one file to check."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]


BatchNormBase = torch.nn.modules.batchnorm._BatchNorm


def submodules(module: nn.Module) -> list[nn.Module]:
    """`list(module.modules())`, breadth first and several times as fast."""
    found = [module]
    seen = {id(module)}
    for parent in found:
        for child in parent._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or the module itself."""
    return module._modules.get("_orig_mod", module)  # type: ignore[return-value]


def run_backward(loss: Tensor, inputs: Sequence[Tensor] | None, retain_graph: bool) -> None:
    """`loss.backward`, without the argument checks that cost a small step a tenth of its time."""
    if type(loss) is not Tensor:
        loss.backward(inputs=inputs, retain_graph=retain_graph)
        return
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), retain_graph, False, tuple(inputs or ()), True, True
    )


# What `nn.Module` keeps on every instance for itself. Buffers are left out: a forward pass may rebind them.
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_buffers", "training"}


# Operations over lists of tensors: `foreach.mul_` is `torch._foreach_mul_`.
foreach = SimpleNamespace(**{name[9:]: op for name, op in vars(torch).items() if name.startswith("_foreach_")})


def is_tracing() -> bool:
    """Whether a dispatch mode, such as `make_fx`'s, is watching the operations."""
    return torch._C._len_torch_dispatch_stack() > 0


def fused_adam(
    weights: list[Tensor],
    grads: list[Tensor],
    momenta: list[Tensor],
    velocities: list[Tensor],
    peaks: list[Tensor],
    steps: list[Tensor],
    rate: Tensor,
    beta_1: float,
    beta_2: float,
    epsilon: float,
) -> None:
    """One kernel for a whole Adam update; AMSGrad if there are `peaks`. Matching tensors must have equal strides."""
    torch._fused_adam_(
        weights, grads, momenta, velocities, peaks, steps,
        lr=rate, beta1=beta_1, beta2=beta_2, weight_decay=0.0, eps=epsilon, amsgrad=bool(peaks), maximize=False,
    )  # fmt: skip
    # The kernel does not tell autograd that the weights changed, so a stale graph would give wrong gradients silently.
    torch.autograd.graph.increment_version(weights)

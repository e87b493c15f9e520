"""Training and inference modes: set for a step, and put back afterwards."""

import functools
import inspect
from collections.abc import Iterable

from torch import nn

from kerastorch._torch import BatchNormBase, submodules


class Modes:
    """Remembers each submodule's `training` flag, so that `restore` can undo `train` and `infer`."""

    def __init__(self, module: nn.Module) -> None:
        self._root = module
        self._modules = submodules(module)
        self._found = [submodule.training for submodule in self._modules]
        # `Module.train` costs several times a one-row forward pass, so it is called only where it does more.
        self._plain = all(type(m).train is nn.Module.train and "training" in m.__dict__ for m in self._modules)
        self._frozen: set[nn.Module] = set()

    def train(self) -> None:
        """Training mode, but for each BatchNorm that is frozen, or that the user set to eval under a training root."""
        apply_trainable_flags(self._modules)
        norms = [submodule for submodule in self._modules if isinstance(submodule, BatchNormBase)]
        held = {n for n in norms if self._root.training and not n.training and n not in self._frozen}
        self._frozen = {n for n in norms if n not in held and _is_frozen(n)}
        self._set(True)
        for norm in held | self._frozen:
            norm.training = False

    def infer(self) -> None:
        """Inference mode."""
        self._set(False)

    def infer_for_loss(self) -> None:
        """Inference mode for the layers alone: detectors return their loss only while their containers train."""
        self._set(False)
        for submodule in self._modules:
            if list(submodule.children()) and not type(submodule).__module__.startswith("torch.nn."):
                submodule.training = True
        self._root.training = True

    def restore(self) -> None:
        """Put back the flags as they were found."""
        if not self._plain:
            self._root.train(self._found[0])
        for submodule, training in zip(self._modules, self._found, strict=True):
            if self._plain:
                submodule.__dict__["training"] = training
            else:
                submodule.training = training

    def _set(self, training: bool) -> None:
        if not self._plain:
            self._root.train(training)
            return
        for submodule in self._modules:
            submodule.__dict__["training"] = training


def apply_trainable_flags(modules: Iterable[nn.Module]) -> None:
    """Turn Keras's `layer.trainable = False`, which PyTorch ignores, into `requires_grad`. Outer layers go first."""
    for module in modules:
        kind: type = type(module)
        if type(module.__dict__.get("trainable")) is bool and not _uses_trainable(kind):
            set_trainable(module, module.__dict__.pop("trainable"))


def set_trainable(module: nn.Module, trainable: bool) -> None:
    """Freeze or unfreeze every parameter that can have a gradient."""
    for parameter in module.parameters():
        if parameter.is_floating_point() or parameter.is_complex():
            parameter.requires_grad = bool(trainable)


@functools.lru_cache
def _uses_trainable(kind: type) -> bool:
    """Whether the class's own code names that attribute, and so gives it a meaning of its own."""
    methods = [inspect.unwrap(m) for owner in kind.__mro__ for m in vars(owner).values() if inspect.isfunction(m)]
    return any(inspect.isfunction(method) and "trainable" in method.__code__.co_names for method in methods)


def _is_frozen(norm: nn.Module) -> bool:
    flags = [parameter.requires_grad for parameter in norm.parameters()]
    return bool(flags) and not any(flags)

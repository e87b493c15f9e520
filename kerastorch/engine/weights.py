"""A module's parameters and buffers in the lists that Keras code expects."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kerastorch.engine.modes import apply_trainable_flags, set_trainable
from kerastorch.engine.predictions import to_numpy
from kerastorch.engine.probe import is_lazy
from kerastorch.engine.runtime import Runtime
from kerastorch.utils.errors import unknown


class Weights:
    """The part of `Model` that lists and freezes the module's layers and tensors."""

    _runtime: Runtime

    @property
    def layers(self) -> list[nn.Module]:
        """The module's direct children, or the module itself if it has none. A ported model's are in Keras's places."""
        module: Any = self._runtime.module
        return module.keras_layers() if hasattr(module, "keras_layers") else list(module.children()) or [module]

    def get_layer(self, name: str | None = None, index: int | None = None) -> nn.Module:
        """A submodule by its name in `named_modules`, or by its place in `layers`."""
        if (name is None) == (index is None):
            raise ValueError("Pass get_layer either a name or an index.")
        if index is not None:
            return self.layers[index]
        named = dict(self._runtime.module.named_modules(remove_duplicate=False))
        if name not in named:
            raise unknown("layer", name, filter(None, named))
        return named[name]

    @property
    def trainable(self) -> bool:
        """Whether any parameter trains. Setting it freezes or unfreezes them all."""
        return bool(self.trainable_weights)

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        apply_trainable_flags(self._runtime.module.modules())
        set_trainable(self._runtime.module, trainable)

    @property
    def weights(self) -> list[Tensor]:
        """The tensors that `get_weights` copies, each once."""
        apply_trainable_flags(self._runtime.module.modules())
        state = self._runtime.module.state_dict(keep_vars=True)
        return list(dict.fromkeys(value for value in state.values() if isinstance(value, Tensor)))

    @property
    def trainable_weights(self) -> list[Tensor]:
        """The parameters that are not frozen."""
        apply_trainable_flags(self._runtime.module.modules())
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    @property
    def non_trainable_weights(self) -> list[Tensor]:
        """The frozen parameters, and the buffers."""
        return [weight for weight in self.weights if not weight.requires_grad]

    variables, trainable_variables, non_trainable_variables = weights, trainable_weights, non_trainable_weights

    def parameters(self) -> Iterator[nn.Parameter]:
        """The module's parameters, as for a torch optimizer."""
        return self._runtime.module.parameters()

    def zero_grad(self) -> None:
        """Drop the gradients, before a `backward` of your own."""
        self._runtime.module.zero_grad()


def get_weights(runtime: Runtime) -> list[np.ndarray]:
    """Copies, in the order of the module's `state_dict`."""
    return [to_numpy(value) for value in _state(runtime).values() if isinstance(value, Tensor)]


def set_weights(runtime: Runtime, weights: Sequence[Any]) -> None:
    """Check every shape, then copy the values in."""
    state = _state(runtime)
    names = [name for name, value in state.items() if isinstance(value, Tensor)]
    if len(weights) != len(names):
        raise ValueError(f"set_weights got {len(weights)} arrays, but the module has {len(names)}: {names}.")
    for name, weight in zip(names, weights, strict=True):
        value = weight.detach().clone() if isinstance(weight, Tensor) else torch.from_numpy(np.array(weight))
        if value.shape != state[name].shape:
            raise ValueError(f"{name} has shape {tuple(state[name].shape)}, but its array has {tuple(value.shape)}.")
        state[name] = value
    runtime.strategy.load_module_state(runtime.module, state)


def _state(runtime: Runtime) -> dict[str, Any]:
    if is_lazy(runtime.module):
        raise ValueError("The module has lazy layers, which have no weights yet. Call model.build(x) first.")
    return runtime.strategy.module_state(runtime.module)

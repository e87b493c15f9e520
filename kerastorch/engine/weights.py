"""A module's parameters and buffers as a flat list of arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerastorch.engine.predictions import to_numpy
from kerastorch.engine.probe import is_lazy
from kerastorch.engine.runtime import Runtime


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

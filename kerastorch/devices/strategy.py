"""The interface between the engine and the devices that share its work. This base class is the one-device case."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kerastorch._torch import run_backward

T = TypeVar("T")


class Strategy:
    """One process on one device."""

    rank = 0
    size = 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def place(self, module: nn.Module) -> None:
        """Move the module to the device."""
        module.to(self.device)

    def distribute(self, module: nn.Module) -> Callable[..., Any]:
        """Replicate or shard a built module, if that is not done yet, and return what runs its forward pass."""
        return module

    def whole(self, parameter: Tensor) -> Tensor:
        """A parameter as a penalty needs it, whether or not it is sharded."""
        return parameter

    def backward(self, loss: Tensor, parameters: Sequence[Tensor], inputs: Any, retain_graph: bool) -> None:
        """Fill `.grad` of `inputs`, or with None of every leaf. `parameters` are those about to be updated."""
        run_backward(loss, inputs, retain_graph)

    def gradients(self, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """The parameters' gradients over the whole batch."""
        return [parameter.grad for parameter in parameters]

    def after_update(self) -> None:
        """Get ready for the rest of the step."""

    def module_state(self, module: nn.Module) -> dict[str, Any]:
        """The module's whole state. Every process must call this."""
        return module.state_dict()

    def load_module_state(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        """Load what `module_state` gave under any strategy."""
        module.load_state_dict(state)

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any process."""
        return flag

    def poll(self, flag: bool) -> bool:
        """As `any`, once after each step. The answer may come some steps late, but at the same step everywhere."""
        return flag

    def gather(self, value: T) -> list[T]:
        """Each process's value, in rank order."""
        return [value]

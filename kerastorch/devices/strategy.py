"""The interface between the engine and the devices that share its work. This base class is the one-device case."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kerastorch._torch import run_backward
from kerastorch.devices.placement import DeviceLike, resolve_devices
from kerastorch.utils.errors import unknown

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

    def begin_step(self, rows: int) -> None:
        """Learn how many of the batch's rows this process holds."""

    def balance(self, value: Tensor, count: Tensor | int) -> Tensor:
        """Rescale a mean over `count` local items, so that reducing by rows gives the mean over all items."""
        return value

    def backward(self, loss: Tensor, inputs: Sequence[Tensor] | None, retain_graph: bool) -> None:
        """Fill `.grad` of `inputs`, or of every leaf."""
        run_backward(loss, inputs, retain_graph)

    def gradients(self, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """The parameters' gradients over the whole batch."""
        return [parameter.grad for parameter in parameters]

    def module_state(self, module: nn.Module) -> dict[str, Any]:
        """The module's whole state. Every process must call this."""
        return module.state_dict()

    def load_module_state(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        """Load what `module_state` gave under any strategy."""
        module.load_state_dict(state)

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any process."""
        return flag

    def gather(self, value: T) -> list[T]:
        """Each process's value, in rank order."""
        return [value]

    def barrier(self) -> None:
        """Wait for the other processes."""


def choose_strategy(name: str, device: DeviceLike | Sequence[DeviceLike], module: nn.Module) -> Strategy:
    """The strategy for `Model(module, device, strategy=name)`."""
    if name not in ("auto", "fsdp"):
        raise unknown("strategy", name, ("auto", "fsdp"))
    return Strategy(resolve_devices(device, module)[0])

"""The closed list of layer classes that can be ported."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

Write = TypeVar("Write", bound=Callable[..., Any])
Masking = Literal["drop", "keep", "keep since 3", "own"]


class Rule(NamedTuple):
    write: Callable[..., Any]  # (builder, options, *the call's arguments) -> Signals
    mask: Masking = "drop"  # What becomes of the input's mask. With "own", `write` sets the outputs' masks.
    floats: bool = True  # Whether integer inputs are cast first.
    needs: str | None = None  # A setting that Keras's class always has.


RULES: dict[str, Rule] = {}


def rule(kinds: str, mask: Masking = "drop", floats: bool = True, needs: str | None = None) -> Callable[[Write], Write]:
    """Register a function for the Keras classes named in `kinds`. "Conv#D" stands for Conv1D, Conv2D and Conv3D."""

    def register(write: Write) -> Write:
        for kind in kinds.split():
            RULES.update({kind.replace("#", rank): Rule(write, mask, floats, needs) for rank in "123"})
        return write

    return register

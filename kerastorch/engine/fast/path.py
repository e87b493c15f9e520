"""The plain path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kerastorch.engine.phase import Batch, Phase


class Path:
    """Runs the step as it is written."""

    def __init__(self, phase: "Phase") -> None:
        self.phase = phase

    @contextmanager
    def active(self) -> Iterator[None]:
        yield

    def refresh(self) -> None:
        """Take in what a callback may have changed."""

    def run(self, batch: "Batch") -> tuple[Any, Any]:
        return self.phase.compute(batch)

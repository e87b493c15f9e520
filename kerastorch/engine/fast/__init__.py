"""The tuned paths, behind the step's interface."""

from kerastorch.engine.fast.path import Path

__all__ = ["Path"]

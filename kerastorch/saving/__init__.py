"""Files: atomic to write, checked when read, and never a source of code."""

import sys
from typing import Any

from kerastorch.saving.errors import FileError
from kerastorch.saving.file_format import is_kerastorch_file, read_state, write_state
from kerastorch.saving.models import restore_model, save_model
from kerastorch.saving.weights import load_weights, save_weights

__all__ = [
    "FileError",
    "is_kerastorch_file",
    "load_weights",
    "read_state",
    "restore_model",
    "save_model",
    "save_weights",
    "write_state",
]


def __getattr__(name: str) -> Any:
    # Keras 3 scripts say `keras.saving.load_model`. It builds a Model, so it lives above this package.
    if name == "load_model":
        return sys.modules["kerastorch"].load_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

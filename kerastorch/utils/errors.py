"""Wording that error messages share."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


def did_you_mean(name: object, choices: Iterable[object]) -> str:
    """A sentence that suggests the nearest choice, with a leading space, or nothing."""
    by_lower = {str(choice).lower(): choice for choice in choices}
    typed = str(name).lower()
    # difflib scores swapped letters badly: it would take "adma" for "adamax".
    nearest = [c for c in by_lower if sorted(c) == sorted(typed)] or list(by_lower)
    nearest = difflib.get_close_matches(typed, nearest, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def unknown(what: str, name: object, choices: Iterable[object]) -> ValueError:
    """The error for a name that is not among `choices`."""
    known = sorted(choices, key=str)
    return ValueError(f"Unknown {what} {name!r}.{did_you_mean(name, known)} Known: {', '.join(map(str, known))}.")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'This needs {error.name}, from the "{extra}" extra. In your clone of kerastorch, run: '
            f'pip install ".[{extra}]"'
        ) from error

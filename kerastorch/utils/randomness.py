"""The global random generators of Python, NumPy and PyTorch, treated as one."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from kerastorch.protocols import State


def set_random_seed(seed: int) -> None:
    """Seed Python, NumPy and PyTorch.

    >>> kt.utils.set_random_seed(7)
    >>> first = torch.rand(1)
    >>> kt.utils.set_random_seed(7)
    >>> bool(first == torch.rand(1))
    True
    """
    random.seed(int(seed))
    np.random.seed(seed)
    torch.manual_seed(seed)


def get_random_state() -> State:
    """The generators' states, in a form that can be saved."""
    version, words, gauss = random.getstate()
    state: State = {
        "python": (version, np.array(words, dtype=np.int64), gauss),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    """Put back what `get_random_state` returned."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state_all(state.get("cuda", [])[: torch.cuda.device_count()])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


@contextmanager
def preserved_random_state() -> Iterator[None]:
    """Undo whatever the block draws."""
    state = get_random_state()
    try:
        yield
    finally:
        set_random_state(state)

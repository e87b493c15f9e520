"""Keeps glibc from handing each step's activations back to the kernel, only to fault them in again a moment later."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_MEGABYTE = 1 << 20


@functools.cache
def _glibc() -> Any:
    tuned = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_") for name in os.environ)
    wanted = os.environ.get("KERASTORCH_TUNE_MALLOC") != "0" and not tuned
    return ctypes.CDLL(None) if wanted and platform.libc_ver()[0] == "glibc" else None


@contextmanager
def held() -> Iterator[None]:
    """Keep freed memory for the next step, and give it back after the block."""
    glibc = _glibc()
    if not glibc:
        yield
        return
    glibc.mallopt(_MMAP_THRESHOLD, 32 * _MEGABYTE)
    glibc.mallopt(_TRIM_THRESHOLD, 1024 * _MEGABYTE)
    try:
        yield
    finally:
        # glibc's self-tuning cannot be turned on again, so its thresholds stay at the highest that it would pick.
        glibc.mallopt(_TRIM_THRESHOLD, 64 * _MEGABYTE)
        glibc.malloc_trim(0)

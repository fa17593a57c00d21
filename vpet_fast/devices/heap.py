"""Stops glibc from returning a step's activations to the system, only to fault them in again the next step.

Any of these settings ends glibc's own tuning of its thresholds for the life of the process, and nothing turns
it back on. So sweeps and commands use this module, and a model that a host program loads does not.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # of malloc.h
_mallopt = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda option, value: None


def keep_freed_memory() -> None:
    """Keeps freed blocks of up to 32 MiB, which is as high as glibc's threshold goes."""
    _mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    _mallopt(_MMAP_THRESHOLD, 2**25)


@contextlib.contextmanager
def for_all_sizes() -> Iterator[None]:
    """Keeps larger blocks too, but only meanwhile: a pool's arrays should go back when they are freed."""
    _mallopt(_MMAP_MAX, 0)
    try:
        yield
    finally:
        _mallopt(_MMAP_MAX, 65536)  # the default

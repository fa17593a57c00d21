"""Stops glibc from returning a step's activations to the system, to fault them in again the next step."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # of malloc.h
_mallopt = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda option, value: None


def keep_freed_memory() -> None:
    """Blocks of up to 32 MiB, which is as high as glibc's threshold goes."""
    _mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    _mallopt(_MMAP_THRESHOLD, 2**25)


@contextlib.contextmanager
def for_all_sizes() -> Iterator[None]:
    """Larger blocks too. Not for good: a pool's arrays, unlike activations, should go back when freed."""
    _mallopt(_MMAP_MAX, 0)
    try:
        yield
    finally:
        _mallopt(_MMAP_MAX, 65536)  # the default

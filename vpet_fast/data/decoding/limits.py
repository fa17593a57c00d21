"""Limits on the size of one image, and on the memory that all decoding threads use together."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses
MAX_BYTES = 1 << 30  # the limit on one image's samples, and on the memory of images decoded side by side
TOO_MANY_PIXELS = f"is over the limit of {MAX_PIXELS:,} pixels"
SMALL_BYTES = 8 << 20  # a smaller image is decoded without a reservation
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class OutOfMemory(ValueError):
    """The image is within the limits, but this process has too little memory left to decode it."""


def check_size(width: int, height: int, sample_bytes: int = 0) -> None:
    """Refuses an image of this width and height, or with this many bytes of samples, if it is too large."""
    if width * height > MAX_PIXELS:
        raise ValueError(TOO_MANY_PIXELS)
    if sample_bytes > MAX_BYTES:
        raise ValueError(f"holds {sample_bytes >> 20:,} MiB, over the limit of {MAX_BYTES >> 20:,} MiB")


class MemoryBudget:
    """Makes threads wait until their images fit in MAX_BYTES together. A larger image is decoded alone."""

    def __init__(self) -> None:
        self._used, self.largest = 0, float("inf")  # an image that costs more is refused
        self._changed = threading.Condition()

    @contextmanager
    def reserve(self, cost: int) -> Iterator[None]:
        """Holds `cost` bytes. Raises OutOfMemory if the process cannot have them."""
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + cost <= min(MAX_BYTES, _room()))
            self._used += cost
        try:
            # A container's limit kills the process instead of failing an allocation.
            if cost > min(self.largest, _room()):
                raise MemoryError
            yield
        except MemoryError:
            raise OutOfMemory(
                f"needs about {cost >> 20:,} MiB to decode, more than this process's memory limit leaves"
            ) from None
        finally:
            with self._changed:
                self._used -= cost
                self._changed.notify_all()


def _room() -> float:
    """The bytes that this process may still take under the limits of its container and of `ulimit -v`."""
    room = float("inf")
    with suppress(OSError, ImportError):  # only Linux has these files
        import resource

        pages = Path("/proc/self/statm").read_text().split()
        mapped, resident, shared = (int(count) * os.sysconf("SC_PAGE_SIZE") for count in pages[:3])
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            room = limit - mapped
        for file in _CGROUP_LIMITS:
            with suppress(OSError, ValueError):  # the file says "max" where there is no limit
                room = min(room, int(Path(file).read_text()) - (resident - shared))
    return room


BUDGET = MemoryBudget()

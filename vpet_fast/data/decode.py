"""Decoding on all cores, with failures that name the image. The `decoding` package makes the pixels."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from vpet_fast.data import decoding
from vpet_fast.data.decoding import MAX_PIXELS, ImageSource, ValueRange
from vpet_fast.data.decoding.render import check_range
from vpet_fast.errors import VPetError

__all__ = [
    "MAX_PIXELS",
    "ImageSource",
    "Unreadable",
    "ValueRange",
    "load_image",
    "parallel_map",
    "parse_value_range",
    "read_images",
]


@dataclass(frozen=True)
class Unreadable:
    """Stands in the place of an image that could not be decoded."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def load_image(
    source: ImageSource, size: int, value_range: ValueRange | None = None, *, strict: bool = False
) -> np.ndarray:
    """The whole image, upright and in sRGB, resized bicubically to uint8 [3, size, size].

    Args:
        source: A path, an encoded file's bytes, a PIL image, or an array [H, W] or [H, W, C].
        size: The side of the result, in pixels.
        value_range: The sample values that become black and white in an image of more than 8 bits, signed or
            float. None stands for the file's own range, such as 0 to 65535, or 0 to 1 for floats.
        strict: Also refuse an image that the range, or laying it over white, would leave nearly blank.
    """
    pixels = _decode(source, size, parse_value_range(value_range), strict)
    if isinstance(pixels, Unreadable):
        raise VPetError(f"cannot read {pixels}")
    return pixels


def read_images(
    sources: Iterable[ImageSource], size: int, value_range: ValueRange | None = None, *, strict: bool = False
) -> Iterator[np.ndarray | Unreadable]:
    """`load_image` of each of the `sources`, in order and on all cores, with `Unreadable` for a failure.

    `sources` may be endless. `size`, `value_range` and `strict` are as in `load_image`.
    """
    value_range = parse_value_range(value_range)
    return parallel_map(lambda source: _decode(source, size, value_range, strict), sources)


def parse_value_range(given: str | Iterable[float] | None) -> ValueRange | None:
    """The range that a user has `given` as "LOW,HIGH" or as two numbers, checked. None stays None."""
    try:
        return None if given is None else check_range(given.split(",") if isinstance(given, str) else given)
    except ValueError:
        raise VPetError(
            f"the value range must be LOW,HIGH: two finite numbers, the lower one first, not {given!r}"
        ) from None


def cores() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map[T, R](function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """`function` of each of the `items`, in order, on one thread a core and only a few items ahead."""
    if (count := cores()) == 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(count) as threads:
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) > 4 * count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _decode(
    source: ImageSource, size: int, value_range: ValueRange | None, strict: bool
) -> np.ndarray | Unreadable:
    try:
        return decoding.load_image(source, size, value_range, strict=strict)
    except ValueError as error:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"<{type(source).__name__}>"
        return Unreadable(name, str(error))

"""The one place where pixels are made: any image in, uint8 [3, size, size] out."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from io import BytesIO
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from vpet_fast.errors import VPetError

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
T = TypeVar("T")
R = TypeVar("R")

MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses
_TOO_LARGE = f"over the limit of {MAX_PIXELS:,} pixels"
# A JPEG is decoded at 1/2, 1/4 or 1/8 scale only while it stays this many times the target,
# so that the bicubic filter, not the decoder's, determines the result.
_DRAFT_MARGIN = 3
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Unreadable:
    """Stands in the place of an image that could not be decoded."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def load_image(source: ImageSource, size: int) -> np.ndarray:
    """The whole image, upright and in RGB, resized bicubically to uint8 [3, size, size].

    `source` is a path, an encoded file's bytes, a PIL image or an [H, W] or [H, W, C] array.
    """
    pixels = decode(source, size)
    if isinstance(pixels, Unreadable):
        raise VPetError(f"cannot read {pixels}")
    return pixels


def read_images(sources: Iterable[ImageSource], size: int) -> Iterator[np.ndarray | Unreadable]:
    """`load_image` of each source, in order, on all cores. `sources` may be endless."""
    return parallel_map(partial(decode, size=size), sources)


def parallel_map(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` on a thread a core (Pillow and hashlib release the GIL), only a few items ahead."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cores == 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(cores) as threads:
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) > 4 * cores:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def decode(source: ImageSource, size: int, name: str | None = None) -> np.ndarray | Unreadable:
    """`load_image` that returns its failure."""
    try:
        if isinstance(source, np.ndarray):
            return _pixels(_from_array(source), size)
        if isinstance(source, Image.Image):
            if not _is_undecoded_jpeg(source):
                return _pixels(source, size)
            source = source.filename  # type: ignore[attr-defined]  # drafting would shrink the caller's image
        return _from_file(source, size)
    except UnidentifiedImageError:
        reason = "not an image in a supported format"
    except Image.DecompressionBombError:
        reason = _TOO_LARGE
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file Pillow's plugins raise almost anything
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    if name is None:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"<{type(source).__name__}>"
    return Unreadable(name, reason)


def _is_undecoded_jpeg(image: Image.Image) -> bool:
    fresh = image.format in ("JPEG", "MPO") and image.tell() == 0 and getattr(image, "tile", None)
    return bool(fresh and getattr(image, "filename", None))


@cache
def _formats() -> list[str]:
    """The decoders that a file may reach, whatever its name. Left open, EPS would start Ghostscript."""
    Image.init()
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides
    wanted = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
    return [name for name in wanted if name in Image.OPEN]


def _from_file(file: str | os.PathLike[str] | bytes, size: int) -> np.ndarray:
    with Image.open(BytesIO(file) if isinstance(file, bytes) else file, formats=_formats()) as image:
        _check_area(*image.size)
        least, stored = _DRAFT_MARGIN * size, image.size
        draft = image.draft(None, (least, least))
        if draft and image.size != stored:
            # The scaled sides were rounded up; the box is the part that holds the picture.
            return _pixels(image.resize((size, size), Image.Resampling.BICUBIC, box=draft[1]), size)
        return _pixels(image, size)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise ValueError(f"shape {array.shape} is neither [H, W] nor [H, W, C] with up to 4 channels")
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise ValueError(f"an array must be uint8 or uint16, not {array.dtype}")
    _check_area(*array.shape[:2])
    return Image.fromarray(array if array.itemsize == 1 else (array >> 8).astype(np.uint8))


def _check_area(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)


def _pixels(image: Image.Image, size: int) -> np.ndarray:
    _check_area(*image.size)
    image.load()  # before the orientation is read: loading a TIFF applies it and drops the tag
    turn = None
    with suppress(Exception):  # damaged metadata does not spoil a picture
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = _grey_or_rgb(image)
    if turn is not None:
        image = image.transpose(turn)
    image = image.resize((size, size), Image.Resampling.BICUBIC)
    pixels = np.empty((3, size, size), np.uint8)
    for plane, band in zip(pixels, "RGB" if image.mode == "RGB" else "LLL", strict=True):
        plane[:] = np.frombuffer(image.tobytes("raw", band), np.uint8).reshape(size, size)
    return pixels


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"has values outside 0 to {white}; save it with 8 or 16 bits a channel")
        return Image.fromarray((np.rint(values * 255) if white == 1 else values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")

"""What the reader of each format hands to the renderer, and the reader for whatever Pillow decodes."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from .limits import check_size
from .samples import Samples, type_range

# Bytes a pixel at the peak of decoding. These decoders keep copies of their own.
_COSTLY = {"WEBP": 16, "AVIF": 12, "HEIF": 12, "JPEG2000": 20}


class Decoded(NamedTuple):
    """An image's pixels as they are stored, and the metadata that says how to show them."""

    data: Image.Image | Samples
    orientation: int = 1  # as in EXIF
    profile: bytes | None = None  # ICC


class Picture(NamedTuple):
    """An image of which only the header has been read."""

    size: tuple[int, int]
    cost: int  # the bytes of memory that `decode` needs
    decode: Callable[[], Decoded]
    deep: bool = False  # has samples of more than 8 bits, signed or float
    alpha: bool = False
    partial: bool = False  # the file holds further pages or bands, which are not read


def from_pillow(image: Image.Image) -> Picture:
    """The picture that Pillow makes of `image`, which may be loaded already."""
    check_size(*image.size)
    deep = image.mode[0] in "IF"

    def decode() -> Decoded:
        image.load()  # before the orientation is read: loading a TIFF applies it and drops the tag
        return Decoded(deep_samples(image) if deep else image, orientation(image), profile(image.info))

    stored = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    cost = image.width * image.height * _COSTLY.get(image.format or "", 3 * stored if deep else stored)
    return Picture(image.size, cost, decode, deep, image.has_transparency_data)


def from_array(array: np.ndarray) -> Picture:
    """The picture in an `array` [H, W] or [H, W, C]."""
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise ValueError(f"shape {array.shape} is neither [H, W] nor [H, W, C] with up to 4 channels")
    if array.dtype.kind not in "buif":
        raise ValueError(f"an array must hold integers or floats, not {array.dtype}")
    check_size(*array.shape[:2])
    if array.dtype == bool:
        array = array * np.uint8(255)
    if array.dtype == np.uint8:
        return from_pillow(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))
    # NumPy's default integers say nothing of a range: they are as likely to hold 0 to 255 as anything else.
    known = array.dtype.kind == "f" or array.itemsize <= (2 if array.dtype.kind == "u" else 1)
    samples = Samples.of(array, type_range(array.dtype) if known else None)
    return Picture(samples.size, 0, lambda: Decoded(samples), deep=True, alpha=samples.alpha is not None)


def deep_samples(image: Image.Image) -> Samples:
    """The samples of an `image` in one of Pillow's modes I, I;16 and F."""
    values = np.asarray(image)
    key = image.info.get("transparency")
    alpha = (values != key) * np.uint8(255) if isinstance(key, int) else None
    return Samples(values[..., None], type_range(values.dtype), alpha)


def orientation(image: Image.Image) -> int:
    """The EXIF orientation in the metadata of `image` that Pillow has read so far."""
    with suppress(Exception):  # damaged metadata does not spoil a picture
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return 1


def profile(info: dict) -> bytes | None:
    """The ICC profile in an image's `info`."""
    found = info.get("icc_profile")
    return found if isinstance(found, bytes) else None

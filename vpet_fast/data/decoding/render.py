"""From stored pixels to what a model sees: upright, opaque, 8-bit sRGB and resized."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

from .color import flatten, with_alpha
from .formats import ImageSource, with_picture
from .picture import Decoded, Picture
from .samples import Box, Samples, ValueRange, span

BLANK = "is blank when laid over white: its picture is in the alpha channel, or is hidden by it"
_BAND_PIXELS = 1 << 21  # a larger image is converted a band of rows at a time, so it is never copied whole
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)  # the orientations whose upright rows are stored as columns
_BACKWARDS = (3, 4, 7, 8)  # the orientations whose first upright row is stored last


def load_image(
    source: ImageSource, size: int, value_range: ValueRange | None = None, *, strict: bool = False
) -> np.ndarray:
    """The whole image as uint8 [3, size, size], upright and in sRGB. Raises ValueError if unreadable."""
    if value_range is not None:
        value_range = check_range(value_range)

    def render(picture: Picture) -> np.ndarray:
        decoded = picture.decode()
        pixels = resize(decoded, size, value_range)
        if strict and picture.deep and isinstance(decoded.data, Samples):
            _check_fit(decoded.data, value_range)
        if strict and picture.alpha and is_blank(decoded, pixels, value_range):
            raise ValueError(BLANK)
        return pixels

    return with_picture(source, size, render)


def check_range(value_range: object) -> ValueRange:
    """`value_range` as two Python numbers. Raises ValueError unless they are finite and in order."""
    try:
        low, high = map(float, () if isinstance(value_range, str) else value_range)  # type: ignore[call-overload]
    except (TypeError, ValueError, OverflowError):
        low = high = math.nan
    if not 1e-300 < high - low < 1e300:
        raise ValueError(f"a value range is two finite numbers, the lower one first, not {value_range!r}")
    low, high = (int(end) if end.is_integer() and abs(end) < 2**53 else end for end in (low, high))
    return low, high


def resize(decoded: Decoded, size: int, value_range: ValueRange | None) -> np.ndarray:
    """uint8 [3, size, size]: the `decoded` image under `value_range`."""
    width, height = decoded.data.size
    if width * height <= _BAND_PIXELS:
        (image,) = bands(decoded, value_range)
    else:
        # Pillow resizes the rows first and rounds to 8 bits, so doing that band by band changes nothing.
        # Only in a very tall image does it start with the columns, and such a one is kept whole if it can be.
        across, down = (height, width) if decoded.orientation in _SIDEWAYS else (width, height)
        kept = across if down > 100 * across and across * down <= 8 * _BAND_PIXELS else size
        parts = (
            band.resize((kept, band.height), Image.Resampling.BICUBIC) for band in bands(decoded, value_range)
        )
        image = Image.fromarray(np.concatenate([np.asarray(part) for part in parts]))
    image = image.resize((size, size), Image.Resampling.BICUBIC)
    pixels = np.empty((3, size, size), np.uint8)
    for plane, band in zip(pixels, "RGB" if image.mode == "RGB" else "LLL", strict=True):
        plane[:] = np.frombuffer(image.tobytes("raw", band), np.uint8).reshape(size, size)
    return pixels


def bands(decoded: Decoded, value_range: ValueRange | None) -> Iterator[Image.Image]:
    """The `decoded` image under `value_range`, upright and in mode L or RGB, in bands from the top down."""
    turn = _UPRIGHT.get(decoded.orientation)
    for part, profile in _parts(decoded, value_range):
        band = flatten(part, profile)
        yield band if turn is None else band.transpose(turn)


def alpha_histogram(decoded: Decoded, value_range: ValueRange | None) -> np.ndarray:
    """[256]: how many pixels of the `decoded` image have each level of opacity, under `value_range`."""
    parts = _parts(decoded._replace(profile=None), value_range)
    return np.sum([with_alpha(part).getchannel("A").histogram() for part, _ in parts], axis=0)


def is_blank(decoded: Decoded, pixels: np.ndarray, value_range: ValueRange | None) -> bool:
    """True if `decoded` holds a picture that vanishes when it is laid over white.

    `pixels` are the resized image under `value_range`. They rule out most images at no cost.
    """
    if pixels.min() < 254 or not alpha_histogram(decoded, value_range)[:255].any():
        return False
    if any(np.min(band.getextrema()) < 254 for band in bands(decoded, value_range)):
        return False  # a thin line, which only resizing loses
    extremes = np.array([with_alpha(part).getextrema() for part, _ in _parts(decoded, value_range)])
    return bool(np.ptp(extremes, axis=(0, 2)).any())  # an empty canvas has no picture to lose


def _parts(decoded: Decoded, value_range: ValueRange | None) -> Iterator[tuple[Image.Image, bytes | None]]:
    """The 8-bit stored part that makes each upright band, and the profile that is still to be applied."""
    data, orientation, profile = decoded
    if isinstance(data, Samples) and data.rescaled and value_range is None:
        data = data.rescaled()
    if isinstance(data, Samples):
        value_range = data.resolve(value_range)
        yield from ((data.crop(box, value_range, profile), None) for box in _boxes(data.size, orientation))
    elif data.width * data.height <= _BAND_PIXELS:
        yield data, profile
    else:
        yield from ((data.crop(box), profile) for box in _boxes(data.size, orientation))


def _boxes(size: tuple[int, int], orientation: int) -> list[Box]:
    sideways = orientation in _SIDEWAYS
    across, down = size[::-1] if sideways else size
    step = max(1, _BAND_PIXELS // across)
    rows = [(start, min(start + step, down)) for start in range(0, down, step)]
    if orientation in _BACKWARDS:
        rows = [(down - stop, down - start) for start, stop in rows]
    return [(start, 0, stop, across) if sideways else (0, start, across, stop) for start, stop in rows]


def _check_fit(samples: Samples, value_range: ValueRange | None) -> None:
    """Refuses `samples` that seem to be on another scale than `value_range`. Merely dark ones pass."""
    extent, applied = samples.extent(), samples.resolve(value_range)
    if value_range is None:
        other_scale = extent.is_faint(applied)
    else:  # floats from 0 to 1 for a model of integers, or 8-bit data for a model of 16 bits
        unit = samples.color.dtype.kind == "f" and extent.low >= 0 and extent.high <= 1
        other_scale = extent.is_flat(applied) and ((unit and applied[1] >= 255) or extent.fills(255))
    if other_scale or extent.is_clipped(applied):
        raise ValueError(
            f"has values from {span((extent.low, extent.high))}, which the range {span(applied)} "
            "would leave nearly blank; give the value range of such images"
        )

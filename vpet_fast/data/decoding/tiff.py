"""TIFF. tifffile tells what a file holds, and decodes all but the ordinary 8-bit files that Pillow reads."""

from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import Image

from .limits import check_size
from .picture import Decoded, Picture, from_pillow, profile
from .samples import Samples, ValueRange, type_range

MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
BITS, PHOTOMETRIC, ORIENTATION, MAX_SAMPLE_VALUE = 258, 262, 274, 281  # tags
WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK = 0, 1, 2, 3, 5  # values of PHOTOMETRIC
_PREMULTIPLIED, _STRAIGHT = 1, 2  # the kinds of extra sample that are alpha
_MOST_BANDS = 32  # an array whose last axis is longer is taken to end in its width


def read(file: IO[bytes]) -> Picture:
    """The picture in `file`: its first page, or the three channels of a stack."""
    import tifffile

    try:
        tiff = tifffile.TiffFile(file, name="image.tif", _multifile=False)
        page: Any = tiff.pages.first
    except (ValueError, IndexError) as error:
        raise ValueError("is a damaged or truncated TIFF file") from error
    check_size(page.imagewidth, page.imagelength)
    stack = _channel_stack(tiff, page)
    bands = 3 if stack else page.samplesperpixel
    colors, alpha = _layout(page, bands)
    partial = bands > colors + alpha or (stack.size > 3 * page.size if stack else _has_more_pages(tiff))
    if page.dtype is None or page.dtype.kind not in "buif":
        raise ValueError(f"has samples of an unsupported type ({page.dtype or page.bitspersample})")
    deep = page.dtype not in (np.uint8, bool)
    if not deep and not stack and (colors == 1 or page.photometric > _BLACK_IS_ZERO):
        with suppress(OSError, ValueError):  # tifffile knows more layouts and compressions
            return from_pillow(Image.open(file, formats=["TIFF"]))._replace(partial=partial)
    if page.photometric not in (WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK):
        name = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"has {page.dtype} samples in an unsupported colour space ({name})")
    source = stack or page
    check_size(page.imagewidth, page.imagelength, source.nbytes)

    def decode() -> Decoded:
        array = _channels_last(source.asarray(maxworkers=1), source.axes, bool(stack))
        tags = {code: page.tags.valueof(code) for code in (BITS, MAX_SAMPLE_VALUE)}
        samples = Samples(
            array[..., :colors],
            own_range(array[..., :colors], tags),
            array[..., colors] if alpha else None,
            premultiplied=page.extrasamples[:1] == (_PREMULTIPLIED,),
            white_is_zero=page.photometric == WHITE_IS_ZERO,
        )
        turn = page.tags.valueof(ORIENTATION, 1)
        return Decoded(
            samples, turn if isinstance(turn, int) else 1, profile({"icc_profile": page.iccprofile})
        )

    cost = source.nbytes if page.compression == 1 else 2 * source.nbytes + sum(page.databytecounts)
    return Picture((page.imagewidth, page.imagelength), cost, decode, deep, alpha, partial)


def own_range(values: np.ndarray, tags: Any) -> ValueRange:
    """The range of a file with these `values`, by the bit depth that its `tags` state."""
    if values.dtype.kind not in "ub":
        return type_range(values.dtype)
    bits = int(np.max(tags.get(BITS) or 1))
    white = 65535 if bits == 32 else 2**bits - 1
    # Some programs put each image's own maximum in this tag. Only a whole number of bits is a depth.
    stated = int(np.max(tags.get(MAX_SAMPLE_VALUE) or 0))
    is_depth = bits > 8 and stated >= 255 and not stated & (stated + 1) and stated < 2**bits - 1
    return 0, stated if is_depth and values.max() <= stated else white


def _channel_stack(tiff: Any, page: Any) -> Any:
    """The series of grey pages that are the three channels of one image, if the file has one."""
    series = None
    with suppress(Exception):  # damaged metadata does not spoil the first page
        series = tiff.series[0] if tiff.flags - {"uniform"} and page.samplesperpixel == 1 else None
    if series is None:
        return None
    # tifffile calls the axis Q where an array was saved without names for its axes.
    if series.axes == "QYX" and series.shape[2] <= _MOST_BANDS and series.shape[2] < min(series.shape[:2]):
        raise _too_many(series.shape[2])
    channels = dict(zip(series.axes, series.shape, strict=True)).get("C", 1)
    if channels not in (1, 3):
        raise _too_many(channels)
    return series if channels == 3 or (series.axes == "QYX" and series.shape[0] == 3) else None


def _layout(page: Any, bands: int) -> tuple[int, bool]:
    """The number of colour bands, and whether the next band is alpha."""
    extra = page.extrasamples[0] if page.extrasamples else None
    if page.photometric > _BLACK_IS_ZERO:
        colors = min(bands, 4 if page.photometric == _CMYK else 1 if page.photometric == _PALETTE else 3)
        if colors == 2:
            raise _too_many(bands)
        return colors, bands > colors and extra != 0
    if bands == 2 and extra in (_PREMULTIPLIED, _STRAIGHT):
        return 1, True
    if bands not in (1, 3):
        raise _too_many(bands)
    return bands, False


def _too_many(bands: int) -> ValueError:
    return ValueError(f"has {bands} bands, and nothing says which to use; save 1 (grey) or 3 (RGB) of them")


def _has_more_pages(tiff: Any) -> bool:
    """True if a second page follows that is not a smaller copy of the first."""
    with suppress(Exception):
        return tiff.pages[1].shape == tiff.pages.first.shape
    return False


def _channels_last(array: np.ndarray, axes: str, stack: bool) -> np.ndarray:
    """[H, W, C]: the first plane along each axis other than rows, columns and channels."""
    channel = ("C" if "C" in axes else "Q") if stack else "S"
    kept = [axis for axis in axes if axis in ("Y", "X", channel)]
    array = array[tuple(slice(None) if axis in kept else 0 for axis in axes)]
    array = array.transpose([kept.index(axis) for axis in ("Y", "X", channel) if axis in kept])
    return np.atleast_3d(array.view(np.uint8) if array.dtype == bool else array)

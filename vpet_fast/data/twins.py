"""Finding test images whose decoded pixels equal a training image's, while decoding few images in full.

Two images are twins if their pixels are equal as stored, or as shown after orientation, colour profile and
value range. Each step below keeps only the images that still have a match on the other side of the split.
"""

import numpy as np
from PIL import Image

from vpet_fast.data import digests
from vpet_fast.data.decoding import ImageSource, ValueRange
from vpet_fast.data.decoding.formats import open_file, with_picture
from vpet_fast.data.decoding.picture import Decoded, Picture, orientation, profile
from vpet_fast.data.decoding.quiet import NO_WARNINGS
from vpet_fast.data.decoding.render import resize
from vpet_fast.data.decoding.samples import Samples
from vpet_fast.data.survey import JPEG, Survey

_DIGESTS = np.dtype([("tops", "u8", 2), ("wholes", "u8", 2)])  # each as stored and as shown
_THUMBNAIL = 8


def pixel_digests(
    survey: Survey, facts: np.ndarray, test: np.ndarray | None, value_range: ValueRange | None
) -> np.ndarray:
    """[N, 2] uint64: twins across the split share a digest. An image that can have none gets zeros.

    Args:
        survey: Measures the images.
        facts: [N] of FACTS, measured with `compare`.
        test: [N] bool, true for the test images. None, before there is a split, compares all with all.
        value_range: The data set's.
    """

    def in_full(mask: np.ndarray) -> np.ndarray:
        return survey.measure(
            f"digests {value_range}",
            mask,
            _DIGESTS,
            lambda source: with_picture(source, None, lambda picture: _digests(picture, value_range)),
        )

    # 1. The same sides.
    shapes, families = facts["shape"], facts["family"]
    left = _matched(shapes[:, None], test)
    if not left.any():
        return np.zeros((len(facts), 2), np.uint64)
    _, first, group = np.unique(shapes, return_index=True, return_inverse=True)
    leading: np.ndarray = families[first]  # the family of each group's first image
    differing: np.ndarray = families != leading[group]
    mixed = left & np.isin(group, group[differing])

    # 2. The same first rows. Across families, those that are shown count as well as those that are stored.
    altered = survey.measure("altered", mixed & facts["tagged"], np.dtype(bool), _is_altered_jpeg)
    decoded = left & ((facts["top"] == 0) | altered | (mixed & facts["deep"]))
    left &= _matched(np.column_stack([facts["top"], in_full(decoded)["tops"]]), test)

    # 3. Among JPEGs, which may all start with a white margin, the same thumbnail at the smallest scale.
    jpegs = left & ~mixed & (families == JPEG)
    thumbnails = survey.measure("thumbnail", jpegs, np.dtype("u8"), _thumbnail)
    left &= ~jpegs | _matched(thumbnails[:, None], test)
    return in_full(left)["wholes"]


def _matched(keys: np.ndarray, test: np.ndarray | None) -> np.ndarray:
    """[N] bool: one of the image's [N, K] `keys`, other than 0, is held on both sides, or by two images."""
    if test is None:
        ordered = np.sort(keys, axis=1)
        values, holders = np.unique(ordered[np.diff(ordered, prepend=np.uint64(0)) != 0], return_counts=True)
        shared = values[holders > 1]
    else:
        shared = np.intersect1d(keys[test], keys[~test])
    return np.asarray(np.isin(keys, shared[shared != 0]).any(axis=1))


def _digests(picture: Picture, value_range: ValueRange | None) -> tuple[tuple[int, int], ...]:
    decoded = picture.decode()
    shown = digests.of_shown(decoded, value_range)
    if picture.deep and isinstance(decoded.data, Samples):
        stored = (digests.of_samples(decoded.data),) * 2
    else:
        stored = shown if digests.is_plain(decoded) else digests.of_shown(Decoded(decoded.data), None)
    return tuple(zip(stored, shown, strict=True))


def _thumbnail(source: ImageSource) -> int:
    pixels = with_picture(
        source, _THUMBNAIL, lambda picture: resize(Decoded(picture.decode().data), _THUMBNAIL, None)
    )
    return digests.digest((_THUMBNAIL, _THUMBNAIL), [pixels.tobytes()])


def _is_altered_jpeg(source: ImageSource) -> bool:
    """True if the JPEG's header has an orientation or a profile that changes it."""
    assert isinstance(source, str | bytes)
    try:
        with NO_WARNINGS, open_file(source) as file, Image.open(file, formats=["JPEG"]) as image:
            return not digests.is_plain(Decoded(image, orientation(image), profile(image.info)))
    except Exception:  # decoding it in full gives the cause
        return True

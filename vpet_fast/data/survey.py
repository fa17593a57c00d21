"""What opening a data set must know of each image. It decodes as little as it can, and only once."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vpet_fast.data import digests, index
from vpet_fast.data.decode import Unreadable
from vpet_fast.data.decoding import ImageSource, jpeg, png
from vpet_fast.data.decoding.formats import open_file, with_picture
from vpet_fast.data.decoding.picture import Picture
from vpet_fast.data.decoding.render import alpha_histogram, is_blank, resize
from vpet_fast.data.decoding.samples import Samples
from vpet_fast.data.images import Images
from vpet_fast.data.ranges import fit_range

VERSION = 1  # of what is remembered; raise it when decoding or a measurement changes
JPEG, OTHER = 0.25, 0.5  # the families of 8-bit images, which no deep image's white equals


class Facts(NamedTuple):
    """What the survey finds out about one image."""

    readable: bool = True  # as far as the survey has looked
    partial: bool = False  # the file has further pages or bands
    translucent: bool = False  # hardly a pixel is opaque, so the alpha channel may be something else
    blank: bool = False  # white all over when laid over white
    # Of an image with more than 8 bits, signed or float samples:
    deep: bool = False
    integer: bool = False
    low: float = 0.0  # these three are its `Extent`
    median: float = 0.0
    high: float = 0.0
    black: float = 0.0  # these two are its own range
    white: float = 0.0
    # For the search for identical images:
    shape: int = 0  # its two sides, the shorter one first
    top: int = 0  # a digest that images with the same stored pixels share; 0 if it is not known
    family: float = OTHER  # images of one family show alike only if they are stored alike
    tagged: bool = False  # a JPEG that may have an orientation or a profile


_TYPES = {bool: "?", int: "u8", float: "f8"}
FACTS = np.dtype([(name, _TYPES[kind]) for name, kind in Facts.__annotations__.items()])


@dataclass(frozen=True)
class Survey:
    """Measures the images of one data set, and remembers the results in the index by content hash."""

    images: Images
    name: str
    cache_dir: Path | None  # None: remember nothing

    def facts(self, compare: bool) -> np.ndarray:
        """[N] of FACTS. Without `compare`, what only the search for identical images needs is left out."""
        everything = np.ones(len(self.images), bool)
        return self.measure(f"facts {compare}", everything, FACTS, lambda source: _facts(source, compare))

    def measure(
        self, what: str, mask: np.ndarray, dtype: np.dtype, function: Callable[[ImageSource], object]
    ) -> np.ndarray:
        """[N] of `dtype`: `function`, which `what` names, of each image in `mask`.

        Other images, and those that cannot be read, get zeros.
        """
        results = np.zeros(len(mask), dtype)
        rows = np.flatnonzero(mask)
        if not len(rows) or self.images.locations[0] is None:  # placeholders have no pixels
            return results

        def compute(missing: np.ndarray) -> Iterator[object]:
            from tqdm import tqdm

            found = self.images.take(rows[missing]).map(function, batch=min(1 + len(missing) // 256, 32))
            for item in tqdm(
                found, "Checking", len(missing), unit="image", delay=2, leave=False, disable=None
            ):
                yield None if isinstance(item, Unreadable) else item

        key = f"survey {VERSION} {what} {self.images.root or self.name}"
        results[rows] = index.by_content(self.cache_dir, key, self.images.hashes[rows], dtype, compute)
        return results


def _facts(source: ImageSource, compare: bool) -> Facts:
    short = None
    if isinstance(source, str | bytes):
        with suppress(OSError, ValueError, IndexError), open_file(source) as file:  # else Pillow says why
            head = file.read(len(png.MAGIC))
            if head.startswith(jpeg.MAGIC):
                if not compare:
                    return Facts()
                if top := jpeg.read_top(file, digests.TOP_ROWS):
                    digest = digests.of_top(top.rows, top.size)
                    return Facts(shape=_shape(top.size), top=digest, family=JPEG, tagged=top.tagged)
            elif compare and head == png.MAGIC:
                short = png.shortened(file, digests.TOP_ROWS)
    facts, size = with_picture(source, None, lambda picture: (_examine(picture, compare), picture.size))
    if short and not facts.top:
        with suppress(ValueError):
            top_digest = with_picture(
                short, None, lambda picture: digests.of_plain_top(picture.decode(), size)
            )
            return facts._replace(top=top_digest)
    return facts


def _examine(picture: Picture, compare: bool) -> Facts:
    """Only an image that is deep or has transparency is decoded."""
    facts = Facts(partial=picture.partial, shape=_shape(picture.size))
    if not picture.deep and not picture.alpha:
        return facts
    decoded, value_range = picture.decode(), None
    if picture.deep and isinstance(samples := decoded.data, Samples):
        samples.check_finite()
        extent, own = samples.extent(), samples.own_range or (0, 65535)
        integer = samples.color.dtype.kind != "f"
        value_range = fit_range(extent.low, extent.high, own, integer)
        plain = not samples.white_is_zero and digests.is_plain(decoded)
        facts = facts._replace(deep=True, integer=integer, black=own[0], white=own[1], **extent._asdict())
        facts = facts._replace(
            top=digests.of_samples(samples) if compare else 0, family=own[1] if plain else -own[1]
        )
    elif compare:
        facts = facts._replace(top=digests.of_plain_top(decoded, decoded.data.size))
    if picture.alpha and (opacity := alpha_histogram(decoded, value_range))[:255].any():
        translucent = not opacity[250:].any() or opacity[5:250].sum() > 0.95 * opacity.sum()
        blank = is_blank(decoded, resize(decoded, 224, value_range), value_range)
        facts = facts._replace(translucent=translucent and not blank, blank=blank)
    return facts


def _shape(size: tuple[int, int]) -> int:
    return min(size) << 32 | max(size)

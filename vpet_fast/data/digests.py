"""64-bit digests of decoded pixels. No digest is 0, which stands for "not known"."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import xxhash
from PIL import Image

from vpet_fast.data.decoding import ValueRange
from vpet_fast.data.decoding.color import color_mode, to_srgb
from vpet_fast.data.decoding.picture import Decoded
from vpet_fast.data.decoding.render import bands
from vpet_fast.data.decoding.samples import Samples

TOP_ROWS = 8


def of_top(image: Image.Image, size: tuple[int, int]) -> int:
    """The digest of the first rows of `image`, which is the top of a picture of this `size`."""
    rows = _rgb(image if image.height <= 2 * TOP_ROWS else image.crop((0, 0, image.width, TOP_ROWS)))
    return digest(size, [rows[: 3 * TOP_ROWS * image.width]])


def of_plain_top(decoded: Decoded, size: tuple[int, int]) -> int:
    """`of_top` of the 8-bit `decoded` top of a picture of this `size`; 0 unless it shows as it is stored."""
    return of_top(next(bands(decoded, None)), size) if is_plain(decoded) else 0


def of_shown(decoded: Decoded, value_range: ValueRange | None) -> tuple[int, int]:
    """The digests of the top and of the whole of the `decoded` image, as it shows under `value_range`."""
    parts = bands(decoded, value_range)
    first = next(parts)
    width, height = decoded.data.size
    size = (width, height) if first.width == width else (height, width)
    return of_top(first, size), digest(size, map(_rgb, chain([first], parts)))


def of_samples(samples: Samples) -> int:
    """The digest of the values of deep `samples`, whatever their type and byte order."""
    color, alpha = samples.color, samples.alpha
    planes = [color[..., channel] for channel in range(color.shape[2])]
    if all(np.array_equal(plane, planes[0]) for plane in planes[1:]):
        del planes[1:]
    if alpha is not None and alpha.min() < alpha.max():
        planes.append(alpha)
    blocks = (plane[row : row + 256] for plane in planes for row in range(0, len(plane), 256))
    return digest(samples.size, (block.astype(np.float64).tobytes() for block in blocks))


def is_plain(decoded: Decoded) -> bool:
    """True if no orientation or colour profile changes the `decoded` image."""
    data, orientation, profile = decoded
    mode = data.mode if isinstance(data, Samples) else color_mode(data)
    return not 2 <= orientation <= 8 and not (profile and to_srgb(profile, mode))


def digest(size: tuple[int, int], parts: Iterable[bytes]) -> int:
    """The digest of an image of this `size` whose pixels are these `parts`."""
    state = xxhash.xxh3_64(seed=size[0] << 32 | size[1])
    for part in parts:
        state.update(part)
    return state.intdigest() or 1


def _rgb(image: Image.Image) -> bytes:
    return (image if image.mode == "RGB" else image.convert("RGB")).tobytes()

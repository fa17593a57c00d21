"""JPEG and MPO: decoding at a smaller scale, and files that end too early."""

import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from PIL import Image

from .limits import check_size
from .picture import Decoded, Picture, orientation, profile

MAGIC = b"\xff\xd8\xff"
_SCAN, _END = b"\xff\xda", b"\xff\xd9"
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_MODES = {1: "L", 3: "RGB"}
# A JPEG is decoded at 1/2, 1/4 or 1/8 scale only while it stays this many times the target,
# so that the bicubic filter, not the decoder's, determines the result.
_DRAFT_MARGIN = 3


class Top(NamedTuple):
    """The first rows of a JPEG as they are stored."""

    size: tuple[int, int]  # of the whole image
    rows: Image.Image
    tagged: bool  # has metadata that may hold an orientation or a profile


def read(image: Any, file: IO[bytes], size: int | None) -> Picture:
    """The picture in `image`, which Pillow opened from `file`, for a target of `size` pixels a side."""
    stored, info = image.size, image.info
    check_size(*stored)
    draft = None
    if size and min(stored) >= 2 * _DRAFT_MARGIN * size:
        draft = image.draft(None, (_DRAFT_MARGIN * size,) * 2)
    progressive = "progressive" in info

    def decode() -> Decoded:
        # Where the data stops at an end marker, libjpeg fills the rest with mid-grey and raises no error.
        corner = image.load()[-1, -1]
        grey = corner in (128, (128, 128, 128), (127, 127, 127, 127))
        if (progressive or grey) and _ends_early(file, image, stored):
            raise ValueError("image file is truncated (it has an end marker, but data is missing before it)")
        # The scaled sides were rounded up; the draft's box is the part that holds the picture.
        data = image.resize((size, size), Image.Resampling.BICUBIC, box=draft[1]) if draft else image
        return Decoded(data, orientation(image) if "exif" in info or "xmp" in info else 1, profile(info))

    coefficients = 2 * image.layers * stored[0] * stored[1] if progressive else 0
    return Picture(stored, 4 * image.size[0] * image.size[1] + coefficients, decode)


def read_top(file: IO[bytes], count: int) -> Top | None:
    """At least the first `count` rows (up to 8) of `file`, or None for a rare kind of JPEG.

    The decoder is told that the image is 16 rows high, so it skips the rest.
    """
    parts, size, tagged = [MAGIC[:2]], None, False
    for marker, segment in _segments(file):
        if marker in (*_SEQUENTIAL, _PROGRESSIVE):
            size = int.from_bytes(segment[7:9]), int.from_bytes(segment[5:7])
            channels, progressive, height = segment[9], marker == _PROGRESSIVE, min(size[1], 2 * count)
            segment = segment[:5] + height.to_bytes(2) + segment[7:]
        tagged |= marker in (0xE1, 0xE2)
        parts.append(segment)
    if size is None or channels not in _MODES or not parts[-1].startswith(_SCAN):
        return None
    one_scan = not progressive and parts[-1][4] == channels
    parts += file.read(256 * (size[0] + 32) if one_scan else -1), _END  # 32 rows at 8 bytes a pixel
    mode = _MODES[channels]
    return Top(size, Image.frombytes(mode, (size[0], height), b"".join(parts), "jpeg", mode, ""), tagged)


def _segments(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """The marker and bytes of each segment up to the first scan's header. EXIF and profiles come empty."""
    file.seek(2)
    while len(head := file.read(4)) == 4 and head[0] == 0xFF and 0xC0 <= head[1] < 0xFF:
        length = max(int.from_bytes(head[2:]) - 2, 0)
        if 0xE1 <= head[1] <= 0xED:
            file.seek(length, os.SEEK_CUR)
            yield head[1], b""
        else:
            yield head[1], head + file.read(length)
        if head.startswith(_SCAN):
            return


def _ends_early(file: IO[bytes], image: Any, size: tuple[int, int]) -> bool:
    """True if the first image in `file` reaches its end marker before all its data."""
    segments = [segment for _, segment in _segments(file)]
    if not segments or not segments[-1].startswith(_SCAN):
        return False
    scans = segments.pop() + file.read().partition(_END)[0]
    if "progressive" in image.info:
        # Each channel ends with a scan of the last bit (Al = 0) of its last coefficient (Se = 63).
        finished: set[int] = set()
        for scan in scans.split(_SCAN)[1:]:
            header = scan[: int.from_bytes(scan[:2])]
            if len(header) >= 8 and header[-2] == 63 and not header[-1] & 15:
                finished.update(header[3:-3:2])
        return len(finished) < image.layers
    if scans[4] != image.layers:
        return scans.count(_SCAN) < 2
    # Without the marker the decoder asks for more data. The zeros only satisfy its reading ahead.
    try:
        data = b"".join([MAGIC[:2], *segments, scans, bytes(16)])
        Image.frombytes(image.mode, size, data, "jpeg", image.mode, "")
    except ValueError:
        return True
    return False

"""PNG files that Pillow alone misreads or refuses: 16-bit colour, and very large profiles or text."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BytesIO
from typing import IO

from PIL import Image

from .limits import check_size
from .picture import Decoded, Picture, from_pillow, orientation, profile
from .quiet import NO_MESSAGES
from .samples import Samples

MAGIC = b"\x89PNG\r\n\x1a\n"
_COMPRESSED_METADATA = (b"iCCP", b"zTXt", b"iTXt")
_MAX_PROFILE_BYTES = 64 << 20
# Offsets in the file of the fields of its first chunk, IHDR.
_HEIGHT, _DEPTH, _COLOR_TYPE, _INTERLACED, _CRC = 20, 24, 25, 28, 29
_CHANNELS = {2: 3, 4: 2, 6: 4}  # of the colour types other than plain grey and palette


def read(file: IO[bytes], head: bytes) -> Picture:
    """The picture in `file`, whose first bytes are `head`."""
    try:
        image: Image.Image = Image.open(file, formats=["PNG"])
    except ValueError as error:
        if "MAX_TEXT" not in str(error):
            raise
        image = _open_without_metadata(file)
    if head[_DEPTH] != 16 or head[_COLOR_TYPE] not in _CHANNELS:
        picture = from_pillow(image)
        return picture._replace(decode=lambda: _decode(picture, file))

    def decode() -> Decoded:
        import imagecodecs

        for chunk in _chunks(file, lambda kind: kind == b"eXIf"):  # it may follow the pixels
            image.info["exif"] = chunk[8:-4]
        file.seek(0)
        with NO_MESSAGES:
            array = imagecodecs.png_decode(file.read())  # a transparent colour becomes an alpha channel
        return Decoded(Samples.of(array, (0, 65535)), orientation(image), profile(image.info))

    channels = _CHANNELS[head[_COLOR_TYPE]] + ("transparency" in image.info)
    sample_bytes = 2 * channels * image.width * image.height
    check_size(*image.size, sample_bytes)
    return Picture(image.size, sample_bytes + file.seek(0, 2), decode, True, image.has_transparency_data)


def shortened(file: IO[bytes], rows: int) -> bytes | None:
    """`file` with a header that says it has at most `rows` rows, or None if it is interlaced."""
    file.seek(0)
    data = bytearray(file.read())
    data[_HEIGHT:_DEPTH] = min(rows, int.from_bytes(data[_HEIGHT:_DEPTH])).to_bytes(4)
    data[_CRC : _CRC + 4] = zlib.crc32(data[12:_CRC]).to_bytes(4)
    return None if data[_INTERLACED] else bytes(data)


def _decode(picture: Picture, file: IO[bytes]) -> Decoded:
    """Pillow meets the text that follows the pixels only when it decodes them."""
    try:
        return picture.decode()
    except ValueError as error:
        if "MAX_TEXT" not in str(error):
            raise
    return from_pillow(_open_without_metadata(file)).decode()


def _open_without_metadata(file: IO[bytes]) -> Image.Image:
    """Pillow refuses a file with a compressed chunk over 1 MiB, by a limit that is global."""
    kept = _chunks(file, lambda kind: kind not in _COMPRESSED_METADATA)
    image = Image.open(BytesIO(b"".join([MAGIC, *kept])), formats=["PNG"])
    for chunk in _chunks(file, lambda kind: kind == b"iCCP"):
        with suppress(zlib.error):
            packed = chunk[8:-4].partition(b"\0")[2][1:]  # after the profile's name and compression method
            image.info["icc_profile"] = zlib.decompressobj().decompress(packed, _MAX_PROFILE_BYTES)
    return image


def _chunks(file: IO[bytes], wanted: Callable[[bytes], bool]) -> Iterator[bytes]:
    """Each chunk whose type is `wanted`, whole: length, type, data and checksum."""
    end = file.seek(0, 2)
    file.seek(len(MAGIC))
    while len(head := file.read(8)) == 8:
        length = min(int.from_bytes(head[:4]) + 4, end)
        if wanted(head[4:]):
            yield head + file.read(length)
        else:
            file.seek(length, 1)

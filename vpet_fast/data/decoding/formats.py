"""From a path, bytes, a PIL image or an array to the reader of its format. Content decides, never a name."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from io import BytesIO
from typing import IO, Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from . import jpeg, png, tiff
from .limits import BUDGET, SMALL_BYTES, TOO_MANY_PIXELS, OutOfMemory, check_size
from .picture import Decoded, Picture, from_array, from_pillow, orientation, profile
from .quiet import NO_MESSAGES, NO_WARNINGS
from .samples import Samples

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_JPEG2000_SIZ = b"\xff\x4f\xff\x51"  # starts the codestream; the first channel's depth is 38 bytes after it
_UNSUPPORTED = {b"%PDF": "PDF", b"\x93NUMPY": "NumPy", b"SIMPLE  =": "FITS", b"PK\3\4": "zip", b"8BPS": "PSD"}


def with_picture[T](source: ImageSource, size: int | None, use: Callable[[Picture], T]) -> T:
    """`use` of the picture in `source`, within the memory budget. Any failure is a ValueError with its cause.

    A large JPEG is decoded at a smaller scale if a target `size` is given.
    """
    try:
        with NO_WARNINGS:
            if isinstance(source, Image.Image):
                source = unread_file(source) or source
            if isinstance(source, Image.Image):
                with NO_MESSAGES:
                    return _use(_from_image(source), use)
            if isinstance(source, np.ndarray):
                return _use(from_array(source), use)
            with open_file(source) as file:
                head = file.read(132)
                if head.startswith(jpeg.MAGIC):
                    return _use(jpeg.read(Image.open(file, formats=["JPEG"]), file, size), use)
                with NO_MESSAGES if head.startswith(tiff.MAGICS) else nullcontext():
                    return _use(_from_file(file, head), use)
    except OutOfMemory:
        raise
    except MemoryError:
        raise OutOfMemory("needs more memory to decode than this process's memory limit leaves") from None
    except Exception as error:  # on a damaged file the decoders raise almost anything
        raise ValueError(_cause(error)) from error


def open_file(source: str | os.PathLike[str] | bytes) -> AbstractContextManager[IO[bytes]]:
    """A seekable file of `source`, which is a path or a file's bytes."""
    if isinstance(source, bytes):
        return BytesIO(source)
    file = open(os.fspath(source), "rb")  # noqa: PTH123, SIM115 (a Path for each image costs time)
    if file.seekable():
        return file
    with file:
        return BytesIO(file.read())


def _use[T](picture: Picture, use: Callable[[Picture], T]) -> T:
    if picture.cost < SMALL_BYTES:
        return use(picture)
    with BUDGET.reserve(picture.cost):
        return use(picture)


def _cause(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "is damaged, or a variant of its format that cannot be decoded"
    if isinstance(error, Image.DecompressionBombError):
        return TOO_MANY_PIXELS
    if isinstance(error, ModuleNotFoundError):
        return f"needs the package {error.name} to be decoded"
    text = " ".join((getattr(error, "strerror", None) or str(error) or type(error).__name__).split())
    plain = isinstance(error, OSError | ValueError) and not text.startswith("decoder error")
    return text if plain else f"is damaged ({text})"


def unread_file(image: Any) -> str | bytes | None:
    """The file of an image that Pillow has opened but not decoded. Pillow's own decoding may lose bits."""
    if not getattr(image, "tile", None) or image.format not in ("JPEG", "MPO", "PNG", "TIFF", *_others()):
        return None
    if image.tell() != 0:
        return None
    if image.filename:
        return os.fsdecode(image.filename)
    if image.fp is None:
        return None
    image.fp.seek(0)  # Pillow seeks again before it decodes
    return image.fp.read()


def _from_image(image: Any) -> Picture:
    """A caller's PIL image. Pillow leaves the tags of a deep TIFF unapplied."""
    picture = from_pillow(image)
    if not picture.deep or image.format != "TIFF":
        return picture

    def decode() -> Decoded:
        decoded, tags = picture.decode(), image.tag_v2
        samples = decoded.data
        assert isinstance(samples, Samples)
        inverted = tags.get(tiff.PHOTOMETRIC) == tiff.WHITE_IS_ZERO
        own_range = tiff.own_range(samples.color, tags)
        return decoded._replace(data=replace(samples, own_range=own_range, white_is_zero=inverted))

    return picture._replace(decode=decode)


def _from_file(file: IO[bytes], head: bytes) -> Picture:
    file.seek(0)
    if head.startswith(png.MAGIC):
        return png.read(file, head)
    if head.startswith(tiff.MAGICS):
        return tiff.read(file)
    if (
        head[4:8] == b"ftyp"
        and head[8:12] in _HEIF_BRANDS
        and b"avif" not in head[: int.from_bytes(head[:4])]
    ):
        return _from_heif(file)
    try:
        image = Image.open(file, formats=_others())
    except UnidentifiedImageError:
        names = [name for magic, name in _UNSUPPORTED.items() if head.startswith(magic)]
        if names := ["DICOM"] if head[128:] == b"DICM" else names:
            raise ValueError(f"is a {names[0]} file, not an image in a supported format") from None
        raise ValueError("not an image in a supported format" if head else "empty file") from None
    return _with_all_bits(image, file, head) or from_pillow(image)


@cache
def _others() -> list[str]:
    """The other decoders that a file may reach. Left open, EPS would start Ghostscript."""
    Image.init()
    return [name for name in ("WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF") if name in Image.OPEN]


def _from_heif(file: IO[bytes]) -> Picture:
    """The primary image. libheif turns it upright, so its EXIF orientation must not be applied again."""
    import pillow_heif

    heif = pillow_heif.open_heif(file)
    check_size(heif.size[0], heif.size[1])

    def decode() -> Decoded:
        return from_pillow(heif.to_pillow()).decode()._replace(orientation=1)

    return Picture(heif.size, 12 * heif.size[0] * heif.size[1], decode, heif.mode[0] == "I", heif.has_alpha)


def _with_all_bits(image: Any, file: IO[bytes], head: bytes) -> Picture | None:
    """A deep PNM or JPEG 2000 file. Pillow rescales their samples, so no value range could be applied."""
    channels, picture = len(image.getbands()), from_pillow(image)
    if head[:2] in (b"P5", b"P6"):
        _, _, offset, arguments = image.tile[0]
        if isinstance(arguments, str) or (white := arguments[-1]) <= 255:
            return None
        own_range = 0, white

        def unpack(data: bytes) -> np.ndarray:
            if len(data) < offset + sample_bytes:
                raise ValueError("image file is truncated")
            return np.frombuffer(data, ">u2", sample_bytes // 2, offset).reshape(*image.size[::-1], channels)

    elif image.format == "JPEG2000" and image.mode != "CMYK":
        file.seek(0)
        depth = int.from_bytes(file.read().partition(_JPEG2000_SIZ)[2][38:39])
        if (bits := (depth & 127) + 1) <= 8:
            return None
        black = -(1 << bits - 1) if depth & 128 else 0
        own_range = black, black + (1 << bits) - 1

        def unpack(data: bytes) -> np.ndarray:
            import imagecodecs

            with NO_MESSAGES:
                return imagecodecs.jpeg2k_decode(data)

    else:
        return None
    sample_bytes = 2 * channels * image.width * image.height
    check_size(image.width, image.height, sample_bytes)

    def decode() -> Decoded:
        file.seek(0)
        samples = replace(Samples.of(unpack(file.read()), own_range), rescaled=lambda: picture.decode().data)
        return Decoded(samples, orientation(image), profile(image.info))

    return picture._replace(cost=picture.cost + sample_bytes, decode=decode, deep=True)

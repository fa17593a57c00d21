import itertools
import pickle
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from image_files import picture, png, put, resized
from vpet_fast.data import MAX_PIXELS, Images, Unreadable, load_image, read_images
from vpet_fast.errors import VPetError

CLEAN = picture("clean", 23, 14)
GREY = CLEAN.convert("L")


def saved(image, path, **options):
    image.save(path, **options)
    return path


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 33))
def test_any_shape_is_pillows_bicubic_resize(width, height, size):
    image = picture(size, width, height)
    for source in (image, np.asarray(image), np.asarray(image).astype(np.uint16) * 257):
        assert_array_equal(load_image(source, size), resized(image, size), strict=True)


@pytest.mark.parametrize(
    ("image", "name", "options", "twin"),
    [
        (CLEAN, "a.tiff", {}, CLEAN),
        (CLEAN, "a.bmp", {}, CLEAN),
        (CLEAN, "a.webp", {"lossless": True}, CLEAN),
        (CLEAN, "猫 ñ.JPG", {"format": "PNG"}, CLEAN),
        (CLEAN.convert("CMYK"), "a.tif", {}, CLEAN),
        (CLEAN.convert("RGBA"), "a.png", {}, CLEAN),
        (CLEAN.quantize(), "a.png", {}, CLEAN.quantize()),
        (CLEAN.quantize(), "a.gif", {"save_all": True, "append_images": [GREY]}, CLEAN.quantize()),
        (CLEAN.convert("1"), "a.png", {}, CLEAN.convert("1")),
        (GREY, "a.png", {}, GREY),
        (GREY.convert("LA"), "a.png", {}, GREY),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "a.png", {}, GREY),
        (Image.fromarray((np.asarray(GREY).astype(np.uint16) * 257).astype(">u2")), "a.tif", {}, GREY),
        (Image.fromarray(np.asarray(GREY).astype(np.int32) * 257), "a.tif", {}, GREY),
        (Image.fromarray(np.asarray(GREY).astype(np.float32) / 255), "a.tif", {}, GREY),
    ],
)
def test_a_file_gives_the_pixels_of_its_clean_twin(tmp_path, image, name, options, twin):
    path = saved(image, tmp_path / name, **options)
    with Image.open(path) as opened:
        for source in (path, str(path), path.read_bytes(), opened):
            assert_array_equal(load_image(source, 16), resized(twin, 16))


def test_transparent_pixels_are_white_whatever_lies_under_them(tmp_path):
    palette = CLEAN.quantize(4)
    hidden = np.asarray(palette) == 0
    twin = Image.fromarray(np.where(hidden[..., None], np.uint8(255), np.asarray(palette.convert("RGB"))))
    rgba = np.dstack([palette.convert("RGB"), np.where(hidden, 0, 255).astype(np.uint8)])
    for source in (rgba, saved(palette, tmp_path / "a.png", transparency=0)):
        assert_array_equal(load_image(source, 16), resized(twin, 16))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_is_applied_once(tmp_path, orientation, suffix):
    path = saved(CLEAN, tmp_path / f"a.{suffix}", exif=exif(orientation))
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
        for source in (path, image, upright):
            assert_array_equal(load_image(source, 16), resized(upright, 16))


def test_damaged_exif_does_not_spoil_the_picture(tmp_path):
    path = saved(CLEAN, tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    assert_array_equal(load_image(path, 16), resized(CLEAN, 16))


@pytest.mark.parametrize(("mode", "orientation"), [("RGB", 1), ("RGB", 6), ("CMYK", 3), ("L", 8)])
def test_a_large_jpeg_decoded_at_a_smaller_scale_is_close_to_its_full_decode(tmp_path, mode, orientation):
    photo = picture("photo", 40, 30).resize((1203, 901), Image.BICUBIC).convert(mode)
    path = saved(photo, tmp_path / "a.jpg", exif=exif(orientation), quality=92)
    pixels = load_image(path, 32)
    with Image.open(path) as image:
        assert_array_equal(load_image(image, 32), pixels)
        assert image.size == photo.size  # the caller's image is left as it was
        error = np.abs(pixels.astype(int) - resized(ImageOps.exif_transpose(image), 32))
    assert 0 < error.mean() < 1
    assert error.max() <= 6


@pytest.mark.parametrize("side", [int(MAX_PIXELS**0.5) + 1, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    header = b"IHDR" + struct.pack(">II", side, side) + png(0)[24:29]
    data = png(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + png(0)[33:]
    with pytest.raises(VPetError, match="limit of 175,000,000 pixels"):
        load_image(data, 8)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (np.zeros((3, 8, 8), np.uint8), "shape"),
        (np.zeros((8, 8, 3), np.int64), "int64 values"),
        (np.zeros((8, 8, 3), np.complex64), "complex64"),
        (Image.fromarray(np.full((8, 8), 300, np.float32)), "outside 0 to 1"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "supported format"),
    ],
)
def test_ambiguous_or_unsupported_input_is_refused(source, reason):
    with pytest.raises(VPetError, match=reason):
        load_image(source, 8)


def test_reading_keeps_order_and_names_each_bad_file(tmp_path):
    paths = [put(tmp_path / f"{number}.png", number) for number in range(40)]
    paths[3].write_bytes(png(3)[:100])
    paths[7].write_text("<html>")
    paths[11].write_bytes(b"")
    paths[12].unlink()
    images = Images.from_files([*map(str, paths)], tmp_path, tmp_path / "cache")
    for stream in (read_images(paths, 8), pickle.loads(pickle.dumps(images)).read(8)):
        for number, (path, item) in enumerate(zip(paths, stream, strict=True)):
            if number in (3, 7, 11, 12):
                assert isinstance(item, Unreadable)
                assert item.name == str(path)
            else:
                assert_array_equal(item, resized(picture(number), 8))


def test_an_endless_source_is_read_only_a_little_ahead():
    drawn = itertools.count()
    stream = read_images((CLEAN for _ in drawn), 8)
    assert len(list(itertools.islice(stream, 5))) == 5
    assert next(drawn) < 2000


def test_the_digest_follows_contents_and_order_but_not_names():
    arrays = [np.asarray(picture(number)) for number in range(3)]
    images = Images.from_arrays(arrays, "a")
    assert images.digest == Images.from_arrays(arrays[::-1], "b").take([2, 1, 0]).digest
    others = (images.take([1, 0, 2]), images.take([0, 1]), images.take([]), Images.placeholder(3, "a"))
    assert len({images.digest, *(other.digest for other in others)}) == 5


def test_the_package_imports_nothing_heavy():
    heavy = {"torch", "sklearn", "pyarrow", "huggingface_hub"}
    code = f"import sys; sys.path[:0] = {sys.path}; import vpet_fast.data; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

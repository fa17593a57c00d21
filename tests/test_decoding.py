"""Files that are easy to misread give their clean twin's pixels, or are refused with the cause."""

import io
import logging
import shutil
import subprocess
import sys
import threading
import time
import warnings
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image, ImageCms, ImageOps

from awkward_images import (
    black_ink_profile,
    encoded,
    exif,
    grey_of,
    linear_light,
    linear_profile,
    png16,
    scene,
    tiff,
    with_chunks,
)
from image_files import resized
from vpet_fast.data import Images, Unreadable, decoding, load_image, read_images
from vpet_fast.data.decoding import limits, render
from vpet_fast.errors import VPetError

RGB = scene()
GREY = grey_of(RGB)
RGB16, GREY16 = RGB.astype(np.uint16), GREY.astype(np.uint16)
PLANES = np.moveaxis(RGB, 2, 0)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
LEFT = np.arange(48) < 20  # the columns that some cases make transparent
WHITENED = np.where(LEFT[:, None], np.uint8(255), RGB)
ALPHA = np.broadcast_to(~LEFT, GREY.shape).astype(np.uint16)
JPEG = encoded(RGB, "JPEG", quality=95)
TWELVE = (0, 4095)
LARGE_TEXT = b"a\0\0" + zlib.compress(bytes(2 << 20))


def expected(pixels):
    return resized(Image.fromarray(pixels), 32)


def heic(pixels, **options):
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(
        buffer := io.BytesIO(), quality=-1, chroma=444, **options
    )
    return buffer.getvalue()


def packed_tiff(values):
    """Two 12-bit samples in three bytes."""
    bits = np.unpackbits(values.astype(">u2").view(np.uint8).reshape(*values.shape, 2), axis=2)[..., 4:]
    buffer = io.BytesIO(tiff(np.packbits(bits.reshape(len(values), -1), axis=1), metadata=None))
    with tifffile.TiffFile(buffer) as file:
        file.pages[0].tags["ImageWidth"].overwrite(values.shape[1])
        file.pages[0].tags["BitsPerSample"].overwrite(12)
    return buffer.getvalue()


def pnm(values, white):
    return b"P%d 48 40 %d\n" % (3 + values.ndim, white) + values.astype(">u2").tobytes()


def keyed_png(values):
    """A PNG whose left columns have the colour that it declares transparent."""
    values[:, LEFT] = 300
    return png16(values, tRNS=values[:1, 0].astype(">u2").tobytes())


def stack(planes, axes, **options):
    return tiff(planes, photometric="minisblack", metadata={"axes": axes}, **options)


def cut_and_ended(data):
    return data[: len(data) // 2] + b"\xff\xd9"


EXACT = {  # the source, its value range, and its twin
    "12 bits in 16": lambda: (tiff(GREY16 * 16), TWELVE, GREY),
    "12 bits in 16, RGB": lambda: (tiff(RGB16 * 16), TWELVE, RGB),
    "LZW, big-endian": lambda: (tiff(RGB16 * 16, compression="lzw", byteorder=">"), TWELVE, RGB),
    "tiled BigTIFF": lambda: (tiff(GREY16 * 16, tile=(16, 16), bigtiff=True), TWELVE, GREY),
    "8 bits in 16": lambda: (tiff(GREY16), (0, 255), GREY),
    "narrow band": lambda: (tiff(GREY16 + 29300), (29300, 29555), GREY),
    "stated white": lambda: (tiff(GREY16 * 16, extratags=[(281, "H", 1, 4095)]), None, GREY),
    "stated maximum": lambda: (tiff(GREY16 * 128, extratags=[(281, "H", 1, 32640)]), None, GREY // 2),
    "packed": lambda: (packed_tiff(GREY16 * 16), None, GREY),
    "white is zero": lambda: (tiff(~(GREY16 * 257), photometric="miniswhite"), None, GREY),
    "white is zero, 12 bits": lambda: (tiff(4095 - GREY16 * 16, photometric="miniswhite"), TWELVE, GREY),
    "white is zero, 8 bits": lambda: (tiff(~GREY, photometric="miniswhite"), TWELVE, GREY),
    "signed 8 bits": lambda: (tiff((GREY16 - 128).astype(np.int8)), None, GREY),
    "signed 16 bits": lambda: (tiff(GREY.astype(np.int16) * 8 - 1024), (-1024, 1023), GREY),
    "float RGB": lambda: (tiff((RGB / 255).astype(np.float32)), None, RGB),
    "half floats": lambda: (tiff((GREY / 255).astype(np.float16)), None, GREY),
    "doubles in -1 to 1": lambda: (tiff(RGB / 127.5 - 1), (-1, 1), RGB),
    "ImageJ channels": lambda: (stack(PLANES, "CYX", imagej=True), None, RGB),
    "ImageJ hyperstack": lambda: (stack(np.stack([PLANES, ~PLANES]), "ZCYX", imagej=True), None, RGB),
    "OME channels": lambda: (stack(PLANES * np.uint16(16), "CYX", ome=True), TWELVE, RGB),
    "unnamed planes": lambda: (tiff(PLANES, photometric="minisblack"), None, RGB),
    "time series": lambda: (stack(np.stack([GREY, ~GREY, ~GREY]), "TYX", imagej=True), None, GREY),
    "three bands": lambda: (tiff(PLANES, photometric="minisblack", planarconfig="separate"), None, RGB),
    "turned TIFF": lambda: (tiff(np.rot90(RGB16) * 257, extratags=[(274, "H", 1, 6)]), None, RGB),
    "16-bit CMYK": lambda: (tiff(np.dstack([~RGB, 0 * GREY]) * np.uint16(257), photometric=5), None, RGB),
    "16-bit PNG": lambda: (png16(GREY16 * 16), TWELVE, GREY),
    "16-bit RGB PNG": lambda: (png16(RGB16 * 16), TWELVE, RGB),
    "high byte": lambda: (png16(RGB16 * 256 + 255), None, RGB),
    "turned PNG": lambda: (png16(np.rot90(RGB16) * 257, eXIf=exif(6).tobytes()[6:]), None, RGB),
    "16-bit alpha": lambda: (png16(np.dstack([RGB16 * 16, ALPHA * 65535])), TWELVE, WHITENED),
    "12-bit alpha": lambda: (tiff(np.dstack([RGB16 * 16, ALPHA * 4095])), TWELVE, WHITENED),
    "grey and alpha": lambda: (png16(np.dstack([GREY16 * 16, ALPHA * 65535])), TWELVE, grey_of(WHITENED)),
    "transparent grey": lambda: (keyed_png(GREY16 * 257), None, grey_of(WHITENED)),
    "transparent RGB": lambda: (keyed_png(RGB16 * 257), None, WHITENED),
    "black ink in alpha": lambda: (encoded(np.dstack([0 * RGB, ~GREY])), None, GREY),
    "large profile": lambda: (encoded(RGB, icc_profile=SRGB + bytes(2 << 20)), None, RGB),
    "large text": lambda: (with_chunks(encoded(RGB), -12, zTXt=LARGE_TEXT), None, RGB),
    "sRGB profile": lambda: (encoded(RGB, icc_profile=SRGB), None, RGB),
    "damaged profile": lambda: (encoded(RGB, icc_profile=SRGB[:200]), None, RGB),
    "PGM": lambda: (pnm(GREY16 * 16, 65535), TWELVE, GREY),
    "PPM": lambda: (pnm(RGB16 * 16, 65535), TWELVE, RGB),
    "PPM's own white": lambda: (pnm(RGB16 * 4, 1020), None, RGB),
    "JPEG 2000": lambda: (imagecodecs.jpeg2k_encode(RGB16 * 16, level=0), TWELVE, RGB),
    "8 bits ignore the range": lambda: (encoded(RGB), TWELVE, RGB),
    "uint16 array": lambda: ((RGB16 * 16).astype(">u2"), TWELVE, RGB),
    "float array": lambda: (RGB / 255, None, RGB),
    "int64 array": lambda: (RGB.astype(np.int64), (0, 255), RGB),
    "mask": lambda: ((GREY > 99).astype(np.uint16), (0, 1), (GREY > 99) * np.uint8(255)),
    "PIL image": lambda: (Image.fromarray(GREY16 * 16), TWELVE, GREY),
    "unread PIL image": lambda: (Image.open(io.BytesIO(png16(RGB16 * 16))), TWELVE, RGB),
}  # fmt: skip


@pytest.mark.parametrize("case", EXACT)
def test_an_awkward_image_gives_its_twins_pixels(case):
    source, value_range, twin = EXACT[case]()
    assert_array_equal(load_image(source, 32, value_range, strict=True), expected(twin), strict=True)


def test_a_loaded_pil_image_keeps_the_meaning_of_its_tags():
    image = Image.open(io.BytesIO(tiff(~(GREY16 * 257), photometric="miniswhite")))
    image.load()
    assert_array_equal(load_image(image, 32), expected(GREY))


def linear(pixels, white=255):
    return np.rint(linear_light(pixels) * white).astype(np.uint8 if white == 255 else np.uint16)


def in_black_ink():
    lightness = np.asarray(Image.fromarray(np.dstack([GREY] * 3)).convert("LAB"))[..., 0]
    inks = Image.frombytes("CMYK", (48, 40), np.dstack([RGB, ~lightness]).tobytes())
    return encoded(inks, "TIFF", icc_profile=black_ink_profile())


CLOSE = {  # the source, its twin, and the largest error that its encoding explains
    "linear": lambda: (encoded(linear(RGB), icc_profile=linear_profile()), RGB, 7),
    "linear, large": lambda: (encoded(linear(RGB), icc_profile=linear_profile() + bytes(2 << 20)), RGB, 7),
    "linear grey": lambda: (encoded(linear(GREY), icc_profile=linear_profile(grey=True)), GREY, 7),
    "linear, alpha": lambda: (
        encoded(np.dstack([linear(RGB), ALPHA.astype(np.uint8) * 255]), icc_profile=linear_profile()),
        WHITENED,
        7,
    ),
    "linear, 16 bits": lambda: (tiff(linear(RGB // 8, 65535), iccprofile=linear_profile()), RGB // 8, 1),
    "linear grey, 16 bits": lambda: (tiff(linear(GREY, 65535), iccprofile=linear_profile(True)), GREY, 1),
    "CMYK": lambda: (in_black_ink(), GREY, 4),
    "HEIC": lambda: (heic(RGB), RGB, 3),
    "turned HEIC": lambda: (heic(np.rot90(RGB).copy(), exif=exif(6).tobytes()), RGB, 3),
    "HEIC with a profile": lambda: (heic(linear(RGB | 64), icc_profile=linear_profile()), RGB | 64, 6),
}  # fmt: skip


@pytest.mark.parametrize("case", CLOSE)
def test_profiles_and_heic_give_nearly_the_twins_pixels(case):
    source, twin, error = CLOSE[case]()
    assert np.abs(load_image(source, 32).astype(int) - expected(twin)).max() <= error


def test_an_mpo_gives_its_first_picture():
    data = encoded(RGB, "MPO", quality=95, save_all=True, append_images=[Image.fromarray(~RGB)])
    assert_array_equal(load_image(data, 32), load_image(JPEG, 32))


REFUSED = {
    "4 bands": lambda: tiff(np.concatenate([PLANES, PLANES[:1]]), photometric=1, planarconfig="separate"),
    "13 bands": lambda: tiff(np.dstack([GREY16] * 13), photometric="minisblack", planarconfig="contig"),
    "7 bands": lambda: tiff(np.dstack([GREY16] * 7)),
    "2 bands": lambda: stack(PLANES[:2], "CYX", imagej=True),
    "NaN": lambda: tiff(np.where(LEFT, np.nan, GREY / 255).astype(np.float32)),
    "infinite": lambda: np.where(LEFT, np.inf, GREY / 255),
    r"negative values \(-1024 to 1016\)": lambda: tiff(GREY.astype(np.int16) * 8 - 1024),
    "outside 0 to 1": lambda: tiff(RGB.astype(np.float32)),
    "DICOM": lambda: bytes(128) + b"DICM" + bytes(64),
    "truncated TIFF": lambda: tiff(GREY)[:8],
    "complex": lambda: tiff(GREY.astype(np.complex64)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_ambiguous_image_is_refused_with_the_cause(cause):
    with pytest.raises(VPetError, match=cause):
        load_image(REFUSED[cause](), 32)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_that_ends_early_is_truncated_but_a_grey_corner_is_not(mode, options):
    pixels = scene(1, 200, 160)
    pixels[-48:, -48:] = 128
    data = encoded(Image.fromarray(pixels).convert(mode), "JPEG", quality=95, **options)
    assert_array_equal(load_image(data, 32), resized(Image.open(io.BytesIO(data)), 32))
    for size in (32, 8):  # the second is decoded at a smaller scale
        with pytest.raises(VPetError, match="truncated"):
            load_image(cut_and_ended(data), size)


@pytest.mark.parametrize(
    ("source", "value_range", "cause"),
    [
        (GREY16 * 16, None, "0 to 4080, which the range 0 to 65535"),
        (GREY16 + 29300, None, "29300 to 29555"),
        (GREY16 * 257, TWELVE, "the range 0 to 4095"),
        (GREY / 255, TWELVE, "the range 0 to 4095"),
        (GREY16, (0, 65535), "0 to 255, which the range 0 to 65535"),
        (np.dstack([RGB, 0 * GREY]), None, "blank when laid over white"),
        (np.dstack([0 * RGB + 255, GREY]), None, "blank when laid over white"),
    ],
)
def test_strict_reading_refuses_what_would_be_nearly_blank(source, value_range, cause):
    assert load_image(source, 8, value_range).shape == (3, 8, 8)
    (result,) = read_images([source], 8, value_range, strict=True)
    assert cause in result.reason


def hairline():
    canvas = np.zeros((400, 400, 4), np.uint8)
    canvas[200, 200, 3] = 255
    return canvas


@pytest.mark.parametrize(
    ("source", "value_range", "shade"),
    [
        (GREY16 // 32, TWELVE, 0),
        (GREY16 // 4 + 100, (0, 65535), 0),
        (GREY16 // 32, None, 0),
        (65535 - GREY16, None, 255),
        (65535 - GREY16, (0, 65535), 255),
        (GREY / 255_000, None, 0),
        (GREY / 255_000, (0, 1), 0),
        (np.zeros((9, 9, 4), np.uint8), None, 255),
        (hairline(), None, 255),
    ],
)
def test_strict_reading_accepts_what_is_simply_dark_or_white(source, value_range, shade):
    assert (load_image(source, 8, value_range, strict=True) == shade).all()


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(-(2**20), 2**20), st.integers(1, 2**17), st.sampled_from([np.int32, np.float64]))
def test_a_range_maps_its_ends_to_black_and_white_and_keeps_order(low, width, dtype):
    values = np.linspace(low - width, low + 2 * width, 31).round().astype(dtype)
    row = load_image(np.tile(values, (31, 1)), 31, (low, low + width))[0, 0].astype(int)
    assert np.abs(row - np.clip((values - low) / width, 0, 1) * 255).max() <= 1
    assert (row[10], row[20]) == (0, 255)
    assert (np.diff(row) >= 0).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_converting_in_bands_changes_no_pixel(monkeypatch, orientation):
    monkeypatch.setattr(render, "_BAND_PIXELS", 300)
    data = encoded(np.dstack([RGB, GREY]), exif=exif(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    whole = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
    deep = png16(np.dstack([RGB16, GREY16]) * 257, eXIf=exif(orientation).tobytes()[6:])
    for source in (data, deep):
        assert_array_equal(load_image(source, 17), resized(whole, 17))


def test_a_very_tall_image_in_bands_is_still_pillows_resize(monkeypatch):
    monkeypatch.setattr(render, "_BAND_PIXELS", 1000)
    pixels = np.random.default_rng(0).integers(0, 256, (900, 8, 3), np.uint8)
    assert_array_equal(load_image(pixels, 32), expected(pixels))


def test_no_library_speaks_and_no_setting_stays_changed(capfd, caplog):
    broken_exif = b"Exif\0\0II*\0\x08\0\0\0\x03\0\x0e\x01\x02\0\0\xff\0\0\x30\0\0\0"
    lzw = bytearray(encoded(RGB, "TIFF", compression="tiff_lzw"))
    lzw[40:400] = b"\xff" * 360
    sources = [encoded(RGB, "JPEG", quality=95, exif=broken_exif), png16(RGB16, iCCP=b"a\0\0b"), bytes(lzw)]
    sources += [tiff(GREY16)[:150]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = list(warnings.filters)
        results = list(read_images(sources * 8, 32))
        assert warnings.filters == before
    assert_array_equal(results[0], load_image(JPEG, 32))
    assert [isinstance(result, Unreadable) for result in results[:4]] == [False, False, True, True]
    assert (caught, caplog.records, capfd.readouterr().err) == ([], [], "")
    assert not logging.getLogger("tifffile").filters
    with pytest.raises(OSError, match=r"-2|broken"):
        Image.open(io.BytesIO(lzw)).load()
    assert capfd.readouterr().err  # libtiff's own handler is back


def test_any_damage_gives_pixels_or_a_cause_of_one_line(capfd):
    random = np.random.default_rng(0)
    files = [JPEG, png16(RGB16), tiff(RGB16, compression="zlib"), tiff(RGB), heic(RGB), pnm(RGB16, 4095)]
    refused = 0
    for data in files * 15:
        damaged = np.frombuffer(data, np.uint8)[: random.integers(len(data) // 2, 2 * len(data))].copy()
        damaged[random.integers(0, 300, 2)] = random.integers(0, 256, 2)
        (result,) = read_images([damaged.tobytes()], 8)
        if isinstance(result, Unreadable):
            refused += 1
            assert len(result.reason.splitlines()) == 1
    assert refused > 20
    assert capfd.readouterr().err == ""


def test_threads_share_one_memory_budget():
    budget, inside, most = limits.MemoryBudget(), [], []

    def work():
        with budget.reserve(limits.MAX_BYTES // 2):
            inside.append(1)
            time.sleep(0.02)
            most.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=work) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(most) == 6
    assert max(most) <= 2


def test_an_image_too_large_for_the_container_is_refused_but_not_cached_as_unreadable(tmp_path, monkeypatch):
    (tmp_path / "limit").write_text("1000000\n")
    monkeypatch.setattr(limits, "_CGROUP_LIMITS", [tmp_path / "limit"])
    large = np.zeros((2000, 2000, 3), np.uint8)
    assert "needs about 15 MiB" in next(read_images([large], 8)).reason
    with pytest.raises(VPetError, match="a/0 needs about 15 MiB"):
        list(Images.from_arrays([large], "a").read(8))


def test_too_many_bytes_are_refused_from_the_header():
    header = b"IHDR" + (13000).to_bytes(4) * 2 + bytes([16, 6, 0, 0, 0])
    data = png16(RGB16)
    with pytest.raises(VPetError, match="limit of 1,024 MiB"):
        load_image(data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:], 8)


def test_a_copy_of_the_package_works_without_vpet_fast(tmp_path):
    shutil.copytree(Path(decoding.__file__).parent, tmp_path / "copied")
    (tmp_path / "a.tif").write_bytes(tiff(RGB16 * 16))
    code = "import sys; sys.modules['vpet_fast'] = None; import copied; "
    code += "sys.stdout.buffer.write(copied.load_image('a.tif', 32, [0, 4095]).tobytes())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == expected(RGB).tobytes()

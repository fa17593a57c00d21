"""What opening a data set finds out about its pixels: the value range, twins, and images that look wrong."""

import io
import json

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from awkward_images import encoded, exif, grey_of, linear_profile, png16, scene, tiff, write
from vpet_cli.inspect import inspect
from vpet_fast.data import Unreadable, inspect_dataset, load_image, open_dataset, survey, twins
from vpet_fast.data.decoding import jpeg
from vpet_fast.data.ranges import fit_range
from vpet_fast.errors import VPetError

FOLDERS = ["labeled/a", "labeled/b", "test/a", "test/b", *["unlabeled"] * 8]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def load(root, tmp_path):
    """Adds files to the data set, and opens it."""
    return lambda files, **options: open_dataset(write(root, files), cache_dir=tmp_path / "cache", **options)


def files(encode=encoded, folders=FOLDERS, suffix="png"):
    """Image n is `scene(n)`, and is called n."""
    return {f"{folder}/{n}.{suffix}": encode(scene(n)) for n, folder in enumerate(folders)}


def wide(pixels):
    return pixels.astype(np.uint16)


def twelve_bits(pixels):
    return tiff(wide(pixels) * 16)


def with_hot_pixels(pixels):
    values = wide(pixels) * 16
    values[20, 20], values[9, 30, 0] = 65535, 40000
    return tiff(values)


def jpeg_of(pixels, **options):
    return encoded(pixels, "JPEG", **options)


def names(data, images):
    return {data.relative(name) for name in images.names}


@pytest.mark.parametrize(
    ("encode", "value_range"),
    [
        (encoded, None),
        (twelve_bits, (0, 4095)),
        (lambda pixels: png16(wide(pixels) * 4), (0, 1023)),
        (lambda pixels: png16(wide(pixels)), (0, 255)),
        (lambda pixels: png16(wide(pixels) * 257), (0, 65535)),
        (lambda pixels: tiff(wide(pixels) + 29312), (29312, 29567)),
        (lambda pixels: tiff(pixels.astype(np.int16) * 8 - 1024), (-1024, 1023)),
        (lambda pixels: tiff(pixels / 255), (0, 1)),
        (lambda pixels: tiff(pixels / 127.5 - 1), (-1, 1)),
        (lambda pixels: tiff(pixels.astype(np.float32)), (0, 255)),
        (lambda pixels: twelve_bits(pixels) if pixels[9, 9, 0] % 2 else encoded(pixels), (0, 4095)),
        (lambda pixels: tiff(pixels / 255) if pixels[9, 9, 0] % 2 else png16(wide(pixels) * 257), None),
    ],
)
def test_a_data_set_gives_the_pixels_of_its_8_bit_twin(load, encode, value_range):
    data = load(files(encode))
    assert data.value_range == value_range
    assert any("value range" in note for note in data.notes) == (encode is not encoded)
    for images in (data.labeled, data.pool, data.validation, data.test):
        for name, pixels in zip(images.names, images.read(16), strict=True):
            assert_array_equal(pixels, load_image(scene(int(name.rpartition("/")[2][:-4])), 16))


def test_hot_pixels_and_fill_values_do_not_widen_the_range(load):
    def framed(pixels):
        return tiff(np.pad(wide(grey_of(pixels)) + 29312, 5))

    assert load(files(with_hot_pixels)).value_range == (0, 4095)
    assert load(files(framed)).value_range == (29312, 29567)


def test_odd_images_and_test_images_do_not_move_the_range(load):
    load(files(twelve_bits))
    odd = {f"unlabeled/odd{n}.tif": tiff(wide(scene(20 + n)) * 257) for n in range(3)}
    tests = {f"test/a/odd{n}.tif": tiff(wide(scene(30 + n)) * 257) for n in range(30)}
    data = load(odd | tests | {"unlabeled/dim.tif": tiff(wide(scene(19)) * 4)})
    assert data.value_range == (0, 4095)
    assert "all white in this value range" in data.notes[-1]
    assert "and 30 more" in data.notes[-1]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(-(2**17), 2**17), st.integers(0, 2**17), st.sampled_from([1, 1e-9, 0.37]))
def test_a_fitted_range_holds_the_values_and_is_filled_by_them(start, width, unit):
    low, high, integer = start * unit, (start + width) * unit, unit == 1
    black, white = fit_range(low, high, (0, 65535) if integer else (0, 1), integer)
    slack = 0 if integer else (white - black) / 16
    assert black < white
    assert black - slack <= low <= high <= white + slack
    assert not width or high - low > (white - black) / 4


def test_types_that_no_one_range_suits_are_both_named(load):
    floats = {f"unlabeled/float{n}.tif": tiff(scene(20 + n) / 255) for n in range(8)}
    with pytest.raises(VPetError, match=r"float\d\.tif need 0 to 1, and files like .*png need 0 to 4095"):
        load(files(twelve_bits) | floats)


def test_the_users_range_wins_and_changes_the_digest(load):
    chosen, data = load(files(twelve_bits)), load({}, value_range="0, 8191")
    assert data.value_range == data.test.value_range == (0, 8191)
    assert next(data.pool.read(48))[0, -1, 0] == 127  # the white patch
    assert data.pool.digest != chosen.pool.digest == load({}, value_range=(0.0, 4095.0)).pool.digest


@pytest.mark.parametrize("given", ["5", "9,1", "1,1", "a,b", "0,nan", "0,inf", "0,1,2", "", 7, (0, None)])
def test_a_bad_range_is_refused(load, given):
    with pytest.raises(VPetError, match="must be LOW,HIGH"):
        load({}, value_range=given)


def test_deep_test_images_beside_8_bit_training_images_need_a_range(load):
    with pytest.raises(VPetError, match=r"test/a/deep\.tif.*--value-range"):
        load(files() | {"test/a/deep.tif": twelve_bits(scene(50))})
    assert len(load({}, value_range=(0, 4095)).test) == 3


WHITE = np.full((40, 48, 3), 255, np.uint8)


@pytest.mark.parametrize(
    ("image", "note"),
    [
        (tiff(np.dstack([scene(50), grey_of(scene(51)) // 2 + 30])), "No pixel is opaque"),
        (encoded(np.dstack([WHITE, grey_of(scene(50))])), "Blank when laid over white"),
        (tiff(np.stack([grey_of(scene(50))] * 5)), "Only the first page"),
        (tiff(np.dstack([scene(50), grey_of(scene(51))]), extrasamples=[0]), "Only the first page"),
        (encoded(np.dstack([scene(50), (grey_of(scene(51)) > 99) * np.uint8(255)])), None),
        (encoded(np.dstack([WHITE, WHITE[..., 0]])), None),
    ],
    ids=["infrared", "blank", "pages", "band", "cut-out", "white"],
)
def test_a_doubtful_image_is_named_in_a_note(load, image, note):
    notes = load(files() | {"unlabeled/odd.png": image}).notes
    assert [text.startswith(note) and text.endswith(": unlabeled/odd.png.") for text in notes] == [
        True
    ] * bool(note)


def test_a_set_of_blank_images_is_refused(load):
    with pytest.raises(VPetError, match="blank when laid over white"):
        load(files(lambda pixels: encoded(np.dstack([WHITE, grey_of(pixels)]))))


PHOTO = scene(99)


def opened(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


TWINS = {
    "BMP": lambda: (encoded(PHOTO), encoded(PHOTO, "BMP")),
    "recompressed": lambda: (encoded(PHOTO), encoded(PHOTO, compress_level=0)),
    "opaque alpha": lambda: (encoded(PHOTO), encoded(np.dstack([PHOTO, WHITE[..., 0]]))),
    "grey as RGB": lambda: (encoded(grey_of(PHOTO)), tiff(np.dstack([grey_of(PHOTO)] * 3))),
    "comment": lambda: (jpeg_of(PHOTO), jpeg_of(PHOTO, comment="x")),
    "progressive": lambda: (jpeg_of(PHOTO), jpeg_of(PHOTO, progressive=True)),
    "stripped": lambda: (jpeg_of(PHOTO), jpeg_of(PHOTO, exif=exif(6), icc_profile=linear_profile())),
    "JPEG as PNG": lambda: (data := jpeg_of(PHOTO), encoded(opened(data))),
    "turned JPEG as PNG": lambda: (data := jpeg_of(PHOTO, exif=exif(6)), encoded(opened(data))),
    "turned PNG": lambda: (encoded(PHOTO), encoded(np.rot90(PHOTO), exif=exif(6))),
    "CMYK": lambda: (data := jpeg_of(Image.fromarray(PHOTO).convert("CMYK")), encoded(opened(data))),
    "16 bits": lambda: (png16(wide(PHOTO) * 257), tiff(wide(PHOTO) * 257, byteorder=">")),
    "16 and 8 bits": lambda: (png16(wide(PHOTO) * 257), encoded(PHOTO)),
}


@pytest.mark.parametrize("case", TWINS)
@pytest.mark.parametrize("order", [1, -1])
def test_a_test_image_with_a_training_images_pixels_is_left_out(load, case, order):
    first, second = TWINS[case]()[::order]
    data = load(files(jpeg_of, suffix="jpg") | {"labeled/a/x.png": first, "test/a/y.png": second})
    assert names(data, data.test) == {"test/a/2.jpg", "test/b/3.jpg"}
    assert len(data.pool) == 11
    assert "labeled/a/x.png" in data.notes[0]
    assert "test/a/y.png" in data.notes[0]


@pytest.mark.parametrize("encode", [encoded, lambda pixels: tiff(wide(pixels))])
def test_one_different_pixel_makes_no_twin(load, encode):
    other = PHOTO.copy()
    other[-1, -1, 2] ^= 1
    data = load(files(encode) | {"unlabeled/x.png": encode(PHOTO), "test/a/y.png": encode(other)})
    assert (len(data.pool), len(data.test)) == (11, 3)


def test_an_unlabelled_twin_is_left_out_and_our_own_cut_has_no_twins(load, root, tmp_path):
    data = load(files() | {"unlabeled/x.bmp": encoded(scene(2), "BMP")})
    assert (len(data.pool), len(data.test)) == (10, 2)

    folders = ["a", "b"] * 10
    write(tmp_path / "all", files(folders=folders) | files(lambda p: encoded(p, "BMP"), folders, "bmp"))
    data = open_dataset(tmp_path / "all", shots=1, cache_dir=tmp_path / "cache")
    seen = {pixels.tobytes() for images in (data.pool, data.validation) for pixels in images.read(8)}
    assert len(data.test) in (8, 9, 10)  # only a pair at the edge of a class's share can be parted
    assert not seen & {pixels.tobytes() for pixels in data.test.read(8)}


def test_a_published_split_keeps_its_twins_with_a_note(load):
    lists = {"train800.txt": b"0.png 0\n1.png 1", "val200.txt": b"2.png 0\n3.png 1", "test.txt": b"x.bmp 0"}
    data = load(files(folders=["."] * 4) | lists | {"x.bmp": encoded(scene(0), "BMP")})
    assert len(data.test) == 1
    assert "0.png = x.bmp. The published split is kept" in data.notes[-1]


@pytest.mark.parametrize("margin", [0, 20])
def test_ordinary_jpegs_are_not_decoded_in_full_and_nothing_is_measured_twice(load, monkeypatch, margin):
    def photo(pixels):
        return jpeg_of(np.pad(pixels, [(margin, 0), (0, 0), (0, 0)]), exif=exif(6))

    monkeypatch.setattr(twins, "_digests", lambda *_: pytest.fail("decoded in full"))
    monkeypatch.setattr(survey, "_examine", lambda *_: pytest.fail("opened with Pillow"))
    first = load(files(photo, suffix="jpg"))
    monkeypatch.setattr(survey, "_facts", lambda *_: pytest.fail("measured again"))
    monkeypatch.setattr(twins, "_thumbnail", lambda *_: pytest.fail("measured again"))
    assert load({}).pool.digest == first.pool.digest


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 2), st.booleans(), st.booleans(), st.booleans())
def test_the_top_of_a_jpeg_is_that_of_its_full_decode(width, height, subsampling, progressive, grey, restart):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    options = {"subsampling": subsampling, "progressive": progressive, "restart_marker_blocks": 2 * restart}
    data = jpeg_of(grey_of(pixels) if grey else pixels, quality=100, **options)
    top = jpeg.read_top(io.BytesIO(data), 8)
    assert top.size == (width, height)
    assert_array_equal(np.asarray(top.rows)[:8], np.asarray(Image.open(io.BytesIO(data)))[:8])


def test_labels_alone_are_enough_for_a_method_that_needs_nothing_else(load):
    with pytest.raises(VPetError, match="no unlabelled images"):
        load(files(folders=["train/a", "train/b"] * 3))
    data = load({}, needs_unlabeled=False)
    assert (len(data.labeled), data.test, set(data.validation.names)) == (6, None, set(data.labeled.names))
    assert "no accuracy is measured" in data.notes[-1]

    more = {
        "test/a/x.png": encoded(scene(50)),
        "unlabeled/y.png": encoded(scene(51)),
        "unlabeled/z.png": b"?",
    }
    data = load(more, needs_unlabeled=False)
    assert (len(data.labeled), len(data.test), set(data.validation.names)) == (6, 1, set(data.labeled.names))
    data = load({"unlabeled/z.png": encoded(scene(52))}, needs_unlabeled=False)
    assert names(data, data.validation) == {"unlabeled/y.png", "unlabeled/z.png"}


def test_notes_and_the_source_hold_no_absolute_path(load, root, tmp_path):
    data = load(files() | {"unlabeled/a.txt": b"x", "test/b/twin.png": encoded(scene(0))})
    assert len(data.notes) == 3
    assert str(tmp_path) not in " ".join([data.source, *data.notes])
    assert names(data, data.labeled) == {"labeled/a/0.png", "labeled/b/1.png"}
    rows = [f"{root / name},{name[8] if name[0] == 'l' else ''}" for name in files()]
    write(tmp_path, {"tables/t.csv": "\n".join(["path,label", *rows]).encode()})
    data = open_dataset(tmp_path / "tables/t.csv", cache_dir=tmp_path / "cache")
    assert names(data, data.labeled) == {"../data/labeled/a/0.png", "../data/labeled/b/1.png"}
    assert str(tmp_path) not in data.source


def sweep_error(root, cache, **options):
    try:
        data = open_dataset(root, cache_dir=cache, **options)
        drawn = {
            "labeled": data.labeled,
            "test": data.test or data.pool.take([]),
            "validation": data.validation,
        }
        data.check_readable(
            {
                split: [
                    (row, item.reason)
                    for row, item in enumerate(images.read(8))
                    if isinstance(item, Unreadable)
                ]
                for split, images in drawn.items()
            }
        )
    except VPetError as error:
        return (str(error),)
    return ()


def test_inspect_reports_exactly_the_error_of_a_sweep_with_the_same_options(root, tmp_path):
    write(root, files(folders=["train/a", "train/b"] * 4 + ["test/a"]) | {"train/a/bad.png": b"?"})
    cases = [{"shots": 0}, {"needs_unlabeled": False}, {"shots": 9}, {"shots": 1, "seed": -1}]
    cases += [{"shots": 2, "seed": seed} for seed in range(8)]
    errors = [sweep_error(root, tmp_path / "cache", **options) for options in cases]
    assert [inspect_dataset(root, tmp_path / "cache", **options).problems for options in cases] == errors
    assert all(errors[:4])
    assert not all(errors[4:])


def test_the_inspect_command_takes_a_sweeps_options(root, tmp_path):
    def run(*options):
        return CliRunner().invoke(inspect, [str(root), "--cache", str(tmp_path / "cache"), *options])

    write(root, files(lambda pixels: tiff(pixels.astype(np.int16) - 128), ["a", "b"] * 8))
    plain = run()
    assert plain.exit_code == 0
    assert plain.stdout.endswith("A sweep needs --shots N. Nothing else here would stop it.\n")
    assert "Unreadable" not in plain.stdout
    assert "did you mean 'labeled-only'" in str(run("--method", "labeled_only").exception)
    assert "value range is -128 to 127" in run("--shots", "2").stdout
    assert run("--method", "labeled-only").exit_code == 0
    found = json.loads(run("--shots", "2", "--value-range", "-200,200", "--json").stdout)
    assert (found["value_range"], found["problems"]) == ([-200, 200], [])


def test_without_shots_any_unreadable_image_of_fully_labelled_data_is_a_problem(root, tmp_path):
    write(root, files(folders=["a", "b"] * 8) | {"a/bad.png": b"?"})
    found = inspect_dataset(root, tmp_path / "cache")
    assert found.needs_shots
    assert found.problems == (f"Labelled or test images cannot be read: {root / 'a/bad.png'}.",)

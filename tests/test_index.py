import os
import time

import pytest
from numpy.testing import assert_array_equal

from image_files import fill, picture, png, resized
from vpet_fast.data import Images, index
from vpet_fast.errors import VPetError


@pytest.fixture
def folder(tmp_path):
    return fill(tmp_path, {"images": 5}) / "images"


@pytest.fixture
def hashed(monkeypatch):
    """The files that were read to be hashed."""
    paths, hash_file = [], index._hash_file
    monkeypatch.setattr(index, "_hash_file", lambda path: paths.append(path) or hash_file(path))
    return paths


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(index, "SETTLED_NS", 0)


def opened(folder, cache="cache"):
    return Images.from_files(sorted(map(str, folder.iterdir())), folder, folder.parent / cache)


def test_only_a_changed_file_is_read_again_even_if_its_size_and_mtime_are_kept(folder, hashed, settled):
    first = opened(folder).digest
    hashed.clear()
    assert opened(folder).digest == first
    assert not hashed

    file = folder / "2.png"
    before = file.stat()
    time.sleep(0.02)  # one tick of the file system's clock
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = opened(folder).digest
    assert hashed == [str(file)]
    assert first != second == opened(folder, "fresh").digest


def test_a_file_written_just_now_is_not_remembered(folder, hashed, monkeypatch):
    monkeypatch.setattr(index, "SETTLED_NS", 10**12)
    opened(folder)
    opened(folder)
    assert len(hashed) == 10


def test_a_damaged_index_is_never_believed(folder, settled):
    digest = opened(folder).digest
    (entry,) = (folder.parent / "cache" / "index").iterdir()
    whole = entry.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 13)]
    for damaged in (*flipped, whole[:200], b""):
        entry.write_bytes(damaged)
        assert opened(folder).digest == digest
    assert len(entry.read_bytes()) == len(whole)


def test_a_cache_that_cannot_be_written_only_costs_time(folder, settled):
    (folder.parent / "blocked").write_text("a file")
    assert opened(folder, "blocked").digest == opened(folder).digest


@pytest.mark.parametrize("settled_ns", [0, 10**12])
def test_a_file_that_changes_after_opening_is_not_read_under_the_old_digest(folder, monkeypatch, settled_ns):
    monkeypatch.setattr(index, "SETTLED_NS", settled_ns)
    images = opened(folder)
    time.sleep(0.02)
    (folder / "0.png").touch()
    assert_array_equal([*images.read(8)], [resized(picture(("images", n)), 8) for n in range(5)])
    (folder / "1.png").write_bytes(png("other"))
    with pytest.raises(VPetError, match=r"1\.png has changed"):
        list(images.read(8))

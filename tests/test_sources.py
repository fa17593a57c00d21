"""The benchmark's sources, as small local copies in the same formats."""

import dataclasses
import io
import pickle
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest

import mock_hub
from image_files import picture, png, put, resized
from vpet_fast.data import BENCHMARK, index, open_dataset
from vpet_fast.data.sources import benchmark, shards
from vpet_fast.errors import VPetError

# Image `key` has class `key % 4` in every source, so a label can be checked from the pixels alone.
KEYS = {resized(picture(key), 6).tobytes(): key for key in range(52)}
CLASSES = ("near", "middle", "far", "none")


def keys(images):
    return [KEYS[pixels.tobytes()] for pixels in pickle.loads(pickle.dumps(images)).read(6)]


def assert_labels_match_pixels(data):
    assert data.labels.tolist() == [key % 4 for key in keys(data.labeled)]
    assert data.test_labels.tolist() == [key % 4 for key in keys(data.test)]


def write_parquet(path, rows, labels=None, names=CLASSES):
    mock_hub.write_parquet(path, map(png, rows), labels or [key % 4 for key in rows], names, group=7)


def write_tar(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for key in rows:
            for suffix, data in (("cls", str(key % 4).encode()), ("webp", png(key))):
                member = tarfile.TarInfo(f"s{key:07}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def parquet_copy(root):
    write_parquet(root / "data/train-00000-of-00002.parquet", range(20))
    write_parquet(root / "data/train-00001-of-00002.parquet", range(20, 36))
    write_parquet(root / "data/validation-00000-of-00001.parquet", range(36, 40))
    write_parquet(root / "data/test-00000-of-00001.parquet", range(40, 52))
    write_parquet(root / "data/motion_blur-00000-of-00001.parquet", range(4))
    return root


def tar_copy(root):
    for name, rows in {"train/2": range(20), "train/10": range(20, 40), "test/0": range(40, 52)}.items():
        write_tar(root / f"{name}.tar", rows)
    (root / "classnames.txt").write_text(" \r\n".join(CLASSES) + "\n")
    return root


def list_copy(root, files):
    for file, rows in zip(files, (range(32), range(32, 40), range(40, 52)), strict=True):
        for key in rows:
            put(root / f"images/a b/{key}.png", key)
        (root / file).write_text("".join(f"images/a b/{key}.png {key % 4}\n" for key in rows))
    return root


@pytest.fixture
def load(tmp_path):
    return lambda name, **options: open_dataset(name, cache_dir=tmp_path / "cache", **options)


@pytest.fixture
def small_kitti(monkeypatch):
    small = dataclasses.replace(BENCHMARK["kitti"], train=32, validation=8, test=12)
    monkeypatch.setitem(BENCHMARK, "kitti", small)


@pytest.mark.parametrize("name", BENCHMARK)
def test_a_description_has_the_published_sizes_and_no_pixels(tmp_path, name):
    spec, data = BENCHMARK[name], open_dataset(name, download=False, cache_dir=tmp_path)
    assert (len(data.pool), len(data.validation), len(data.test)) == (spec.train, spec.validation, spec.test)
    assert len(data.labeled) == spec.shots[0] * spec.classes
    assert spec.train == (spec.train + spec.validation) * 80 // 100  # what the cut of a hub copy gives
    with pytest.raises(VPetError, match="placeholder"):
        next(data.pool.read(8))


@pytest.mark.parametrize("copy", [parquet_copy, tar_copy])
def test_a_hub_copy_is_pooled_cut_and_scanned_once(tmp_path, load, small_kitti, monkeypatch, copy):
    monkeypatch.setattr(index, "SETTLED_NS", 0)
    copy(tmp_path / "kitti")
    data = load("kitti", data_dir=tmp_path)
    assert (data.classes, data.shots, len(data.labeled), len(data.pool)) == (CLASSES, 5, 20, 32)
    assert sorted(keys(data.pool) + keys(data.validation)) == list(range(40))
    assert keys(data.pool) == sorted(keys(data.pool))  # so each row group is read once
    assert keys(data.test) == list(range(40, 52))
    assert_labels_match_pixels(data)

    monkeypatch.setattr(shards, "hash_bytes", lambda data: pytest.fail("a file was scanned again"))
    assert load("kitti", data_dir=tmp_path, seed=1, shots=2).pool.digest == data.pool.digest


def test_row_counts_are_checked(tmp_path, load, small_kitti):
    (tar_copy(tmp_path / "kitti") / "train/10.tar").unlink()
    with pytest.raises(VPetError, match=r"20 \+ 12 images in 4 classes, not 40 \+ 12 .* --shots 5$"):
        load("kitti", data_dir=tmp_path)


@pytest.mark.parametrize("name", BENCHMARK)
def test_a_count_near_the_published_one_goes_on_with_a_note(name):
    whole, spec = benchmark.placeholder(name), BENCHMARK[name]

    def without(rows):
        keep = np.delete(np.arange(len(whole.labels)), rows)
        changes = {
            "images": whole.images.take(keep),
            "labels": whole.labels[keep],
            "parts": whole.parts[keep],
        }
        return benchmark.from_hub_copy(dataclasses.replace(whole, **changes))

    _, pool, test = without([0, 1, 2, -1]).notes
    assert (
        f"has {spec.train + spec.validation - 3:,} images" in pool and f"has {spec.test - 1:,} test" in test
    )
    with pytest.raises(VPetError, match="authors' archive"):
        without(range(spec.train // 25))


def test_a_repository_is_not_trained_on_every_label_unasked(tmp_path, load):
    parquet_copy(tmp_path / "set")
    with pytest.raises(VPetError, match="--shots N"):
        load("hf:me/set", data_dir=tmp_path)
    write_parquet(tmp_path / "set/data/train-00001-of-00002.parquet", range(20, 36), [-1] * 16)
    assert sorted(keys(load("hf:me/set", data_dir=tmp_path).labeled)) == list(range(20))


def test_a_local_copy_that_lacks_a_shard_is_refused(tmp_path, load):
    (parquet_copy(tmp_path / "set") / "data/train-00001-of-00002.parquet").unlink()
    with pytest.raises(VPetError, match="lacks 1 of the 2 files"):
        load("hf:me/set", data_dir=tmp_path, shots=1)


def test_a_label_column_of_another_name_and_a_class_that_means_unlabelled(tmp_path, load):
    file = tmp_path / "set/train.parquet"
    write_parquet(file, range(30), ["cat", "dog", "_unlabeled"] * 10, names=None)
    pq.write_table(pq.read_table(file).rename_columns(["image", "kind"]), file)
    with pytest.raises(VPetError, match="columns are image, kind: name one with --label-column"):
        load("hf:me/set", data_dir=tmp_path)
    data = load("hf:me/set", data_dir=tmp_path, label_column="kind")
    assert (data.classes, len(data.labels), len(data.pool)) == (("cat", "dog"), 20, 30)
    assert data.labels.tolist() == [key % 3 for key in keys(data.labeled)]
    assert str(tmp_path) not in data.source


@pytest.mark.parametrize(("copy", "pattern"), [(parquet_copy, "data/test*"), (tar_copy, "test/*")])
def test_a_truncated_shard_is_named(tmp_path, load, copy, pattern):
    (file,) = copy(tmp_path / "set").glob(pattern)
    file.write_bytes(file.read_bytes()[:1600])
    with pytest.raises(VPetError, match=f"{file.name} is damaged"):
        load("hf:me/set", data_dir=tmp_path, shots=1)


def test_text_labels_and_a_test_split_whose_labels_are_withheld(tmp_path, load):
    for split, rows in (("train", range(40)), ("validation", range(40, 48))):
        write_parquet(tmp_path / f"set/{split}.parquet", rows, ["abcd"[key % 4] for key in rows], names=None)
    write_parquet(tmp_path / "set/test.parquet", range(48, 52), [-1] * 4, names=None)
    data = load("hf:me/set", data_dir=tmp_path, shots=2)
    assert (data.classes, keys(data.test)) == (tuple("abcd"), list(range(40, 48)))
    assert sorted(keys(data.pool) + keys(data.validation)) == list(range(40))
    assert_labels_match_pixels(data)


def test_a_test_set_cut_from_a_repository_has_no_twin_in_training(tmp_path, load):
    write_parquet(tmp_path / "set/train.parquet", [*range(52)] * 3)
    data = load("hf:me/set", data_dir=tmp_path, shots=1)
    assert not set(keys(data.test)) & set(keys(data.pool) + keys(data.validation))


@pytest.mark.parametrize(
    ("files", "message"),
    [(["a/train-0.parquet", "b/train-0.parquet"], "several data sets"), (["images.zip"], "no train split")],
)
def test_a_repository_of_another_shape_is_refused(files, message):
    with pytest.raises(VPetError, match=message):
        shards.find_shards(files, "me/set")


@pytest.mark.parametrize("folder", ["labeled_idx", "labeded_idx"])
def test_the_authors_split_and_labelled_images_are_used_exactly(tmp_path, load, small_kitti, folder):
    root = list_copy(tmp_path / "vtab/kitti", ("train.list", "val.list", "test.list"))
    (root / folder).mkdir()
    subset = root / folder / "lb_labels4_1_seed3_train_idx.list"
    subset.write_text(
        "".join(f"./data/vtab/kitti/images/a b/{key}.png {key % 4} {key}\n" for key in (8, 1, 30, 7))
    )
    for data_dir in (tmp_path, root.parent, root):
        data = load("kitti", data_dir=data_dir, shots=1, seed=3)
        assert (keys(data.labeled), data.notes) == ([1, 7, 8, 30], ())
    assert keys(data.pool) + keys(data.validation) + keys(data.test) == list(range(52))
    assert_labels_match_pixels(data)
    other = load("kitti", data_dir=root, shots=1, seed=4)
    assert "not the authors'" in other.notes[0] and str(tmp_path) not in other.notes[0] + other.source

    subset.write_text(subset.read_text().replace(" 0 8", " 0 12"))
    with pytest.raises(VPetError, match=r"row 12 of train\.list is not 8\.png"):
        load("kitti", data_dir=root, shots=1, seed=3)
    with pytest.raises(VPetError, match="no folder dtd"):
        load("dtd", data_dir=root)


def test_a_vtab_1k_folder(tmp_path, load):
    root = list_copy(tmp_path / "set", ("train800.txt", "val200.txt", "test.txt"))
    data = load(root)
    assert (sorted(keys(data.labeled)), keys(data.validation)) == (list(range(32)), list(range(32, 40)))
    assert_labels_match_pixels(data)
    (root / "val200.txt").write_text("\nimages/1.png\n")
    with pytest.raises(VPetError, match=r"val200\.txt, line 2"):
        load(root)
    (root / "val200.txt").write_text(" " * 2_000_000)
    with pytest.raises(VPetError, match="limit of 1,000,000 characters"):
        load(root)

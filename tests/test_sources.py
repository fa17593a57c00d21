"""The benchmark's sources, as small local copies in the same formats."""

import dataclasses
import hashlib
import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from image_files import picture, png, put, resized
from vpet_fast.data import BENCHMARK, index, open_dataset
from vpet_fast.data.sources import shards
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
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    columns = {
        "image": [{"bytes": png(key), "path": None} for key in rows],
        "label": labels or [key % 4 for key in rows],
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=7)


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
    (root / "classnames.txt").write_text("\n".join(CLASSES) + "\n")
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

    monkeypatch.setattr(shards, "_scan", lambda file: pytest.fail(f"{file} was scanned again"))
    assert load("kitti", data_dir=tmp_path, seed=1, shots=2).pool.digest == data.pool.digest


def test_row_counts_are_checked(tmp_path, load, small_kitti):
    (tar_copy(tmp_path / "kitti") / "train/10.tar").unlink()
    with pytest.raises(VPetError, match=r"20 \+ 12 images in 4 classes, not 40 \+ 12"):
        load("kitti", data_dir=tmp_path)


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
    assert "not the authors'" in load("kitti", data_dir=root, shots=1, seed=4).notes[0]

    subset.write_text(subset.read_text().replace(" 0 8", " 0 12"))
    with pytest.raises(VPetError, match=r"row 12 of train\.list is not 8\.png"):
        load("kitti", data_dir=root, shots=1, seed=3)
    with pytest.raises(VPetError, match="no folder dtd"):
        load("dtd", data_dir=root)


def test_a_vtab_1k_folder(tmp_path, load):
    root = list_copy(tmp_path / "set", ("train800.txt", "val200.txt", "test.txt"))
    data = load(root)
    assert (keys(data.labeled), keys(data.validation)) == (list(range(32)), list(range(32, 40)))
    assert_labels_match_pixels(data)
    (root / "val200.txt").write_text("\nimages/1.png\n")
    with pytest.raises(VPetError, match=r"val200\.txt, line 2"):
        load(root)


class Hub(BaseHTTPRequestHandler):
    """The two requests of a download: a repository's file list, and a file."""

    def do_GET(self):
        root, revision = self.server.root, "a" * 40
        if self.path.startswith("/api/datasets/me/set"):
            files = [{"rfilename": file.relative_to(root).as_posix()} for file in root.rglob("*.*")]
            body = json.dumps({"id": "me/set", "sha": revision, "siblings": files}).encode()
        elif (name := self.path.partition(f"{revision}/")[2]) and name not in self.server.refused:
            body = (root / name).read_bytes()
        else:
            return self.send_error(403)
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", revision)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_download_is_all_or_nothing_and_then_works_offline(tmp_path, load):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.refused = tar_copy(tmp_path / "set"), {"train/10.tar"}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }

    def download():  # in a process of its own: the client reads its address once, on import
        code = "import vpet_fast.data as d; s = d.open_dataset('hf:me/set', shots=1, cache_dir='cache')\n"
        command = [sys.executable, "-c", code + "print(s.pool.digest, s.notes)"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    try:
        message = download().stderr.splitlines()[-1]
        assert "VPetError: cannot get me/set" in message
        assert "--data-dir" in message
        with pytest.raises(VPetError, match="dry run does not download"):
            open_dataset("hf:me/set", download=False, shots=1, cache_dir=tmp_path / "cache")
        server.refused = set()
        digest = load("hf:me/set", shots=1, data_dir=tmp_path).pool.digest
        assert download().stdout.strip() == f"{digest} ()"
    finally:
        server.shutdown()
        server.server_close()
    assert download().stdout.startswith(f"{digest} ('The last download")
    assert_labels_match_pixels(
        open_dataset("hf:me/set", download=False, shots=1, cache_dir=tmp_path / "cache")
    )

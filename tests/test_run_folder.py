import errno
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import vpet_fast
from finished_runs import CLASSES, command, read_rows, sweep, write_photos
from vpet_fast import VPetError, atomic
from vpet_fast.data import load_image
from vpet_fast.runs import folder as run_folder
from vpet_fast.runs import pseudo_labels, report
from vpet_fast.runs.files import FORMAT, MODEL, PSEUDO_LABELS, REPORT, RESULTS
from vpet_fast.runs.kept_images import NAME as KEPT

FILES = (MODEL, PSEUDO_LABELS, REPORT, RESULTS, KEPT)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def options(tmp_path_factory, tiny_settings):
    return tiny_settings | {"cache": tmp_path_factory.mktemp("cache")}


@pytest.fixture(scope="module")
def run(photos, options, tmp_path_factory):
    return sweep(photos, tmp_path_factory.mktemp("run"), **options)


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "copy")


def write(run, folder, **changes):
    run_folder.write(folder, run.results | changes, run.outcome, run.context)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != run_folder.LOCK}


def test_a_run_is_ordinary_files_and_private_images(run, tmp_path):
    assert sorted(contents(run.folder)) == sorted(FILES)
    assert json.loads((run.folder / RESULTS).read_bytes()) == run.results
    assert run.results["format"] == FORMAT
    (tmp_path / "plain").touch()
    assert {(run.folder / name).stat().st_mode for name in FILES[:-1]} == {
        (tmp_path / "plain").stat().st_mode
    }
    assert (run.folder / KEPT).stat().st_mode & 0o777 == 0o600


def test_pseudo_labels_are_the_teachers_votes_on_the_files_they_name(run, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(pseudo_labels, "_GROUP", 5)
    write(run, tmp_path / "run")
    assert command("pseudo-labels", tmp_path / "run").exit_code == 0
    rows = read_rows(tmp_path / "run/pseudo_labels.csv")
    assert list(rows[0]) == ["path", "label", "agreement", "confidence"]
    # Not the labelled images, the copy of one, or the unreadable ones, which shift the rows after them.
    assert sorted(row["path"] for row in rows) == sorted(map(str, photos.glob("unlabeled/*/*.png")))
    assert run.outcome.builder.skipped["pool"][0][0] < len(rows)

    pixels = torch.from_numpy(np.stack([load_image(row["path"], 16) for row in rows]))
    teachers = [outputs.model.model(run.context) for outputs in run.outcome.pseudo_labels.teachers]
    probabilities = torch.stack([teacher(pixels)[1].softmax(1) for teacher in teachers], 1).numpy()
    for row, each in zip(rows, probabilities, strict=True):
        label = [f"'{name}" if name == "=1+1" else name for name in CLASSES].index(row["label"])
        votes = np.bincount(each.argmax(1), minlength=3)
        assert votes[label] == votes.max() == len(teachers) * float(row["agreement"])
        assert float(row["confidence"]) == pytest.approx(each[:, label].mean(), abs=1e-5)
    certainty = [(float(row["agreement"]), float(row["confidence"])) for row in rows]
    assert certainty == sorted(certainty)

    command("pseudo-labels", tmp_path / "run", "--limit", 7, "--out", tmp_path / "next.csv")
    assert read_rows(tmp_path / "next.csv") == rows[:7]


def test_an_edited_list_is_replaced_only_by_force(run, copy):
    edited = copy / "pseudo_labels.csv"
    edited.write_text("my corrections")
    write(run, copy)
    assert "--force" in command("pseudo-labels", copy).stderr
    assert edited.read_text() == "my corrections"
    assert command("pseudo-labels", copy, "--force").exit_code == 0
    assert len(read_rows(edited)) == 24


def test_a_method_without_votes_says_so(photos, options, tmp_path):
    sweep(photos, tmp_path, method="labeled-only", **options)
    result = command("pseudo-labels", tmp_path)
    assert result.exit_code == 1 and "no teachers vote in labeled-only" in result.stderr


def test_damaged_pseudo_labels_are_refused(copy):
    content = bytearray((copy / PSEUDO_LABELS).read_bytes())
    content[100] ^= 1
    (copy / PSEUDO_LABELS).write_bytes(content)
    assert "damaged" in command("pseudo-labels", copy).stderr
    assert not (copy / "pseudo_labels.csv").exists()


def test_a_repeat_keeps_a_sound_model_and_mends_a_damaged_one(run, copy):
    inode, sound = (copy / MODEL).stat().st_ino, (copy / MODEL).read_bytes()
    write(run, copy)
    assert (copy / MODEL).stat().st_ino == inode
    (copy / MODEL).write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    with pytest.raises(VPetError, match="checksum"):
        vpet_fast.load(copy)
    write(run, copy)
    assert (copy / MODEL).read_bytes() == sound


@pytest.mark.parametrize("name", FILES)
def test_no_file_of_another_run_or_of_the_user_is_replaced(run, tmp_path, name):
    shutil.copy(run.folder / name, tmp_path)
    run_folder.check_free(tmp_path, run.results["run_id"])
    with pytest.raises(VPetError, match="different run"):
        run_folder.check_free(tmp_path, "another")
    save_file({"weight": torch.ones(2)}, tmp_path / name)
    for content in ((tmp_path / name).read_bytes(), b"", b"[1]", b'{"accuracy": 1}', b"\xff<html>"):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(VPetError, match=name):
            write(run, tmp_path)
        assert contents(tmp_path) == {name: content}
    (tmp_path / name).unlink()
    (tmp_path / name).mkdir()
    with pytest.raises(VPetError, match=name):
        write(run, tmp_path)


@pytest.mark.parametrize("out", ["file", "file/run", "dangling", "x" * 300, "closed/run"])
def test_an_unusable_folder_is_refused_before_training(photos, tiny_settings, tmp_path, monkeypatch, out):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    if out == "closed/run":  # no permission stops root, so stand in for the system's refusal

        def refuse(dir):
            raise OSError(errno.EROFS, "Read-only file system")

        monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    with pytest.raises(VPetError, match=r"\Acannot write in [^\n]*\Z"):
        sweep(photos, tmp_path / out, cache=tmp_path / "cache", **tiny_settings)
    assert not (tmp_path / "cache/entries").exists()


def test_a_newer_format_is_refused_by_name(run, copy):
    (copy / RESULTS).write_text(json.dumps(run.results | {"format": FORMAT + 1}))
    message = f"{RESULTS} has format {FORMAT + 1}"
    for arguments in (["pseudo-labels"], ["export"], ["predict", copy, "--out", copy / "p.csv"]):
        assert message in command(arguments[0], copy, *arguments[1:]).stderr
    with pytest.raises(VPetError, match=message):
        write(run, copy)


@pytest.mark.parametrize("moved", range(len(FILES)))
def test_a_killed_write_never_looks_complete_and_can_be_repeated(run, tmp_path, monkeypatch, moved):
    folder, replace, moves = tmp_path / "run", Path.replace, iter(range(moved))

    def dying(path, target):
        if next(moves, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a killed process cleans nothing up
        write(run, folder)
    with pytest.raises(VPetError, match="not a finished run"):
        vpet_fast.load(folder)
    monkeypatch.setattr(atomic, "_was_running", lambda *_: False)
    write(run, folder)
    assert contents(folder) == contents(run.folder)


@pytest.mark.parametrize("age", [0, 3600])
def test_the_lock_of_a_restarted_container_is_removed_with_a_line(run, copy, monkeypatch, caplog, age):
    monkeypatch.setattr(run_folder, "LOCK_SECONDS", 0.1 if age == 0 else 600)
    (lock := copy / run_folder.LOCK).write_text("1\nanother-host\n")
    os.utime(lock, (lock.stat().st_mtime - age,) * 2)
    write(run, copy)
    assert str(lock) in caplog.text and not lock.exists()


def test_a_refusal_names_our_files_and_never_the_folder_for_removal(copy):
    with pytest.raises(
        VPetError, match=f"move away its {RESULTS}, {MODEL}, {PSEUDO_LABELS}, {REPORT}, {KEPT}$"
    ):
        run_folder.check_free(copy, "another")


def test_a_full_disk_leaves_the_earlier_files(run, copy, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(report, "render", full)
    with pytest.raises(VPetError, match="No space left"):
        write(run, copy)
    assert contents(copy) == contents(run.folder)


def test_of_two_runs_that_race_for_a_folder_one_gets_all_of_it(run, tmp_path, monkeypatch):
    both, lock = threading.Barrier(2, timeout=30), run_folder.locked

    def together(path):  # both have found the folder free
        both.wait()
        return lock(path)

    monkeypatch.setattr(run_folder, "locked", together)
    with ThreadPoolExecutor(2) as threads:
        futures = {name: threads.submit(write, run, tmp_path, run_id=name) for name in "ab"}
    winner, loser = sorted(futures, key=lambda name: futures[name].exception() is not None)
    assert futures[winner].exception() is None and "different run" in str(futures[loser].exception())
    run_folder.check_free(tmp_path, winner)
    assert sorted(contents(tmp_path)) == sorted(FILES)

"""No label is lost, whoever else writes the file and whenever the process dies."""

import csv
import errno
import os
import random
import subprocess
import sys
from functools import partial

import pytest

from image_files import fill
from vpet_fast import VPetError
from vpet_fast.annotation import label_file
from vpet_fast.annotation.history import Entry
from vpet_fast.annotation.label_file import LabelFile
from vpet_fast.data import find_images, open_dataset
from vpet_fast.data.sources.label_tables import Columns
from vpet_fast.data.sources.locating import ImageFinder
from vpet_fast.data.splits import TEST, TRAIN


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(label_file, "QUIET_SECONDS", 0)
    return fill(tmp_path, {".": 12, "test": 1}) / "labels.csv"


def opened(path):
    return LabelFile(path, ImageFinder(path.parent, lambda: map(str, path.parent.rglob("*.png"))), Columns())


def give(file, number, label, part=TRAIN):
    return file.update(lambda _: {f"{number}.png": Entry(label, part)})


def saved(path):
    lines = path.read_text("utf-8-sig").replace(";", ",").splitlines()
    return {int(row["path"][:-4]): row["label"] for row in csv.DictReader(lines)}


def spreadsheet_saves(path, labels):
    rows = "".join(f"{number}.png;{label};\r\n" for number, label in sorted(labels.items()))
    path.write_text(f"path;label;split\r\n{rows}", "utf-8-sig")


@pytest.mark.parametrize("restart", [False, True])
def test_an_older_copy_keeps_its_edits_and_drops_no_newer_label(path, restart):
    file = opened(path)
    for number in (2, 0, 1, 3, 5):
        give(file, number, "cat")
    sheet = saved(path)
    give(file, 4, "dog"), give(file, 0, "dog"), give(file, 1, "eel")
    del sheet[2]
    for edits in ({1: "fox"}, {1: "fox", 3: "", 9: "owl"}, {1: "cat"}):  # It is saved again and again.
        spreadsheet_saves(path, sheet | edits)
        file = opened(path) if restart else file
        file.update()
        assert saved(path) == sheet | {0: "dog", 4: "dog"} | edits
    assert file.restored


@pytest.mark.parametrize(
    "edited", [{0: "cat", 1: "cat", 2: ""}, {0: "cat", 1: "cat", 2: "dog"}, {1: "cat", 2: "cat"}]
)
def test_an_edit_of_the_newest_version_stands(path, edited):
    file = opened(path)
    for number in range(3):
        give(file, number, "cat")
    spreadsheet_saves(path, edited)
    give(file, 5, "eel")
    assert (saved(path), file.restored) == (edited | {5: "eel"}, 0)


@pytest.mark.parametrize("seed", range(30))
def test_two_pages_and_a_spreadsheet_in_any_order_lose_no_label(path, seed):
    draw, pages, expected = random.Random(seed), [opened(path), opened(path)], {}
    sheet, edits = {}, {}
    for number in range(12):
        if draw.random() < 0.6:
            give(draw.choice(pages), number, expected.setdefault(number, draw.choice("abc")))
        elif expected and draw.random() < 0.5:
            expected[again := draw.choice([*expected])] = f"again {number}"
            give(draw.choice(pages), again, expected[again])
        elif path.exists():
            sheet, edits = saved(path), {}
        if sheet and draw.random() < 0.5:
            edits[edited := draw.choice([*sheet])] = expected[edited] = f"edit {number}"
            spreadsheet_saves(path, sheet | edits)
            draw.choice(pages).update()
    assert saved(path) == expected


def test_other_rows_and_columns_stay_and_a_folders_split_is_kept(path):
    path.write_text(
        'Pets,\nnote,Class,filename\n"a, b",007,0\nlost,cat,gone.png\n,dog,test/0.png\n\'=1,,1.png\n'
    )
    path.chmod(0o640)
    file = opened(path)
    give(file, 1, "=cmd()")
    back = give(file, 2, "dog", TEST)
    file.update(lambda _: back)
    give(file, 3, "é", TEST)
    assert path.read_text("utf-8").splitlines() == [
        *(
            "Pets,",
            "note,Class,filename,split",
            '"a, b",007,0,',
            "lost,cat,gone.png,",
            ",dog,test/0.png,test",
        ),
        *("'=1,'=cmd(),1.png,", ",é,3.png,test"),
    ]
    assert path.stat().st_mode & 0o777 == 0o640 and opened(path).entries == file.entries


@pytest.mark.parametrize(
    "bad", [b"path,label\n0.png,\xe9\n", b"a,b\n1,2\n", b"path,label\n0.png,a\n0.png,b\n"]
)
def test_a_file_that_cannot_be_read_is_not_written(path, bad):
    give(file := opened(path), 0, "cat")
    path.write_bytes(bad)
    with pytest.raises(VPetError, match=r"labels\.csv"):
        give(file, 1, "dog")
    assert path.read_bytes() == bad
    path.unlink()
    give(file, 1, "dog")
    assert saved(path) == {0: "cat", 1: "dog"}


def test_deleting_the_file_between_runs_starts_again(path):
    give(opened(path), 0, "cat")
    path.unlink()
    give(opened(path), 1, "dog")
    assert saved(path) == {1: "dog"}


def test_a_file_that_cannot_be_reached_is_not_taken_for_a_deleted_one(path, monkeypatch):
    give(opened(path), 0, "cat")
    stat = os.stat

    def failing(name, **options):
        if str(name) == str(path):
            raise OSError(errno.ESTALE, "Stale file handle")
        return stat(name, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", failing)
        for read in (opened, partial(open_dataset, cache_dir=path.parent), lambda p: list(find_images([p]))):
            with pytest.raises(VPetError, match=r"labels\.csv: Stale file handle"):
                read(path)
    assert path.with_name(".labels.csv.history").stat().st_size


def test_a_save_in_the_middle_of_ours_is_kept(path, monkeypatch):
    give(file := opened(path), 0, "cat")
    write_rows, saves = label_file.write_rows, [{0: "fox"}]

    def overtaken(*arguments):
        write_rows(*arguments)
        if saves:
            spreadsheet_saves(path, saves.pop())

    monkeypatch.setattr(label_file, "write_rows", overtaken)
    give(file, 1, "dog")
    assert saved(path) == {0: "fox", 1: "dog"}


def test_a_full_disk_is_an_error_and_changes_nothing(path, monkeypatch):
    give(file := opened(path), 0, "cat")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(VPetError, match=r"labels\.csv: No space left"):
        patch.setattr(os, "fsync", full)
        give(file, 1, "dog")
    give(file, 2, "eel")
    assert saved(path) == {0: "cat", 2: "eel"}


WRITER = """
import itertools, pathlib, sys
from vpet_fast.annotation import label_file
from vpet_fast.annotation.label_file import *
label_file.QUIET_SECONDS = 0
path = pathlib.Path(sys.argv[1])
file = LabelFile(path, ImageFinder(path.parent, list), Columns())
for number in itertools.count(int(sys.argv[2]), 2):
    file.update(lambda _: {f"{number}.png": Entry("cat", TRAIN)})
    print(number, flush=True)
"""


def test_killed_writers_leave_every_label_that_they_reported(path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    commands = ([sys.executable, "-c", WRITER, path, first] for first in "01")
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE, env=env) for command in commands]
    reported = set()
    try:
        for writer in writers:
            reported |= {int(writer.stdout.readline()) for _ in range(10)}
            writer.kill()
    finally:
        for writer in writers:
            writer.kill()
            reported |= set(map(int, writer.communicate()[0].split()))
    assert reported <= saved(path).keys()
    with path.with_name(".labels.csv.history").open("a") as history:
        history.write('[{"1.png": ["ca')
    give(opened(path), 100_000, "dog")
    assert {*reported, 100_000} <= saved(path).keys()

import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fault_drill import small_disk
from vpet_cli.main import main
from vpet_fast import atomic, jobs
from vpet_fast.cache import KINDS, Cache, default_cache, hdf5
from vpet_fast.errors import VPetError

VALUES = np.arange(1, 41, dtype=np.float32).reshape(8, 5)


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


A, B = "a" * 32, "b" * 32


def put(cache, key=A, values=VALUES, kind="outputs", age=0, **options):
    with cache.write(kind, key, **options) as entry:
        entry.meta["note"] = "ünï"
        entry.add("x", values)
    if age:
        os.utime(cache.path(kind, key), (time.time() - age,) * 2)
    return cache.path(kind, key)


def get(cache, key=A):
    entry = cache.read("outputs", key, "")
    return entry and entry.arrays["x"]


def files(cache):
    return sorted(path.name for path in cache.root.glob("entries/*/*"))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    arrays.arrays(
        st.sampled_from(["u1", "i8", "f2", "f4", "?"]),
        arrays.array_shapes(min_dims=0, max_dims=4, min_side=0),
    )
)
def test_arrays_come_back_bit_for_bit_and_are_plain_hdf5(tmp_path_factory, values):
    cache = Cache(tmp_path_factory.mktemp("cache"))
    with h5py.File(put(cache, values=values)) as plain:
        for back in (get(cache), plain["x"][()].reshape(values.shape)):
            assert (back.shape, back.dtype, back.tobytes()) == (values.shape, values.dtype, values.tobytes())


def test_an_array_holds_the_rows_appended_and_prefixes_choose(cache):
    with cache.write("outputs", A) as entry:
        for name in ("param/w", "state/empty"):
            entry.reserve(name, (100, 5), np.float16)
        entry.append("param/w", VALUES[:3])
        entry.append("param/w", VALUES[3:])
        assert cache.read("outputs", A) is None
    np.testing.assert_array_equal(cache.read("outputs", A, "param/").arrays["param/w"], VALUES)
    assert cache.read("outputs", A, "state/").arrays["state/empty"].shape == (0, 5)
    assert cache.read("outputs", A).arrays == {}


def test_a_flip_at_any_byte_is_caught_or_harmless(cache):
    path = put(cache)
    sound, caught = path.read_bytes(), set()
    for at in range(len(sound)):
        if not any(sound[max(0, at - 16) : at + 16]) and at % 16:
            continue  # a sample of the padding is enough
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        if entry := cache.read("outputs", A, ""):
            assert entry.meta == {"note": "ünï"} and np.array_equal(entry.arrays["x"], VALUES)
        else:
            assert not path.exists()
            caught.add(at)
    start = sound.index(VALUES.tobytes())
    assert caught >= set(range(start + 4, start + VALUES.nbytes))


def test_truncations_and_lost_blocks_are_caught(cache):
    path = put(cache)
    sound, rng = path.read_bytes(), np.random.default_rng(0)
    for length in [*range(0, len(sound), 13), len(sound) - 1]:
        path.write_bytes(sound[:length])
        assert cache.read("outputs", A) is None
    for at in range(0, len(sound) - 64, 32):
        for filler in (bytes(64), b"\xff" * 64, rng.bytes(64)):
            path.write_bytes(sound[:at] + filler + sound[at + 64 :])
            assert (values := get(cache)) is None or np.array_equal(values, VALUES)


def test_damage_in_place_is_caught_by_a_process_that_has_read_the_entry(cache):
    path = put(cache)
    assert get(cache) is not None
    path.write_bytes(path.read_bytes().replace(VALUES.tobytes(), (VALUES + 1).tobytes()))
    assert get(cache) is None


def test_a_newer_format_is_refused_by_name_and_kept(cache):
    path = put(cache)
    with h5py.File(path, "r+") as stored:
        stored.attrs["format"] = hdf5.FORMAT + 1
        del stored["manifest"]
    with pytest.raises(VPetError, match=f"{path} has format {hdf5.FORMAT + 1}"):
        get(cache)
    assert path.exists()


@pytest.mark.parametrize("links", [True, False])
def test_the_first_of_two_writers_wins(cache, monkeypatch, links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    if not links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    with cache.write("outputs", A) as slow:
        slow.add("x", VALUES + 1)
        put(Cache(cache.root))
    np.testing.assert_array_equal(get(cache), VALUES)
    put(cache, values=VALUES + 2, replace=True)
    np.testing.assert_array_equal(get(cache), VALUES + 2)
    assert files(cache) == [f"{A}.h5"]


def test_no_lock_is_taken(cache, monkeypatch):
    """HDF5 fails alike on a lock that the file system refuses and on one that is held."""
    monkeypatch.setenv("HDF5_USE_FILE_LOCKING", "TRUE")
    with cache.write("outputs", B) as entry:
        entry.add("x", VALUES)
        with next(cache.root.glob("entries/*/.*")).open() as scratch:
            fcntl.flock(scratch, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with put(cache).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(OSError, match="lock"):
            h5py.File(held.name)
        np.testing.assert_array_equal(get(cache), VALUES)


def test_a_failed_or_interrupted_write_leaves_nothing(cache):
    with pytest.raises(KeyboardInterrupt), cache.write("outputs", A) as entry:
        entry.add("x", VALUES)
        raise KeyboardInterrupt
    assert files(cache) == []


def test_ctrl_c_inside_hdf5_waits_until_it_is_through(cache, monkeypatch):
    def interrupted(file, data):
        signal.raise_signal(signal.SIGINT)
        return write(file, data)

    write, before = hdf5._Scratch.write, signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), cache.write("outputs", A) as entry:
        entry.add("x", VALUES)
        monkeypatch.setattr(hdf5._Scratch, "write", interrupted)
    monkeypatch.setattr(hdf5._Scratch, "write", write)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert files(cache) == [] and put(cache) and np.array_equal(get(cache), VALUES)


def test_a_cache_that_is_a_file_gives_one_line(cache):
    cache.root.write_text("mine")
    for use in (put, get):
        with pytest.raises(VPetError, match=f"{cache.root}.*Not a directory"):
            use(cache)
    assert cache.root.read_text() == "mine"


@pytest.mark.filterwarnings("error")
def test_a_disk_that_fills_at_any_page_gives_one_line_and_damages_nothing(cache):
    page, outcomes = os.sysconf("SC_PAGESIZE"), []
    with small_disk(cache.root, 64 * page) as mounted:
        if not mounted:
            pytest.skip("mounting a small disk needs root")
        put(cache)
        for room in range(24):
            (cache.root / "ballast").write_bytes(b"")
            (cache.root / "ballast").write_bytes(bytes((os.statvfs(cache.root).f_bavail - room) * page))
            try:
                with cache.write("outputs", B) as entry:
                    for name in "abcdefghijklmnopqrstuvwx":
                        entry.add(name, np.ones(page * (6 if name == "x" else 1) // 4, np.uint8))
                outcomes.append(get(cache, B).all())
                cache.remove("outputs", B)
            except VPetError as error:
                assert "No space left" in str(error) and "\n" not in str(error)
                outcomes.append(False)
            assert files(cache) == [f"{A}.h5"] and np.array_equal(get(cache), VALUES)
    assert outcomes == sorted(outcomes) and set(outcomes) == {False, True}


def test_scratch_files_go_with_their_writers(cache):
    script = (
        "import os, sys, vpet_fast.cache as c\nwith c.Cache(sys.argv[1]).write('outputs', 'a'): os._exit(0)"
    )
    subprocess.run(
        [sys.executable, "-c", script, cache.root], cwd=Path(atomic.__file__).parents[1], check=True
    )
    (dead,) = cache.root.glob("entries/*/.*")
    far, stale = (dead.with_name(dead.name.replace(atomic._host(), host * 8)) for host in "ab")
    far.touch(), stale.touch()
    os.utime(stale, (time.time() - atomic.STALE_SECONDS - 1,) * 2)
    with cache.write("outputs", B) as live:
        live.add("x", VALUES)
        cache.prune()
    assert files(cache) == [far.name, f"{B}.h5"]


def test_an_array_outlives_its_pruned_entry(cache):
    put(cache)
    values = get(cache)
    cache.prune()
    assert get(cache) is None and np.array_equal(values, VALUES)


def command(cache, *words):
    result = CliRunner().invoke(main, ["cache", *words, "--cache", str(cache.root)], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_prune_takes_the_least_recently_used(cache):
    for key, days in {"a": 50, "b": 40, "c": 20, "d": 10, "e": 5}.items():
        size = put(cache, key * 32, age=days * 86400).stat().st_size
    put(cache, "f" * 32, kind="pixels")
    get(cache)
    assert command(cache, "prune", "--all", "--dry-run").startswith("Would remove 6 entries")
    for words, left in [
        ((), "acdef"),
        (("--older-than", "15"), "adef"),
        (("--max-size", str(3.5 * size / 1e9)), "aef"),
        (("--kind", "pixels"), "ae"),
        (("--all",), ""),
    ]:
        command(cache, "prune", *words)
        assert files(cache) == [f"{key * 32}.h5" for key in left]


def test_prune_removes_only_entries(cache):
    put(cache)
    put(cache, B).write_bytes(b"a damaged entry")
    foreign = [
        cache.root / "entries" / name for name in ("outputs/mine.h5", f"lab/{A}.h5", f"trained/{A}.h5")
    ]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        with h5py.File(path, "w") as file:
            file["measurements"] = VALUES
    (notes := cache.root / "entries/outputs/.my.1.notes.tmp").touch()
    os.utime(notes, (0, 0))
    assert command(cache, "prune", "--all").startswith("Removed 2 entries")
    assert set(cache.root.glob("entries/*/*")) == {*foreign, notes}


@pytest.mark.parametrize(("before", "after"), [(None, 0o700), (0o755, 0o700), (0o2775, 0o2775)])
def test_the_default_cache_is_private_unless_it_was_set_up_for_a_group(tmp_path, monkeypatch, before, after):
    monkeypatch.delenv("VPET_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / ".cache/vpet-fast"
    if before:
        folder.mkdir(parents=True)
        folder.chmod(before)
    put(Cache(default_cache()))
    assert folder.stat().st_mode & 0o7777 == after and list(folder.glob("entries/*/*"))


def test_a_named_cache_follows_the_umask_so_that_a_group_can_share_it(cache):
    umask = os.umask(0o002)
    try:
        path = put(cache)
    finally:
        os.umask(umask)
    assert [each.stat().st_mode & 0o777 for each in (cache.root, path.parent, path)] == [0o775, 0o775, 0o664]


def test_ten_thousand_entries_are_listed_without_opening_one(cache, monkeypatch):
    path = put(cache)
    for i in range(9999):
        path.with_stem(f"{i:032x}").hardlink_to(path)
    monkeypatch.delattr(Path, "open")
    assert json.loads(command(cache, "du", "--json"))["outputs"]["bytes"] == 10_000 * path.stat().st_size
    assert len(json.loads(command(cache, "ls", "--json", "--kind", "outputs"))) == 10_000
    assert json.loads(command(cache, "ls", "--json", "--kind", "pixels")) == []


def test_an_absent_cache_is_empty_and_stays_absent(cache):
    assert "0 entries" in command(cache, "prune") and "total" in command(cache, "du")
    assert "Kind" in command(cache, "ls") and not cache.root.exists()


def test_the_command_knows_every_kind():
    assert {job.kind for job in vars(jobs).values() if hasattr(job, "kind")} == set(KINDS) - {"checkpoint"}

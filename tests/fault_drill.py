"""Breaks sweeps in every way that a shared machine does, and compares each with an unbroken one.

PYTHONPATH=tests python -m fault_drill [--kills 50] [--damaged 20] [--sweeps 4] [--seed 0]
"""

import contextlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
from tqdm import tqdm

import tiny
import vpet_fast
from vpet_fast.cache import Cache, segments

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
METHODS = ("v-pet", "flexmatch")  # the second has a state of its own to checkpoint
PATIENCE = 120  # seconds, after which a sweep is taken to hang

# Each sweep is a fork of one process that has done the imports and nothing else.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["vpet_fast.api", "timm", "faiss", "torch._dynamo"])


class Fault(AssertionError):
    """The product did not survive."""


def _require(condition: object, message: str) -> None:
    if not condition:
        raise Fault(message)


def _sweep(arguments: dict[str, Any], folder: Path) -> None:
    """In the child: a sweep that logs each entry as it starts to write it."""
    write = Cache.write

    def logged(cache: Cache, kind: str, key: str, **options: Any) -> Any:
        print(kind, key, file=log)
        return write(cache, kind, key, **options)

    Cache.write = logged  # type: ignore[assignment, method-assign]
    Cache.free_bytes = lambda cache: 2**40  # as if others filled the disk after the plan had checked it
    segments.ROWS = 16  # so that a pass has several segments to be killed between
    os.environ["VPET_CHECKPOINT_SECONDS"] = "0.02"
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leak
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        with (folder / "writes").open("w", buffering=1) as log:
            vpet_fast.sweep(**arguments, out=folder / "run", devices="cpu", progress=False)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except vpet_fast.VPetError as error:
        (folder / "error").write_text(str(error))
        sys.exit(1)


class Run:
    """One sweep in a process of its own."""

    def __init__(self, arguments: dict[str, Any], cache: Path, folder: Path) -> None:
        self.folder, self.cache = folder, Cache(cache)
        self.before = {(entry.kind, entry.key) for entry in self.cache.listing()}
        folder.mkdir(exist_ok=True)
        for name in ("writes", "error"):
            (folder / name).unlink(missing_ok=True)
        self.process = FORKS.Process(target=_sweep, args=(arguments | {"cache": cache}, folder))
        self.process.start()
        while not (folder / "writes").exists() and not self.ends(0.002):
            pass
        self.start = time.monotonic()

    def ends(self, seconds: float) -> bool:
        self.process.join(seconds)
        return self.process.exitcode is not None

    def wait(self) -> int | None:
        if not self.ends(PATIENCE):
            self.process.kill()
            raise Fault(f"a sweep on {self.cache.root} hangs")
        return self.process.exitcode

    def error(self) -> str:
        return "".join(path.read_text() for path in self.folder.glob("error"))

    def written(self) -> list[tuple[str, ...]]:
        lines = (self.folder / "writes").read_text().splitlines()
        return [tuple(line.split()) for line in lines if not line.startswith("checkpoint ")]

    def repeated(self) -> set[tuple[str, ...]]:
        """The jobs that it computed although they were finished."""
        return {job for job, count in Counter(self.written()).items() if count > 1 or job in self.before}

    def results(self) -> dict[str, Any]:
        _require(self.wait() == 0, f"a sweep ended with status {self.process.exitcode} {self.error()}")
        results = json.loads((self.folder / "run" / "results.json").read_bytes())
        return {name: results[name] for name in ("run_id", "accuracy", "trials", "notes")}


def contents(cache: Cache) -> dict[tuple[str, str], Any]:
    """Every sound entry's every bit. It removes the damaged ones."""
    entries = {(kind, key): cache.read(kind, key, "") for kind, key, *_ in cache.listing()}
    return {
        name: (json.dumps(entry.meta), {label: array.tobytes() for label, array in entry.arrays.items()})
        for name, entry in entries.items()
        if entry and name[0] != "checkpoint"
    }


def by_image(entries: dict[tuple[str, str], Any]) -> dict[tuple[str, str], Any]:
    """The same `contents`, with each segment split into its images."""
    found = {name: entry for name, entry in entries.items() if "images" not in entry[1]}
    for (kind, key), (_, arrays) in (item for item in entries.items() if item[0] not in found):
        count = len(arrays["images"]) // 16
        rows = {label: np.frombuffer(data, np.uint8).reshape(count, -1) for label, data in arrays.items()}
        for i in range(count):
            image = {label: array[i].tobytes() for label, array in rows.items()}
            found[kind, f"{key.partition('/')[0]}/{image['images'].hex()}"] = image
    return found


@contextlib.contextmanager
def small_disk(folder: Path, size: int) -> Iterator[bool]:
    """Mounts a tmpfs of `size` bytes on the folder, if this user may."""
    folder.mkdir(exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", str(folder)]
    mounted = not subprocess.run(command, capture_output=True).returncode
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", str(folder)], check=True)


class Drill:
    """One method's unbroken sweep, and the faults to hold against it. Each returns what it did."""

    def __init__(self, folder: Path, method: str, seed: int) -> None:
        self.folder, self.random = folder, random.Random(f"{method}{seed}")
        grid = {"epochs": 3, "batch": 8, "lr": 1e-2, "probe_lr": 1e-2}
        self.arguments = {
            "dataset": tiny.images(folder / "images", 3, 20),
            "shots": 3,
            "preset": "paper",
            "method": method,
            "backbones": [tiny.backbone(folder / "backbone")],
            "image_size": tiny.SIZE,
            "precision": "fp32",
            "teachers": grid
            | {"epochs": 5, "rank": [4, 16], "drop_path": 0.2, "augment": ["weak", "strong"]},
            "students": grid | {"lr": [1e-2, 1e-3]},
            "ssl": grid | {"lr": [1e-2, 1e-3]},
        }
        self.unbroken = self.run(folder / "unbroken")
        self.results = self.unbroken.results()
        self.seconds = time.monotonic() - self.unbroken.start
        self.contents = contents(self.unbroken.cache)

    def run(self, cache: Path, copy: int = 0) -> Run:
        return Run(self.arguments, cache, self.folder / f"{cache.name}-{copy}")

    def fresh(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def check(self, run: Run, whole: bool = True) -> None:
        """The results and all entries equal the unbroken sweep's; unless `whole`, some may be missing."""
        _require(run.results() == self.results, f"wrong results from {run.cache.root}")
        found, expected = contents(run.cache), self.contents
        if not whole:  # segments that were made again may be cut at other images
            found, every = by_image(found), by_image(expected)
            expected = {name: every.get(name) for name in found}
        _require(found == expected, f"wrong entries in {run.cache.root}")

    def kills(self, count: int) -> Counter[str]:
        """Signals at random moments, each followed by the same command, until a sweep gets through."""
        tally: Counter[str] = Counter()
        while tally["kills"] < count:
            cache = self.fresh()
            while True:
                run = self.run(cache)
                tally["resumed from a checkpoint"] += any(kind == "checkpoint" for kind, _ in run.before)
                tally["restarts that found finished work"] += bool(run.before)
                number = 0
                if tally["kills"] < count and not run.ends(self.random.uniform(0, 0.6 * self.seconds)):
                    number = self.random.choice(SIGNALS)
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(run.process.pid or 0, number)
                status = run.wait()
                _require(not run.repeated(), f"computed twice: {run.repeated()}")
                if status == 0:
                    if not run.before:  # the machine has become faster
                        self.seconds = time.monotonic() - run.start
                    break
                _require(status in (-number, 128 + number), f"signal {number} gave {status} {run.error()}")
                tally.update(["kills", signal.Signals(number).name])
            self.check(run)
            _require(not list(cache.glob("entries/*/.*")), f"scratch files are left in {cache}")
            tally["sweeps finished after kills"] += 1
        return tally

    def damage(self, count: int) -> Counter[str]:
        """Damages entries, five at a time, and removes all that rests on them, so that each must be read."""
        tally: Counter[str] = Counter()
        for first in range(0, count, 5):
            cache = Cache(shutil.copytree(self.unbroken.cache.root, self.fresh(), dirs_exist_ok=True))
            order = self.unbroken.written()
            victims = sorted(self.random.sample(range(len(order)), min(5, count - first)))
            for i, name in enumerate(order[victims[0] :], victims[0]):
                if i in victims:
                    tally[self._spoil(cache, *name)] += 1
                else:
                    cache.remove(*name)
            run = self.run(cache.root)
            self.check(run, whole=False)
            tally["damaged"] += len(victims)
            tally["rebuilt"] += sum(order[i] in run.written() for i in victims)
        return tally

    def _spoil(self, cache: Cache, kind: str, key: str) -> str:
        """Harms bytes that matter: an array's, or else the manifest's."""
        content = bytearray(cache.path(kind, key).read_bytes())
        meta, arrays = self.contents[kind, key]
        part = max(arrays.values(), key=len, default=b"") or meta.encode()
        at = content.index(part) + self.random.randrange(len(part))
        match how := self.random.choice(("flipped", "truncated", "overwritten")):
            case "flipped":
                content[at] ^= 1 << self.random.randrange(8)
            case "truncated":
                del content[self.random.randrange(len(content)) :]
            case "overwritten":
                content[at : at + 512] = self.random.randbytes(len(content[at : at + 512]))
        cache.path(kind, key).write_bytes(content)
        return how

    def full_disk(self) -> Counter[str]:
        """A disk that fills part of the way; then room is made."""
        disk, needed = self.fresh(), sum(entry.bytes for entry in self.unbroken.cache.listing())
        with small_disk(disk, 4 * needed) as mounted:
            if not mounted:
                return Counter(["full disks skipped: mounting one needs root"])
            room = int(self.random.uniform(0.2, 0.8) * needed)
            (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - room))
            run = self.run(disk)
            _require(run.wait() == 1, f"a full disk gave status {run.process.exitcode}")
            message = run.error()
            _require("No space left" in message and "\n" not in message, f"an unclear error: {message}")
            kept = sum(entry.kind != "checkpoint" for entry in run.cache.listing())
            _require(len(contents(run.cache)) == kept, "a full disk damaged an entry")
            (disk / "ballast").unlink()
            self.check(run := self.run(disk))
            _require(not run.repeated(), f"computed twice: {run.repeated()}")
        return Counter(["full disks"])

    def at_once(self, count: int) -> Counter[str]:
        cache = self.fresh()
        runs = [self.run(cache, i) for i in range(count)]
        inodes: dict[Path, int] = {}
        while not all(run.ends(0.01) for run in runs) and time.monotonic() - runs[0].start < PATIENCE:
            for path in cache.glob("entries/**/*.h5"):
                if path.parent.name != "checkpoint":
                    inode = path.stat().st_ino
                    _require(inodes.setdefault(path, inode) == inode, f"{path} was replaced")
        for run in runs:
            self.check(run)
        writers = Counter(name for run in runs for name in set(run.written()))
        contested = sum(number > 1 for number in writers.values())
        return Counter({"sweeps sharing a cache": count, "entries that several sweeps wrote": contested})

    def pruned(self) -> Counter[str]:
        """Empties the cache again and again under a running sweep."""
        run, tally = self.run(self.fresh()), Counter[str]()
        while tally["prunes"] < 5 and not run.ends(self.random.uniform(0.1, 0.5) * self.seconds):
            tally.update({"prunes": 1, "entries pruned": len(run.cache.prune())})
        self.check(run, whole=False)
        return tally + Counter({"entries made again": len(run.repeated())})


@click.command(help=__doc__.splitlines()[0])
@click.option("--kills", default=50, show_default=True)
@click.option("--damaged", default=20, show_default=True, help="Entries to damage.")
@click.option("--sweeps", default=4, show_default=True, help="Sweeps at once on one cache.")
@click.option("--seed", default=0, show_default=True)
def main(kills: int, damaged: int, sweeps: int, seed: int) -> None:
    tally: Counter[str] = Counter()
    for i, method in enumerate(METHODS):
        with tempfile.TemporaryDirectory() as folder:
            drill = Drill(Path(folder), method, seed)
            tally += drill.kills(len(range(i, kills, len(METHODS))))
            tally += drill.damage(len(range(i, damaged, len(METHODS))))
            tally += drill.full_disk() + drill.at_once(sweeps) + drill.pruned()
    for name, count in tally.items():
        click.echo(f"{count:>5}  {name}")
    click.echo("No wrong result, and no finished job computed twice.")


if __name__ == "__main__":
    main()

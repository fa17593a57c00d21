"""`python -m bench.cache`: the cache by image at scale, and a model of how a fast device is fed."""

import contextlib
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np

import vpet_fast
from vpet_fast import encoders
from vpet_fast.cache import Cache, segments
from vpet_fast.data import Images, find_images, images
from vpet_fast.engine import InferenceModel
from vpet_fast.jobs import Features, Job, JobContext, Pixels
from vpet_fast.labeling.blocks import row_blocks
from vpet_fast.launch import Launcher
from vpet_fast.launch.scheduler import ResultLookup, Scheduler, Stage, Stages


@click.group(help=__doc__)
def main() -> None:
    pass


def _seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@main.command()
@click.option("--count", default=1_000_000, show_default=True)
@click.option("--additions", default=1000, show_default=True, help="Of 10 images each.")
def million(count: int, additions: int) -> None:
    """Opens and reads made-up features in a new `Cache`, before and after many small additions."""
    everything = Images.placeholder(count + 10 * additions, "x")
    backbone = encoders.refer("dinov2-s@random", 112, "backbone")
    rows = np.random.default_rng(0).normal(size=(segments.ROWS, backbone.arch.width)).astype(np.float16)
    with tempfile.TemporaryDirectory() as folder:
        job, done = Features(backbone, "bf16", Pixels(everything, 112)), 0
        table = job.table(JobContext(Cache(folder), "cpu"))
        for total, step in ((count, segments.ROWS), (len(everything), 10)):
            for start in range(done, total, step):
                hashes = everything.hashes[start : min(start + step, total)]
                table.add(hashes, {"inputs": rows[: len(hashes)]}, {})
                if step < segments.ROWS:
                    table.merge_small()
            done, times = total, []
            for _ in range(5):
                some, context = job.on(everything.take(np.arange(total))), JobContext(Cache(folder), "cpu")
                started = time.perf_counter()
                features = context.read(some, "inputs").arrays["inputs"]
                opened = time.perf_counter()
                assert sum(len(features[block]) for block in row_blocks(total)) == total
                times.append((opened - started, time.perf_counter() - started))
            opening, whole = np.min(times, 0)
            click.echo(
                f"{total:,} images in {len(table.segments()):,} segments: "
                f"{opening:.2f} s to open, {whole:.2f} s with a pass"
            )


@main.command()
@click.argument("photos", type=click.Path(path_type=Path, exists=True))
@click.option("--count", default=20_000, show_default=True)
@click.option("--preset", default="instant", show_default=True)
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the images and the cache here.")
def additions(photos: Path, count: int, preset: str, folder: Path | None) -> None:
    """A sweep of a pool from the class folders in PHOTOS; with 10 more images; and with more labels."""
    paths = list(find_images([photos]))
    work = Counter[str]()
    stream = InferenceModel.stream
    read = Images.read
    paths = [paths[row] for row in np.random.default_rng(0).permutation(len(paths))]

    def counted_stream(model: InferenceModel, pixels: np.ndarray) -> Any:
        work["through a backbone"] += len(pixels)
        return stream(model, pixels)

    def counted_read(some: Images, size: int) -> Any:
        work["decoded"] += len(some)
        return read(some, size)

    def sweep(title: str, shots: int, pool: int) -> None:
        shutil.rmtree(root / "data/labeled", ignore_errors=True)
        seen = Counter[str]()
        for path in paths[:pool]:
            seen[path.parent.name] += 1
            place = (
                root
                / "data"
                / (f"labeled/{path.parent.name}" if seen[path.parent.name] <= shots else "unlabeled")
            )
            place.mkdir(parents=True, exist_ok=True)
            if place.name != "unlabeled":
                (root / "data/unlabeled" / path.name).unlink(missing_ok=True)
            if not (place / path.name).exists():
                shutil.copy(path, place)
        time.sleep(2)  # a younger file is hashed every time
        work.clear()
        encoders.loading._refer_once.cache_clear()  # as in a new process
        shutil.rmtree(root / "run", ignore_errors=True)
        options: dict[str, Any] = {
            "preset": preset,
            "cache": root / "cache",
            "out": root / "run",
            "progress": False,
        }
        seconds = _seconds(lambda: vpet_fast.sweep(root / "data", **options))
        sizes = Counter[str]()
        for entry in Cache(root / "cache").listing():
            sizes[entry.kind] += entry.bytes
        click.echo(f"{title}: {seconds:.1f} s, images {dict(work)}, bytes in the cache {dict(sizes)}")

    with contextlib.ExitStack() as stack:
        root = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch.object(InferenceModel, "stream", counted_stream))
        stack.enter_context(mock.patch.object(Images, "read", counted_read))
        sweep("first", 2, count)
        sweep("10 more images", 2, count + 10)
        sweep("one more label a class", 3, count + 10)


@dataclass(frozen=True, eq=False)
class _Teachers(Job):
    """Stands in for training on a device."""

    kind, version = "trained", 0
    seconds: float

    def run(self, context: JobContext) -> None:
        time.sleep(self.seconds)
        with context.cache.write(self.kind, self.digest):
            pass


@main.command()
@click.option("--count", default=69_601, show_default=True, help="Pool images.")
@click.option("--cores", default=16, show_default=True)
@click.option("--decode", default=500.0, show_default=True, help="Images a second on one core.")
@click.option("--device", default=10_000.0, show_default=True, help="Images a second through one teacher.")
@click.option("--training", default=5.0, show_default=True, help="Seconds for both teachers.")
def feeding(count: int, cores: int, decode: float, device: float, training: float) -> None:
    """A model, not a measurement: the real scheduler and cache, with decoders and a device that only sleep.

    Its images are 16 px, so it leaves out the cost of copying and storing pixels.
    """
    blank, backbone = np.zeros((3, 16, 16), np.uint8), encoders.refer("in21k-s@random", 16, "backbone")
    pixels = Pixels(Images.placeholder(count, "x"), 16, keep=True)

    def decoder(function: object, items: list[object]) -> list[np.ndarray]:
        time.sleep(len(items) / decode)
        return [blank] * len(items)

    def stream(inputs: np.ndarray) -> Iterator[tuple[np.ndarray, None]]:
        time.sleep(len(inputs) / device)
        yield np.zeros((len(inputs), backbone.arch.width), np.float16), None

    def stages(lookup: ResultLookup) -> Stages[None]:
        yield Stage("Teachers", [_Teachers(training)], [pixels])
        yield Stage("Pool", [Features(backbone, precision, pixels) for precision in ("bf16", "fp32")])

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(images, _apply_all=decoder, MANY=np.inf),
        mock.patch("vpet_fast.data.decode.cores", lambda: cores),
        mock.patch.object(Features, "load", lambda *_: mock.Mock(stream=stream)),
        mock.patch.object(Launcher, "has_idle_cores", True),
    ):
        seconds = _seconds(lambda: Scheduler(Launcher(Cache(folder), "cpu"), progress=False).run(stages))
    decoding, working = count / cores / decode, training + 2 * count / device
    click.echo(
        f"Model: {seconds:.1f} s. Decoding takes {decoding:.1f} s and the device {working:.1f} s, "
        f"so it is busy for {working / seconds:.0%} of the time, "
        f"against {working / (working + decoding):.0%} by turns."
    )


if __name__ == "__main__":
    main()

"""Time and peak memory of every stage as the pool grows, and streamed against resident pixels.

python -m bench.scaling [--pool 2000] [--classes 10] [--times 1 --times 10] [--streaming BACKBONE]
"""

import dataclasses
import json
import mmap
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

from bench import tiny
from vpet_fast import config, encoders, recipes
from vpet_fast.cache import Cache
from vpet_fast.data import open_dataset
from vpet_fast.devices import Runtime
from vpet_fast.encoders import create_encoder
from vpet_fast.engine import Trainer, TrainingData
from vpet_fast.engine.loader import mapping_of, shuffled
from vpet_fast.launch import Launcher
from vpet_fast.launch.scheduler import ResultLookup, Scheduler, Stages
from vpet_fast.recipes import create_builder
from vpet_fast.recipes.stages import stages

FILES = 4000  # distinct images; a larger pool repeats them, and decodes every repeat


class Meter:
    """Seconds and peak anonymous memory by stage. Mapped pages of the cache are the system's to drop."""

    def __init__(self) -> None:
        self.stages: dict[str, dict[str, float]] = {}
        self.enter("Start")
        self.stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def enter(self, title: str) -> None:
        self.since = time.perf_counter()
        self.stage = self.stages.setdefault(title, {"seconds": 0.0, "peak_mb": 0.0})

    def sample(self) -> None:
        memory = psutil.Process().memory_info()
        self.stage["peak_mb"] = max(self.stage["peak_mb"], round((memory.rss - memory.shared) / 1e6))

    def leave(self) -> None:
        self.sample()
        self.stage["seconds"] = round(self.stage["seconds"] + time.perf_counter() - self.since, 2)

    def _watch(self) -> None:
        while not self.stopped.wait(0.02):
            self.sample()


def _sweep(folder: Path, pool: int, batch: int, device: str | None) -> dict[str, dict[str, float]]:
    meter, cache = Meter(), Cache(folder / f"cache-{pool}")
    grid = {"epochs": 1, "batch": batch, "lr": 1e-2, "probe_lr": 1e-2, "rank": 4, "drop_path": 0.0}
    grids = {"teachers": grid | {"augment": "weak"}, "students": grid}
    name = tiny.backbone(folder / "backbone")
    settings = recipes.resolve(
        None, "paper", backbones=[name], image_size=tiny.SIZE, precision="fp32", **grids
    )
    data = open_dataset(
        folder / "images", shots=1, seed=0, data_dir=None, cache_dir=cache.root, max_pool=None
    )
    data = dataclasses.replace(data, pool=data.pool.take(np.arange(pool) % len(data.pool)))
    builder = create_builder(data, settings, "fp32")

    def metered(read: ResultLookup) -> Stages[None]:
        for stage in stages(builder, read):
            meter.leave()
            meter.enter(stage.title)
            yield stage

    Scheduler(Launcher(cache, device), progress=False).run(metered)
    meter.leave()
    meter.stopped.set()
    return meter.stages


def measure(
    pool: int = 2000,
    classes: int = 10,
    times: Sequence[int] = (1, 10),
    batch: int = 32,
    device: str | None = None,
) -> dict[str, dict[str, dict[str, float]]]:
    """{pool size: {stage: {"seconds", "peak_mb"}}} of V-PET on a tiny backbone, each in a new process."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        tiny.images(Path(folder, "images"), classes, max(10, FILES // classes))
        return {
            str(pool * n): fresh.submit(_sweep, Path(folder), pool * n, batch, device).result() for n in times
        }


def streaming(
    backbone: str,
    size: int = 224,
    batch: int = 32,
    steps: int = 2,
    rounds: int = 3,
    device: str | None = None,
) -> dict[str, float]:
    """Images a second of LoRA training from memory, and from an entry whose pages are dropped each round."""
    encoder = create_encoder(encoders.load(backbone, size), Runtime.on(device))
    size, count = encoder.arch.image_size, 2000
    pixels = np.random.default_rng(0).integers(0, 256, (count, 3, size, size), np.uint8)
    trial = config.Trial("lora", 1e-3, 4, batch=batch, epoch_steps=steps * rounds + 3)
    with tempfile.TemporaryDirectory() as folder:
        cache = Cache(folder)
        with cache.write("pixels", "pool") as writer:
            writer.add("inputs", pixels)
        entry = cache.read("pixels", "pool", "inputs")
        mapping = mapping_of(entry.arrays["inputs"]) if entry else None
        assert entry and mapping
        runs: dict[str, Iterator[object]] = {}
        for name, array in (("resident", pixels), ("streamed", entry.arrays["inputs"])):
            trainer = Trainer(encoder, [trial], TrainingData(array, np.arange(count) % 10, 10))
            if name == "streamed":
                trainer.loaders["labeled"].resident = None
            runs[name] = trainer.run()
            for _ in range(3):  # compilation and graph capture
                next(runs[name])
        runs["feed alone"] = map(trainer.loaders["labeled"], shuffled(count, batch, [0]))
        best = dict.fromkeys(runs, 0.0)
        with cache.path("pixels", "pool").open("rb") as file:
            for name in [*runs] * rounds:
                mapping.madvise(mmap.MADV_DONTNEED)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                encoder.runtime.synchronize()
                start = time.perf_counter()
                for _ in range(steps):
                    next(runs[name])
                encoder.runtime.synchronize()
                best[name] = max(best[name], round(steps * batch / (time.perf_counter() - start), 1))
    return best


@click.command(help=__doc__.splitlines()[0])
@click.option("--pool", default=2000, show_default=True)
@click.option("--classes", default=10, show_default=True)
@click.option("--times", default=[1, 10], multiple=True, show_default=True, help="Multiples of the pool.")
@click.option("--batch", default=32, show_default=True)
@click.option("--device")
@click.option("--streaming", "backbone", metavar="BACKBONE", help="Time streaming instead, on this backbone.")
def main(backbone: str | None, **options: Any) -> None:
    if backbone:
        click.echo(json.dumps(streaming(backbone, batch=options["batch"], device=options["device"])))
    else:
        click.echo(json.dumps(measure(**options), indent=1))


if __name__ == "__main__":
    main()

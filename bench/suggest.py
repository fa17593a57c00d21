"""What suggested labels are worth, and how soon the labelling page answers. Run `python -m bench.suggest`."""

import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.request import ProxyHandler, build_opener

import click
import numpy as np

from bench.scenarios import hidden_labels
from vpet_cli.page import create_app
from vpet_fast import recipes
from vpet_fast.annotation.session import Session
from vpet_fast.annotation.suggestions import suggest
from vpet_fast.cache import Cache, default_cache
from vpet_fast.config import Settings
from vpet_fast.data import Dataset, Images, open_dataset, write_csv
from vpet_fast.embedding import Embedded
from vpet_fast.launch import open_launcher
from vpet_fast.launch.scheduler import Scheduler
from vpet_fast.recipes.stages import stages
from vpet_fast.runs.metrics import recall

DRAWS = ("suggested:2", "random:6", "even:2")  # how the labels are drawn, and how many a class
Row = dict[str, Any]


def labelled_rows(
    data: Dataset, how: str, count: int, seed: int, settings: Settings, cache: Path
) -> np.ndarray:
    """The `count` rows of the pool that get a label. `suggest` sees only a table of the pool's paths."""
    if how == "even":
        return data.labeled_rows
    if how == "random":
        return np.sort(np.random.default_rng(seed).permutation(len(data.pool))[:count])
    with tempfile.TemporaryDirectory() as folder:
        write_csv(
            table := Path(folder, "pool.csv"), ["path", "label"], ([name, ""] for name in data.pool.names)
        )
        backbones: dict[str, Any] = {"backbones": settings.backbones, "image_size": settings.image_size}
        paths = suggest(table, count, seed=seed, cache=cache, progress=False, **backbones)
    return np.flatnonzero(np.isin(data.pool.names, paths))


def score(scheduler: Scheduler, data: Dataset, rows: np.ndarray, settings: Settings) -> Row:
    """A sweep's test accuracy from true labels for these `rows`. A class without a label is never guessed."""
    assert data.test_labels is not None
    found, labels = np.unique(hidden_labels(data, data.pool)[rows], return_inverse=True)
    guesses = np.full(len(data.test_labels), found[0])
    if len(found) > 1:
        classes = tuple(data.classes[label] for label in found)
        seen = replace(data, classes=classes, labeled=data.pool.take(rows), labels=labels, labeled_rows=rows)
        builder = recipes.create_builder(seen, settings, scheduler.launcher.runtime.precision)
        result = scheduler.run(partial(stages, builder))
        guesses = found[result.test_outputs(result.final.winner).logits(scheduler.context).argmax(1)]
    return {
        "classes": len(found),
        "accuracy": 100 * float(np.mean(guesses == data.test_labels)),
        "balanced": 100 * float(np.nanmean(recall(data.test_labels, guesses, len(data.classes)))),
    }


def measure(
    folders: Sequence[str], draws: Sequence[str], seeds: Sequence[int], cache: Path, **options: Any
) -> Iterator[Row]:
    """One row a sweep of the class `folders`, seed by seed. The `options` are the sweeps' settings."""
    with contextlib.closing(open_launcher(Cache(cache))) as launcher:
        scheduler = Scheduler(launcher, progress=False)
        for seed, folder, draw in ((s, f, d) for s in seeds for f in folders for d in draws):
            how, each = draw.split(":")
            data = open_dataset(folder, shots=int(each) if how == "even" else 1, seed=seed, cache_dir=cache)
            settings = recipes.resolve(seed=seed, **options)
            rows = labelled_rows(data, how, int(each) * len(data.classes), seed, settings, cache)
            yield {"data": data.name, "draw": draw, "seed": seed} | score(scheduler, data, rows, settings)


def table(rows: list[Row]) -> str:
    """Markdown: the mean accuracy over the seeds, with balanced accuracy in brackets."""
    names = list(dict.fromkeys(row["data"] for row in rows))
    lines = [f"| labels a class | {' | '.join(names)} | mean |", "|---" * (len(names) + 2) + "|"]
    for draw in dict.fromkeys(row["draw"] for row in rows):
        found = [row for row in rows if row["draw"] == draw]
        cells = [[row for row in found if row["data"] == name] for name in names] + [found]
        means = (
            [statistics.mean(row[key] for row in cell) for key in ("accuracy", "balanced")] for cell in cells
        )
        lines.append(f"| {draw} | {' | '.join(f'{a:.1f} ({b:.1f})' for a, b in means)} |")
    return "\n".join(lines)


class MadeUpFeatures:
    """Stands in for two ViT-S backbones. An image named after the number n is near class n's centre."""

    def __init__(self, classes: int) -> None:
        self.rng = np.random.default_rng(0)
        self.centres = self.rng.standard_normal((2, classes, 384), np.float32)

    def __call__(self, images: Images) -> Embedded:
        labels = np.array([int(Path(name).stem) for name in images.names]) % self.centres.shape[1]
        noise = (2 * self.rng.standard_normal((len(labels), 384), np.float32) for _ in self.centres)
        features = [(c[labels] + n).astype(np.float16) for c, n in zip(self.centres, noise, strict=True)]
        return Embedded(features, np.arange(len(images)), [])

    def cached(self, images: Images) -> np.ndarray:
        return np.ones(len(images), bool)

    def close(self) -> None:
        """There is nothing to close."""


def response_seconds(folder: Path, count: int, classes: int, labels: int) -> list[float]:
    """For 10 batches, the time to save their labels and to answer with new guesses and suggestions.

    The `folder` gets `count` images of `classes` classes, of which `labels` are labelled at the start.
    """
    (images := folder / "images").mkdir()
    for number in range(count):
        (images / f"{number}.pgm").write_bytes(b"P5 4 1 255 " + number.to_bytes(4))
    write_csv(
        images / "labels.csv", ["path", "label"], ([f"{n}.pgm", f"c{n % classes}"] for n in range(labels))
    )
    with mock.patch("vpet_fast.annotation.session.Embedder", return_value=MadeUpFeatures(classes)):
        session = Session(images, cache=folder / "cache")
        session.embedding.thread.join()
    client, seconds = create_app(session, "t").test_client(), []
    shown = client.get("/view/next?token=t").get_json()["images"]
    for _ in range(10):
        given = [
            {"id": i["id"], "label": f"c{int(Path(i['path']).stem) % classes}", "seen": ""} for i in shown
        ]
        start = time.perf_counter()
        assert client.post("/label?token=t", json={"images": given, "test": False}).status_code == 200
        shown = client.get("/view/next?token=t").get_json()["images"]
        seconds.append(time.perf_counter() - start)
        assert all(image["guesses"] for image in shown)
    return seconds


@click.group()
def main() -> None:
    """Measure `suggest` and `label`."""


@main.command()
@click.argument("folders", nargs=-1, required=True)
@click.option("--draw", "draws", multiple=True, default=DRAWS, show_default=True, help="HOW:LABELS_A_CLASS")
@click.option("--seed", "seeds", multiple=True, type=int, default=(0, 1, 2), show_default=True)
@click.option("--preset", default="small", show_default=True)
@click.option("--cache", type=Path, default=default_cache)
def accuracy(**arguments: Any) -> None:
    """Compare ways to choose labels, on FOLDERS of class folders."""
    rows = []
    for row in measure(**arguments):
        click.echo(json.dumps(row), err=True)
        rows.append(row)
    click.echo(table(rows))


@main.command()
@click.option("--images", default=10_000, show_default=True)
@click.option("--classes", default=100, show_default=True)
@click.option("--labels", default=1000, show_default=True)
def response(images: int, classes: int, labels: int) -> None:
    """Time the page's answer to new labels, on made-up features."""
    with tempfile.TemporaryDirectory() as folder:
        seconds = response_seconds(Path(folder), images, classes, labels)
    click.echo(f"median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")


@main.command()
@click.argument("folder")
def start(folder: str) -> None:
    """Time `vpet-fast label FOLDER` on an empty cache, until it has picked its first images."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--cache", f"{scratch}/cache", "--labels", f"{scratch}/labels.csv", "--no-browser"]
        begun, command = time.perf_counter(), [sys.executable, "-m", "vpet_cli", "label", folder, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                (address,) = re.findall(r"http\S+", process.stdout.readline())
                opened, url = time.perf_counter() - begun, address.replace("/?", "/view/next?")
                while not (view := json.load(build_opener(ProxyHandler({})).open(url)))["ready"]:
                    assert not view["error"], view["error"]
                    time.sleep(0.5)
                picked = time.perf_counter() - begun
            finally:
                process.terminate()
                process.communicate()
    click.echo(f"page after {opened:.1f} s; picks after {picked:.1f} s, with {view['read']:,} images read")


if __name__ == "__main__":
    main()

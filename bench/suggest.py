"""What suggested labels are worth, and how soon the labelling page answers. Run `python -m bench.suggest`."""

import contextlib
import json
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from bench.scenarios import hidden_labels
from vpet_fast import recipes
from vpet_fast.annotation.suggestions import suggest
from vpet_fast.cache import Cache, default_cache
from vpet_fast.config import Settings
from vpet_fast.data import Dataset, open_dataset, write_csv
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


if __name__ == "__main__":
    main()

"""Calibration, intervals and unfamiliar images on real data: `python -m bench.trust --help`."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

from bench import scenarios
from bench.accuracy import open_argument
from vpet_fast import recipes
from vpet_fast.cache import Cache, default_cache
from vpet_fast.data import Dataset, Images, find_images
from vpet_fast.devices import Runtime
from vpet_fast.launch import open_launcher
from vpet_fast.launch.scheduler import Scheduler
from vpet_fast.recipes.stages import SweepResult
from vpet_fast.runs import calibration, familiarity, metrics, trust
from vpet_fast.runs.classifier import Classifier, load
from vpet_fast.runs.model_file import read_model
from vpet_fast.runs.scorecard import Scorecard

LABELS = 100  # test labels in a draw
FITS, INTERVALS = 20, 200  # draws
FOREIGN = 100  # test images of each other set
HELD_BACK = 5  # every fifth class
POLLUTION = 40  # foreign images in a pool
Row = dict[str, float]


def _sweep(scheduler: Scheduler, data: Dataset, preset: str, seed: int) -> SweepResult:
    settings = recipes.resolve(preset=preset, seed=seed)
    builder = recipes.create_builder(data, settings, scheduler.launcher.runtime.precision)
    return scheduler.run(partial(trust.stages, builder))


def _tests(data: Dataset) -> tuple[Images, np.ndarray]:
    assert data.test is not None and data.test_labels is not None
    return data.test, data.test_labels


def _features(outcome: SweepResult, images: Images, scheduler: Scheduler) -> np.ndarray:
    """The final model's features of any images, computed as those of test images are."""
    outputs = outcome.builder.outputs(outcome.final.winner, "test", True).on(images)
    return outputs.embeddings(scheduler.context)


def _marked(outcome: SweepResult, scheduler: Scheduler, *groups: Images) -> list[float]:
    """The percentage of each group that the final model marks unfamiliar."""
    summary = trust.familiar(outcome, scheduler.context, outcome.final.winner.backbone.load())
    features = (torch.tensor(_features(outcome, images, scheduler)).float() for images in groups)
    return [100 * summary.marks(each).float().mean().item() for each in features]


def _confidence(outcome: SweepResult, scheduler: Scheduler) -> Row:
    """Scores the validation and test images, without those whose labels fitted the temperature."""
    builder, context, data = outcome.builder, scheduler.context, outcome.builder.data
    final, tested = outcome.final.winner, len(_tests(data)[0])
    logits = np.concatenate([builder.outputs(final, s).logits(context) for s in ("test", "validation")])
    truth = np.concatenate([_tests(data)[1], scenarios.hidden_labels(data, data.validation)])
    right, every, random = logits.argmax(1) == truth, np.arange(len(truth)), np.random.default_rng(0)

    def error(rows: np.ndarray, temperature: float) -> float:
        label, doubt = metrics.choices(logits[rows], temperature)
        return Scorecard(data.classes, truth[rows], label, 1 - doubt).calibration_error

    def with_labels(rows: np.ndarray) -> float:
        return error(np.delete(every, rows), calibration.temperature(logits[rows], right[rows]))

    pool, agreeing = trust.agreement(outcome, context)
    bounds = (metrics.interval(int(random.choice(right, LABELS).sum()), LABELS) for _ in range(INTERVALS))
    return {
        "accuracy, %": 100 * right.mean(),
        "agreement, %": 100 * agreeing.mean(),
        "ECE without a temperature": error(every, 1.0),
        "ECE, agreement": error(every, calibration.temperature(pool, agreeing)),
        f"ECE, {LABELS} labels": statistics.mean(
            with_labels(random.choice(tested, LABELS, replace=False)) for _ in range(FITS)
        ),
        "intervals that cover, %": 100 * np.mean([lo <= right.mean() <= hi for lo, hi in bounds]).item(),
    }


def _strays(outcome: SweepResult, foreign: Images, scheduler: Scheduler) -> Row:
    """Adds foreign images to the pool's features. The teachers train without the pool, so they stay."""
    data = outcome.builder.data
    pool = trust.sample(outcome).outputs.embeddings(scheduler.context)
    assert len(pool) == len(data.pool), "the pool is larger than its sample"
    features = np.concatenate([pool, _features(outcome, foreign, scheduler)[:POLLUTION]])
    order = np.random.default_rng(0).permutation(len(features))
    found = familiarity.strays(features, data.labeled_rows, order)
    return {
        "foreign pool images listed, %": 100 * (found >= len(pool)).sum() / POLLUTION,
        "own pool images listed, %": 100 * (found < len(pool)).sum() / len(pool),
    }


def _without_classes(data: Dataset) -> tuple[Dataset, Images]:
    """The data set without every fifth class, and the test images of those classes."""
    kept = np.arange(len(data.classes)) % HELD_BACK != 1
    number, (test, truth) = kept.cumsum() - 1, _tests(data)
    pool, validation = (kept[scenarios.hidden_labels(data, part)] for part in (data.pool, data.validation))
    labeled = kept[data.labels]
    smaller = replace(
        data,
        classes=tuple(np.array(data.classes)[kept].tolist()),
        labeled=data.labeled.take(labeled),
        labels=number[data.labels[labeled]],
        pool=data.pool.take(pool),
        labeled_rows=(pool.cumsum() - 1)[data.labeled_rows[labeled]],
        validation=data.validation.take(validation),
        test=test.take(kept[truth]),
        test_labels=number[truth[kept[truth]]],
    )
    return smaller, test.take(~kept[truth])


def _measure(scheduler: Scheduler, sets: list[Dataset], data: Dataset, preset: str, seed: int) -> Row:
    outcome, random = _sweep(scheduler, data, preset, seed), np.random.default_rng(0)
    tests = [_tests(other)[0] for other in sets if other is not data]
    foreign = [test.take(np.sort(random.permutation(len(test))[:FOREIGN])) for test in tests]
    own, *others = _marked(outcome, scheduler, _tests(data)[0], *foreign)
    row = _confidence(outcome, scheduler) | {"own images marked, %": own}
    if foreign:
        strays = [_strays(outcome, images, scheduler) for images in foreign]
        row |= {"other sets marked, %": statistics.mean(others), "the least marked set, %": min(others)}
        row |= {name: statistics.mean(each[name] for each in strays) for name in strays[0]}
    return row


def _held_back(scheduler: Scheduler, sets: list[Dataset], data: Dataset, preset: str, seed: int) -> Row:
    smaller, others = _without_classes(data)
    own, held = _marked(_sweep(scheduler, smaller, preset, seed), scheduler, _tests(smaller)[0], others)
    return {"own images marked, %": own, "held-back classes marked, %": held}


def _table(rows: dict[str, list[Row]]) -> Iterator[str]:
    yield f"| mean over seeds | {' | '.join(rows)} | mean |\n{'|---' * (2 + len(rows))}|"
    for name in next(iter(rows.values()))[0]:
        means = [statistics.mean(float(row[name]) for row in runs) for runs in rows.values()]
        cells = (f"{value:.{1 if '%' in name else 3}f}" for value in (*means, statistics.mean(means)))
        yield f"| {name} | {' | '.join(cells)} |"


@click.group()
def main() -> None:
    """Measures what docs/trust.md states."""


@main.command()
@click.argument("data", nargs=-1, required=True)
@click.option("--preset", default="small")
@click.option("--seeds", default=3)
@click.option("--held-back", is_flag=True, help="Train without every fifth class, and mark its images.")
@click.option("--cache", type=Path, default=default_cache)
def sweeps(data: Sequence[str], preset: str, seeds: int, held_back: bool, cache: Path) -> None:
    """Sweeps each FOLDER:SHOTS of class folders. The others serve as its foreign images."""
    rows: dict[str, list[Row]] = {}
    with contextlib.closing(open_launcher(Cache(cache))) as launcher:
        scheduler = Scheduler(launcher, progress=False)
        for seed in range(seeds):
            sets = [open_argument(argument, seed, cache) for argument in data]
            for one in sets:
                row = (_held_back if held_back else _measure)(scheduler, sets, one, preset, seed)
                rows.setdefault(one.name, []).append(row)
                click.echo(f"{one.name}, seed {seed}: {[round(float(v), 3) for v in row.values()]}", err=True)
    click.echo("\n".join(_table(rows)))


@main.command()
@click.argument("run", type=Path)
@click.argument("data")
@click.option("--cache", type=Path, default=default_cache)
def stored(run: Path, data: str, cache: Path) -> None:
    """The calibration error of a stored model, such as one of 0.3.0, on the same images of FOLDER:SHOTS."""
    dataset = open_argument(data, 0, cache)
    dataset = recipes.create_builder(dataset, recipes.resolve(preset="small"), "fp32", weights=False).data
    images = Images.join([_tests(dataset)[0], dataset.validation])
    shares = load(run, precision="auto").outputs(images.names)[1]
    truth = scenarios.hidden_labels(dataset, images)
    card = Scorecard(dataset.classes, truth, shares.argmax(1), shares.max(1))
    click.echo(f"{dataset.name}: accuracy {100 * card.right.mean():.1f}%, ECE {card.calibration_error:.3f}")


@main.command()
@click.argument("run", type=Path)
@click.argument("folder", type=Path)
def cost(run: Path, folder: Path) -> None:
    """What the summary adds to a model's file, and to its time for images of FOLDER."""
    full = read_model(run)
    models = full, replace(full, familiar=None, seen=None)
    with tempfile.TemporaryDirectory() as scratch:
        for number, model in enumerate(models):
            model.save(Path(scratch, str(number)))
        sizes = [file.stat().st_size for file in sorted(Path(scratch).iterdir())]
    click.echo(f"file: {sizes[0] / sizes[1] - 1:+.2%} of {sizes[1] / 1e6:.1f} MB")
    classifiers = [Classifier(m, Runtime.on("cpu", "fp32")) for m in models]
    paths = list(find_images([folder]))
    for count, repeats in ((1, 300), (32, 30)):
        seconds: tuple[list[float], ...] = [], []
        for _ in range(repeats):
            for classifier, taken in zip(classifiers, seconds, strict=True):
                start = time.perf_counter()
                classifier.predict(paths[:count])
                taken.append(time.perf_counter() - start)
        more, plain = map(statistics.median, seconds)
        click.echo(f"{count} at a time: {more / plain - 1:+.2%} of {1e3 * plain:.1f} ms")


if __name__ == "__main__":
    main()

"""The accuracy of the presets, beside their own teachers and a plain script."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from bench import scenarios
from vpet_fast import config, recipes
from vpet_fast.cache import Cache
from vpet_fast.data import Dataset, open_dataset
from vpet_fast.launch import open_launcher
from vpet_fast.launch.scheduler import ResultLookup, Scheduler, Stage, Stages
from vpet_fast.recipes.builder import Split
from vpet_fast.recipes.stages import stages

RECIPES: dict[str, dict[str, Any]] = {
    "small": {"preset": "small"},
    "instant": {"preset": "instant"},
    "fast": {"preset": "fast"},
    "paper": {"preset": "paper"},
    # With the backbones of `small`, and a search over the teachers' learning rate alone.
    "paper-small": {
        "preset": "paper",
        "backbones": "dinov2-s,in21k-s",
        "image_size": 112,
        "teachers": {"rank": [], "drop_path": 0.0, "augment": "weak"},
        "students": {"lr": 1e-3},
    },
    # Variants of `small`.
    "floats": {"preset": "small", "int8": False},
    "fine-tuned": {"preset": "small", "students": {"lr": 1e-4}},
    "weak-views": {"preset": "small", "teachers": {"augment": "weak"}},
    "strong-views": {"preset": "small", "teachers": {"augment": "strong"}},
    "one-backbone": {"preset": "small", "method": "st"},
    "no-smoothing": {"preset": "small", "smoothing": False},
    "no-warm-start": {"preset": "small", "warm_start": False},
}
SKEWS = {"skew-10": 10.0, "skew-50": 50.0}
CASES: dict[str, Callable[[Dataset], Dataset]] = {
    "plain": lambda data: data,
    **{name: partial(scenarios.skewed, ratio=ratio) for name, ratio in SKEWS.items()},
    "uneven-labels": scenarios.uneven_labels,
    "pool-100": partial(scenarios.small_pool, size=100),
    "pool-1200": partial(scenarios.small_pool, size=1200),
}
MODELS = ("result", "teacher", "script")
Row = dict[str, Any]


def open_argument(argument: str, seed: int, cache: Path) -> Dataset:
    """Opens NAME or NAME:SHOTS."""
    name, _, shots = (
        argument.rpartition(":") if argument.rpartition(":")[2].isdigit() else (argument, "", "2")
    )
    source = scenarios.write_counting(cache / "counting") if name == "counting" else name
    return open_dataset(source, shots=int(shots), seed=seed, cache_dir=cache)


def _run(scheduler: Scheduler, data: Dataset, settings: config.Settings, skew: float) -> Row:
    """Each model's accuracy and balanced accuracy. A skew weighs the test images as it thinned the pool."""
    builder = recipes.create_builder(data, settings, scheduler.launcher.runtime.precision)
    result, context, row = scheduler.run(partial(stages, builder)), scheduler.context, {}
    assert data.test_labels is not None
    hidden = scenarios.hidden_labels(data, builder.data.validation)
    truths: dict[Split, np.ndarray] = {"validation": hidden, "test": data.test_labels}
    splits: list[Split] = ["labeled", *truths]
    weights = {"validation": None, "test": scenarios.class_weights(len(data.classes), skew)[truths["test"]]}
    frozen = {split: builder.inputs(split, (builder.student[0], "linear")) for split in splits}
    models = {"result": result.final.winner, "teacher": result.models["labeled-only"]}
    outputs = {(name, split): builder.outputs(m, split) for name, m in models.items() for split in truths}

    def passes(_: ResultLookup) -> Stages[None]:
        yield Stage("Script", [*frozen.values(), *outputs.values()])

    scheduler.run(passes)

    guesses = {key: job.logits(context).argmax(1) for key, job in outputs.items()}
    features = {
        split: context.read(job, "inputs").arrays["inputs"][:].astype("f4") for split, job in frozen.items()
    }
    script = LogisticRegression(max_iter=1000).fit(features["labeled"], data.labels)
    guesses |= {("script", split): script.predict(features[split]) for split in truths}
    for (name, split), guess in guesses.items():
        truth = truths[split]
        recalls = [(guess[truth == label] == label).mean() for label in np.unique(truth[truth >= 0])]
        row[f"{name} {split}"] = 100 * float(np.average(guess == truth, weights=weights[split]))
        row[f"{name} {split} balanced"] = 100 * float(np.mean(recalls))
    return row


def measure(
    data: Sequence[str], recipe: Sequence[str], case: Sequence[str], seeds: int, outliers: str, cache: Path
) -> Iterator[Row]:
    """One row a run. All goes through the cache, so a second call computes only what is new."""
    cases = CASES | {
        "polluted": lambda plain: scenarios.polluted(plain, open_argument(outliers, 0, cache).pool)
    }
    with contextlib.closing(open_launcher(Cache(cache))) as launcher:
        scheduler = Scheduler(launcher, progress=False)
        for variant, name, seed, argument in itertools.product(case, recipe, range(seeds), data):
            plain = open_argument(argument, seed, cache)
            settings = recipes.resolve(seed=seed, **RECIPES[name])
            row = _run(scheduler, cases[variant](plain), settings, SKEWS.get(variant, 1.0))
            yield {"data": plain.name, "case": variant, "recipe": name, "seed": seed} | row


def tables(rows: list[Row], split: str) -> str:
    """Markdown: for each case, the mean accuracy over the seeds, with balanced accuracy in brackets."""
    lines = []
    for case, of_case in itertools.groupby(rows, lambda row: row["case"]):
        runs = list(of_case)
        names = list(dict.fromkeys(row["data"] for row in runs))
        lines += ["", f"| {case}, {split}, % | {' | '.join(names)} | mean |", "|---" * (2 + len(names)) + "|"]
        for recipe, model in itertools.product(dict.fromkeys(row["recipe"] for row in runs), MODELS):
            keys = f"{model} {split}", f"{model} {split} balanced"
            if found := [row for row in runs if row["recipe"] == recipe and keys[0] in row]:
                cells = [[row for row in found if row["data"] == name] for name in names] + [found]
                means = ([statistics.mean(row[key] for row in cell) for key in keys] for cell in cells)
                lines.append(
                    f"| `{recipe}`, {model} | {' | '.join(f'{a:.1f} ({b:.1f})' for a, b in means)} |"
                )
    return "\n".join(lines[1:])

"""The accuracy of the fast recipe against the paper's, with the same backbones and image size."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bench import scenarios
from vpet_fast import config, recipes
from vpet_fast.cache import Cache
from vpet_fast.data import Dataset, open_dataset
from vpet_fast.launch import open_launcher
from vpet_fast.launch.scheduler import Scheduler
from vpet_fast.recipes import create_builder
from vpet_fast.recipes.stages import stages

POOL = 1000
# For a CPU. The paper's side searches only the teachers' learning rate.
CUT: dict[str, dict[str, Any]] = {
    "fast": {"backbones": "dinov2-s,in21k-s", "image_size": 112},
    "paper": {
        "backbones": "dinov2-s,in21k-s",
        "image_size": 112,
        "teachers": {"rank": [], "drop_path": 0.0, "augment": "weak"},
        "students": {"lr": 1e-3},
    },
}
ABLATIONS: dict[str, dict[str, Any]] = {
    "weak-views": {"teachers": {"augment": "weak"}},
    "strong-views": {"teachers": {"augment": "strong"}},
    "one-backbone": {"method": "st"},
    "no-smoothing": {"smoothing": False},
    "no-balance": {"balance": 0.0},
    "no-warm-start": {"warm_start": False},
    "head-alone": {"students": {"budget": 1e-9, "lr": 1e-12}},  # one step that changes nothing
}
Row = dict[str, Any]


def _open(argument: str, seed: int, cache: Path, full: bool) -> Dataset:
    name, _, shots = (
        argument.rpartition(":") if argument.rpartition(":")[2].isdigit() else (argument, "", "2")
    )
    source = scenarios.write_counting(cache / "counting") if name == "counting" else name
    return open_dataset(source, shots=int(shots), seed=seed, cache_dir=cache, max_pool=None if full else POOL)


def _run(scheduler: Scheduler, data: Dataset, settings: config.Settings) -> Row:
    builder = create_builder(data, settings, scheduler.launcher.runtime.precision)
    outcome = scheduler.run(partial(stages, builder))
    models = outcome.models | {"v-pet": outcome.final.winner}  # also of an ablation with another method
    row = {name: outcome.accuracy(model, scheduler.context) for name, model in models.items()}
    truth = scenarios.hidden_labels(data, builder.data.validation)
    guesses = builder.outputs(outcome.final.winner, "validation").logits(scheduler.context).argmax(1)
    return row | {"validation": 100 * float((guesses == truth)[truth >= 0].mean())}


def measure(
    data: Sequence[str],
    stress: str | None,
    outliers: str,
    seeds: int,
    paper_seeds: int,
    ablate: Sequence[str],
    full: bool,
    cache: Path,
) -> Iterator[Row]:
    """One row a run. All goes through the cache, so a second call computes only what is new."""
    runs: list[tuple[str, int]] = [("fast", seed) for seed in range(seeds)]
    runs += [("paper", seed) for seed in range(paper_seeds)] + [(name, 0) for name in ablate]
    with contextlib.closing(open_launcher(Cache(cache))) as launcher:
        scheduler = Scheduler(launcher, progress=False)
        for recipe, seed in runs:
            preset = "paper" if recipe == "paper" else "fast"
            changes = ({} if full else CUT[preset]) | ABLATIONS.get(recipe, {})
            settings = recipes.resolve(preset=preset, seed=seed, **changes)
            for argument in data:
                plain = _open(argument, seed, cache, full)
                variants = {plain.name: plain}
                if plain.name == stress and recipe not in ABLATIONS:
                    variants[f"{stress}, skewed"] = scenarios.skewed(plain)
                    variants[f"{stress}, polluted"] = scenarios.polluted(
                        plain, _open(outliers, 0, cache, True).pool
                    )
                for name, dataset in variants.items():
                    yield {"data": name, "recipe": recipe, "seed": seed} | _run(scheduler, dataset, settings)


def tables(rows: list[Row]) -> str:
    """Markdown: test accuracy, compared on the seeds that both sides ran; then the ablations."""
    names = list(dict.fromkeys(row["data"] for row in rows))
    common = {row["seed"] for row in rows if row["recipe"] == "paper"}

    def line(
        title: str, recipe: str, column: str, seeds: set[int] | None = None, spread: bool = False
    ) -> str:
        chosen = [row for row in rows if row["recipe"] == recipe and row["seed"] in (seeds or {row["seed"]})]
        cells = [[row[column] for row in chosen if row["data"] == name] for name in names]
        texts = [
            f"{statistics.mean(c):.1f}" + (f" ± {statistics.stdev(c):.1f}" if spread and c[1:] else "")
            if c
            else ""
            for c in cells
        ]
        return f"| {title} | {' | '.join(texts)} |"

    def heading(title: str) -> list[str]:
        return [f"| {title} | {' | '.join(names)} |", "|---" * (1 + len(names)) + "|"]

    shared = f"seed {', '.join(map(str, sorted(common)))}"
    lines = heading("test accuracy, %")
    if common:
        lines += [line(f"`{recipe}`, {shared}", recipe, "v-pet", common) for recipe in ("paper", "fast")]
    for title, column in (
        ("`fast`, all seeds", "v-pet"),
        ("its labelled-only teacher", "labeled-only"),
        ("linear probe", "linear-probe"),
    ):
        lines.append(line(title, "fast", column, spread=True))
    if ablated := [name for name in ABLATIONS if any(row["recipe"] == name for row in rows)]:
        names = list(dict.fromkeys(row["data"] for row in rows if row["recipe"] in ablated))
        lines += ["", *heading("validation accuracy, %, seed 0")]
        lines += [line(f"`{recipe}`", recipe, "validation", {0}) for recipe in ("fast", *ablated)]
    return "\n".join(lines)

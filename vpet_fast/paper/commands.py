"""`benchmark` and `analyze`: run what some experiments need, once, and write their tables to a folder."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vpet_fast.config import digest
from vpet_fast.data import Dataset
from vpet_fast.errors import VPetError
from vpet_fast.launch.scheduler import ResultLookup, Stages, together
from vpet_fast.paper import averages, confidence, plots, scaling, selection
from vpet_fast.paper.experiments import TABLES, Experiment
from vpet_fast.paper.runs import Runs
from vpet_fast.paper.scope import AXES, Choice, DatasetSetting, Scope, names
from vpet_fast.paper.tables import Table
from vpet_fast.recipes import resolve
from vpet_fast.runs import files as run_files
from vpet_fast.runs import folder as run_folder
from vpet_fast.runs.driver import Driver, RunOptions, as_json, takes_run_options

ANALYSES: dict[str, Callable[[Scope], Experiment]] = {
    "validators": selection.Selection,
    "ensemble": scaling.Scaling,
    "full-vs-peft": averages.FullAgainstPeft,
    "overlap": confidence.Overlap,
    "entropy": confidence.Entropy,
    "ranks": averages.Ranks,
}


@takes_run_options
def benchmark(dataset: Choice = None, *, tables: Choice = None, **options: Any) -> dict[str, Any]:
    """Makes the paper's tables, and returns the content of OUT/results.json.

    The preset is "paper" unless one is named. Each of these takes one value, a list, or text with commas.

    Args:
        dataset: the columns, each as NAME or NAME:SHOTS; by default the paper's six.
        tables: any of 1, 3, 7, 8, 9 and 10; by default all but 10.
        shots: the shots of each data set.
        method: the rows' methods.
        backbones: the students' backbones.
        peft: the students' PEFT methods.
        seeds: the seeds to run, not their number.
        teacher_backbones: the teachers' backbones; by default the preset's.
        teacher_peft: the teachers' PEFT methods; by default the preset's.
    """
    chosen = names("table", tables, TABLES)
    experiments = {f"table {name}": TABLES[name] for name in chosen or TABLES if chosen or name != "10"}
    return _run("benchmark", experiments, bool(chosen), dataset=dataset, **options)


@takes_run_options
def analyze(dataset: Choice = None, *, analyses: Choice = None, **options: Any) -> dict[str, Any]:
    """Makes the paper's analyses, and returns the content of OUT/results.json.

    It chooses its rows and columns with the arguments of `benchmark`.

    Args:
        dataset: the data sets, each as NAME or NAME:SHOTS; by default the paper's for each analysis.
        analyses: any of validators, ensemble, full-vs-peft, overlap, entropy and ranks; by default all.
        rules: the ensemble rules that "ensemble" compares; by default all four.
    """
    chosen = names("analysis", analyses, ANALYSES)
    experiments = {name: ANALYSES[name] for name in chosen or ANALYSES}
    return _run("analysis", experiments, bool(chosen), dataset=dataset, **options)


def _run(
    command: str, makers: Mapping[str, Callable[[Scope], Experiment]], named: bool, /, **keywords: Any
) -> dict[str, Any]:
    options, axes = RunOptions.take(keywords), {name: keywords.pop(name, None) for name in AXES}
    scope = Scope(resolve(options.config, "paper", **keywords), options.max_pool, **axes)
    by_name, notes = _feasible({name: make(scope) for name, make in makers.items()}, named)
    experiments = by_name.values()
    with contextlib.closing(Driver(options)) as driver:
        data = _open(experiments, scope.seeds, driver)
        cells = (cell for each in experiments for cell in itertools.product(each.settings, each.rows))
        runs = Runs(scope, data, cells, driver.launcher, weights=not options.dry_run)
        for experiment in experiments:
            experiment.prepare(runs)

        def stages(lookup: ResultLookup) -> Stages[None]:
            lookup = runs.remembering(lookup)
            yield from runs.stages(lookup)
            yield from together([experiment.stages(runs, lookup) for experiment in experiments])

        summary = _describe(command, by_name, runs) | {"notes": notes + runs.notes(runs.settings)}
        plan = driver.plan(summary, stages, command, _check_free)
        if options.dry_run:
            return plan
        driver.scheduler.run(stages)
        tables = [table for experiment in experiments for table in _tables(experiment, runs)]
        summary |= {
            "notes": notes + runs.notes(runs.settings) + runs.failure_notes(),
            "runs": list(runs.records()),
            "tables": {table.name: table.record() for table in tables},
        }
        summary = as_json(summary | driver.record())
    _write(driver.folder, summary, tables)
    return summary


def _feasible(experiments: dict[str, Experiment], named: bool) -> tuple[dict[str, Experiment], list[str]]:
    """The experiments that the scope allows, and notes on the others. A named one is never left out."""
    lacks = [
        f"{name} needs {experiment.needs}" for name, experiment in experiments.items() if experiment.empty
    ]
    if lacks and (named or len(lacks) == len(experiments)):
        raise VPetError(lacks[0])
    return {name: v for name, v in experiments.items() if not v.empty}, [
        f"Left out: {lack}." for lack in lacks
    ]


def _open(
    experiments: Iterable[Experiment], seeds: Sequence[int], driver: Driver
) -> dict[tuple[DatasetSetting, int], Dataset]:
    data = {}
    for experiment in experiments:
        for setting, seed in ((setting, seed) for setting in experiment.settings for seed in seeds):
            if (setting, seed) not in data:
                data[setting, seed] = driver.open_dataset(
                    setting.dataset, setting.shots, seed, needs_unlabeled=True
                )
            if experiment.tested and data[setting, seed].test is None:
                raise VPetError(
                    f"{setting.dataset} has no test labels, so no accuracy: add some, or keep to sweep and "
                    "the analyses overlap and entropy"
                )
    return data


def _describe(command: str, experiments: dict[str, Experiment], runs: Runs) -> dict[str, Any]:
    scope, settings, contents = runs.scope, [], []
    for setting in runs.settings:
        draws = [runs.data[setting, seed] for seed in scope.seeds]
        splits = [
            {
                name: images
                for name in ("labeled", "pool", "validation", "test")
                if (images := getattr(d, name))
            }
            for d in draws
        ]
        labels = [[a.tolist() for a in (d.labels, d.test_labels) if a is not None] for d in draws]
        contents.append((setting, splits, labels))
        settings.append(
            {
                "dataset": setting.dataset,
                "shots": draws[0].shots,
                "source": runs.source(setting),
                "classes": len(draws[0].classes),
                "images": {name: len(images) for name, images in splits[0].items()},
            }
        )
    asked = {
        "command": command,
        "views": list(experiments),
        "preset": scope.base.preset,
        "changes": scope.changes,
        "seeds": scope.seeds,
        "teachers": {"backbones": scope.teacher_backbones, "peft": scope.teacher_peft},
        "protocol": dataclasses.asdict(scope.base) | {"precision": runs.precision},
        "weights": {name: reference.digest for name, reference in runs.references.items()},
    }
    rows = [experiment.rows for experiment in experiments.values()]
    run_id = digest(asked, contents, rows, scope.backbones, scope.peft, scope.rules)
    return {
        "format": run_files.FORMAT,
        "run_id": run_id,
        **asked,
        "settings": settings,
        "sweeps": len(runs.builders),
    }


def _tables(experiment: Experiment, runs: Runs) -> Iterator[Table]:
    """The experiment's tables, each naming its preset and its data."""
    scope = runs.scope
    preset = scope.base.preset + f", with changes to {', '.join(scope.changes)}" * bool(scope.changes)
    sources = list(
        dict.fromkeys(
            f"{runs.labels[setting.dataset]}: {runs.source(setting)}" for setting in experiment.settings
        )
    )
    for table in experiment.tables(runs):
        notes = table.notes + runs.notes(experiment.settings)
        yield dataclasses.replace(table, preset=preset, seeds=scope.seeds, sources=sources, notes=notes)


def _check_free(folder: Path, run_id: str) -> None:
    """Tables may be replaced only beside a results.json that shows them to be this run's."""
    run_folder.check_free(folder, run_id)
    tables = (
        f for f in folder.glob("*") if re.fullmatch(r"(table|figure)-\d+(-left|-right)?|overlap", f.stem)
    )
    if (table := next(tables, None)) and not (folder / run_files.RESULTS).exists():
        raise VPetError(f"{table} may be of a different run: move it away, or choose another --out")


def _write(folder: Path, summary: dict[str, Any], tables: list[Table]) -> None:
    def fill(scratch: Path) -> None:
        (scratch / run_files.RESULTS).write_text(json.dumps(summary, indent=1), "utf-8")
        for table in tables:
            table.write(scratch)
            if table.plot:
                plots.save(table, scratch)

    run_folder.publish(folder, fill, lambda: _check_free(folder, summary["run_id"]), marker_last=False)

"""`benchmark` and `analyze`: run what some views need, once, and write their tables to a folder."""

import contextlib
import dataclasses
import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vpet_fast.atomic import replacing
from vpet_fast.cache import Cache, default_cache
from vpet_fast.config import digest, resolve
from vpet_fast.data import Dataset, open_dataset
from vpet_fast.devices.versions import versions
from vpet_fast.errors import VPetError
from vpet_fast.launch import open_launcher
from vpet_fast.launch.scheduler import ResultLookup, Scheduler, Stages, together
from vpet_fast.paper import averages, confidence, plots, scaling, selection
from vpet_fast.paper.experiments import TABLES, Experiment
from vpet_fast.paper.runs import Runs
from vpet_fast.paper.scope import AXES, Choice, DatasetSetting, Scope, names
from vpet_fast.paper.tables import Table
from vpet_fast.runs import files as run_files
from vpet_fast.runs import folder as run_folder

ANALYSES: dict[str, Callable[[Scope], Experiment]] = {
    "validators": selection.Selection,
    "ensemble": scaling.Scaling,
    "full-vs-peft": averages.FullAgainstPeft,
    "overlap": confidence.Overlap,
    "entropy": confidence.Entropy,
    "ranks": averages.Ranks,
}


def benchmark(dataset: Choice = None, *, tables: Choice = None, **options: Any) -> dict[str, Any]:
    """Makes the paper's tables and returns the content of OUT/results.json; with `dry_run`, only its plan.

    `tables` is from 1, 3, 7, 8, 9 and 10; by default all but 10. `dataset`, `shots`, `method`, `backbones`,
    `peft`, `seeds`, `teacher_backbones` and `teacher_peft` each take one value, a list, or text with commas.
    The other options are those of `sweep`, but the preset is "paper" unless one is named.
    """
    chosen = names("table", tables, TABLES)
    experiments = {f"table {name}": TABLES[name] for name in chosen or TABLES if chosen or name != "10"}
    return _run("benchmark", experiments, bool(chosen), dataset=dataset, **options)


def analyze(dataset: Choice = None, *, analyses: Choice = None, **options: Any) -> dict[str, Any]:
    """Like `benchmark`, for `analyses`: validators, ensemble, full-vs-peft, overlap, entropy and ranks.

    `rules` chooses the ensemble rules that "ensemble" compares.
    """
    chosen = names("analysis", analyses, ANALYSES)
    experiments = {name: ANALYSES[name] for name in chosen or ANALYSES}
    return _run("analysis", experiments, bool(chosen), dataset=dataset, **options)


def _run(
    command: str,
    makers: Mapping[str, Callable[[Scope], Experiment]],
    named: bool,
    /,
    *,
    data_dir: str | Path | None = None,
    max_pool: int | None = None,
    config: str | Path | None = None,
    cache: str | Path | None = None,
    out: str | Path | None = None,
    devices: str | Sequence[str] | None = None,
    slurm: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
    on_plan: Callable[[dict[str, Any]], None] | None = None,
    **options: Any,
) -> dict[str, Any]:
    start = time.perf_counter()
    axes = {name: options.pop(name, None) for name in AXES}
    scope = Scope(resolve(config, "paper", **options), max_pool, **axes)
    experiments, notes = _feasible({name: make(scope) for name, make in makers.items()}, named)
    store = Cache(cache or default_cache())
    with contextlib.closing(open_launcher(store, devices, slurm)) as launcher:
        opener = functools.partial(
            open_dataset, data_dir=data_dir, cache_dir=store.root, max_pool=max_pool, download=not dry_run
        )
        data = _open(experiments.values(), scope.seeds, opener)
        cells = (
            (setting, row)
            for experiment in experiments.values()
            for setting in experiment.settings
            for row in experiment.rows
        )
        runs, scheduler = (
            Runs(scope, data, cells, launcher, weights=not dry_run),
            Scheduler(launcher, progress),
        )
        for experiment in experiments.values():
            experiment.prepare(runs)

        def procedure(read: ResultLookup) -> Stages[None]:
            read = runs.remembering(read)
            yield from runs.procedure(read)
            yield from together([experiment.procedure(runs, read) for experiment in experiments.values()])

        summary = _describe(command, experiments, runs)
        summary["notes"] = notes + runs.notes(runs.settings)
        folder = Path(out or Path("runs", f"{command}-{summary['run_id'][:8]}"))
        if not dry_run:
            _check_free(folder, summary["run_id"])
        if dry_run or on_plan:
            plan = _plain(summary | scheduler.plan(procedure))
            if on_plan:
                on_plan(plan)
            if dry_run:
                return plan
        scheduler.run(procedure)
        tables = [table for experiment in experiments.values() for table in _tables(experiment, runs)]
        summary |= {
            "notes": notes + runs.notes(runs.settings) + runs.failure_notes(),
            "runs": list(runs.records()),
            "tables": {table.name: table.record() for table in tables},
            "versions": versions(),
            "device": launcher.runtime.description,
            "out": str(folder),
            "jobs": scheduler.counts,
            "seconds": round(time.perf_counter() - start, 2),
        }
    _write(folder, summary := _plain(summary), tables)
    return summary


def _feasible(experiments: dict[str, Experiment], named: bool) -> tuple[dict[str, Experiment], list[str]]:
    """The views that the scope allows, and why not the others. One asked for by name is never dropped."""
    lacks = [
        f"{name} needs {experiment.needs}" for name, experiment in experiments.items() if experiment.empty
    ]
    if lacks and (named or len(lacks) == len(experiments)):
        raise VPetError(lacks[0])
    return {name: v for name, v in experiments.items() if not v.empty}, [
        f"Left out: {lack}." for lack in lacks
    ]


def _open(
    experiments: Iterable[Experiment], seeds: Sequence[int], opener: Callable[..., Dataset]
) -> dict[tuple[DatasetSetting, int], Dataset]:
    data = {}
    for experiment in experiments:
        for setting, seed in ((setting, seed) for setting in experiment.settings for seed in seeds):
            if (setting, seed) not in data:
                data[setting, seed] = opener(setting.dataset, shots=setting.shots, seed=seed)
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
    """The view's tables, each naming its preset and its data."""
    scope = runs.scope
    preset = scope.base.preset + f", with changes to {', '.join(scope.changes)}" * bool(scope.changes)
    sources = list(
        dict.fromkeys(f"{setting.dataset}: {runs.source(setting)}" for setting in experiment.settings)
    )
    for table in experiment.tables(runs):
        notes = table.notes + runs.notes(experiment.settings)
        yield dataclasses.replace(table, preset=preset, seeds=scope.seeds, sources=sources, notes=notes)


def _plain(value: dict[str, Any]) -> dict[str, Any]:
    """As JSON holds it, with null for NaN."""
    return json.loads(json.dumps(value), parse_constant=lambda name: None)


def _check_free(folder: Path, run_id: str) -> None:
    """Tables may be replaced only beside a results.json that shows them to be this run's."""
    run_folder.check_free(folder, run_id)
    tables = (
        f for f in folder.glob("*") if re.fullmatch(r"(table|figure)-\d+(-left|-right)?|overlap", f.stem)
    )
    if (table := next(tables, None)) and not (folder / run_files.RESULTS).exists():
        raise VPetError(f"{table} may be of a different run: move it away, or choose another --out")


def _write(folder: Path, summary: dict[str, Any], tables: list[Table]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with run_folder.locked(folder):
            _check_free(folder, summary["run_id"])  # another run may have ended here meanwhile
            with replacing(folder / run_files.RESULTS) as scratch:  # first: it says whose folder this is
                scratch.write_text(json.dumps(summary, indent=1), "utf-8")
            for table in tables:
                table.write(folder)
                if table.plot:
                    plots.save(table, folder)
    except OSError as error:
        raise VPetError(
            f"cannot write in {folder}: {error.strerror or error}. "
            "The jobs are cached, so a rerun ends quickly"
        ) from error

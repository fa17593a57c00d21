"""`sweep`: one data set, one method, one run folder."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vpet_fast.cache import Cache, default_cache
from vpet_fast.config import resolve
from vpet_fast.data import open_dataset
from vpet_fast.errors import VPetError
from vpet_fast.launch import open_launcher
from vpet_fast.launch.scheduler import Scheduler
from vpet_fast.recipes.builder import JobBuilder, check_names
from vpet_fast.recipes.stages import stages
from vpet_fast.runs import folder as run_folder
from vpet_fast.runs import results


def sweep(
    dataset: str | Path,
    *,
    shots: int | None = None,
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
    **settings: Any,
) -> dict[str, Any]:
    """Runs a sweep and returns the content of OUT/results.json; with `dry_run`, only its plan.

    `settings` are `preset` and the fields of `config.Settings`, such as `method`, `backbones`, `peft`,
    `student`, `ensemble`, `image_size` and `seed`. They outrank the `config` file, which outranks the preset.
    """
    start = time.perf_counter()
    chosen = resolve(config, **settings)
    check_names(chosen)
    store = Cache(cache or default_cache())
    with contextlib.closing(open_launcher(store, devices, slurm)) as launcher:
        asked: dict[str, Any] = {"shots": shots, "data_dir": data_dir and str(data_dir), "max_pool": max_pool}
        data = open_dataset(dataset, seed=chosen.seed, cache_dir=store.root, download=not dry_run, **asked)
        builder = JobBuilder(data, chosen, launcher.runtime.precision, weights=not dry_run)
        scheduler, procedure = Scheduler(launcher, progress), partial(stages, builder)
        plan = results.describe(builder)
        run_id = plan["run_id"]
        folder = Path(out or Path("runs", re.sub(r"\W+", "-", Path(data.name).name) + f"-{run_id[:8]}"))
        if not dry_run:
            run_folder.check_free(folder, run_id)
        if dry_run or on_plan:
            plan |= scheduler.plan(procedure)
            if on_plan:
                on_plan(plan)
        if dry_run:
            return json.loads(json.dumps(plan))
        outcome = scheduler.run(procedure)
        if outcome.final.diverged:
            raise VPetError(f"every trial of {plan['student']} diverged: lower the learning rates")
        summary = results.summarise(outcome, launcher.context) | {
            "repeat": {"dataset": str(dataset)} | asked,
            "device": launcher.runtime.description,
            "out": str(folder),
            "jobs": scheduler.counts,
            "stage_seconds": {title: round(seconds, 2) for title, seconds in scheduler.seconds.items()},
            "seconds": round(time.perf_counter() - start, 2),
        }
        run_folder.write(folder, summary, outcome, launcher.context)
    return json.loads(json.dumps(summary))

"""`sweep`: one data set, one method, one run folder."""

import contextlib
import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vpet_fast.data import Dataset
from vpet_fast.errors import VPetError
from vpet_fast.launch.scheduler import Scheduler
from vpet_fast.recipes import create_builder, resolve
from vpet_fast.recipes.builder import check_names
from vpet_fast.runs import folder as run_folder
from vpet_fast.runs import results, trust
from vpet_fast.runs.driver import Driver, RunOptions, as_json, takes_run_options

SLOW = 15 * 60  # seconds; a longer plan names a quicker preset
QUICKER = ("fast", "small", "instant")  # the most accurate first


@takes_run_options
def sweep(
    dataset: Any, *, shots: int | None = None, keep_images: bool = True, **keywords: Any
) -> dict[str, Any]:
    """Trains a classifier, writes its run folder, and returns the content of OUT/results.json.

    Args:
        dataset: a folder, a CSV, the name of a built-in data set, hf:OWNER/NAME, a pandas DataFrame, or a
            datasets.Dataset or DatasetDict.
        shots: how many labelled images to draw for each class; by default all that have a label.
        keep_images: whether the run folder gets a sample of the unlabelled images, on which the int8 export
            is calibrated and checked.
    """
    options = RunOptions.take(keywords)
    settings = resolve(options.config, **keywords)
    check_names(settings)

    def finish(plan: dict[str, Any]) -> None:
        plan["quicker"] = _quicker(plan["estimated_seconds"], driver, data, keywords)
        if options.on_plan:
            options.on_plan(plan)

    planned = options.dry_run or options.on_plan
    with contextlib.closing(Driver(replace(options, on_plan=finish if planned else None))) as driver:
        data = driver.open_dataset(dataset, shots, settings.seed, settings.method != "labeled-only")
        builder = create_builder(data, settings, driver.launcher.runtime.precision, not options.dry_run)
        steps, name = partial(trust.stages, builder), re.sub(r"\W+", "-", Path(data.name).name)
        plan = driver.plan(results.describe(builder), steps, name, run_folder.check_free)
        if options.dry_run:
            return plan
        outcome, context = driver.scheduler.run(steps), driver.launcher.context
        if outcome.final.diverged:
            raise VPetError(f"every trial of {':'.join(builder.student)} diverged: lower the learning rates")
        typed = str(dataset) if isinstance(dataset, str | os.PathLike) else None
        repeat = {"dataset": typed, "shots": shots} | options.for_data
        summary = as_json(results.summarise(outcome, context) | {"repeat": repeat} | driver.record())
        run_folder.write(driver.folder, summary, outcome, context, keep_images)
    return summary


def _quicker(
    seconds: float, driver: Driver, data: Dataset, keywords: dict[str, Any]
) -> dict[str, Any] | None:
    """For a slow plan, the first preset that is not slow, or else the last that at least halves the time."""
    found = None
    for preset in QUICKER:
        if (found["seconds"] if found else seconds) <= SLOW:
            break
        with contextlib.suppress(VPetError):  # the other options may not suit this preset
            settings = resolve(driver.options.config, **keywords | {"preset": preset})
            builder = create_builder(data, settings, driver.launcher.runtime.precision, weights=False)
            estimate = Scheduler(driver.launcher).plan(partial(trust.stages, builder))["estimated_seconds"]
            found = {"preset": preset, "seconds": estimate} if estimate <= seconds / 2 else found
    return found

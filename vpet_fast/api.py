"""`sweep`: one data set, one method, one run folder."""

import contextlib
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from vpet_fast.errors import VPetError
from vpet_fast.recipes import create_builder, resolve
from vpet_fast.recipes.builder import check_names
from vpet_fast.recipes.stages import stages
from vpet_fast.runs import folder as run_folder
from vpet_fast.runs import results
from vpet_fast.runs.driver import Driver, RunOptions, as_json, takes_run_options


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
    with contextlib.closing(Driver(options)) as driver:
        data = driver.open_dataset(dataset, shots, settings.seed, settings.method != "labeled-only")
        builder = create_builder(data, settings, driver.launcher.runtime.precision, not options.dry_run)
        steps, name = partial(stages, builder), re.sub(r"\W+", "-", Path(data.name).name)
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

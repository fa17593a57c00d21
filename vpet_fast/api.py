"""`sweep`: one data set, one method, one run folder."""

import contextlib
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
def sweep(dataset: str | Path, *, shots: int | None = None, **keywords: Any) -> dict[str, Any]:
    """Trains a classifier, writes its run folder, and returns the content of OUT/results.json.

    Args:
        dataset: a folder, a CSV, the name of a built-in data set, or hf:OWNER/NAME.
        shots: how many labelled images to draw for each class; by default all that have a label.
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
        repeat = {"dataset": str(dataset), "shots": shots} | options.for_data
        summary = as_json(results.summarise(outcome, context) | {"repeat": repeat} | driver.record())
        run_folder.write(driver.folder, summary, outcome, context)
    return summary

"""The figures of a report's last section, on training."""

from typing import Any

import numpy as np

from vpet_fast import validators
from vpet_fast.jobs import JobContext
from vpet_fast.recipes.stages import SweepResult


def agreement(shares: np.ndarray) -> list[tuple[float, int]]:
    """Each level of agreement among the teachers, the highest first, and its count of images."""
    levels, counts = np.unique(shares, return_counts=True)
    return list(zip(levels[::-1].tolist(), counts[::-1].tolist(), strict=True))


def grids(
    trials: list[dict[str, Any]], outcome: SweepResult, context: JobContext
) -> list[list[dict[str, Any]]]:
    """The trials of results.json by grid, the best first, each with its "loss" and validator "ranks"."""
    searches = (*outcome.teachers.values(), outcome.final)
    jobs = {job.digest: job for search in searches for job in search.trials}
    found: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for trial in sorted(trials, key=lambda trial: trial["role"] == "teacher"):
        loss = context.read(jobs[trial["key"]], "loss").arrays["loss"]
        found.setdefault((trial["role"], trial["backbone"], trial["peft"]), []).append(trial | {"loss": loss})
    for grid in found.values():
        grid.sort(key=lambda trial: (not trial["selected"], trial["mean_rank"]))
        scores = np.array([[*trial["scores"].values()] for trial in grid], float)
        scores[np.isnan(scores).any(1)] = np.nan
        for trial, own, ranks in zip(grid, scores, validators.ranks(scores).tolist(), strict=True):
            trial["ranks"] = {} if np.isnan(own).any() else dict(zip(trial["scores"], ranks, strict=True))
    return list(found.values())

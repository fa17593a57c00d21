"""The content of results.json."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from vpet_fast.devices.versions import versions
from vpet_fast.jobs import JobContext
from vpet_fast.recipes.stages import SweepResult, GridSearch
from vpet_fast.runs.report import findings
from vpet_fast.runs.files import FORMAT
from vpet_fast.config import digest
from vpet_fast.recipes.builder import Family, Split, JobBuilder


def describe(builder: JobBuilder) -> dict[str, Any]:
    """What was asked for: known before any job runs, and enough to ask for it again."""
    data, settings = builder.data, dataclasses.replace(builder.settings, precision=builder.precision)
    splits: list[Split] = ["labeled", "pool", "validation"]
    splits += [] if data.test is None else ["test"]
    digests = {split: builder.images(split).digest for split in splits}
    weights = {name: backbone.digest for name, backbone in builder.backbones.items()}
    labels = builder.labels, data.classes, None if data.test_labels is None else data.test_labels.tolist()
    return {
        "format": FORMAT,
        "run_id": digest(settings, digests, weights, labels),
        "preset": settings.preset,
        "method": settings.method,
        "student": ":".join(settings.student_family),
        "dataset": {
            "name": data.name,
            "source": data.source,
            "shots": data.shots,
            "classes": list(data.classes),
            "images": {split: builder.size(split) for split in splits},
            "digests": digests,
        },
        "settings": dataclasses.asdict(settings),
        "weights": weights,
        "notes": list(data.notes),
    }


def summarise(outcome: SweepResult, context: JobContext) -> dict[str, Any]:
    builder, settings = outcome.builder, outcome.builder.settings
    summary = describe(builder)
    skipped = {
        builder.images(split).names[row]: reason
        for split, rows in builder.skipped.items()
        for row, reason in rows
    }
    if skipped:
        summary["notes"].append(f"Unreadable images skipped: {len(skipped):,}. results.json lists them.")
    trials: list[dict[str, Any]] = []
    for family, search in outcome.teachers.items():
        trials += _trials("teacher", family, search)
        if search.diverged:
            summary["notes"].append(f"Every trial of {':'.join(family)} diverged, so it casts no vote.")
    if settings.method != "labeled-only":
        trials += _trials("student" if builder.voters else "ssl", settings.student_family, outcome.final)
    tested = {} if builder.data.test is None else outcome.models
    guesses = findings.choices(builder.outputs(outcome.final.winner, "validation").logits(context)).label
    return summary | {
        "collapsed": findings.collapse(np.bincount(guesses, minlength=len(builder.data.classes))) is not None,
        "accuracy": {name: round(outcome.accuracy(model, context), 4) for name, model in tested.items()},
        "trials": trials,
        "skipped": [{"path": path, "reason": reason} for path, reason in skipped.items()],
        "versions": versions(),
    }


def _trials(role: str, family: Family, search: GridSearch) -> Iterator[dict[str, Any]]:
    for t, job in enumerate(search.trials):
        scores = {name: values[t] for name, values in search.scores.items()}
        yield {
            "role": role,
            "backbone": family[0],
            "peft": family[1],
            "key": job.digest,
            "settings": dataclasses.asdict(job.trial) | {"steps": job.trial.steps},
            "scores": {name: value if math.isfinite(value) else None for name, value in scores.items()},
            "mean_rank": float(search.mean_ranks[t]),
            "rank": 1 + int((search.mean_ranks < search.mean_ranks[t]).sum()),
            "selected": job is search.winner,
        }

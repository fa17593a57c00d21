"""The content of results.json."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from vpet_fast import validators
from vpet_fast.config import digest
from vpet_fast.encoders import short_name
from vpet_fast.jobs import JobContext, Train
from vpet_fast.recipes.builder import Family, JobBuilder, Split
from vpet_fast.recipes.stages import GridSearch, SweepResult
from vpet_fast.runs import metrics
from vpet_fast.runs.files import FORMAT


def describe(builder: JobBuilder) -> dict[str, Any]:
    """What was asked for. It is known before any job runs, and is enough to ask for it again."""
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
        "student": ":".join(builder.student),
        "dataset": {
            "name": data.name,
            "source": data.source,
            "shots": data.shots,
            "value_range": data.value_range,
            "classes": list(data.classes),
            "images": {split: builder.size(split) for split in splits},
            "digests": digests,
        },
        "settings": dataclasses.asdict(settings),
        "weights": weights,
        "notes": [*data.notes, *builder.notes],
    }


def summarise(outcome: SweepResult, context: JobContext) -> dict[str, Any]:
    """`describe`, with what the sweep found."""
    builder, summary = outcome.builder, describe(outcome.builder)
    skipped = {
        builder.data.relative(getattr(builder.data, split).names[row]): reason
        for split, rows in builder.skipped.items()
        for row, reason in rows
    }
    if skipped:
        summary["notes"].append(f"Unreadable images skipped: {len(skipped):,}. results.json lists them.")
    trials: list[dict[str, Any]] = []
    for (backbone, peft), search in outcome.teachers.items():
        trials += _trials("teacher", (backbone, peft), search)
        if search.diverged:
            summary["notes"].append(
                f"Every trial of {short_name(backbone)}:{peft} diverged, so it casts no vote."
            )
    if builder.settings.method != "labeled-only":
        trials += _trials("student" if builder.voters else "ssl", builder.student, outcome.final)
    listed = [{"path": path, "reason": reason} for path, reason in skipped.items()]
    return summary | _quality(outcome, context) | {"trials": trials, "skipped": listed}


def _quality(outcome: SweepResult, context: JobContext) -> dict[str, Any]:
    """The test figures in percent, and whether the final model has collapsed."""
    builder, truth, classes = (
        outcome.builder,
        outcome.builder.data.test_labels,
        len(outcome.builder.data.classes),
    )

    def labels(model: Train, split: Split) -> np.ndarray:
        return metrics.choices(builder.outputs(model, split).logits(context)).label

    def recall(model: Train) -> np.ndarray:
        known = (builder.data.labels, "labeled") if truth is None else (truth, "test")
        return metrics.recall(known[0], labels(model, known[1]), classes)  # type: ignore[arg-type]

    tested, final = {} if truth is None else outcome.models, outcome.final.winner
    predicted = np.bincount(labels(final, "validation"), minlength=classes)
    return {
        "accuracy": {name: round(outcome.accuracy(model, context), 4) for name, model in tested.items()},
        "balanced_accuracy": {
            name: round(100 * np.nanmean(recall(model)), 4) for name, model in tested.items()
        },
        "majority_share": None if truth is None else round(100 * np.bincount(truth).max() / len(truth), 4),
        "collapsed": metrics.is_concentrated(predicted) and metrics.has_lost_classes(recall(final)),
    }


def _trials(role: str, family: Family, search: GridSearch) -> Iterator[dict[str, Any]]:
    for t, (job, rank) in enumerate(zip(search.trials, validators.ranks(-search.mean_ranks), strict=True)):
        yield {
            "role": role,
            "backbone": family[0],
            "peft": family[1],
            "key": job.digest,
            "settings": dataclasses.asdict(job.trial) | {"steps": job.trial.steps},
            "scores": {name: values[t] for name, values in search.scores.items()},
            "mean_rank": float(search.mean_ranks[t]),
            "rank": int(rank),
            "selected": job is search.winner,
        }

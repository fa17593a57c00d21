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
from vpet_fast.runs import metrics, trust
from vpet_fast.runs.files import FORMAT
from vpet_fast.runs.scorecard import Scorecard, percent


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
            "distinct_images": _distinct_images(builder),
            "digests": digests,
        },
        "settings": dataclasses.asdict(settings),
        "weights": weights,
        "notes": [*data.notes, *builder.notes],
    }


def _distinct_images(builder: JobBuilder) -> dict[str, int]:
    """Counts each image once, although the pool holds the labelled images and often the validation ones."""
    data = builder.data
    in_pool = np.isin(data.validation.hashes, data.pool.hashes).all()
    return {
        "labeled": len(data.labeled),
        "unlabeled": builder.size("pool") - len(data.labeled),
        "validation": 0 if in_pool else builder.size("validation"),
        "test": 0 if data.test is None else len(data.test),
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
    strays = trust.strays(outcome, context)
    return summary | _quality(outcome, context) | {"strays": strays, "trials": trials, "skipped": listed}


def scorecard(outcome: SweepResult, model: Train, context: JobContext, temperature: float = 1.0) -> Scorecard:
    """The model's answers for the test images, or for the labelled ones if there are none."""
    data = outcome.builder.data
    split: Split = "labeled" if data.test_labels is None else "test"
    found = metrics.choices(outcome.builder.outputs(model, split).logits(context), temperature)
    truth = data.labels if data.test_labels is None else data.test_labels
    return Scorecard(data.classes, truth, found.label, 1 - found.doubt)


def _quality(outcome: SweepResult, context: JobContext) -> dict[str, Any]:
    """The test figures in percent, and what can be said of the final model without them."""
    builder, final, method = outcome.builder, outcome.final.winner, outcome.builder.settings.method
    calibration, classes = trust.calibrate(outcome, context), builder.data.classes
    cards = {
        name: scorecard(outcome, model, context, calibration["temperature"] if name == method else 1.0)
        for name, model in (outcome.models if builder.data.test is not None else {}).items()
    }
    scores = {name: card.summary() for name, card in cards.items()}
    after, before = (
        metrics.choices(builder.outputs(model, "validation").logits(context)).label
        for model in (final, outcome.models["labeled-only"])
    )
    change: dict[str, Any] = {"changed": percent((after != before).mean())}
    change |= dict.fromkeys(("fixed", "broken", "p_value"))
    if cards:
        now, then = cards[method].right, cards["labeled-only"].right
        fixed, broken = int((now & ~then).sum()), int((then & ~now).sum())
        change |= {"fixed": fixed, "broken": broken, "p_value": metrics.mcnemar(fixed, broken)}
    predicted = np.bincount(after, minlength=len(classes))
    collapsed = metrics.is_concentrated(predicted)
    return {
        "accuracy": {name: found["accuracy"] for name, found in scores.items()},
        "accuracy_interval": {name: found["interval"] for name, found in scores.items()},
        "balanced_accuracy": {name: found["balanced_accuracy"] for name, found in scores.items()},
        "majority_share": scores[method]["majority_share"] if scores else None,
        "evaluation": scores.get(method),
        "against_labeled_only": change,
        "calibration": calibration,
        "class_mix": dict(zip(classes, map(percent, predicted / predicted.sum()), strict=True)),
        "collapsed": collapsed and metrics.has_lost_classes(scorecard(outcome, final, context).recall),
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

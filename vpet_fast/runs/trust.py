"""What a sweep finds out about its final model: its temperature, familiar images and strays."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vpet_fast.data.splits import rank_in_class
from vpet_fast.encoders import Backbone
from vpet_fast.jobs import JobContext, Labels, ModelOutputs, PseudoLabels, RefinedLabels
from vpet_fast.launch.scheduler import ResultLookup, Stage, Stages
from vpet_fast.recipes import stages as recipe
from vpet_fast.recipes.builder import JobBuilder
from vpet_fast.recipes.stages import SweepResult
from vpet_fast.runs import calibration, familiarity
from vpet_fast.runs.pseudo_labels import readable_rows
from vpet_fast.tuners import TUNERS

SAMPLE = 4096  # training images that the final model is summarised on, or SAMPLE_PER_CLASS if that is more
SAMPLE_PER_CLASS = 10
LEAST_TEST_LABELS = 10  # fewer say less about the accuracy than agreement does
UNCALIBRATED = ("paper", "released")  # these presets reproduce the paper
LISTED_STRAYS = 1000


class Sample(NamedTuple):
    """Some of the images that the final model was trained on."""

    rows: np.ndarray  # of the pool, in its order
    outputs: ModelOutputs  # with features


def stages(builder: JobBuilder, lookup: ResultLookup) -> Stages[SweepResult]:
    """A whole sweep, and then the outputs that this module and the report read."""
    outcome = yield from recipe.stages(builder, lookup)
    compared = (outcome.final.winner, outcome.models["labeled-only"])
    jobs = [sample(outcome).outputs, *(builder.outputs(model, "validation") for model in compared)]
    yield Stage("Summary", [*jobs, *(second_opinions(outcome) if _evidence(outcome) == "agreement" else ())])
    return outcome


def uses_pool(builder: JobBuilder) -> bool:
    """False for a method that never reads the pool."""
    return builder.settings.method != "labeled-only"


def sample(outcome: SweepResult) -> Sample:
    """Readable training images: half of them labelled ones at most, and the rest at random."""
    builder, data = outcome.builder, outcome.builder.data
    limit = max(SAMPLE, SAMPLE_PER_CLASS * len(data.classes))
    rows = data.labeled_rows[np.argsort(rank_in_class(data.labels), kind="stable")]
    if uses_pool(builder):
        others = np.setdiff1d(readable_rows(builder, "pool"), rows)
        others = others[np.argsort(data.pool.hashes[others], kind="stable")]  # hashes are as good as random
        rows = np.concatenate([rows[: max(limit // 2, limit - len(others))], others])
    rows = np.sort(rows[:limit])
    return Sample(rows, builder.outputs(outcome.final.winner, "pool", True).on(data.pool.take(rows)))


def _evidence(outcome: SweepResult) -> str:
    builder, peft = outcome.builder, outcome.final.winner.trial.peft
    if builder.settings.preset in UNCALIBRATED or not calibration.can_fold(TUNERS[peft]):
        return "none"
    if builder.data.test is not None and len(builder.data.test) >= LEAST_TEST_LABELS:
        return "test-labels"
    return "none" if outcome.pseudo_labels is None else "agreement"


def calibrate(outcome: SweepResult, context: JobContext) -> dict[str, Any]:
    """The final model's "temperature", and the "kind" of evidence for it: test-labels, agreement or none."""
    kind, temperature = _evidence(outcome), 1.0
    if kind == "test-labels":
        logits = outcome.test_outputs(outcome.final.winner).logits(context)
        temperature = calibration.temperature(logits, logits.argmax(1) == outcome.builder.data.test_labels)
    elif kind == "agreement":
        temperature = calibration.temperature(*agreement(outcome, context))
    return {"kind": kind, "temperature": temperature}


def second_opinions(outcome: SweepResult) -> list[RefinedLabels]:
    """Jobs that label the sample again on the teachers' features, each from half of every class's labels.

    The teachers' own votes tell less: they are much weaker than the final model, and they share the luck of
    one draw of labels. There are no such jobs if the recipe refines nothing, or most classes have one label.
    """
    targets, data, rows = outcome.pseudo_labels, outcome.builder.data, sample(outcome).rows
    known = np.isin(data.labeled_rows, rows)
    places, labels = np.searchsorted(rows, data.labeled_rows[known]), data.labels[known]
    lone = np.bincount(labels) == 1
    if not isinstance(targets, RefinedLabels) or lone.mean() > 0.5:
        return []
    teachers = tuple(teacher.on(data.pool.take(rows)) for teacher in targets.teachers)
    blind = replace(
        targets,
        teachers=teachers,
        plain=PseudoLabels(targets.rule, teachers),
        values=replace(targets.values, teacher_weight=0.0),
    )
    halves = (lone[labels] | (rank_in_class(labels) % 2 == half) for half in (0, 1))
    return [replace(blind, rows=Labels(places[half]), labels=Labels(labels[half])) for half in halves]


def agreement(outcome: SweepResult, context: JobContext) -> tuple[np.ndarray, np.ndarray]:
    """The final model's [N, C] logits of unlabelled images, and the [N] share of other opinions that agree.

    Those are the `second_opinions`, or else the teachers' votes.
    """
    assert outcome.pseudo_labels is not None
    builder, (rows, outputs) = outcome.builder, sample(outcome)
    places = builder.readable_pool_rows(rows)
    votes = [context.read(job, "label").arrays["label"] for job in second_opinions(outcome)] or [
        teacher.rows(context, "logits")[places].argmax(1) for teacher in outcome.pseudo_labels.teachers
    ]
    logits, new = outputs.logits(context), ~np.isin(rows, builder.data.labeled_rows)
    new |= not new.any()
    return logits[new], (np.array(votes) == logits.argmax(1)).mean(0)[new]


def familiar(outcome: SweepResult, context: JobContext, backbone: Backbone) -> familiarity.Familiar:
    """The summary of the final model's features. Its threshold is set on the validation images."""
    builder, (rows, outputs) = outcome.builder, sample(outcome)
    features, hashes = outputs.embeddings(context), builder.data.pool.hashes[rows]
    checks = builder.outputs(outcome.final.winner, "validation").embeddings(context)
    check_hashes = builder.data.validation.hashes[readable_rows(builder, "validation")]
    if not uses_pool(builder):  # a few labelled images cover too little
        new = ~np.isin(check_hashes, hashes)
        features = np.concatenate([features, checks[new]])
        hashes = np.concatenate([hashes, check_hashes[new]])
    # Validation images are often drawn from the pool. Those that set the threshold may take a third of it.
    inside = np.flatnonzero(np.isin(check_hashes, hashes))
    inside = inside[np.argsort(check_hashes[inside], kind="stable")]
    used = np.delete(np.arange(len(checks)), inside[max(1, len(hashes) // 3) :])
    order = np.argsort(hashes, kind="stable")
    shared = np.isin(hashes[order], check_hashes[used])
    shared[-1] &= not shared.all()
    count = familiarity.centre_count(sum(w.numel() for w in backbone.state.values()), backbone.arch.width)
    return familiarity.summarise(features[order], checks[used], shared, count)


def strays(outcome: SweepResult, context: JobContext) -> dict[str, Any]:
    """The pool images that seem to belong to no class: their "count" among those "examined", and a list.

    All are examined if a teacher's features of the pool are at hand, and otherwise the sample.
    """
    builder, data, (rows, outputs) = outcome.builder, outcome.builder.data, sample(outcome)
    if not uses_pool(builder):
        return {"examined": 0, "count": 0, "images": []}
    teachers = outcome.pseudo_labels.teachers if outcome.pseudo_labels else ()
    if whole := [teacher for teacher in teachers if teacher.features]:
        outputs = min(whole, key=lambda teacher: teacher.model.backbone.name != builder.student[0])
        rows = readable_rows(builder, "pool")
    features, known = outputs.rows(context, "features"), np.isin(data.labeled_rows, rows)
    labeled = data.labeled_rows[known][np.argsort(rank_in_class(data.labels[known]), kind="stable")]
    order = np.argsort(data.pool.hashes[rows], kind="stable")
    found = rows[familiarity.strays(features, np.searchsorted(rows, labeled), order)]
    found = found[~np.isin(found, data.labeled_rows)]
    listed = [{"path": data.relative(data.pool.names[r]), "row": r} for r in found[:LISTED_STRAYS].tolist()]
    return {"examined": len(rows) - len(labeled), "count": len(found), "images": listed}

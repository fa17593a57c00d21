"""The stages of a sweep: read images, train teachers, select, pseudo-label, train the student, test."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from vpet_fast import validators
from vpet_fast.errors import VPetError
from vpet_fast.jobs import JobContext, Outputs, PseudoLabels, Scores, Train
from vpet_fast.launch.scheduler import ResultLookup, Stage, Stages
from vpet_fast.recipes.builder import Family, JobBuilder, Split

Key = TypeVar("Key")


@dataclass(frozen=True)
class GridSearch:
    """A grid's trials and how the validators rank them."""

    trials: list[Train]
    scores: dict[str, list[float]]
    mean_ranks: np.ndarray

    @property
    def winner(self) -> Train:
        return self.trials[self.mean_ranks.argmin()]

    @property
    def diverged(self) -> bool:
        """Did even the winner?"""
        return not all(np.isfinite(values[self.mean_ranks.argmin()]) for values in self.scores.values())


@dataclass(frozen=True)
class SweepResult:
    builder: JobBuilder
    teachers: dict[Family, GridSearch]  # the probe's too
    pseudo_labels: PseudoLabels | None  # of self-training
    final: GridSearch  # the method's own grid: the student's, the SSL baseline's or the labelled-only one
    models: dict[str, Train]  # "linear-probe", "labeled-only" and the method

    def test_outputs(self, model: Train) -> Outputs:
        return self.builder.outputs(model, "test")

    def accuracy(self, model: Train, context: JobContext) -> float:
        """In percent. A diverged model gets nothing right."""
        logits = self.test_outputs(model).logits(context)
        right = (logits.argmax(1) == self.builder.data.test_labels) & np.isfinite(logits.max(1))
        return 100 * float(right.mean())


def read_images(builder: JobBuilder, read: ResultLookup) -> Stages[None]:
    """Labelled and test images first: one of those that is unreadable stops the sweep."""
    data = builder.data
    known: list[Split] = ["labeled"] if data.test is None else ["labeled", "test"]
    hidden: list[Split] = (
        ["validation"] if builder.settings.method == "labeled-only" else ["validation", "pool"]
    )
    for title, splits in (("Labelled images", known), ("Unlabelled images", hidden)):
        jobs = {split: [builder.pixels(split, b) for b in builder.backbones.values()] for split in splits}
        yield Stage(title, [job for split in splits for job in jobs[split]])
        for split in splits:
            builder.skipped[split] = entry.meta["skipped"] if (entry := read(jobs[split][0])) else []
        if bad := [
            f"{builder.images(s).names[row]}: {why}" for s in known for row, why in builder.skipped[s]
        ]:
            raise VPetError("\n  ".join([f"{len(bad)} labelled or test images cannot be read:", *bad]))
    if builder.size("validation") < len(data.classes):
        raise VPetError(
            f"{data.name} has {builder.size('validation')} readable validation images "
            f"for {len(data.classes)} classes"
        )


def search(
    builder: JobBuilder, read: ResultLookup, title: str, grids: Mapping[Key, list[Train]]
) -> Stages[dict[Key, GridSearch]]:
    """Trains the grids and ranks each one's trials on the validation images, without their labels."""
    yield Stage(title, [trial for trials in grids.values() for trial in trials])
    scoring = {
        key: [Scores(builder.outputs(t, "validation")) for t in trials] for key, trials in grids.items()
    }
    yield Stage(
        f"{title}: selection",
        [job for jobs in scoring.values() for job in (*jobs, *(j.outputs for j in jobs))],
    )
    searches = {}
    for key, jobs in scoring.items():
        entries = [read(job) for job in jobs]
        scores = {
            name: [entry.meta[name] if entry else 0.0 for entry in entries] for name in validators.NAMES
        }
        searches[key] = GridSearch(
            grids[key], scores, validators.mean_rank(scores, builder.settings.rank_power)
        )
    return searches


def stages(builder: JobBuilder, read: ResultLookup) -> Stages[SweepResult]:
    settings, method = builder.settings, builder.settings.method
    student = settings.student_family
    probe = (student[0], "linear")
    yield from read_images(builder, read)
    grids = {family: builder.teachers(family) for family in (*builder.voters, student, probe)}
    teachers = yield from search(builder, read, "Teachers", grids)

    final, pseudo_labels = teachers[student], None
    if builder.voters:
        voters = [teachers[family].winner for family in builder.voters if not teachers[family].diverged]
        if not voters:
            raise VPetError("every teacher diverged: lower the learning rates")
        pseudo_labels = builder.pseudo_labels(voters, settings.ensemble)
        yield Stage("Pseudo-labels", [*pseudo_labels.teachers, pseudo_labels])
        trials = builder.students(student, pseudo_labels, None if final.diverged else final.winner)
        final = (yield from search(builder, read, "Student", {0: trials}))[0]
    elif method != "labeled-only":
        trials = builder.baselines(student, method, final.winner)
        final = (yield from search(builder, read, "SSL baseline", {0: trials}))[0]

    models = {"linear-probe": teachers[probe].winner, "labeled-only": teachers[student].winner}
    outcome = SweepResult(builder, teachers, pseudo_labels, final, models | {method: final.winner})
    if builder.data.test is not None:
        yield Stage("Test", [outcome.test_outputs(model) for model in outcome.models.values()])
    return outcome

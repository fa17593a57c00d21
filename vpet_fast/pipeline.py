"""The stages of a sweep: read images, train teachers, select, pseudo-label, train the student, test."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from vpet_fast import validators
from vpet_fast.errors import VPetError
from vpet_fast.jobs import Outputs, PseudoLabels, Scores, Train, Worker
from vpet_fast.runner import Procedure, Read, Stage
from vpet_fast.study import Family, Split, Study

Key = TypeVar("Key")


@dataclass(frozen=True)
class Search:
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
class Outcome:
    study: Study
    teachers: dict[Family, Search]  # the probe's too
    pseudo_labels: PseudoLabels | None  # of self-training
    final: Search  # the method's own grid: the student's, the SSL baseline's or the labelled-only one
    models: dict[str, Train]  # "linear-probe", "labeled-only" and the method

    def test_outputs(self, model: Train) -> Outputs:
        return self.study.outputs(model, "test")

    def accuracy(self, model: Train, worker: Worker) -> float:
        """In percent. A diverged model gets nothing right."""
        logits = self.test_outputs(model).logits(worker)
        right = (logits.argmax(1) == self.study.data.test_labels) & np.isfinite(logits.max(1))
        return 100 * float(right.mean())


def read_images(study: Study, read: Read) -> Procedure[None]:
    """Labelled and test images first: one of those that is unreadable stops the sweep."""
    data = study.data
    known: list[Split] = ["labeled"] if data.test is None else ["labeled", "test"]
    hidden: list[Split] = (
        ["validation"] if study.settings.method == "labeled-only" else ["validation", "pool"]
    )
    for title, splits in (("Labelled images", known), ("Unlabelled images", hidden)):
        jobs = {split: [study.pixels(split, b) for b in study.backbones.values()] for split in splits}
        yield Stage(title, [job for split in splits for job in jobs[split]])
        for split in splits:
            study.skipped[split] = entry.meta["skipped"] if (entry := read(jobs[split][0])) else []
        if bad := [f"{study.images(s).names[row]}: {why}" for s in known for row, why in study.skipped[s]]:
            raise VPetError("\n  ".join([f"{len(bad)} labelled or test images cannot be read:", *bad]))
    if study.size("validation") < len(data.classes):
        raise VPetError(
            f"{data.name} has {study.size('validation')} readable validation images "
            f"for {len(data.classes)} classes"
        )


def search(
    study: Study, read: Read, title: str, grids: Mapping[Key, list[Train]]
) -> Procedure[dict[Key, Search]]:
    """Trains the grids and ranks each one's trials on the validation images, without their labels."""
    yield Stage(title, [trial for trials in grids.values() for trial in trials])
    scoring = {key: [Scores(study.outputs(t, "validation")) for t in trials] for key, trials in grids.items()}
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
        searches[key] = Search(grids[key], scores, validators.mean_rank(scores, study.settings.rank_power))
    return searches


def stages(study: Study, read: Read) -> Procedure[Outcome]:
    settings, method = study.settings, study.settings.method
    student = settings.student_family
    probe = (student[0], "linear")
    yield from read_images(study, read)
    grids = {family: study.teachers(family) for family in (*study.voters, student, probe)}
    teachers = yield from search(study, read, "Teachers", grids)

    final, pseudo_labels = teachers[student], None
    if study.voters:
        voters = [teachers[family].winner for family in study.voters if not teachers[family].diverged]
        if not voters:
            raise VPetError("every teacher diverged: lower the learning rates")
        pseudo_labels = study.pseudo_labels(voters, settings.ensemble)
        yield Stage("Pseudo-labels", [*pseudo_labels.teachers, pseudo_labels])
        trials = study.students(student, pseudo_labels, None if final.diverged else final.winner)
        final = (yield from search(study, read, "Student", {0: trials}))[0]
    elif method != "labeled-only":
        trials = study.baselines(student, method, final.winner)
        final = (yield from search(study, read, "SSL baseline", {0: trials}))[0]

    models = {"linear-probe": teachers[probe].winner, "labeled-only": teachers[student].winner}
    outcome = Outcome(study, teachers, pseudo_labels, final, models | {method: final.winner})
    if study.data.test is not None:
        yield Stage("Test", [outcome.test_outputs(model) for model in outcome.models.values()])
    return outcome

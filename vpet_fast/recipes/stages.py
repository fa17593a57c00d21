"""The stages of a sweep: read images, train teachers, select, pseudo-label, train the student, test."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vpet_fast import validators
from vpet_fast.errors import VPetError
from vpet_fast.jobs import Job, JobContext, ModelOutputs, Pixels, PseudoLabels, Scores, Train
from vpet_fast.launch.scheduler import ResultLookup, Stage, Stages
from vpet_fast.recipes.builder import Family, JobBuilder, Split


@dataclass(frozen=True)
class GridSearch:
    """A grid's trials and how the validators rank them."""

    trials: list[Train]
    scores: dict[str, list[float]]  # empty if a lone trial was not scored
    mean_ranks: np.ndarray
    winner: Train
    diverged: bool  # true if every trial did


@dataclass(frozen=True)
class SweepResult:
    """The jobs that a finished sweep trained and selected."""

    builder: JobBuilder
    teachers: dict[Family, GridSearch]  # the linear probe is among them
    pseudo_labels: PseudoLabels | None  # None unless the method is self-training
    final: GridSearch  # the method's own grid: the student's, the SSL baseline's or the labelled-only one
    models: dict[str, Train]  # "linear-probe", "labeled-only", perhaps "undistilled", and the method

    def test_outputs(self, model: Train) -> ModelOutputs:
        return self.builder.outputs(model, "test")

    def accuracy(self, model: Train, context: JobContext) -> float:
        """Test accuracy in percent. A diverged model gets nothing right."""
        logits = self.test_outputs(model).logits(context)
        right = (logits.argmax(1) == self.builder.data.test_labels) & np.isfinite(logits.max(1))
        return 100 * float(right.mean())


def stages(builder: JobBuilder, lookup: ResultLookup) -> Stages[SweepResult]:
    """A whole sweep."""
    compared, method = builder.compared, builder.settings.method
    probe = (compared[0], "linear")
    teachers = yield from train_teachers(builder, lookup, (*builder.voters, compared, probe))
    final, pseudo_labels = teachers[compared], None
    models = {"linear-probe": teachers[probe].winner, "labeled-only": final.winner}
    if builder.voters:
        voters = [family for family in builder.voters if not teachers[family].diverged]
        if not voters:
            raise VPetError("every teacher diverged: lower the learning rates")
        pseudo_labels, final = yield from self_train(
            builder, lookup, teachers, voters, builder.settings.ensemble
        )
        if builder.distilling and builder.data.test is not None and compared in voters:
            models["undistilled"] = builder.undistilled(pseudo_labels, teachers[compared].winner)
    elif method != "labeled-only":
        yield from _decode(builder, lookup, "Pool images", ["pool"])
        trials = builder.baselines(builder.student, method, _warm_start(builder, teachers))
        final = (yield from search(builder, lookup, "SSL baseline", {0: trials}))[0]

    result = SweepResult(builder, teachers, pseudo_labels, final, models | {method: final.winner})
    if builder.data.test is not None:
        yield Stage("Test", [result.test_outputs(model) for model in result.models.values()])
    return result


def train_teachers(
    builder: JobBuilder, lookup: ResultLookup, families: Iterable[Family]
) -> Stages[dict[Family, GridSearch]]:
    """Reads the images, then trains and ranks each family's grid on the labelled ones."""
    yield from read_images(builder, lookup)
    grids = {family: builder.teachers(family) for family in families}
    lone = [f for f, trials in grids.items() if builder.frugal and len(trials) == 1 and f != builder.compared]
    pool = [builder.pixels("pool", name) for name in builder.backbones]
    ahead = [job for job in pool if job.keep and builder.settings.method != "labeled-only"]
    return (yield from search(builder, lookup, "Teachers", grids, unscored=lone, ahead=ahead))


def self_train(
    builder: JobBuilder,
    lookup: ResultLookup,
    teachers: Mapping[Family, GridSearch],
    voters: Sequence[Family],
    rule: str,
) -> Stages[tuple[PseudoLabels, GridSearch]]:
    """Labels the pool with the voters' best trials, then trains and ranks the student's grid."""
    winners = [teachers[family].winner for family in voters]
    passes = builder.pool_outputs(winners, builder.settings.smoothing)
    yield Stage("Teachers on the pool", passes)
    _note_unreadable(builder, lookup, "pool", passes[0])
    targets = builder.pseudo_labels(winners, rule)
    yield Stage("Pseudo-labels", [targets])
    trials = builder.students(builder.student, targets, _warm_start(builder, teachers))
    reserves = builder.reserves(trials[0])
    searches = yield from search(builder, lookup, "Student", {0: trials + reserves}, reserves=len(reserves))
    return targets, searches[0]


def _warm_start(builder: JobBuilder, teachers: Mapping[Family, GridSearch]) -> Train | None:
    if builder.distilling or not builder.settings.warm_start:
        return None
    return None if (own := teachers[builder.student]).diverged else own.winner


def read_images(builder: JobBuilder, lookup: ResultLookup) -> Stages[None]:
    """Decodes the labelled and test images first, since an unreadable one of those stops the sweep.

    The pool is decoded later, as it is needed.
    """
    yield from _decode(
        builder, lookup, "Labelled images", ["labeled"] if builder.data.test is None else ["labeled", "test"]
    )
    yield from _decode(builder, lookup, "Unlabelled images", ["validation"])


def _decode(builder: JobBuilder, lookup: ResultLookup, title: str, splits: list[Split]) -> Stages[None]:
    jobs = {split: [builder.pixels(split, name) for name in builder.backbones] for split in splits}
    yield Stage(title, [job for split in splits for job in jobs[split]])
    for split in splits:
        _note_unreadable(builder, lookup, split, jobs[split][0])
    builder.data.check_readable(builder.skipped)


def _note_unreadable(builder: JobBuilder, lookup: ResultLookup, split: Split, job: Job) -> None:
    builder.skipped[split] = entry.meta["skipped"] if (entry := lookup(job)) else []


def search[Key](
    builder: JobBuilder,
    lookup: ResultLookup,
    title: str,
    grids: Mapping[Key, list[Train]],
    unscored: Collection[Key] = (),
    reserves: int = 0,
    ahead: Sequence[Pixels] = (),
) -> Stages[dict[Key, GridSearch]]:
    """Trains the grids, and ranks the trials of all but the `unscored` on the validation images.

    The last `reserves` trials of a grid win only if every validator prefers them. The pixels `ahead` may be
    decoded meanwhile.
    """
    yield Stage(title, [trial for trials in grids.values() for trial in trials], ahead)
    scoring = {
        key: [Scores(builder.outputs(trial, "validation")) for trial in trials]
        for key, trials in grids.items()
        if key not in unscored
    }
    every = [job for jobs in scoring.values() for job in jobs]
    yield Stage(f"{title}: selection", [*every, *(job.outputs for job in every)], ahead)

    searches = {}
    for key, trials in grids.items():
        if key in unscored:
            entry = lookup(trials[0])
            diverged = entry is not None and not entry.meta["finite"]
            searches[key] = GridSearch(trials, {}, np.ones(1), trials[0], diverged)
            continue
        entries = [lookup(job) for job in scoring[key]]
        scores = {
            name: [entry.meta[name] if entry else 0.0 for entry in entries] for name in validators.NAMES
        }
        ranks = validators.mean_rank(scores, builder.settings.rank_power)
        best = validators.select(scores, builder.settings.rank_power, reserves)
        finite = all(np.isfinite(values[best]) for values in scores.values())
        searches[key] = GridSearch(trials, scores, ranks, trials[best], not finite)
    return searches

"""Many sweeps advanced at once, one for each setting, row and seed, and their accuracies."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vpet_fast import encoders
from vpet_fast.cache.hdf5 import CacheEntry
from vpet_fast.data import Dataset
from vpet_fast.errors import VPetError
from vpet_fast.jobs import Job, Train
from vpet_fast.launch import Launcher
from vpet_fast.launch.scheduler import ResultLookup, Stages, together
from vpet_fast.paper import published
from vpet_fast.paper.scope import DatasetSetting, Row, Scope, short
from vpet_fast.recipes import create_builder
from vpet_fast.recipes.builder import SELF_TRAINING, Family, JobBuilder
from vpet_fast.recipes.stages import SweepResult, read_images, stages

Key = tuple[DatasetSetting, Row, int]  # the last is the seed
# [seeds + 1]: a figure for each seed, then the paper's. NaN where a run diverged or the paper has none, so
# that an average or a difference is defined exactly where all its terms are.
Values = np.ndarray


def _label(backbone: str, peft: str) -> str:
    return f"{encoders.short_name(backbone)}:{peft}"


class Runs:
    """The sweeps that some experiments need, with their results once `stages` has run."""

    def __init__(
        self,
        scope: Scope,
        data: dict[tuple[DatasetSetting, int], Dataset],
        cells: Iterable[tuple[DatasetSetting, Row]],
        launcher: Launcher,
        weights: bool,
    ) -> None:
        self.scope, self.data, self.context = scope, data, launcher.context
        self.precision = (
            launcher.runtime.precision if scope.base.precision == "auto" else scope.base.precision
        )
        self.references: dict[str, encoders.BackboneRef] = {}
        self.settings = list(dict.fromkeys(setting for setting, _ in data))
        self.labels = short(setting.dataset for setting in self.settings)
        self._weights = weights
        self._made: list[tuple[DatasetSetting, JobBuilder]] = []  # also those of an experiment's own
        self.builders: dict[Key, JobBuilder] = {
            (setting, row, seed): self.builder(setting, row, seed)
            for setting, row in dict.fromkeys(cells)
            for seed in scope.seeds
        }
        self.outcomes: dict[Key, SweepResult] = {}  # of the runs that did not diverge
        self.failures: dict[Key, str] = {}
        self.accuracy: Callable[[Key], float] = functools.cache(self._accuracy)

    def builder(self, setting: DatasetSetting, row: Row, seed: int, voters: Sequence[str] = ()) -> JobBuilder:
        """The job builder of one run. `voters` replaces the teachers' backbones."""
        scope, base = self.scope, self.scope.base
        settings = replace(
            base,
            method=row.method,
            backbones=tuple(voters or scope.teacher_backbones),
            peft=scope.teacher_peft,
            student=f"{row.backbone}:{row.peft}",
            seed=seed,
        )
        if row.variant:
            teachers = replace(base.teachers, rank=base.ssl.rank)
            settings = replace(settings, teachers=teachers, warm_start=row.variant == "warm-start")
        builder = create_builder(
            self.data[setting, seed], settings, self.precision, self._weights, self.references
        )
        self._made.append((setting, builder))
        return builder

    def source(self, setting: DatasetSetting) -> str:
        return "; ".join(dict.fromkeys(self.data[setting, seed].source for seed in self.scope.seeds))

    @staticmethod
    def remembering(lookup: ResultLookup) -> ResultLookup:
        """Dozens of runs ask for the same teachers' scores; each entry is opened once."""
        entries: dict[str, CacheEntry | None] = {}

        def remembered(job: Job) -> CacheEntry | None:
            if job.digest not in entries:
                entries[job.digest] = lookup(job)
            return entries[job.digest]

        return remembered

    def stages(self, lookup: ResultLookup) -> Stages[None]:
        self.outcomes, self.failures = {}, {}
        # Unreadable images stop everything, where a later fault costs only its own run.
        each_draw = {builder.data: builder for builder in self.builders.values()}
        yield from together([read_images(builder, lookup) for builder in each_draw.values()])
        # Runs with the same stages go together, so that a stage's title says what takes its time.
        students = [key for key in self.builders if key[1].method in SELF_TRAINING]
        alone = [key for key in self.builders if key[1].method == "labeled-only"]
        ssl = [key for key in self.builders if key[1].method not in (*SELF_TRAINING, "labeled-only")]
        for keys in (students + alone, ssl):
            yield from together([self._sweep(key, lookup) for key in keys])

    def _sweep(self, key: Key, lookup: ResultLookup) -> Stages[None]:
        try:
            outcome = yield from stages(self.builders[key], lookup)
            if outcome.final.diverged:
                raise VPetError("every trial diverged")
            self.outcomes[key] = outcome
        except VPetError as error:
            self.failures[key] = str(error)

    def _accuracy(self, key: Key) -> float:
        outcome = self.outcomes.get(key)
        if outcome is None or outcome.builder.data.test is None:
            return math.nan
        return outcome.accuracy(self.model(key), self.context)

    def model(self, key: Key) -> Train:
        return self.outcomes[key].models[key[1].method]

    def paper(self, setting: DatasetSetting, row: Row, quantity: str = "accuracy") -> float:
        return published.figure(self.scope, setting, self.data[setting, self.scope.seeds[0]], row, quantity)

    def values(self, setting: DatasetSetting, row: Row) -> Values:
        """Test accuracy in percent."""
        return np.array(
            [*(self.accuracy((setting, row, s)) for s in self.scope.seeds), self.paper(setting, row)]
        )

    def notes(self, settings: Sequence[DatasetSetting]) -> list[str]:
        """What a reader of these settings' figures must know."""
        notes = []
        for setting, builder in self._made:
            if setting in settings:
                skipped = (
                    f"Skipped {len(r):,} unreadable {split} images."
                    for split, r in builder.skipped.items()
                    if r
                )
                notes += [
                    f"Data of {self.labels[setting.dataset]}: {note}"
                    for note in (*builder.data.notes, *skipped)
                ]
        notes += [note for setting, builder in self._made if setting in settings for note in builder.notes]
        notes += [
            f"In {self._name(key)}, every trial of {_label(*family)} diverged, so it casts no vote."
            for key, outcome in self.outcomes.items()
            for family in outcome.builder.voters
            if key[0] in settings and family not in self._voters(key)
        ]
        return list(dict.fromkeys(notes))

    def failure_notes(self) -> list[str]:
        return [
            f"In {self._name(key)}, {key[1].method} of {_label(*key[1][:2])} has no result: {why}."
            for key, why in self.failures.items()
        ]

    def _name(self, key: Key) -> str:
        shots = self.builders[key].data.shots
        return f"{self.labels[key[0].dataset]}{f' {shots}-shot' if shots else ''} with seed {key[2]}"

    def _voters(self, key: Key) -> list[Family]:
        outcome = self.outcomes.get(key)
        return [f for f in outcome.builder.voters if not outcome.teachers[f].diverged] if outcome else []

    def records(self) -> Iterator[dict[str, Any]]:
        for key, builder in self.builders.items():
            (setting, row, seed), model = key, self.model(key) if key in self.outcomes else None
            yield {
                "dataset": setting.dataset,
                "shots": builder.data.shots,
                "seed": seed,
                **row._asdict(),
                "preset": builder.settings.preset,
                "source": builder.data.source,
                "teachers": [":".join(family) for family in self._voters(key)],
                "accuracy": round(self.accuracy(key), 4),
                "paper": self.paper(setting, row),
                "selected": model and dataclasses.asdict(model.trial) | {"key": model.digest},
                "failure": self.failures.get(key),
            }

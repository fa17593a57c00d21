"""Many sweeps advanced at once, one for each setting, row and seed, and their accuracies."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vpet_fast import backbones
from vpet_fast.data import Dataset
from vpet_fast.entry_file import Entry
from vpet_fast.errors import VPetError
from vpet_fast.jobs import Job, Train
from vpet_fast.launch import Launcher
from vpet_fast.paper import published
from vpet_fast.paper.scope import Row, Scope, Setting
from vpet_fast.pipeline import Outcome, read_images, stages
from vpet_fast.runner import Procedure, Read, together
from vpet_fast.study import SELF_TRAINING, Family, Study

Key = tuple[Setting, Row, int]  # the last is the seed
# [seeds + 1]: a figure for each seed, then the paper's. NaN where a run diverged or the paper has none, so
# that an average or a difference is defined exactly where all its terms are.
Values = np.ndarray


class Runs:
    def __init__(
        self,
        scope: Scope,
        data: dict[tuple[Setting, int], Dataset],
        cells: Iterable[tuple[Setting, Row]],
        launcher: Launcher,
        weights: bool,
    ) -> None:
        self.scope, self.data, self.worker = scope, data, launcher.worker
        self.precision = (
            launcher.runtime.precision if scope.base.precision == "auto" else scope.base.precision
        )
        self.references: dict[str, backbones.Reference] = {}
        self.settings = list(dict.fromkeys(setting for setting, _ in data))
        self._weights = weights
        self._made: list[tuple[Setting, Study]] = []  # a view's own studies too
        self.studies: dict[Key, Study] = {
            (setting, row, seed): self.study(setting, row, seed)
            for setting, row in dict.fromkeys(cells)
            for seed in scope.seeds
        }
        self.outcomes: dict[Key, Outcome] = {}  # of the runs that did not diverge
        self.failures: dict[Key, str] = {}
        self.accuracy: Callable[[Key], float] = functools.cache(self._accuracy)

    def study(self, setting: Setting, row: Row, seed: int, voters: Sequence[str] = ()) -> Study:
        """`voters` replaces the teachers' backbones."""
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
        study = Study(self.data[setting, seed], settings, self.precision, weights=False)
        for name in study.backbones:  # each is read once, not once a study
            if name not in self.references:
                self.references[name] = backbones.refer(
                    name, base.image_size, base.normalization, self._weights
                )
            study.backbones[name] = self.references[name]
        self._made.append((setting, study))
        return study

    def source(self, setting: Setting) -> str:
        return "; ".join(dict.fromkeys(self.data[setting, seed].source for seed in self.scope.seeds))

    @staticmethod
    def remembering(read: Read) -> Read:
        """Dozens of runs ask for the same teachers' scores; each entry is opened once."""
        entries: dict[str, Entry | None] = {}

        def remembered(job: Job) -> Entry | None:
            if job.digest not in entries:
                entries[job.digest] = read(job)
            return entries[job.digest]

        return remembered

    def procedure(self, read: Read) -> Procedure[None]:
        self.outcomes, self.failures = {}, {}
        # Unreadable images stop everything, where a later fault costs only its own run.
        each_draw = {study.data: study for study in self.studies.values()}
        yield from together([read_images(study, read) for study in each_draw.values()])
        # Runs with the same stages go together, so that a stage's title says what takes its time.
        students = [key for key in self.studies if key[1].method in SELF_TRAINING]
        alone = [key for key in self.studies if key[1].method == "labeled-only"]
        ssl = [key for key in self.studies if key[1].method not in (*SELF_TRAINING, "labeled-only")]
        for keys in (students + alone, ssl):
            yield from together([self._sweep(key, read) for key in keys])

    def _sweep(self, key: Key, read: Read) -> Procedure[None]:
        try:
            outcome = yield from stages(self.studies[key], read)
            if outcome.final.diverged:
                raise VPetError("every trial diverged")
            self.outcomes[key] = outcome
        except VPetError as error:
            self.failures[key] = str(error)

    def _accuracy(self, key: Key) -> float:
        outcome = self.outcomes.get(key)
        if outcome is None or outcome.study.data.test is None:
            return math.nan
        return outcome.accuracy(self.model(key), self.worker)

    def model(self, key: Key) -> Train:
        return self.outcomes[key].models[key[1].method]

    def paper(self, setting: Setting, row: Row, quantity: str = "accuracy") -> float:
        return published.figure(self.scope, setting, self.data[setting, self.scope.seeds[0]], row, quantity)

    def values(self, setting: Setting, row: Row) -> Values:
        """Test accuracy in percent."""
        return np.array(
            [*(self.accuracy((setting, row, s)) for s in self.scope.seeds), self.paper(setting, row)]
        )

    def notes(self, settings: Sequence[Setting]) -> list[str]:
        """What a reader of these settings' figures must know."""
        notes = []
        for setting, study in self._made:
            if setting in settings:
                skipped = (
                    f"Skipped {len(r):,} unreadable {split} images."
                    for split, r in study.skipped.items()
                    if r
                )
                notes += [f"Data of {setting.dataset}: {note}" for note in (*study.data.notes, *skipped)]
        notes += [
            f"In {self._name(key)}, every trial of {':'.join(family)} diverged, so it casts no vote."
            for key, outcome in self.outcomes.items()
            for family in outcome.study.voters
            if key[0] in settings and family not in self._voters(key)
        ]
        return list(dict.fromkeys(notes))

    def failure_notes(self) -> list[str]:
        return [
            f"In {self._name(key)}, {key[1].method} of {key[1].backbone}:{key[1].peft} has no result: {why}."
            for key, why in self.failures.items()
        ]

    def _name(self, key: Key) -> str:
        shots = self.studies[key].data.shots
        return f"{key[0].dataset}{f' {shots}-shot' if shots else ''} with seed {key[2]}"

    def _voters(self, key: Key) -> list[Family]:
        outcome = self.outcomes.get(key)
        return [f for f in outcome.study.voters if not outcome.teachers[f].diverged] if outcome else []

    def records(self) -> Iterator[dict[str, Any]]:
        for key, study in self.studies.items():
            (setting, row, seed), model = key, self.model(key) if key in self.outcomes else None
            yield {
                "dataset": setting.dataset,
                "shots": study.data.shots,
                "seed": seed,
                **row._asdict(),
                "preset": study.settings.preset,
                "source": study.data.source,
                "teachers": [":".join(family) for family in self._voters(key)],
                "accuracy": round(self.accuracy(key), 4),
                "paper": self.paper(setting, row),
                "selected": model and dataclasses.asdict(model.trial) | {"key": model.digest},
                "failure": self.failures.get(key),
            }

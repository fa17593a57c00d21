"""A student's accuracy against the number of its teachers: Figure 6 and Table 11."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from vpet_fast.config import PRESETS
from vpet_fast.launch.scheduler import ResultLookup, Stage, Stages, together
from vpet_fast.paper import plots
from vpet_fast.paper.experiments import Experiment, short
from vpet_fast.paper.runs import Runs
from vpet_fast.paper.scope import FEWER, DatasetSetting, Row, Scope
from vpet_fast.paper.tables import Cell, Table
from vpet_fast.recipes.builder import Family
from vpet_fast.recipes.stages import SweepResult, read_images, search

# The student is the first of each. Table 11's weaker teacher is the last backbone.
BACKBONES = ("clip", "dinov2", "openclip", "clip-l", "dinov2-l", "in21k")
PEFT = ("lora", "adaptformer", "convpass", "bitfit", "vpt-deep", "fact-tt")
SUBSETS = 5

Lesson = tuple[tuple[Family, ...], str]  # teachers and an ensemble rule


def subsets(families: Sequence[Family], size: int, seed: int) -> list[tuple[Family, ...]]:
    """`SUBSETS` different random ones, or all if there are no more."""
    rng = np.random.default_rng([seed, size])
    drawn: dict[tuple[Family, ...], None] = {}
    while len(drawn) < min(SUBSETS, math.comb(len(families), size)):
        drawn[tuple(families[i] for i in sorted(rng.choice(len(families), size, replace=False)))] = None
    return list(drawn)


class Scaling(Experiment):
    needs = "two backbones or two PEFT methods, and dtd's shots or a --dataset"

    def __init__(self, scope: Scope) -> None:
        base, paper = scope.base, PRESETS["paper"]
        self.backbones = scope.backbones or (
            BACKBONES if base.backbones == paper.backbones else base.backbones
        )
        peft = scope.peft or (PEFT if base.peft == PRESETS[base.preset].peft else base.peft)
        self.student = self.backbones[0], peft[0]
        axes = {
            "PEFT methods": [(self.backbones[0], name) for name in peft],
            "backbones": [(name, peft[0]) for name in self.backbones],
        }
        self.axes = {name: families for name, families in axes.items() if len(families) > 1}
        other = self.backbones[-1], peft[0]
        self.pairing = [(self.student,), (other,), (self.student, other)] if other != self.student else []
        self.settings, self.rows, self.scope = scope.settings(["dtd"], FEWER), [], scope
        self.outcomes: dict[tuple[DatasetSetting, int, Lesson], SweepResult] = {}

    @property
    def empty(self) -> bool:
        return not (self.settings and self.axes)

    def prepare(self, runs: Runs) -> None:
        self.builders = {
            (setting, seed): runs.builder(setting, Row(*self.student, "v-pet"), seed, self.backbones)
            for setting in self.settings
            for seed in self.scope.seeds
        }

    def procedure(self, runs: Runs, read: ResultLookup) -> Stages[None]:
        self.outcomes = {}
        yield from together([self._teach(setting, seed, read) for setting, seed in self.builders])

    def _points(self, seed: int) -> Iterator[tuple[tuple[str, int, str], list[Lesson]]]:
        """Every rule gets the same subsets."""
        for axis, families in self.axes.items():
            for size in range(1, len(families) + 1):
                for rule in self.scope.rules:
                    yield (axis, size, rule), [(subset, rule) for subset in subsets(families, size, seed)]

    def _teach(self, setting: DatasetSetting, seed: int, read: ResultLookup) -> Stages[None]:
        builder = self.builders[setting, seed]
        yield from read_images(builder, read)
        grids = {family: builder.teachers(family) for families in self.axes.values() for family in families}
        teachers = yield from search(builder, read, "Teachers", grids)
        lessons = [lesson for _, some in self._points(seed) for lesson in some]
        lessons += [(subset, builder.settings.ensemble) for subset in self.pairing]
        targets = {
            (subset, rule): builder.pseudo_labels(
                [teachers[family].winner for family in subset],
                "mean-probs" if (len(subset), rule) == (1, "mean-logits") else rule,  # the same targets
            )
            for subset, rule in lessons
            if not any(teachers[family].diverged for family in subset)
        }
        yield Stage("Pseudo-labels", [*targets.values()])
        trials = {
            lesson: builder.students(self.student, job, teachers[self.student].winner)
            for lesson, job in targets.items()
        }
        students = yield from search(builder, read, "Students", trials)
        outcomes = {
            (setting, seed, lesson): SweepResult(builder, teachers, targets[lesson], final, {})
            for lesson, final in students.items()
            if not final.diverged
        }
        yield Stage("Test", [outcome.test_outputs(outcome.final.winner) for outcome in outcomes.values()])
        self.outcomes |= outcomes

    def tables(self, runs: Runs) -> Iterator[Table]:
        def accuracy(setting: DatasetSetting, seed: int, lesson: Lesson) -> float:
            outcome = self.outcomes.get((setting, seed, lesson))
            return outcome.accuracy(outcome.final.winner, runs.context) if outcome else math.nan

        label, seeds, rules = short(self.backbones), self.scope.seeds, self.scope.rules
        student = f"The student is {label[self.student[0]]}:{self.student[1]}."
        points = {seed: dict(self._points(seed)) for seed in seeds}
        rows = [
            (
                (heading, axis, str(size)),
                [
                    Cell.over(
                        [
                            accuracy(setting, s, lesson)
                            for s in seeds
                            for lesson in points[s][axis, size, rule]
                        ]
                    )
                    for rule in rules
                ],
            )
            for setting, heading in zip(self.settings, self.headings(runs), strict=True)
            for axis, families in self.axes.items()
            for size in range(1, len(families) + 1)
        ]
        drawn_from = (", ".join(f"{label[b]}:{peft}" for b, peft in each) for each in self.axes.values())
        yield Table(
            "figure-6",
            "Figure 6: the student's test accuracy (%) against the number of teachers",
            ("Setting", "Across", "Teachers"),
            rules,
            rows,
            spread="subsets of teachers and seeds",
            plot=plots.curves,
            notes=[student, f"Teachers are drawn from {'; or from '.join(drawn_from)}."],
        )
        if self.pairing:
            rule = self.scope.base.ensemble
            pairs = [
                (
                    (" + ".join(label[backbone] for backbone, _ in subset),),
                    [
                        Cell.over([accuracy(setting, s, (subset, rule)) for s in seeds])
                        for setting in self.settings
                    ],
                )
                for subset in self.pairing
            ]
            title = (
                "Table 11: the student's test accuracy (%) with two backbones as teachers, alone and together"
            )
            yield Table(
                "table-11", title, ["Teachers"], self.headings(runs), pairs, best=True, notes=[student]
            )

"""A student's accuracy against the number of its teachers: Figure 6 and Table 11."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from vpet_fast.launch.scheduler import ResultLookup, Stage, Stages, together
from vpet_fast.paper import plots
from vpet_fast.paper.experiments import Experiment
from vpet_fast.paper.runs import Runs
from vpet_fast.paper.scope import FEWER, DatasetSetting, Row, Scope, short
from vpet_fast.paper.tables import Cell, Table
from vpet_fast.recipes import PRESETS
from vpet_fast.recipes.builder import Family
from vpet_fast.recipes.stages import SweepResult, self_train, train_teachers

# The student is the first of each. Table 11's weaker teacher is the last backbone.
BACKBONES = ("clip", "dinov2", "openclip", "clip-l", "dinov2-l", "in21k")
PEFT = ("lora", "adaptformer", "convpass", "bitfit", "vpt-deep", "fact-tt")
SUBSETS = 5

Lesson = tuple[tuple[Family, ...], str]  # teachers and an ensemble rule


def subsets(families: Sequence[Family], size: int, seed: int) -> list[tuple[Family, ...]]:
    """`SUBSETS` different random subsets of this size, or all if there are no more."""
    rng = np.random.default_rng([seed, size])
    drawn: dict[tuple[Family, ...], None] = {}
    while len(drawn) < min(SUBSETS, math.comb(len(families), size)):
        chosen = rng.choice(len(families), size, replace=False).tolist()
        drawn[tuple(families[i] for i in sorted(chosen))] = None
    return list(drawn)


class Scaling(Experiment):
    """Teaches one student with subsets of the teachers, under each ensemble rule."""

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

    def stages(self, runs: Runs, lookup: ResultLookup) -> Stages[None]:
        self.outcomes = {}
        yield from together([self._teach(setting, seed, lookup) for setting, seed in self.builders])

    def _points(self, seed: int) -> Iterator[tuple[tuple[str, int, str], list[Lesson]]]:
        """The lessons of each point of the figure. Every rule gets the same subsets."""
        for axis, families in self.axes.items():
            for size in range(1, len(families) + 1):
                for rule in self.scope.rules:
                    yield (axis, size, rule), [(subset, rule) for subset in subsets(families, size, seed)]

    def _teach(self, setting: DatasetSetting, seed: int, lookup: ResultLookup) -> Stages[None]:
        builder = self.builders[setting, seed]
        families = [builder.check_family(family) for each in self.axes.values() for family in each]
        teachers = yield from train_teachers(builder, lookup, families)

        def learn(voters: tuple[Family, ...], rule: str) -> Stages[None]:
            # One teacher's mean logits and mean probabilities are the same targets.
            same = "mean-probs" if (len(voters), rule) == (1, "mean-logits") else rule
            targets, final = yield from self_train(builder, lookup, teachers, voters, same)
            if not final.diverged:
                outcome = SweepResult(builder, teachers, targets, final, {})
                yield Stage("Test", [outcome.test_outputs(final.winner)])
                self.outcomes[setting, seed, (voters, rule)] = outcome

        lessons = [lesson for _, some in self._points(seed) for lesson in some]
        lessons += [(voters, builder.settings.ensemble) for voters in self.pairing]
        sound = (lesson for lesson in lessons if not any(teachers[family].diverged for family in lesson[0]))
        yield from together([learn(*lesson) for lesson in dict.fromkeys(sound)])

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

"""The jobs of one data set under one set of settings: its grids of trials and their inputs."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal

from vpet_fast import backbones
from vpet_fast.data import Dataset, Images
from vpet_fast.jobs import Features, Inputs, Job, Labels, Outputs, Pixels, Train
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.pseudolabels import RULES
from vpet_fast.spec import Grid, Settings, Trial, choose
from vpet_fast.tuners import TUNERS

Split = Literal["labeled", "pool", "validation", "test"]
Family = tuple[str, str]  # a backbone and a PEFT method
SELF_TRAINING = ("v-pet", "pet", "st")


def methods() -> list[str]:
    return [
        *SELF_TRAINING,
        "labeled-only",
        *(n for n in OBJECTIVES if n not in ("supervised", "finessl-one-head")),
    ]


def check_names(settings: Settings) -> None:
    choose("method", settings.method, methods())
    choose("ensemble rule", settings.ensemble, RULES)
    for peft in (*settings.peft, settings.student_family[1]):
        choose("PEFT method", peft, TUNERS)


class Study:
    def __init__(self, data: Dataset, settings: Settings, precision: str, weights: bool = True) -> None:
        """`precision` stands where the settings say "auto". Without `weights`, it can only plan."""
        check_names(settings)
        self.data, self.settings, self.labels = data, settings, Labels(data.labels)
        self.precision = precision if settings.precision == "auto" else settings.precision
        self.skipped: dict[Split, list[tuple[int, str]]] = {}  # unreadable images, once they are known
        student = settings.student_family
        voters = {
            "v-pet": itertools.product(settings.backbones, settings.peft),
            "pet": itertools.product(student[:1], settings.peft),
            "st": [student],
        }
        self.voters: list[Family] = list(voters.get(settings.method, ()))
        self.backbones = {
            name: backbones.refer(name, settings.image_size, settings.normalization, weights)
            for name in dict.fromkeys(name for name, _ in (student, *self.voters))
        }

    def images(self, split: Split) -> Images:
        return getattr(self.data, split)

    def size(self, split: Split) -> int:
        return len(self.images(split)) - len(self.skipped.get(split, ()))

    def pixels(self, split: Split, backbone: backbones.Reference) -> Pixels:
        return Pixels(self.images(split), backbone.arch.image_size)

    def inputs(self, split: Split, backbone: backbones.Reference, peft: str) -> Inputs:
        """What a model reads of unaugmented images: for a probe, their cached features."""
        pixels = self.pixels(split, backbone)
        return Features(backbone, self.precision, pixels) if TUNERS[peft].kind == "probe" else pixels

    def outputs(self, model: Train, split: Split) -> Outputs:
        return Outputs(model, self.inputs(split, model.backbone, model.trial.peft), split == "validation")

    def teachers(self, family: Family) -> list[Train]:
        return self._supervised(family, self.settings.teachers, "labeled", self.size("labeled"), self.labels)

    def students(self, family: Family, targets: Job) -> list[Train]:
        return self._supervised(family, self.settings.students, "pool", self._epoch(), targets)

    def baselines(self, family: Family, method: str, start: Train | None = None) -> list[Train]:
        """An SSL method's trials; from a trained model, they keep its rank."""
        backbone = self.backbones[family[0]]
        objective = "finessl-one-head" if (method, self.settings.finessl_heads) == ("finessl", 1) else method
        labeled, pool = self.pixels("labeled", backbone), self.pixels("pool", backbone)
        return [
            Train(backbone, self.precision, trial, len(self.data.classes), labeled, self.labels, pool, start)
            for trial in self._trials(family[1], self.settings.ssl, self._epoch(), objective, start)
        ]

    def _epoch(self) -> int:
        """Images in an epoch over the pool."""
        extra = self.size("validation") - self.size("labeled") if self.settings.epoch_counts_validation else 0
        return self.size("pool") + extra

    def _supervised(
        self, family: Family, grid: Grid, split: Split, epoch: int, targets: Labels | Job
    ) -> list[Train]:
        backbone, peft = self.backbones[family[0]], family[1]
        inputs = self.inputs(split, backbone, peft)
        trials = self._trials(peft, grid, epoch, "supervised")
        return [Train(backbone, self.precision, t, len(self.data.classes), inputs, targets) for t in trials]

    def _trials(
        self, peft: str, grid: Grid, epoch: int, objective: str, start: Train | None = None
    ) -> Iterator[Trial]:
        tuner = TUNERS[peft]
        probe = tuner.kind == "probe"
        ranks = (start.trial.rank,) if start else grid.rank if tuner.rank and grid.rank else (tuner.rank,)
        axes = (
            ranks,
            (0.0,) if probe else grid.drop_path,
            ("none",) if probe else grid.augment,
            {"peft": grid.lr, "full": grid.full_lr, "probe": grid.probe_lr}[tuner.kind],
        )
        for rank, drop_path, augment, lr in dict.fromkeys(itertools.product(*axes)):
            yield Trial(
                peft,
                lr,
                rank,
                drop_path,
                augment,
                self.settings.seed,
                objective,
                grid.batch,
                grid.full_epochs if tuner.kind == "full" else grid.epochs,
                math.ceil(epoch / grid.batch),
                grid.weight_decay,
                grid.warmup,
                self.data.flip,
            )

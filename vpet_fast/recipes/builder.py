"""The jobs of one data set under one set of settings: its grids of trials and their inputs."""

import itertools
import math
from dataclasses import replace
from typing import Literal

import numpy as np

from vpet_fast import encoders
from vpet_fast.config import Grid, Settings, Trial, choose
from vpet_fast.data import Dataset, Images
from vpet_fast.encoders import BackboneRef
from vpet_fast.jobs import Features, Inputs, Job, Labels, Outputs, Pixels, PseudoLabels, SmoothedLabels, Train
from vpet_fast.labeling.ensemble import RULES
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.tuners import TUNERS, Tuner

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


class JobBuilder:
    def __init__(self, data: Dataset, settings: Settings, precision: str, weights: bool = True) -> None:
        """`precision` stands where the settings say "auto". Without `weights`, it can only plan."""
        check_names(settings)
        limit = max(settings.max_validation or len(data.validation), 5 * len(data.classes))
        if len(data.validation) > limit:  # content hashes are as good as a random order
            rows = np.sort(np.argsort(data.validation.hashes, kind="stable")[:limit])
            data = replace(data, validation=data.validation.take(rows))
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
            name: encoders.refer(name, settings.image_size, settings.normalization, weights)
            for name in dict.fromkeys(name for name, _ in (student, *self.voters))
        }

    def images(self, split: Split) -> Images:
        return getattr(self.data, split)

    def size(self, split: Split) -> int:
        return len(self.images(split)) - len(self.skipped.get(split, ()))

    def pixels(self, split: Split, backbone: BackboneRef) -> Pixels:
        return Pixels(self.images(split), backbone.arch.image_size)

    def inputs(self, split: Split, backbone: BackboneRef, peft: str) -> Inputs:
        """What a model reads of unaugmented images: for a probe, their cached features."""
        pixels = self.pixels(split, backbone)
        return Features(backbone, self.precision, pixels) if TUNERS[peft].kind == "probe" else pixels

    def outputs(self, model: Train, split: Split, features: bool = False) -> Outputs:
        inputs = self.inputs(split, model.backbone, model.trial.peft)
        return Outputs(model, inputs, features or split == "validation")

    def pseudo_labels(self, teachers: list[Train], rule: str) -> PseudoLabels:
        outputs = [self.outputs(model, "pool", self.settings.smoothing) for model in teachers]
        ordered = tuple(sorted(outputs, key=lambda job: job.digest))  # so the names' order retrains nothing
        if not self.settings.smoothing:
            return PseudoLabels(rule, ordered)
        rows = self.data.labeled_rows
        rows = rows - np.searchsorted([row for row, _ in self.skipped.get("pool", ())], rows)
        return SmoothedLabels(
            rule, ordered, PseudoLabels(rule, ordered), Labels(rows), self.labels, self.settings.balance
        )

    def teachers(self, family: Family) -> list[Train]:
        backbone, peft, count = self.backbones[family[0]], family[1], self.size("labeled")
        head = self._head(backbone, peft, self.inputs("labeled", backbone, "linear"), self.labels, count)
        trials = self._trials(peft, self.settings.teachers, count)
        jobs = self._jobs(backbone, trials, self.inputs("labeled", backbone, peft), self.labels, start=head)
        # Mild views are there to change the features, and do so far less under a head that already fits.
        return [replace(job, start=None) if job.trial.augment == "mild" else job for job in jobs]

    def students(self, family: Family, targets: Job, teacher: Train | None = None) -> list[Train]:
        """`teacher` is the family's labelled-only model, for a warm start."""
        backbone, peft = self.backbones[family[0]], family[1]
        teacher = teacher if self.settings.warm_start else None
        features = self.outputs(teacher, "pool", True) if teacher else self.inputs("pool", backbone, "linear")
        start: tuple[Train, ...] = (teacher,) if teacher else ()
        start += self._head(backbone, peft, features, targets, self.size("pool"))
        trials = self._trials(peft, self.settings.students, self._epoch(), start=teacher)
        return self._jobs(backbone, trials, self.inputs("pool", backbone, peft), targets, start=start)

    def baselines(self, family: Family, method: str, teacher: Train) -> list[Train]:
        """An SSL method's trials."""
        backbone, start = self.backbones[family[0]], (teacher,) if self.settings.warm_start else ()
        objective = "finessl-one-head" if (method, self.settings.finessl_heads) == ("finessl", 1) else method
        trials = self._trials(family[1], self.settings.ssl, self._epoch(), objective, *start)
        labeled, pool = self.pixels("labeled", backbone), self.pixels("pool", backbone)
        return self._jobs(backbone, trials, labeled, self.labels, pool, start)

    def _epoch(self) -> int:
        """Images in an epoch over the pool."""
        extra = self.size("validation") - self.size("labeled") if self.settings.epoch_counts_validation else 0
        return self.size("pool") + extra

    def _head(
        self, backbone: BackboneRef, peft: str, features: Job, targets: Labels | Job, count: int
    ) -> tuple[Train, ...]:
        """The linear head that such a model starts with, if any."""
        tuner = TUNERS[peft]
        if (
            not self.settings.head_start
            or tuner.kind == "probe"
            or type(tuner).init_head is not Tuner.init_head
        ):
            return ()
        return tuple(
            self._jobs(backbone, self._trials("linear", self.settings.heads, count)[:1], features, targets)
        )

    def _jobs(
        self,
        backbone: BackboneRef,
        trials: list[Trial],
        inputs: Job,
        targets: Labels | Job,
        unlabeled: Pixels | None = None,
        start: tuple[Train, ...] = (),
    ) -> list[Train]:
        classes = len(self.data.classes)
        return [
            Train(backbone, self.precision, t, classes, inputs, targets, unlabeled, start or None)
            for t in trials
        ]

    def _trials(
        self, peft: str, grid: Grid, count: int, objective: str = "supervised", start: Train | None = None
    ) -> list[Trial]:
        """The grid over epochs of `count` images. From a trained model, its trials keep that one's rank."""
        tuner = TUNERS[peft]
        probe = tuner.kind == "probe"
        base = Trial(
            peft,
            lr=0.0,
            seed=self.settings.seed,
            objective=objective,
            batch=grid.batch,
            epochs=grid.full_epochs if tuner.kind == "full" else grid.epochs,
            epoch_steps=math.ceil(count / grid.batch),
            weight_decay=grid.weight_decay,
            warmup=grid.warmup,
            flip=self.data.flip,
        )
        # A probe on cached features costs next to nothing, and as a baseline it must not be cut short.
        exempt = probe and objective == "supervised" and grid is not self.settings.heads
        if (
            not exempt
            and 0 < (allowed := math.ceil(grid.budget * math.sqrt(count) / grid.batch)) < base.steps
        ):
            base = replace(base, max_steps=allowed)
        points = itertools.product(
            (start.trial.rank,) if start else grid.rank if tuner.rank and grid.rank else (tuner.rank,),
            (0.0,) if probe else grid.drop_path,
            ("none",) if probe else grid.augment or (tuner.augment,),
            {"peft": grid.lr or (tuner.lr,), "full": grid.full_lr, "probe": grid.probe_lr}[tuner.kind],
        )
        return [replace(base, rank=r, drop_path=p, augment=a, lr=lr) for r, p, a, lr in dict.fromkeys(points)]

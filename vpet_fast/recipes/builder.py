"""What the recipes share: turning a data set and settings into jobs."""

import itertools
import math
from dataclasses import replace
from typing import Literal

import numpy as np

from vpet_fast import encoders
from vpet_fast.config import Grid, Schedule, Settings, Trial, choose
from vpet_fast.config.settings import MAX_STEPS
from vpet_fast.data import Dataset, Images
from vpet_fast.errors import VPetError
from vpet_fast.jobs import Features, Inputs, Job, Labels, Outputs, Pixels, PseudoLabels, Train
from vpet_fast.labeling.ensemble import RULES
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.tuners import TUNERS

Split = Literal["labeled", "pool", "validation", "test"]
Family = tuple[str, str]  # a backbone and a PEFT method
SELF_TRAINING = ("v-pet", "pet", "st")


def methods() -> list[str]:
    """The names that `method` may take."""
    baselines = (name for name in OBJECTIVES if name not in ("supervised", "finessl-one-head"))
    return [*SELF_TRAINING, "labeled-only", *baselines]


def check_names(settings: Settings) -> None:
    """Refuses a method, ensemble rule or PEFT method that is not registered."""
    choose("method", settings.method, methods())
    choose("ensemble rule", settings.ensemble, RULES)
    for peft in (*settings.peft, *([settings.student.rpartition(":")[2]] if settings.student else ())):
        choose("PEFT method", peft, TUNERS)


class JobBuilder:
    """Builds the jobs of one data set under one set of settings. A recipe fills in its three steps.

    Args:
        data: the images and the labels that training may see.
        settings: what to run.
        precision: stands where the settings say "auto".
        weights: if false, no weights are loaded, and the jobs serve only a plan.
    """

    def __init__(self, data: Dataset, settings: Settings, precision: str, weights: bool = True) -> None:
        check_names(settings)
        limit = max(settings.max_validation or len(data.validation), 5 * len(data.classes))
        if len(data.validation) > limit:  # content hashes are as good as a random order
            rows = np.sort(np.argsort(data.validation.hashes, kind="stable")[:limit])
            data = replace(data, validation=data.validation.take(rows))
        self.data, self.settings, self.labels = data, settings, Labels(data.labels)
        self.precision = precision if settings.precision == "auto" else settings.precision
        self.engine = None if settings.engine == "auto" else settings.engine
        self.skipped: dict[str, list[tuple[int, str]]] = {}  # unreadable images, once they are known
        self.notes: list[str] = []

        first, _, peft = (settings.student or f"{settings.backbones[0]}:").rpartition(":")
        names = dict.fromkeys([first, *(settings.backbones if settings.method == "v-pet" else ())])
        self.backbones = {
            name: encoders.refer(name, settings.image_size, settings.normalization, weights) for name in names
        }
        self.student = self.check_family((first, peft or self._families(first)[0][1]))
        self.voters: list[Family] = [self.student] if settings.method == "st" else []
        if settings.method in ("v-pet", "pet"):
            voting = settings.backbones if settings.method == "v-pet" else [first]
            self.voters = [family for name in voting for family in self._families(name)]

    def teachers(self, family: Family) -> list[Train]:
        """The family's trials on the labelled images."""
        raise NotImplementedError

    def pseudo_labels(self, teachers: list[Train], rule: str) -> PseudoLabels:
        """The job that turns the selected teachers into targets for the pool, by an ensemble rule."""
        raise NotImplementedError

    def students(self, family: Family, targets: PseudoLabels, teacher: Train | None = None) -> list[Train]:
        """The family's trials on the pool. `teacher` is its labelled-only model, for a warm start."""
        raise NotImplementedError

    def baselines(self, family: Family, method: str, teacher: Train | None = None) -> list[Train]:
        """An SSL method's trials. `teacher` is the family's labelled-only model, for a warm start."""
        objective = "finessl-one-head" if (method, self.settings.finessl_heads) == ("finessl", 1) else method
        labeled, pool = self.pixels("labeled", family[0]), self.pixels("pool", family[0])
        trials = self._trials(family, self.settings.ssl, self._epoch("pool"), teacher, objective)
        jobs = (replace(self.train(family[0], t, labeled, self.labels), unlabeled=pool) for t in trials)
        return [job.starting_from(teacher) if teacher else job for job in jobs]

    def own_values(self, family: Family) -> tuple[float, str]:
        """The family's learning rate and views, where a grid names none."""
        return TUNERS[family[1]].lr, TUNERS[family[1]].augment

    def check_family(self, family: Family) -> Family:
        """Returns `family`, unless its PEFT method cannot tune its backbone."""
        arch = self.backbones[family[0]].arch
        if not TUNERS[family[1]].suits(arch):
            others = ", ".join(name for name, tuner in TUNERS.items() if tuner.suits(arch))
            raise VPetError(f"{family[1]} cannot tune backbone {family[0]!r}: choose from {others}")
        return family

    def _families(self, name: str) -> list[Family]:
        """The backbone with each PEFT method that suits it, or else with LoRA or full fine-tuning."""
        arch, asked = self.backbones[name].arch, self.settings.peft
        suited = [peft for peft in asked if TUNERS[peft].suits(arch)] or [
            "lora" if arch.lora_layers else "full"
        ]
        if unsuited := [peft for peft in asked if peft not in suited]:
            used, lacking = " and ".join(suited), " or ".join(unsuited)
            note = f"{encoders.short_name(name)} is tuned with {used}, since it cannot take {lacking}."
            self.notes += [note] * (note not in self.notes)
        return [(name, peft) for peft in suited]

    def images(self, split: Split) -> Images:
        return getattr(self.data, split)

    def size(self, split: Split) -> int:
        """The number of readable images, as far as that is known yet."""
        return len(self.images(split)) - len(self.skipped.get(split, ()))

    def pixels(self, split: Split, backbone: str) -> Pixels:
        return Pixels(self.images(split), self.backbones[backbone].arch.image_size)

    def inputs(self, split: Split, family: Family) -> Inputs:
        """What the family's models read: pixels, or for a probe their cached features."""
        pixels, backbone = self.pixels(split, family[0]), self.backbones[family[0]]
        probe = TUNERS[family[1]].kind == "probe"
        return Features(backbone, self.precision, pixels, self.engine) if probe else pixels

    def outputs(self, model: Train, split: Split, features: bool = False) -> Outputs:
        """The model's logits on a split, with its features if asked. The validators always need those."""
        inputs = self.inputs(split, (model.backbone.name, model.trial.peft))
        return Outputs(model, inputs, features or split == "validation")

    def pool_outputs(self, teachers: list[Train], features: bool = False) -> tuple[Outputs, ...]:
        """The teachers' outputs on the pool, sorted so that the order of their names retrains nothing."""
        return tuple(
            sorted((self.outputs(t, "pool", features) for t in teachers), key=lambda job: job.digest)
        )

    def train(self, backbone: str, trial: Trial, inputs: Job, targets: Labels | Job) -> Train:
        model, classes = self.backbones[backbone], len(self.data.classes)
        return Train(model, self.precision, trial, classes, inputs, targets, engine=self.engine)

    def grid(
        self, family: Family, grid: Grid, split: Split, targets: Labels | Job, start: Train | None = None
    ) -> list[Train]:
        """A job for each point of the grid, on a split's images, from the trained model `start` if given."""
        trials, inputs = self._trials(family, grid, self._epoch(split), start), self.inputs(split, family)
        jobs = (self.train(family[0], trial, inputs, targets) for trial in trials)
        return [job.starting_from(start) if start else job for job in jobs]

    def trial(self, peft: str, schedule: Schedule, count: int) -> Trial:
        """A trial of this schedule over epochs of `count` images, still without a learning rate."""
        epoch_steps = math.ceil(count / schedule.batch)
        allowed = math.ceil(schedule.budget * math.sqrt(count) / schedule.batch)
        trial = Trial(
            peft,
            lr=0.0,
            seed=self.settings.seed,
            batch=schedule.batch,
            epochs=schedule.epochs,
            epoch_steps=epoch_steps,
            weight_decay=schedule.weight_decay,
            warmup=schedule.warmup,
            flip=self.data.flip,
            max_steps=allowed if 0 < allowed < schedule.epochs * epoch_steps else None,
        )
        if trial.steps > MAX_STEPS:
            raise VPetError(f"a trial may have {MAX_STEPS:,} steps, not {trial.steps:,}: lower its epochs")
        return trial

    def _epoch(self, split: Split) -> int:
        """The number of images in an epoch over the split."""
        more = split == "pool" and self.settings.epoch_counts_validation
        return self.size(split) + more * (self.size("validation") - self.size("labeled"))

    def _trials(
        self, family: Family, grid: Grid, count: int, start: Train | None, objective: str = "supervised"
    ) -> list[Trial]:
        """The grid's points. Trials that start from a trained model keep its rank."""
        tuner, (lr, augment) = TUNERS[family[1]], self.own_values(family)
        probe = tuner.kind == "probe"
        if tuner.kind == "full":
            grid = replace(grid, epochs=grid.full_epochs)
        elif probe and objective == "supervised":  # it costs next to nothing, so it is never cut short
            grid = replace(grid, budget=0.0)
        base = replace(self.trial(family[1], grid, count), objective=objective)
        points = itertools.product(
            (start.trial.rank,) if start else grid.rank if tuner.rank and grid.rank else (tuner.rank,),
            grid.drop_path if self.backbones[family[0]].arch.fused and not probe else (0.0,),
            ("none",) if probe else grid.augment or (augment,),
            {"peft": grid.lr or (lr,), "full": grid.full_lr or (lr,), "probe": grid.probe_lr}[tuner.kind],
        )
        return [replace(base, rank=r, drop_path=p, augment=a, lr=lr) for r, p, a, lr in dict.fromkeys(points)]

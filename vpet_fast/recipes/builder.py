"""What the recipes share: turning a data set and settings into jobs."""

import itertools
import math
from dataclasses import replace
from typing import Literal

import numpy as np

from vpet_fast import encoders
from vpet_fast.config import Grid, Settings, Trial, choose
from vpet_fast.config.settings import MAX_STEPS
from vpet_fast.data import Dataset, Images
from vpet_fast.errors import VPetError
from vpet_fast.jobs import (
    Features,
    FitHead,
    HeadOutputs,
    Job,
    Labels,
    ModelOutputs,
    Outputs,
    Pixels,
    PseudoLabels,
    Train,
)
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


def allows_int8(settings: Settings, precision: str, backbone: encoders.BackboneRef) -> bool:
    """True if a CPU may run the backbone in integers. Asking for fp32 or the plain engine rules that out."""
    fast = settings.engine == "auto" and precision in ("bf16", "fp32-int8")
    return settings.int8 and fast and backbone.arch.fused


class JobBuilder:
    """Builds the jobs of one data set under one set of settings. A recipe fills in its three steps.

    Args:
        data: the images and the labels that training may see.
        settings: what to run.
        precision: stands where the settings say "auto".
        weights: if false, no weights are downloaded, and the jobs serve only a plan.
        known: the backbones that other builders of these settings have loaded. This one adds its own.
    """

    # A frugal recipe does not score a lone teacher, and keeps every pass's features for another head.
    frugal = False
    # If a recipe distils, a student that is no teacher has its own image size, and no labelled-only model.
    distils = False

    def __init__(
        self,
        data: Dataset,
        settings: Settings,
        precision: str,
        weights: bool = True,
        known: dict[str, encoders.BackboneRef] | None = None,
    ) -> None:
        check_names(settings)
        for name in settings.class_shares:
            choose("class", name, data.classes)
        if settings.class_shares.keys() == set(data.classes) and sum(settings.class_shares.values()) < 0.99:
            raise VPetError("the shares of all classes must add up to 1")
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
        known = {} if known is None else known
        self.distilling = self.distils and settings.has_outside_student
        self.backbones: dict[str, encoders.BackboneRef] = {}
        for name in names:
            own_size = name == first and (self.distilling or settings.student_size)
            size = settings.student_size if own_size else settings.image_size
            if (key := f"{name} as a student" if own_size else name) not in known:
                known[key] = encoders.refer(name, size, settings.normalization, weights)
            self.backbones[name] = known[key]
        self.student = self.check_family((first, peft or self._families(first)[0][1]))
        self.voters: list[Family] = [self.student] if settings.method == "st" else []
        if settings.method in ("v-pet", "pet"):
            voting = settings.backbones if settings.method == "v-pet" else [first]
            self.voters = [family for name in voting for family in self._families(name)]
        # The family whose labelled-only model the result is compared with.
        self.compared = self.voters[0] if self.distilling else self.student
        if self.distilling:
            student, teacher = (encoders.short_name(family[0]) for family in (self.student, self.compared))
            self.notes.append(
                f"{student} is distilled at {self.backbones[first].arch.image_size} px. "
                f"The models that it is compared with are those of {teacher}."
            )

    def teachers(self, family: Family) -> list[Train]:
        """The family's trials on the labelled images."""
        raise NotImplementedError

    def pseudo_labels(self, teachers: list[Train], rule: str) -> PseudoLabels:
        """The job that turns the selected teachers into targets for the pool, by an ensemble rule."""
        raise NotImplementedError

    def students(self, family: Family, targets: PseudoLabels, teacher: Train | None = None) -> list[Train]:
        """The family's trials on the pool. `teacher` is its labelled-only model, for a warm start."""
        raise NotImplementedError

    def undistilled(self, targets: PseudoLabels, teacher: Train) -> Train:
        """The model that the `teacher` gives with the same targets, for a recipe that distils."""
        raise NotImplementedError

    def reserves(self, student: Train) -> list[Train]:
        """Simpler models, one of which takes the student's place if every validator prefers it."""
        return []

    def baselines(self, family: Family, method: str, teacher: Train | None = None) -> list[Train]:
        """An SSL method's trials. `teacher` is the family's labelled-only model, for a warm start."""
        objective = "finessl-one-head" if (method, self.settings.finessl_heads) == ("finessl", 1) else method
        labeled, pool = self.pixels("labeled", family[0]), self.pixels("pool", family[0])
        trials = self._trials(family, self.settings.ssl, self._epoch("pool"), teacher, objective)
        jobs = (replace(self.train(family[0], t, labeled, self.labels), unlabeled=pool) for t in trials)
        return [job.starting_from(teacher) if teacher else job for job in jobs]

    def own_values(self, family: Family) -> tuple[tuple[float, ...], str]:
        """The family's learning rates and views, where a grid names none."""
        return (TUNERS[family[1]].lr,), TUNERS[family[1]].augment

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
        """The split's pixels. New labels would need them again, unless every teacher is a probe."""
        tuned = any(TUNERS[peft].kind != "probe" for _, peft in (*self.voters, self.student))
        return Pixels(self.images(split), self.backbones[backbone].arch.image_size, keep=tuned)

    def inputs(self, split: Split, family: Family) -> Pixels | Features:
        """What the family's models read: pixels, or for a probe their cached features."""
        pixels, backbone = self.pixels(split, family[0]), self.backbones[family[0]]
        if TUNERS[family[1]].kind != "probe":
            return pixels
        return Features(backbone, self.precision, pixels, self.engine, self._int8(split, family))

    def _int8(self, split: Split, family: Family) -> bool:
        """Whether a pass may be in integers. The model that users get is tested in floats, as they run it."""
        exact = split == "test" and family in (self.student, self.compared)
        return not exact and allows_int8(self.settings, self.precision, self.backbones[family[0]])

    def _unreadable(self, split: Split) -> list[int]:
        return [row for row, _ in self.skipped.get(split, ())]

    def readable_pool_rows(self, rows: np.ndarray) -> np.ndarray:
        """Where these images of the pool are in its jobs' arrays, which have no row for an unreadable one."""
        return rows - np.searchsorted(self._unreadable("pool"), rows)

    def outputs(self, model: Train, split: Split, features: bool = False) -> ModelOutputs:
        """The model's logits on a split, with its features if asked. The validators always need those."""
        if isinstance(model, FitHead) and model.start:
            return HeadOutputs(model, self.outputs(model.start[0], split, True))
        family = model.backbone.name, model.trial.peft
        if isinstance(inputs := self.inputs(split, family), Features):
            return HeadOutputs(model, inputs)
        return Outputs(
            model, inputs, features or self.frugal or split == "validation", self._int8(split, family)
        )

    def pool_outputs(self, teachers: list[Train], features: bool = False) -> tuple[ModelOutputs, ...]:
        """The teachers' outputs on the pool, sorted so that the order of their names retrains nothing."""
        return tuple(self.outputs(t, "pool", features) for t in sorted(teachers, key=lambda job: job.digest))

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

    def _trial(self, peft: str, grid: Grid, count: int, objective: str) -> Trial:
        """A trial of the grid's schedule over epochs of `count` images, still without its searched values."""
        kind, epoch_steps = TUNERS[peft].kind, math.ceil(count / grid.batch)
        epochs = grid.full_epochs if kind == "full" else grid.epochs
        free = (kind, objective) == ("probe", "supervised")  # it costs next to nothing, so no budget cuts it
        allowed = 0 if free else math.ceil(grid.budget * math.sqrt(count) / grid.batch)
        trial = Trial(
            peft,
            lr=0.0,
            seed=self.settings.seed,
            objective=objective,
            batch=grid.batch,
            epochs=epochs,
            epoch_steps=epoch_steps,
            weight_decay=grid.weight_decay,
            warmup=grid.warmup,
            flip=self.data.flip,
            max_steps=allowed if 0 < allowed < epochs * epoch_steps else None,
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
        tuner, (rates, augment) = TUNERS[family[1]], self.own_values(family)
        probe, base = tuner.kind == "probe", self._trial(family[1], grid, count, objective)
        points = itertools.product(
            (start.trial.rank,) if start else grid.rank if tuner.rank and grid.rank else (tuner.rank,),
            grid.drop_path if self.backbones[family[0]].arch.fused and not probe else (0.0,),
            ("none",) if probe else grid.augment or (augment,),
            {"peft": grid.lr, "full": grid.full_lr, "probe": grid.probe_lr}[tuner.kind] or rates,
        )
        return [replace(base, rank=r, drop_path=p, augment=a, lr=lr) for r, p, a, lr in dict.fromkeys(points)]

"""The default recipe, `fast`, and `small`, which is the same with smaller backbones and images."""

import math
from dataclasses import replace

import numpy as np

from vpet_fast.config import Settings, Trial, set_fields
from vpet_fast.config.settings import LIMITS
from vpet_fast.jobs import FitHead, Job, Labels, PseudoLabels, RefinedLabels, Train
from vpet_fast.labeling.heads import Shares
from vpet_fast.labeling.refinement import Refinement
from vpet_fast.recipes.builder import Family, JobBuilder
from vpet_fast.recipes.paper import PAPER
from vpet_fast.tuners import TUNERS

# Each grid has one point, and ends once it has seen budget x sqrt(n) of its n images.
_SHORT = replace(PAPER.students, batch=16, lr=(), full_lr=(), probe_lr=(), warmup=0.1, budget=64.0)
FAST = replace(
    PAPER,
    preset="fast",
    peft=("lora",),
    ensemble="mean-logits",
    teachers=replace(_SHORT, epochs=50, full_epochs=60, augment=(), budget=160.0),
    students=replace(_SHORT, budget=32.0),
    ssl=_SHORT,
    head_start=True,
    smoothing=True,
    max_validation=500,
    warm_start=True,
    int8=True,
)
SMALL = replace(FAST, preset="small", backbones=("dinov2-s", "in21k-s"), image_size=112)

# The learning rates and the views of each PEFT method, where a grid names none.
OWN_VALUES = {
    "lora": ((1e-3,), "mild"),
    "fact-tt": ((1e-3,), "mild"),
    "adaptformer": ((1e-2,), "mild"),  # its output scale of 0.1 slows it tenfold
    "convpass": ((2e-4,), "mild"),  # at 1e-3, its output scale of 10 makes it collapse on distorted views
    "bitfit": ((3e-3,), "mild"),
    "full": ((1e-5,), "weak"),
}
CONVNET_VALUES = ((2e-4,), "weak")  # of full fine-tuning without attention, which hardly learns at 1e-5
REFINEMENT = Refinement(
    components=64,
    neighbours=8,
    top=10,
    sharpen=3.0,
    label_weight=3.0,
    teacher_weight=1.25,
    nearness_weight=3.0,
    reach_alpha=0.95,
    reach_steps=30,
    reach_floor=0.01,
    count_weight=2.5,
    count_slope=0.5,
    alpha=0.8,
    steps=5,
    careful_rounds=3,
    ridge=0.5,
    anchor=1.5,
    bold_rounds=8,
    bold_scale=20.0,
    settling_rounds=6,
    least_cohesion=0.7,
    least_kept=0.85,
    tolerance=0.01,
)
STUDENT_LR = (1e-4,)  # of a PEFT student, if it is fine-tuned
DISTILLING_BUDGET = 6.0  # times the students' budget, for one that has no teacher to start from
DISTILLING_LR = (5e-5,)  # of full fine-tuning with attention
PROBE_RIDGE = 1.0  # of a logistic regression on the labelled images
HEAD_RIDGE = (0.05, 4.0)  # of a head on the pool: its features' width over its size, within these limits
SSL_MEMORY = 0.05  # the share of its steps over which an SSL method builds up its statistics


def is_needed(settings: Settings) -> bool:
    """True if the settings ask for anything that the paper's recipe lacks."""
    grids = settings.teachers, settings.students, settings.ssl
    complete = all(grid.lr and grid.full_lr and grid.probe_lr and grid.augment for grid in grids)
    return settings.smoothing or settings.head_start or not complete


class FastRecipe(JobBuilder):
    """One short teacher a backbone, labels refined over the pool, and a new head on one teacher."""

    frugal = True
    distils = True

    def teachers(self, family: Family) -> list[Train]:
        """Step 1: train on the labelled images. The linear probe is a logistic regression."""
        features = self.inputs("labeled", (family[0], "linear"))
        probe = self._head(family[0], features, self.labels, PROBE_RIDGE)
        if family[1] == "linear" and not self.settings.teachers.probe_lr:
            return [probe]
        jobs = self.grid(family, self.settings.teachers, "labeled", self.labels)
        if not self._starts_from_head(family) or TUNERS[family[1]].kind == "probe":
            return jobs
        # Mild views are there to change the features, and do so far less under a head that already fits.
        return [job if job.trial.augment == "mild" else job.starting_from(probe) for job in jobs]

    def pseudo_labels(self, teachers: list[Train], rule: str) -> PseudoLabels:
        """Step 2: ensemble the teachers, and refine their labels with the graph of their features."""
        outputs = self.pool_outputs(teachers, features=self.settings.smoothing)
        plain = PseudoLabels(rule, outputs)
        if not self.settings.smoothing:
            return plain
        rows = Labels(self.readable_pool_rows(self.data.labeled_rows))
        return RefinedLabels(rule, outputs, plain, rows, self.labels, self._shares(), REFINEMENT)

    def students(self, family: Family, targets: PseudoLabels, teacher: Train | None = None) -> list[Train]:
        """Step 3: fit a new head to the targets on the teacher's features.

        Fine-tuning from there gains only half a point, so it is left to students that have no teacher to
        start from or no PEFT method, and to users who change the grid.
        """
        grid, kind = self.settings.students, TUNERS[family[1]].kind
        if self.distilling and kind != "probe":
            jobs = self._distilled(family, targets)
        else:
            jobs = self.grid(family, replace(grid, lr=grid.lr or STUDENT_LR), "pool", targets, teacher)
        if not self._starts_from_head(family):
            return jobs
        head = self._pool_head(family[0], targets, teacher)
        if kind == "probe" or (kind == "peft" and teacher and grid == FAST.students):
            return [head]
        return [replace(job, start=(head,)) for job in jobs]

    def undistilled(self, targets: PseudoLabels, teacher: Train) -> Train:
        return self._pool_head(self.compared[0], targets, teacher)

    def reserves(self, student: Train) -> list[Train]:
        """The models under the student: the head if it was fine-tuned from one, and the teacher."""
        head = student if isinstance(student, FitHead) or not student.start else student.start[0]
        under = [head, *head.start] if isinstance(head, FitHead) and head.start else [head] * self.distilling
        return [model for model in under if model is not student]

    def baselines(self, family: Family, method: str, teacher: Train | None = None) -> list[Train]:
        """An SSL method's trials, with its statistics scaled to their short schedule."""
        jobs = super().baselines(family, method, teacher)
        return [
            replace(j, trial=replace(j.trial, memory=math.ceil(SSL_MEMORY * j.trial.steps))) for j in jobs
        ]

    def own_values(self, family: Family) -> tuple[tuple[float, ...], str]:
        backbone, peft = family
        if TUNERS[peft].kind == "probe":
            return PAPER.teachers.probe_lr, "none"
        if peft == "full" and not self.backbones[backbone].arch.lora_layers:
            return CONVNET_VALUES
        return OWN_VALUES.get(peft) or super().own_values(family)

    def _distilled(self, family: Family, targets: PseudoLabels) -> list[Train]:
        """A longer schedule, of one epoch at least. Its rate ends at 0, or the last batches would sway it."""
        grid = self.settings.students
        longer = max(DISTILLING_BUDGET, math.sqrt(self.size("pool")) / FAST.students.budget)
        attends = self.backbones[family[0]].arch.lora_layers
        grid = replace(
            grid,
            budget=min(longer * grid.budget, LIMITS["budget"][1]),
            full_lr=grid.full_lr or (DISTILLING_LR if attends else ()),
        )
        return [
            replace(job, trial=replace(job.trial, anneal=True))
            for job in self.grid(family, grid, "pool", targets)
        ]

    def _pool_head(self, backbone: str, targets: PseudoLabels, teacher: Train | None) -> FitHead:
        """A head fitted to the targets, on the `teacher` if that has changed the backbone's features."""
        tuned = teacher if teacher and TUNERS[teacher.trial.peft].kind != "probe" else None
        features = self.outputs(tuned, "pool", True) if tuned else self.inputs("pool", (backbone, "linear"))
        ridge = float(np.clip(self.backbones[backbone].arch.width / self.size("pool"), *HEAD_RIDGE))
        return self._head(backbone, features, targets, ridge, tuned, self._shares())

    def _starts_from_head(self, family: Family) -> bool:
        return self.settings.head_start and not TUNERS[family[1]].overrides("init_head")

    def _shares(self) -> Shares:
        return tuple(
            sorted(
                (self.data.classes.index(name), share) for name, share in self.settings.class_shares.items()
            )
        )

    def _head(
        self,
        backbone: str,
        features: Job,
        targets: Labels | Job,
        ridge: float,
        model: Train | None = None,
        shares: Shares = (),
    ) -> FitHead:
        """The job that puts a head on `model`, or on the frozen backbone, from its cached features."""
        peft, rank = (model.trial.peft, model.trial.rank) if model else ("linear", None)
        trial = Trial(peft, 0.0, rank, augment="none", seed=self.settings.seed, epochs=0, flip=False)
        job = self.train(backbone, trial, features, targets).starting_from(*[model] if model else [])
        return FitHead(**set_fields(job), ridge=ridge, shares=shares)

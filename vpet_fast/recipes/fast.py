"""The default recipe, `fast`, and `small`, which is the same with smaller backbones and images."""

from dataclasses import replace

import numpy as np

from vpet_fast.config import Settings
from vpet_fast.jobs import Job, Labels, PseudoLabels, SmoothedLabels, Train
from vpet_fast.labeling.propagation import Propagation
from vpet_fast.recipes.builder import Family, JobBuilder, Split
from vpet_fast.recipes.paper import PAPER
from vpet_fast.tuners import TUNERS

# Each grid has one point, and ends once it has seen budget x sqrt(n) of its n images.
_SHORT = replace(PAPER.students, batch=16, lr=(), full_lr=(), warmup=0.1, budget=64.0)
FAST = replace(
    PAPER,
    preset="fast",
    peft=("lora",),
    ensemble="mean-probs",
    teachers=replace(_SHORT, epochs=50, full_epochs=60, augment=(), budget=160.0),
    students=replace(_SHORT, lr=(1e-4,), budget=32.0),
    ssl=_SHORT,
    head_start=True,
    smoothing=True,
    max_validation=500,
    warm_start=True,
)
SMALL = replace(FAST, preset="small", backbones=("dinov2-s", "in21k-s"), image_size=112)

# The learning rate and the views of each PEFT method, where a grid names none.
OWN_VALUES = {
    "lora": (1e-3, "mild"),
    "fact-tt": (1e-3, "mild"),
    "adaptformer": (1e-2, "mild"),  # its output scale of 0.1 slows it tenfold
    "convpass": (2e-4, "mild"),  # at 1e-3, its output scale of 10 makes it collapse on distorted views
    "bitfit": (3e-3, "mild"),
    "full": (1e-5, "weak"),
}
CONVNET_VALUES = (2e-4, "weak")  # of full fine-tuning without attention, which hardly learns at 1e-5
PROPAGATION = Propagation(neighbours=10, alpha=0.8, iterations=30, sharpen=3, top=10)


def is_needed(settings: Settings) -> bool:
    """True if the settings ask for anything that the paper's recipe lacks."""
    grids = settings.teachers, settings.students, settings.ssl
    return (
        settings.smoothing
        or settings.head_start
        or not all(grid.lr and grid.full_lr and grid.augment for grid in grids)
    )


class FastRecipe(JobBuilder):
    """One short teacher a backbone, labels spread over the pool, and a student that continues a teacher."""

    def own_values(self, family: Family) -> tuple[float, str]:
        backbone, peft = family
        if peft == "full" and not self.backbones[backbone].arch.lora_layers:
            return CONVNET_VALUES
        return OWN_VALUES.get(peft) or super().own_values(family)

    def teachers(self, family: Family) -> list[Train]:
        """Step 1: train on the labelled images."""
        head = self._head(family, self.inputs("labeled", (family[0], "linear")), self.labels, "labeled")
        jobs = self.grid(family, self.settings.teachers, "labeled", self.labels)
        # Mild views are there to change the features, and do so far less under a head that already fits.
        return [job if job.trial.augment == "mild" else job.starting_from(*head) for job in jobs]

    def pseudo_labels(self, teachers: list[Train], rule: str) -> PseudoLabels:
        """Step 2: ensemble the teachers, and spread their labels over the graph of their features."""
        outputs = self.pool_outputs(teachers, features=self.settings.smoothing)
        plain = PseudoLabels(rule, outputs)
        if not self.settings.smoothing:
            return plain
        rows = self.data.labeled_rows
        rows = rows - np.searchsorted([row for row, _ in self.skipped.get("pool", ())], rows)
        return SmoothedLabels(
            rule, outputs, plain, Labels(rows), self.labels, self.settings.balance, PROPAGATION
        )

    def students(self, family: Family, targets: PseudoLabels, teacher: Train | None = None) -> list[Train]:
        """Step 3: fit a head to the targets on the teacher's features, and fine-tune from both."""
        features = (
            self.outputs(teacher, "pool", True) if teacher else self.inputs("pool", (family[0], "linear"))
        )
        head = self._head(family, features, targets, "pool")
        return [
            job.starting_from(*head)
            for job in self.grid(family, self.settings.students, "pool", targets, teacher)
        ]

    def _head(self, family: Family, features: Job, targets: Labels | Job, split: Split) -> tuple[Train, ...]:
        """The job that fits a linear head to cached features, if the family's models can start from one."""
        tuner, head = TUNERS[family[1]], self.settings.head
        if not self.settings.head_start or tuner.kind == "probe" or tuner.overrides("init_head"):
            return ()
        trial = replace(self.trial("linear", head, self.size(split)), lr=head.lr, augment="none")
        return (self.train(family[0], trial, features, targets),)

"""The paper's recipe: `paper` follows its text, and `released` the configurations of its authors' code."""

from dataclasses import replace

from vpet_fast.config import Grid, Settings
from vpet_fast.jobs import PseudoLabels, Train
from vpet_fast.recipes.builder import Family, JobBuilder

_STUDENTS = Grid(
    epochs=30,
    full_epochs=35,
    batch=32,
    budget=0.0,
    weight_decay=5e-4,
    warmup=0.025,
    lr=(1e-3, 1e-4, 1e-5),
    full_lr=(1e-4, 1e-5, 1e-6),
    probe_lr=(1e-2, 1e-3, 1e-4),
    rank=(),
    drop_path=(0.0,),
    augment=("weak",),
)
PAPER = Settings(
    preset="paper",
    backbones=("dinov2", "clip"),
    peft=("adaptformer", "lora"),
    ensemble="mean-labels",
    image_size=224,
    teachers=replace(
        _STUDENTS, epochs=50, full_epochs=60, rank=(4, 16), drop_path=(0.0, 0.2), augment=("weak", "strong")
    ),
    students=_STUDENTS,
    ssl=_STUDENTS,
)
RELEASED = replace(
    PAPER,
    preset="released",
    ensemble="vote-softmax",
    teachers=replace(PAPER.teachers, batch=16),
    students=replace(_STUDENTS, lr=(1e-4,), augment=("weak+strong",)),
    rank_power=2,
    epoch_counts_validation=True,
    finessl_heads=1,
    normalization="imagenet",
)


class PaperRecipe(JobBuilder):
    """V-PET as published. After steps 1 and 3 the validators select each grid's best trial."""

    def teachers(self, family: Family) -> list[Train]:
        """Step 1: train a grid on the labelled images."""
        return self.grid(family, self.settings.teachers, "labeled", self.labels)

    def pseudo_labels(self, teachers: list[Train], rule: str) -> PseudoLabels:
        """Step 2: let the selected teachers vote on every pool image."""
        return PseudoLabels(rule, self.pool_outputs(teachers))

    def students(self, family: Family, targets: PseudoLabels, teacher: Train | None = None) -> list[Train]:
        """Step 3: train a grid on the whole pool, from the pretrained weights unless there is a `teacher`."""
        return self.grid(family, self.settings.students, "pool", targets, teacher)

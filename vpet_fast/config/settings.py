"""What to run, as frozen and checked values. The recipes give them their presets."""

import difflib
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from vpet_fast.errors import VPetError

AUGMENTATIONS = ("none", "weak", "mild", "strong", "weak+strong")
PRECISIONS = ("auto", "bf16", "fp16", "fp32", "fp32-int8")
ENGINES = ("auto", "plain")
MAX_TRIALS = 10_000  # in one grid
MAX_STEPS = 10_000_000  # of one trial
# The least and the most that each number may be. The upper limits lie well above real use.
LIMITS = {
    "epochs": (1, 100_000),
    "full_epochs": (1, 100_000),
    "batch": (1, 8192),
    "budget": (0, 1_000_000),
    "rank": (1, 256),
    "weight_decay": (0, 1000),
    "image_size": (16, 1024),
    "student_size": (16, 1024),
    "seed": (0, 2**31 - 1),
    "max_validation": (1, 1_000_000_000),
    "rank_power": (1, 16),
    "finessl_heads": (1, 2),
}


def choose(what: str, name: str, options: Collection[str]) -> str:
    """Returns `name` if it is one of `options`, and otherwise raises an error that suggests the nearest."""
    if name in options:
        return name
    close = difflib.get_close_matches(name, options, 1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(options)}"
    raise VPetError(f"unknown {what} {name!r}: {hint}")


def require(condition: bool, message: str) -> None:
    """Raises `message` for the user unless `condition` holds."""
    if not condition:
        raise VPetError(message)


def _check_numbers(table: object) -> None:
    for name, value in vars(table).items():
        values = value if isinstance(value, tuple) else () if value is None else (value,)
        if name in LIMITS:
            least, most = LIMITS[name]
            require(all(least <= x <= most for x in values), f"{name} must be from {least:,} to {most:,}")
        elif name in ("warmup", "drop_path"):
            require(all(0 <= x < 1 for x in values), f"{name} must be from 0 to under 1")
        elif name.endswith("lr"):
            require(all(0 < x < math.inf for x in values), "a learning rate must be positive")


@dataclass(frozen=True)
class Trial:
    """One training run. Trials that differ only in the fields up to `seed` can share a stack."""

    peft: str
    lr: float
    rank: int | None = None
    drop_path: float = 0.0
    augment: str = "weak"
    seed: int = 0
    objective: str = "supervised"
    batch: int = 32
    epochs: int = 1
    epoch_steps: int = 1
    weight_decay: float = 5e-4
    warmup: float = 0.025
    flip: bool = True
    max_steps: int | None = None
    memory: int | None = None  # the steps in which an SSL method builds up its statistics, if not its own
    anneal: bool | None = None  # whether the learning rate falls all the way to 0

    @property
    def steps(self) -> int:
        return self.max_steps or self.epochs * self.epoch_steps


@dataclass(frozen=True, kw_only=True)
class Grid:
    """A schedule and the values to search. The trials are the product of the tuples.

    An empty tuple stands for the PEFT method's own value. Full fine-tuning takes `full_epochs` and
    `full_lr` instead of `epochs` and `lr`, and the probes take `probe_lr`.
    """

    epochs: int
    full_epochs: int
    batch: int
    budget: float  # unless it is 0, a trial on n images ends once it has seen budget x sqrt(n)
    weight_decay: float
    warmup: float  # the share of the steps in which the learning rate rises
    lr: tuple[float, ...]
    full_lr: tuple[float, ...]
    probe_lr: tuple[float, ...]
    rank: tuple[int, ...]
    drop_path: tuple[float, ...]
    augment: tuple[str, ...]

    def __post_init__(self) -> None:
        require(len(self.drop_path) > 0, "drop_path needs at least one value")
        _check_numbers(self)
        for name in self.augment:
            choose("augmentation", name, AUGMENTATIONS)
        rates = max(self.lr, self.full_lr, self.probe_lr, key=len)
        trials = math.prod(len(values) or 1 for values in (rates, self.rank, self.drop_path, self.augment))
        require(trials <= MAX_TRIALS, f"a grid may have {MAX_TRIALS:,} trials, not {trials:,}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that determines a sweep on a given data set."""

    preset: str
    method: str = "v-pet"
    backbones: tuple[str, ...]
    peft: tuple[str, ...]
    student: str | None = None  # BACKBONE:PEFT; by default the first of each list
    ensemble: str
    image_size: int
    student_size: int | None = None  # a distilled student's image size; by default that of its pretraining
    seed: int = 0
    teachers: Grid
    students: Grid
    ssl: Grid
    head_start: bool = False  # a model's head is first fitted to cached features
    smoothing: bool = False  # pseudo-labels are refined with the pool's neighbour graph
    class_shares: dict[str, float] = field(default_factory=dict)  # of the pool, for any of the classes
    max_validation: int | None = None  # images, though never fewer than 5 a class
    rank_power: int = 1  # selection minimises the mean of rank ** rank_power
    epoch_counts_validation: bool = False  # an epoch is pool + validation - labelled images
    finessl_heads: int = 2
    warm_start: bool = False  # the student, or an SSL baseline, starts from the labelled-only model
    int8: bool = False  # a CPU may run passes in integers, except the final model's over the test images
    normalization: str = "backbone"
    precision: str = "auto"
    engine: str = "auto"

    def __post_init__(self) -> None:
        for name in ("backbones", "peft"):
            names = getattr(self, name)
            require(0 < len(names) == len(set(names)), f"{name} needs one or more names, each once")
        require(self.student is None or ":" in self.student, "give the student as BACKBONE:PEFT")
        require(
            self.student_size is None or self.has_outside_student,
            "student_size needs v-pet and a student whose backbone is no teacher's: use image_size",
        )
        _check_numbers(self)
        shares = self.class_shares.values()
        require(all(0 < share < 1 for share in shares), "a class's share must be above 0 and under 1")
        require(sum(shares) <= 1.01, f"the class shares add up to {sum(shares):g}, which is over 1")
        used = self.smoothing and self.method in ("v-pet", "pet", "st")
        require(
            used or not shares, "class shares need the preset fast, small or instant, and v-pet, pet or st"
        )
        choose("normalization", self.normalization, ("backbone", "imagenet"))
        choose("precision", self.precision, PRECISIONS)
        choose("engine", self.engine, ENGINES)

    @property
    def has_outside_student(self) -> bool:
        """True if teachers label the pool for a student with another backbone than any of theirs."""
        backbone = self.student.rpartition(":")[0] if self.student else self.backbones[0]
        return self.method == "v-pet" and backbone not in self.backbones

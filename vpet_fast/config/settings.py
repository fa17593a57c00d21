"""What to run: frozen settings, the presets that name them, and the digest that keys the cache."""

import dataclasses
import difflib
import hashlib
import json
import math
import tomllib
import types
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from vpet_fast.errors import VPetError

Spec = TypeVar("Spec", "Settings", "Grid")

AUGMENTATIONS = ("none", "weak", "mild", "strong", "weak+strong")
PRECISIONS = ("auto", "bf16", "fp16", "fp32", "fp32-int8")
MAX_IMAGE_SIZE = 1024


def set_fields(instance: Any) -> dict[str, Any]:
    """A dataclass's fields that are not None. A new optional field therefore changes no existing key."""
    values = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return {name: value for name, value in values.items() if value is not None}


def digest(*parts: Any) -> str:
    """A key for JSON values, dataclasses of them, and objects that have a `digest` of their own."""

    def plain(value: Any) -> Any:
        return value.digest if hasattr(value, "digest") else set_fields(value)

    return hashlib.sha256(json.dumps(parts, default=plain, sort_keys=True).encode()).hexdigest()[:32]


def choose(what: str, name: str, options: Collection[str]) -> str:
    """`name`, if it is one of `options`."""
    if name in options:
        return name
    close = difflib.get_close_matches(name, options, 1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(options)}"
    raise VPetError(f"unknown {what} {name!r}: {hint}")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise VPetError(message)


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

    @property
    def steps(self) -> int:
        return self.max_steps or self.epochs * self.epoch_steps


@dataclass(frozen=True)
class Grid:
    """A schedule and the values to search; the trials are the product of the tuples."""

    epochs: int
    full_epochs: int  # the full_ values serve full fine-tuning, and probe_lr the probes
    batch: int = 32
    # An empty lr, rank or augment stands for the PEFT method's own.
    lr: tuple[float, ...] = (1e-3, 1e-4, 1e-5)
    full_lr: tuple[float, ...] = (1e-4, 1e-5, 1e-6)
    probe_lr: tuple[float, ...] = (1e-2, 1e-3, 1e-4)
    rank: tuple[int, ...] = ()
    drop_path: tuple[float, ...] = (0.0,)
    augment: tuple[str, ...] = ("weak",)
    weight_decay: float = 5e-4
    warmup: float = 0.025
    budget: float = 0.0  # if set, a trial on n images ends early, once it has seen budget x sqrt(n)

    def __post_init__(self) -> None:
        for name in ("full_lr", "probe_lr", "drop_path"):
            _require(len(getattr(self, name)) > 0, f"{name} needs at least one value")
        for name in ("epochs", "full_epochs", "batch"):
            _require(getattr(self, name) >= 1, f"{name} must be 1 or more")
        rates = (*self.lr, *self.full_lr, *self.probe_lr)
        _require(all(0 < lr < math.inf for lr in rates), "a learning rate must be positive")
        _require(all(1 <= rank <= 256 for rank in self.rank), "rank must be from 1 to 256")
        _require(all(0 <= p < 1 for p in self.drop_path), "drop_path must be from 0 to under 1")
        _require(0 <= self.warmup < 1, "warmup must be from 0 to under 1")
        _require(0 <= self.weight_decay < math.inf, "weight_decay must be 0 or more")
        _require(0 <= self.budget < math.inf, "budget must be 0 or more")
        for name in self.augment:
            choose("augmentation", name, AUGMENTATIONS)


@dataclass(frozen=True)
class Settings:
    """All that determines a sweep on a given data set. The defaults are the paper's."""

    preset: str = "paper"
    method: str = "v-pet"
    backbones: tuple[str, ...] = ("dinov2", "clip")
    peft: tuple[str, ...] = ("adaptformer", "lora")
    student: str | None = None  # BACKBONE:PEFT; none: the first of each list
    ensemble: str = "mean-labels"
    image_size: int = 224
    seed: int = 0
    teachers: Grid = Grid(50, 60, rank=(4, 16), drop_path=(0.0, 0.2), augment=("weak", "strong"))
    students: Grid = Grid(30, 35)
    ssl: Grid = Grid(30, 35)
    heads: Grid = Grid(20, 20, probe_lr=(1e-3,), budget=600.0)  # for head_start
    head_start: bool = False  # a model's head is first fitted on cached features
    smoothing: bool = False  # pseudo-labels spread over the pool's neighbour graph
    balance: float = 0.75  # how far smoothing evens out the classes, from 0 to 1
    max_validation: int | None = None  # images, though never fewer than 5 a class
    rank_power: int = 1  # selection minimises the mean of rank ** rank_power
    epoch_counts_validation: bool = False  # an epoch is pool + validation - labelled images
    finessl_heads: int = 2
    warm_start: bool = False  # the student, or an SSL baseline, starts from the labelled-only model
    normalization: str = "backbone"
    precision: str = "auto"

    def __post_init__(self) -> None:
        for name in ("backbones", "peft"):
            names = getattr(self, name)
            _require(0 < len(names) == len(set(names)), f"{name} needs one or more names, each once")
        _require(self.student is None or ":" in self.student, "give the student as BACKBONE:PEFT")
        _require(16 <= self.image_size <= MAX_IMAGE_SIZE, f"image_size must be from 16 to {MAX_IMAGE_SIZE}")
        _require(0 <= self.seed < 2**31, "seed must be from 0 to 2**31 - 1")
        _require(self.max_validation is None or self.max_validation >= 1, "max_validation must be 1 or more")
        _require(0 <= self.balance <= 1, "balance must be from 0 to 1")
        _require(self.rank_power >= 1, "rank_power must be 1 or more")
        _require(self.finessl_heads in (1, 2), "finessl_heads must be 1 or 2")
        choose("normalization", self.normalization, ("backbone", "imagenet"))
        choose("precision", self.precision, PRECISIONS)

    @property
    def student_family(self) -> tuple[str, str]:
        """The student's backbone and PEFT method."""
        if self.student is None:
            return self.backbones[0], self.peft[0]
        backbone, _, peft = self.student.rpartition(":")
        return backbone, peft


_PAPER = Settings()
_SHORT = Grid(30, 35, batch=16, lr=(), full_lr=(1e-5,), warmup=0.1, budget=64.0)
_FAST = replace(
    _PAPER,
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
PRESETS = {
    "fast": _FAST,
    "small": replace(_FAST, preset="small", backbones=("dinov2-s", "in21k-s"), image_size=112),
    "paper": _PAPER,
    "released": replace(
        _PAPER,
        preset="released",
        ensemble="vote-softmax",
        teachers=replace(_PAPER.teachers, batch=16),
        students=replace(_PAPER.students, lr=(1e-4,), augment=("weak+strong",)),
        rank_power=2,
        epoch_counts_validation=True,
        finessl_heads=1,
        normalization="imagenet",
    ),
}
DEFAULT_PRESET = "fast"


def _convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as the annotated type `kind`. A list may be one value, or text with commas."""
    if isinstance(kind, types.UnionType):
        return None if value is None else _convert(name, value, typing.get_args(kind)[0])
    if typing.get_origin(kind) is tuple:
        items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple) else [items]
        return tuple(_convert(name, item, typing.get_args(kind)[0]) for item in items)
    _require(
        type(value) is kind or (kind is float and type(value) is int),
        f"{name} must be of type {kind.__name__}, not {value!r}",
    )
    return kind(value)


def override(spec: Spec, values: Mapping[str, Any]) -> Spec:
    """`spec` with some fields changed; a grid's changes come as a mapping of their own."""
    kinds = typing.get_type_hints(type(spec))
    changes = {}
    for key, value in values.items():
        name = choose("setting", key.replace("-", "_"), kinds)
        if kinds[name] is Grid:
            _require(isinstance(value, Mapping), f"{name} must be a table of settings")
            changes[name] = override(getattr(spec, name), value)
        else:
            changes[name] = _convert(name, value, kinds[name])
    return replace(spec, **changes)


def resolve(config: str | Path | None = None, default: str = DEFAULT_PRESET, **options: Any) -> Settings:
    """The preset, changed by the TOML file, changed by the options that are not None."""
    options = {name: value for name, value in options.items() if value is not None}
    named = options.pop("preset", None)
    settings = PRESETS[choose("preset", named or default, PRESETS)]
    if config is not None:
        try:
            values = tomllib.loads(Path(config).read_text("utf-8-sig"))
            preset = choose("preset", str(values.pop("preset", default)), PRESETS)
            settings = override(PRESETS[named or preset], values)
        except (OSError, ValueError, VPetError) as error:
            raise VPetError(f"{config}: {getattr(error, 'strerror', None) or error}") from error
    return override(settings, options)

"""Which part of the paper's grid of experiments was asked for."""

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from vpet_fast.config import Settings, choose
from vpet_fast.data import BENCHMARK
from vpet_fast.errors import VPetError
from vpet_fast.labeling.ensemble import RULES
from vpet_fast.recipes import PRESETS
from vpet_fast.recipes.builder import check_names, methods
from vpet_fast.tuners import TUNERS

Choice = (
    str | int | Path | Sequence[str | int | Path] | None
)  # one value, text with commas, or a list of both

SSL = ("fixmatch", "flexmatch", "softmatch", "finessl")
BASELINES = ("labeled-only", *SSL)
METHODS = (*BASELINES, "st", "pet", "v-pet")
AXES = (
    "dataset",
    "shots",
    "method",
    "backbones",
    "peft",
    "seeds",
    "teacher_backbones",
    "teacher_peft",
    "rules",
)
BOTH, FEWER, MORE = slice(2), slice(1), slice(1, 2)  # of the paper's two shot counts for a data set


class DatasetSetting(NamedTuple):
    """A column of Table 3."""

    dataset: str
    shots: int | None


class Row(NamedTuple):
    """A student and a method. Table 10's variants, "one-rank" and "warm-start", search only the SSL rank."""

    backbone: str
    peft: str
    method: str = "labeled-only"
    variant: str = ""


def names(what: str, choice: Choice, options: Iterable[str] | None = None) -> tuple[str, ...]:
    """The values of a choice, each once. The name of an existing file or folder is never split."""
    values: list[str] = []
    for item in map(str, [choice] if isinstance(choice, str | int | Path) else choice or ()):
        values += [item] if _exists(item) else map(str.strip, item.split(","))
    if "" in values:
        raise VPetError(f"an empty {what} is among {values}")
    return tuple(dict.fromkeys(v if options is None else choose(what, v, [*options]) for v in values))


def short(paths: Iterable[str]) -> dict[str, str]:
    """Labels for names that may be paths: their last parts, as few as tell them apart."""
    parts = {name: re.findall(r"[^/\\]+", name) for name in paths}
    for count in range(1, max(map(len, parts.values()), default=0) + 1):
        labels = {name: "/".join(own[-count:]) for name, own in parts.items()}
        if len(set(labels.values())) == len(labels):
            return labels
    return {name: name for name in parts}


def _numbers(what: str, choice: Choice) -> tuple[int, ...]:
    values = names(what, choice)
    if bad := [value for value in values if not re.fullmatch(r"[0-9]{1,10}", value)]:
        raise VPetError(f"a {what} must be a whole number, not {bad[0]!r}")
    return tuple(dict.fromkeys(map(int, values)))


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (pathlib raises on an unknown ~user)


def _teachers(rows: tuple[str, ...], usual: tuple[str, ...]) -> tuple[str, ...]:
    """Fewer rows leave the teachers alone, so that a cell is the same in any subset of its table."""
    return usual if set(rows) <= set(usual) else rows


class Scope:
    """The chosen data sets, rows and seeds. Each table has its own default for an axis that is empty."""

    def __init__(
        self,
        base: Settings,
        max_pool: int | None,
        dataset: Choice = None,
        shots: Choice = None,
        method: Choice = None,
        backbones: Choice = None,
        peft: Choice = None,
        seeds: Choice = None,
        teacher_backbones: Choice = None,
        teacher_peft: Choice = None,
        rules: Choice = None,
    ) -> None:
        self.base = base
        self.datasets, self.shots = names("data set", dataset), _numbers("shot count", shots)
        self.methods, self.backbones = names("method", method, methods()), names("backbone", backbones)
        self.peft = names("PEFT method", peft, TUNERS)
        self.rules = names("ensemble rule", rules, RULES) or tuple(RULES)
        self.seeds = _numbers("seed", seeds) or (base.seed,)
        self.teacher_backbones = names("backbone", teacher_backbones) or _teachers(
            self.backbones, base.backbones
        )
        adapters = tuple(name for name in self.peft if TUNERS[name].kind == "peft")
        self.teacher_peft = names("PEFT method", teacher_peft, TUNERS) or _teachers(adapters, base.peft)
        check_names(base)
        if base.student is not None:
            raise VPetError("every row has its own student: choose them with --backbones and --peft")
        if unknown := not self.datasets and set(self.shots).difference(
            *(b.shots for b in BENCHMARK.values())
        ):
            raise VPetError(f"no setting of the paper has {min(unknown)} shots: name a --dataset to use them")
        # What departs from the preset, apart from the axes above and the arithmetic.
        axes = ("method", "backbones", "peft", "seed", "precision", "engine")
        self.changes = [
            field.name
            for field in dataclasses.fields(base)
            if field.name not in axes
            and getattr(base, field.name) != getattr(PRESETS[base.preset], field.name)
        ] + ["max_pool"] * (max_pool is not None)

    def settings(self, datasets: Iterable[str] = BENCHMARK, shots: slice = BOTH) -> list[DatasetSetting]:
        """The chosen columns; the arguments stand for what was not chosen."""
        found = []
        for name in self.datasets or datasets:
            counts: Sequence[int | None]
            if not _exists(name) and (own := re.fullmatch(r"(.+):([0-9]{1,10})", name)):
                name, counts = own[1], [int(own[2])]
            elif self.shots:
                counts = [n for n in self.shots if self.datasets or n in BENCHMARK[name].shots]
            else:
                counts = BENCHMARK[name].shots[shots] if name in BENCHMARK else [None]
            found += [DatasetSetting(name, count) for count in counts]
        return list(dict.fromkeys(found))

    def rows(self, methods: Sequence[str], peft: Sequence[str] = ()) -> list[Row]:
        """The chosen rows, by default in the paper's order; `peft` comes before the preset's methods."""
        return [
            Row(backbone, name, method)
            for backbone in self.backbones or sorted(self.base.backbones)
            for name in self.peft or dict.fromkeys([*peft, *sorted(self.base.peft, reverse=True)])
            for method in self.methods or methods
        ]

"""How the selected teachers' confidence in the pool differs: the left of Figure 1, and Figure 4."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from vpet_fast.jobs import ModelOutputs
from vpet_fast.launch.scheduler import ResultLookup, Stage, Stages
from vpet_fast.paper import plots
from vpet_fast.paper.experiments import Experiment
from vpet_fast.paper.runs import Runs
from vpet_fast.paper.scope import FEWER, DatasetSetting, Row, Scope
from vpet_fast.paper.tables import Cell, Table


def most_confident(logits: np.ndarray) -> np.ndarray:
    """[N, C] -> [N] bool: the fifth of the rows with the largest top probability; of equals, the first."""
    # That probability is 1 / (1 + exp(doubt)), and rounds to 1 long before doubt loses a digit.
    ordered = torch.tensor(logits, dtype=torch.float64).sort(1).values
    doubt = ordered[:, :-1].logsumexp(1) - ordered[:, -1]
    return (doubt.argsort(stable=True).argsort() < math.ceil(len(logits) / 5)).numpy()


def mean_entropy(logits: np.ndarray) -> float:
    """The mean entropy of the rows' probabilities, in nats."""
    return torch.special.entr(torch.tensor(logits).softmax(1, dtype=torch.float64)).sum(1).mean().item()


class _Teachers(Experiment):
    """An experiment on the labelled-only models' outputs on the pool."""

    tested = False

    def __init__(self, scope: Scope) -> None:
        self.settings = scope.settings(["dtd"], FEWER)
        self.rows = list(dict.fromkeys(Row(row.backbone, row.peft) for row in scope.rows(["labeled-only"])))
        self.teachers = [":".join(self.labels(row)[:2]) for row in self.rows]

    def _outputs(self, runs: Runs, setting: DatasetSetting, row: Row) -> list[ModelOutputs | None]:
        """The teacher's outputs on the pool for each seed, or None where it diverged."""
        keys = ((setting, row, seed) for seed in runs.scope.seeds)
        return [runs.builders[k].outputs(runs.model(k), "pool") if k in runs.outcomes else None for k in keys]

    def stages(self, runs: Runs, lookup: ResultLookup) -> Stages[None]:
        jobs = (job for s in self.settings for row in self.rows for job in self._outputs(runs, s, row))
        yield Stage("Teachers on the pool", [*filter(None, jobs)])

    def measure(
        self, runs: Runs, setting: DatasetSetting, row: Row, of: Callable[[np.ndarray], Any]
    ) -> list[Any]:
        return [job and of(job.logits(runs.context)) for job in self._outputs(runs, setting, row)]


class Entropy(_Teachers):
    """Each teacher's mean entropy."""

    def tables(self, runs: Runs) -> Iterator[Table]:
        rows = [
            ((heading, teacher), [Cell.over(self.measure(runs, setting, row, mean_entropy))])
            for setting, heading in zip(self.settings, self.headings(runs), strict=True)
            for row, teacher in zip(self.rows, self.teachers, strict=True)
        ]
        title, column = "Figure 4: the teachers' mean entropy on the pool", "Entropy (nats)"
        yield Table(
            "figure-4", title, ("Setting", "Teacher"), [column], rows, digits=3, plot=plots.bars(column)
        )


class Overlap(_Teachers):
    """How far the teachers' most confident images coincide."""

    needs = "two teachers, and dtd's shots or a --dataset"

    @property
    def empty(self) -> bool:
        return super().empty or len(self.rows) < 2

    def tables(self, runs: Runs) -> Iterator[Table]:
        teachers, pairs, regions = self.teachers, [], []
        for setting, heading in zip(self.settings, self.headings(runs), strict=True):
            chosen = [
                self.measure(runs, setting, row, most_confident) for row in self.rows
            ]  # [teacher][seed]
            pairs += [
                ((heading, name), [Cell.over([*map(_shared, own, other)]) for other in chosen])
                for name, own in zip(teachers, chosen, strict=True)
            ]
            shares = [_regions(masks) for masks in zip(*chosen, strict=True)]
            found = sorted({region for each in shares for region in each or ()}, reverse=True)
            cells = {r: Cell.over([math.nan if each is None else each[r] for each in shares]) for r in found}
            regions += [
                ((heading, *("yes" if member else "no" for member in region)), [cells[region]])
                for region in sorted(found, key=lambda r: -cells[r].mean)
            ]
        title = "Overlap: how much (%) of one teacher's most confident 20% of the pool another shares"
        yield Table("overlap", title, ("Setting", "Teacher"), teachers, pairs)
        if regions:
            title = "Figure 1, left: which teachers have an image among their most confident 20%"
            keys = ("Setting", *teachers)
            yield Table("figure-1-left", title, keys, ["Share of the pool (%)"], regions, plot=plots.regions)


def _shared(own: np.ndarray | None, other: np.ndarray | None) -> float:
    return math.nan if own is None or other is None else 100 * other[own].mean()


def _regions(masks: tuple[np.ndarray, ...]) -> dict[tuple[bool, ...], float] | None:
    """The percentage of the pool in each region of the sets' Venn diagram; None if a teacher diverged."""
    if any(mask is None for mask in masks):
        return None
    counts = Counter(region for region in zip(*(mask.tolist() for mask in masks), strict=True) if any(region))
    return defaultdict(float, {region: 100 * count / len(masks[0]) for region, count in counts.items()})

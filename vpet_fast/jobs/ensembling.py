"""Jobs that turn teachers' outputs on the pool into a student's targets."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vpet_fast.devices import Runtime
from vpet_fast.jobs.base import Job
from vpet_fast.jobs.context import JobContext
from vpet_fast.jobs.evaluation import ModelOutputs
from vpet_fast.jobs.training import Labels
from vpet_fast.labeling import ensemble
from vpet_fast.labeling.heads import Shares
from vpet_fast.labeling.refinement import Refinement, Refiner

_VALUES = 2**22  # logits in memory at once

Targets = Callable[[slice, Tensor], Tensor]  # some rows, and the teachers' [K, n, C] logits there -> [n, C]


@dataclass(frozen=True, eq=False)
class PseudoLabels(Job):
    """Arrays "targets", float32 [N, C], and [N] each: "label", the targets' top class (of equals, the most
    probable); "agreement", the share of teachers that choose it; "confidence", their mean probability of it.
    """

    kind = "pseudo-labels"
    version = 2
    rule: str
    teachers: tuple[ModelOutputs, ...]

    @property
    def bytes(self) -> int:
        return self.teachers[0].count * (16 + 4 * self.teachers[0].model.classes)

    def _targets(self, context: JobContext) -> Targets:
        return lambda rows, logits: ensemble.RULES[self.rule](logits)

    def run(self, context: JobContext) -> None:
        teachers = [outputs.rows(context, "logits") for outputs in self.teachers]
        make = self._targets(context)
        count, classes = teachers[0].shape
        step = max(1, _VALUES // (classes * len(teachers)))
        with context.cache.write(self.kind, self.digest) as entry:
            entry.reserve("targets", (count, classes), np.float32)
            for name, dtype in (("label", np.int64), ("agreement", np.float32), ("confidence", np.float32)):
                entry.reserve(name, (count,), dtype)
            for rows in (slice(start, start + step) for start in range(0, count, step)):
                logits = torch.from_numpy(np.stack([each[rows] for each in teachers]))
                targets, mean = make(rows, logits), logits.softmax(-1).mean(0)
                label = torch.where(targets == targets.amax(1, keepdim=True), mean, -1).argmax(1)
                entry.append("targets", targets.numpy())
                entry.append("label", label.numpy())
                entry.append("agreement", (logits.argmax(-1) == label).float().mean(0).numpy())
                entry.append("confidence", mean.gather(1, label[:, None])[:, 0].numpy())
            entry.meta["paths"] = context.paths_used()


@dataclass(frozen=True, eq=False)
class RefinedLabels(PseudoLabels):
    """The `plain` targets, refined with the neighbour graph of the teachers' features."""

    version = 1
    plain: PseudoLabels
    rows: Labels  # the pool's labelled images
    labels: Labels
    shares: Shares
    values: Refinement

    @property
    def host_seconds(self) -> float:
        return 0.3 + 4e-4 * self.teachers[0].count

    def _targets(self, context: JobContext) -> Targets:
        votes = context.read(self.plain, "targets").arrays["targets"]
        device = Runtime.on(context.device).device
        features = [context.read(outputs, "features").arrays["features"] for outputs in self.teachers]
        known = self.rows.values, self.labels.values, votes.shape[1]
        top = Refiner(features, *known, self.shares, self.values, device).refine(votes)
        return lambda rows, logits: top.dense(rows, slice(0, votes.shape[1])).cpu()

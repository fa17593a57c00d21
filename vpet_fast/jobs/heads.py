"""The job that fits a model's linear head directly to cached features."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from vpet_fast.devices import Runtime
from vpet_fast.jobs.context import JobContext
from vpet_fast.jobs.training import Labels, Train
from vpet_fast.labeling import heads


@dataclass(frozen=True, eq=False, kw_only=True)
class FitHead(Train):
    """The model `start`, or else the frozen backbone, under a new head. Its entry has an empty "loss".

    `inputs` are that model's features. Its `trial` has no learning rate, and only says what the model is.
    """

    version = 1
    ridge: float
    shares: heads.Shares = ()

    @property
    def group(self) -> Hashable:
        return self.digest

    @property
    def host_seconds(self) -> float:
        return 0.1

    @classmethod
    def run_all(cls, jobs: Sequence[Self], context: JobContext) -> None:  # type: ignore[override]
        super(Train, cls).run_all(jobs, context)

    def run(self, context: JobContext) -> None:
        name, device = self.inputs.as_input, Runtime.on(context.device).device
        features = context.read(self.inputs, name).arrays[name]
        if isinstance(self.targets, Labels):
            weight, bias = heads.fit_to_labels(
                features, self.targets.values, self.classes, self.ridge, device
            )
        else:
            targets = context.read(self.targets, "targets").arrays["targets"]
            weight, bias = heads.fit_to_pool(features, targets, self.ridge, self.shares, device)
        params = self.start[0].params(context) if self.start else {}
        with context.cache.write(self.kind, self.digest) as entry:
            for name, value in (params | {"head.weight": weight, "head.bias": bias}).items():
                entry.add(f"param/{name}", value.cpu().numpy())
            entry.add("loss", np.empty(0, np.float32))
            entry.meta["finite"] = bool(weight.isfinite().all())

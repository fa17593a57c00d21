"""Jobs that follow training: a model's outputs, and their validator scores."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vpet_fast import validators
from vpet_fast.devices import Runtime
from vpet_fast.jobs.base import Job
from vpet_fast.jobs.context import JobContext
from vpet_fast.jobs.inputs import Inputs, Pixels
from vpet_fast.jobs.training import Train

_SCORED_VALUES = 2**28  # features and logits on the device at once


@dataclass(frozen=True, eq=False)
class Outputs(Job):
    """Arrays "logits", float32 [N, C], and if asked "features", float16 [N, D]."""

    kind = "outputs"
    version = 2
    as_input = "features"
    model: Train
    inputs: Inputs
    features: bool = False

    @property
    def group(self) -> Hashable:
        return self.model.backbone.digest

    @property
    def flops(self) -> float:
        return self.inputs.count * self.model.backbone.arch.flops if isinstance(self.inputs, Pixels) else 0

    def logits(self, context: JobContext) -> np.ndarray:
        return context.read(self, "logits").arrays["logits"]

    def run(self, context: JobContext) -> None:
        inputs, done = context.read(self.inputs, "inputs").arrays["inputs"], 0
        model = self.model.model(context)
        with context.cache.write(self.kind, self.digest) as entry:
            entry.reserve("logits", (len(inputs), self.model.classes), np.float32)
            if self.features:
                entry.reserve("features", (len(inputs), self.model.backbone.arch.width), np.float16)
            for features, logits in model.stream(inputs):
                assert logits is not None
                entry.append("logits", logits)
                if self.features:
                    entry.append("features", features)
                context.report(self.digest, (done := done + len(logits)) / len(inputs))


@dataclass(frozen=True, eq=False)
class Scores(Job):
    """The seven validators in its meta; NaN for a trial that diverged."""

    kind = "scores"
    version = 2
    outputs: Outputs

    @property
    def group(self) -> Hashable:
        model = self.outputs.model
        return self.outputs.inputs.digest, model.backbone.arch.width, model.classes, model.trial.seed

    @property
    def host_seconds(self) -> float:
        return 0.05 + 5e-8 * self.outputs.inputs.count * self.outputs.model.classes

    @classmethod
    def run_all(cls, jobs: Sequence["Scores"], context: JobContext) -> None:
        model, device = jobs[0].outputs.model, Runtime.on(context.device).device
        size = max(
            1, _SCORED_VALUES // (jobs[0].outputs.inputs.count * (model.backbone.arch.width + model.classes))
        )
        for batch in (jobs[start : start + size] for start in range(0, len(jobs), size)):
            arrays = [context.read(job.outputs, "").arrays for job in batch]
            features, logits = (
                torch.from_numpy(np.stack([each[name] for each in arrays])).to(device)
                for name in ("features", "logits")
            )
            scores = validators.score(features, logits, seed=model.trial.seed)
            for t, job in enumerate(batch):
                with context.cache.write(job.kind, job.digest) as entry:
                    entry.meta = {name: values[t].item() for name, values in scores.items()}
                context.finished(job)

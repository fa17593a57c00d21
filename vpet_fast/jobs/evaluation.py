"""Jobs that follow training: a model's outputs, and their validator scores."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vpet_fast import validators
from vpet_fast.devices import Runtime, memory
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
    inputs: "Inputs | Outputs"  # the model's head also takes the features that its backbone has already given
    features: bool = False

    @property
    def count(self) -> int:
        return self.inputs.count

    @property
    def group(self) -> Hashable:
        return self.model.backbone.digest, self.model.precision, self.model.engine

    @property
    def flops(self) -> float:
        return self.inputs.count * self.model.backbone.arch.flops if isinstance(self.inputs, Pixels) else 0

    def logits(self, context: JobContext) -> np.ndarray:
        return context.read(self, "logits").arrays["logits"]

    def embeddings(self, context: JobContext) -> np.ndarray:
        return context.read(self, "features").arrays["features"]

    def run(self, context: JobContext) -> None:
        inputs, done = context.read(self.inputs, self.inputs.as_input).arrays[self.inputs.as_input], 0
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
            entry.meta["paths"] = context.paths_used()


@dataclass(frozen=True, eq=False)
class Scores(Job):
    """The seven validators' scores, in the entry's meta. They are NaN for a trial that diverged."""

    kind = "scores"
    version = 2
    outputs: Outputs

    @property
    def group(self) -> Hashable:
        model = self.outputs.model
        return (
            self.outputs.inputs.digest,
            model.backbone.arch.width,
            model.classes,
            model.trial.seed,
            model.engine,
        )

    @property
    def host_seconds(self) -> float:
        return 0.05 + 5e-8 * self.outputs.inputs.count * self.outputs.model.classes

    @classmethod
    def run_all(cls, jobs: Sequence["Scores"], context: JobContext) -> None:
        model, count = jobs[0].outputs.model, jobs[0].outputs.inputs.count
        size = max(1, _SCORED_VALUES // (count * (model.backbone.arch.width + model.classes)))

        def score_missing(size: int) -> None:
            waiting = context.missing(jobs)
            for start in range(0, len(waiting), size):
                _score_together(waiting[start : start + size], context)

        what = f"scoring {count:,} validation images"
        memory.halving(score_missing, min(size, len(jobs)), what, "free some, or lower max_validation")


def _score_together(jobs: Sequence[Scores], context: JobContext) -> None:
    arrays, device = [context.read(job.outputs, "").arrays for job in jobs], Runtime.on(context.device).device
    features, logits = (
        torch.from_numpy(np.stack([each[name] for each in arrays])).to(device)
        for name in ("features", "logits")
    )
    scores = validators.score(features, logits, seed=jobs[0].outputs.model.trial.seed)
    paths = context.paths_used()
    for t, job in enumerate(jobs):
        with context.cache.write(job.kind, job.digest) as entry:
            entry.meta = {name: values[t].item() for name, values in scores.items()} | {"paths": paths}
        context.finished(job)

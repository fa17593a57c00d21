"""Jobs that follow training: a model's outputs, and their validator scores."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch

from vpet_fast import validators
from vpet_fast.cache.hdf5 import CacheEntry
from vpet_fast.cache.segments import Rows
from vpet_fast.data import Images
from vpet_fast.devices import Runtime, memory
from vpet_fast.encoders import BackboneRef
from vpet_fast.encoders.block import Block
from vpet_fast.engine import InferenceModel
from vpet_fast.jobs.base import Job
from vpet_fast.jobs.by_image import Layout
from vpet_fast.jobs.context import JobContext
from vpet_fast.jobs.passes import Features, Pass
from vpet_fast.jobs.pixels import Pixels
from vpet_fast.jobs.training import Train
from vpet_fast.tuners import TUNERS

_SCORED_VALUES = 2**28  # features and logits on the device at once


class ModelOutputs(Job):
    """Arrays "logits", float32 [N, C], and if asked "features", float16 [N, D], for N readable images."""

    kind = "outputs"
    as_input = "features"
    model: Train
    inputs: "Pixels | Features | ModelOutputs"
    features: bool

    def on(self, images: Images) -> Self:
        """The same job for other images."""
        return replace(self, inputs=self.inputs.on(images))  # type: ignore[type-var]

    @property
    def count(self) -> int:
        return self.inputs.count

    def rows(self, context: JobContext, name: str) -> Rows:
        """One of the arrays, to be read a piece at a time."""
        return context.read(self, name).arrays[name]

    def logits(self, context: JobContext) -> np.ndarray:
        return self.rows(context, "logits")[:]

    def embeddings(self, context: JobContext) -> np.ndarray:
        return self.rows(context, "features")[:]


@dataclass(frozen=True, eq=False)
class Outputs(ModelOutputs, Pass):
    """A trained model's pass over images."""

    version = 3
    model: Train
    inputs: Pixels
    features: bool = False
    int8: bool = False  # whether a CPU may compute them in integers

    @property
    def backbone(self) -> BackboneRef:  # type: ignore[override]
        return self.model.backbone

    @property
    def pixels(self) -> Pixels:  # type: ignore[override]
        return self.inputs

    @property
    def layout(self) -> Layout:
        features: Layout = {"features": ((self.backbone.arch.width,), np.float16)} if self.features else {}
        return {"logits": ((self.model.classes,), np.float32)} | features

    def load(self, context: JobContext) -> InferenceModel:
        return self.model.model(context, self.int8)


@dataclass(frozen=True, eq=False)
class HeadOutputs(ModelOutputs):
    """A model's head on the features that its backbone has already given. That costs less than storing it."""

    version = 1
    stored = False
    features = True
    model: Train
    inputs: Features | ModelOutputs

    def peek(self, context: JobContext, *prefixes: str) -> CacheEntry | None:
        model = context.peek(self.model, "param/head.")
        source = context.peek(self.inputs, self.inputs.as_input)
        if not model or not source:
            return None
        features = source.arrays[self.inputs.as_input]
        return CacheEntry(source.meta, {"features": features, "logits": _Logits(self.model, model, features)})

    def run(self, context: JobContext) -> None:
        context.read(self.model, "param/head.")
        context.read(self.inputs)


class _Logits(Rows):
    """The head in a model's cache `entry`, applied on the CPU to `features` as they are read."""

    def __init__(self, model: Train, entry: CacheEntry, features: Rows) -> None:
        super().__init__((len(features), model.classes), np.float32)
        params = {
            name.removeprefix("param/"): torch.tensor(array)[None] for name, array in entry.arrays.items()
        }
        self.head = partial(TUNERS[model.trial.peft].head, Block(model.backbone.arch, params, {}))
        self.features = features

    def _read(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.head(torch.from_numpy(self.features[rows]).float()[None])[0].numpy()


@dataclass(frozen=True, eq=False)
class Scores(Job):
    """The seven validators' scores, in the entry's meta. They are NaN for a trial that diverged."""

    kind = "scores"
    version = 2
    outputs: ModelOutputs

    @property
    def group(self) -> Hashable:
        model = self.outputs.model
        return (
            self.kind,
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
        torch.from_numpy(np.stack([each[name][:] for each in arrays])).to(device)
        for name in ("features", "logits")
    )
    scores = validators.score(features, logits, seed=jobs[0].outputs.model.trial.seed)
    paths = context.paths_used()
    for t, job in enumerate(jobs):
        with context.cache.write(job.kind, job.digest) as entry:
            entry.meta = {name: values[t].item() for name, values in scores.items()} | {"paths": paths}
        context.finished(job)

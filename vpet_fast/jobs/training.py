"""The job that trains one trial, and how such jobs are stacked, checkpointed and resumed."""

import os
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from vpet_fast.config import Trial, digest
from vpet_fast.devices import memory
from vpet_fast.encoders import BackboneRef, Encoder, block
from vpet_fast.engine import InferenceModel, Stack, TrainingData, stack, stack_depth, stack_key
from vpet_fast.jobs.base import Job
from vpet_fast.jobs.context import JobContext
from vpet_fast.jobs.fingerprint import fingerprint
from vpet_fast.jobs.pixels import Pixels
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.tuners import TUNERS, Weights
from vpet_kernels import dispatch

CHECKPOINT = "checkpoint"  # the one kind of entry that is rewritten; its key is its trial's
IN_MEMORY_BYTES = 2**28  # larger inputs are read from the cache a batch at a time


def image_passes(trial: Trial) -> float:
    """A step's cost in forward passes of a batch. Backward is one more, and two if the weights train."""
    passes = {"probe": 1.0, "peft": 2.05, "full": 3.0}[TUNERS[trial.peft].kind]
    return sum(passes if view.grad else 1 for view in OBJECTIVES[trial.objective].views(trial).values())


@dataclass(frozen=True, eq=False)
class Labels:
    """An array of labels or row numbers as a job's field."""

    values: np.ndarray  # int64

    @cached_property
    def digest(self) -> str:
        return digest(self.values.tolist())


@dataclass(frozen=True, eq=False)
class Train(Job):
    """Arrays "param/NAME", the trainables after the last step, and "loss", [steps].

    Its meta["finite"] is false if it diverged.
    """

    kind = "trained"
    version = 2
    backbone: BackboneRef
    precision: str
    trial: Trial
    classes: int
    inputs: Job  # pixels, or for a probe any model's features
    targets: Labels | Job  # a job with the array "targets"
    unlabeled: Pixels | None = None
    start: "tuple[Train, ...] | None" = None  # whose trainables it starts from; a later one's prevail
    engine: str | None = None  # "plain", or None for every fast path that works

    def _fields(self) -> dict[str, Any]:
        code = fingerprint(TUNERS[self.trial.peft]), fingerprint(OBJECTIVES[self.trial.objective])
        return super()._fields() | {"code": code, "dropout": block.DROPOUT}

    @property
    def group(self) -> Hashable:
        shared = self.backbone, self.precision, self.engine, self.inputs, self.targets, self.unlabeled
        return digest(*shared), stack_key(self.trial)

    @property
    def flops(self) -> float:
        if not isinstance(self.inputs, Pixels):
            return 0
        return self.trial.steps * self.trial.batch * image_passes(self.trial) * self.backbone.arch.flops

    @property
    def host_seconds(self) -> float:
        return 0.1 + 2e-4 * self.trial.steps

    @property
    def bytes(self) -> int:
        arch = self.backbone.arch
        own = (
            self.backbone.size
            if TUNERS[self.trial.peft].kind == "full"
            else 4 * arch.depth * arch.width * (self.trial.rank or 0)
        )
        return super().bytes + 4 * (own + self.classes * arch.width + self.trial.steps)

    def starting_from(self, *models: "Train") -> "Train":
        """This job with `models` added to those whose trainables it starts from."""
        return replace(self, start=(*(self.start or ()), *models) or None)

    def encoder(self, context: JobContext) -> Encoder:
        """Its frozen backbone on the context's device."""
        return context.encoder(self.backbone, self.precision, self.engine)

    def params(self, context: JobContext) -> Weights:
        """Its trained weights."""
        arrays = context.read(self, "param/").arrays
        return {name.removeprefix("param/"): torch.tensor(array) for name, array in arrays.items()}

    def model(self, context: JobContext, int8: bool = False) -> InferenceModel:
        """The trained model, ready for inference, in integers if it may and can be."""
        return InferenceModel(self.encoder(context), TUNERS[self.trial.peft], self.params(context), int8)

    @classmethod
    def run_all(cls, jobs: Sequence["Train"], context: JobContext) -> None:
        first, waiting = jobs[0], list(jobs)

        def array(job: Job, name: str) -> np.ndarray:
            stored = context.read(job, name).arrays[name]
            return np.asarray(stored) if stored.nbytes <= IN_MEMORY_BYTES else stored

        targets = (
            first.targets.values if isinstance(first.targets, Labels) else array(first.targets, "targets")
        )
        data = TrainingData(
            array(first.inputs, first.inputs.as_input),
            targets,
            first.classes,
            array(first.unlabeled, "inputs") if first.unlabeled else None,
        )
        encoder = first.encoder(context)
        largest = max((job.trial for job in jobs), key=lambda trial: trial.rank or 0)
        depth = stack_depth(encoder, largest, len(jobs), first.classes)
        what = f"{first.backbone.name} with {first.trial.peft} at batch {first.trial.batch}"

        def train_some(depth: int) -> list[Train]:
            return _train_stack(waiting[:depth], data, context)

        while waiting := context.missing(waiting):
            advice = "free some, or lower the batch or the image size"
            done, depth = memory.halving(train_some, min(depth, len(waiting)), what, advice)
            waiting = [job for job in waiting if job not in done]
            if encoder.runtime.gpu:
                memory.release()  # the last stack's graph and its memory


def _begin(jobs: Sequence[Train], data: TrainingData, context: JobContext) -> tuple[list[Train], Stack]:
    """Those of the jobs that stand at the same step as the first, and their trainer at that step."""
    saved = {job: context.cache.read(CHECKPOINT, job.digest, "") for job in jobs}
    reached = {job: entry.meta["done"] if entry else 0 for job, entry in saved.items()}
    first, alike = jobs[0], [job for job in jobs if reached[job] == reached[jobs[0]]]
    trainer = stack(first.encoder(context), [job.trial for job in alike], data)
    trainer.done = reached[first]
    for t, job in enumerate(alike):
        checkpoint = saved[job]
        dispatch.used().update(checkpoint.meta.get("paths", ()) if checkpoint else ())
        for entry in [checkpoint] if checkpoint else [context.read(s, "param/") for s in job.start or ()]:
            trainer.load(t, entry.arrays)
    return alike, trainer


def _train_stack(waiting: Sequence[Train], data: TrainingData, context: JobContext) -> list[Train]:
    """Trains as many of these jobs as can go together, and returns them."""
    jobs, trainer = _begin(waiting, data, context)
    cache, first = context.cache, jobs[0]

    def store(kind: str, t: int, paths: list[str]) -> None:
        with cache.write(kind, jobs[t].digest, replace=kind == CHECKPOINT) as entry:
            entry.meta = {"done": trainer.done, "paths": paths}
            arrays = trainer.save(t, resumable=kind == CHECKPOINT)
            entry.meta["finite"] = all(np.isfinite(array).all() for array in arrays.values())
            for name, array in arrays.items():
                entry.add(name, array)

    interval = float(os.environ.get("VPET_CHECKPOINT_SECONDS", 120))
    stored = reported = time.monotonic()
    for done in trainer.run():
        if (now := time.monotonic()) - reported > 0.2:
            reported = now
            for job in jobs:
                context.report(job.digest, (done - 1) / first.trial.steps)
        if now - stored > interval and done < first.trial.steps:
            for t in range(len(jobs)):
                store(CHECKPOINT, t, context.paths_used())
            stored = time.monotonic()
    paths = context.paths_used()
    for t, job in enumerate(jobs):
        store(job.kind, t, paths)
        cache.remove(CHECKPOINT, job.digest)
        context.finished(job)
    return jobs

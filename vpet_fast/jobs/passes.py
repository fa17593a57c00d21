"""Passes of a backbone over images. Those over the same images run together, on one decoding."""

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vpet_fast.data import Images
from vpet_fast.encoders import BackboneRef
from vpet_fast.engine import InferenceModel
from vpet_fast.jobs.base import Job
from vpet_fast.jobs.by_image import ByImage, Chunk, Layout
from vpet_fast.jobs.context import JobContext
from vpet_fast.jobs.pixels import Pixels
from vpet_kernels import dispatch

MODELS = 4  # on the device at once


class Pass(ByImage):
    """A model's arrays for each image. The array "logits" holds its logits, and any other its features."""

    backbone: BackboneRef
    pixels: Pixels

    def load(self, context: JobContext) -> InferenceModel:
        raise NotImplementedError

    @property
    def images(self) -> Images:  # type: ignore[override]
        return self.pixels.images

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.pixels.size

    @property
    def needs(self) -> list[Job]:
        return [job for job in super().needs if job is not self.pixels]

    @property
    def group(self) -> Hashable:
        return "pass", self.pixels.digest

    @property
    def flops(self) -> float:
        return self.count * self.backbone.arch.flops

    @classmethod
    def run_all(cls, jobs: Sequence[Self], context: JobContext) -> None:
        ordered = sorted(jobs, key=lambda job: job.backbone.digest)
        for start in range(0, len(ordered), MODELS):
            if some := context.missing(ordered[start : start + MODELS]):
                _run_together(some, context)

    def _run_chunk(
        self, model: InferenceModel, chunk: Chunk, wanted: np.ndarray, context: JobContext
    ) -> None:
        own, reasons = wanted[chunk.rows], {row: why for row, why in chunk.reasons.items() if wanted[row]}
        if not own.any() and not reasons:
            return
        chunk = Chunk(chunk.rows[own], chunk.pixels if own.all() else chunk.pixels[own], reasons)
        arrays = {
            name: np.empty((len(chunk.rows), *shape), dtype) for name, (shape, dtype) in self.layout.items()
        }
        done = 0
        dispatch.used().clear()  # of the other models
        for features, logits in model.stream(chunk.pixels):
            for name, array in arrays.items():
                array[done : done + len(features)] = logits if name == "logits" else features
            done += len(features)
        self.store(context, chunk, arrays, context.paths_used())


def _run_together(jobs: Sequence[Pass], context: JobContext) -> None:
    wanted = [job.lacking(context) for job in jobs]
    pixels = max((job.pixels for job in jobs), key=lambda p: p.keep)
    chunks = pixels.chunks(np.any(wanted, 0))
    models = [job.load(context) for job in jobs]
    room = pixels.spare_bytes(context) if pixels.keep else -1
    with contextlib.closing(pixels.stream(context, chunks, room)) as stream:
        for done, chunk in enumerate(stream, 1):
            for job, model, own in zip(jobs, models, wanted, strict=True):
                job._run_chunk(model, chunk, own, context)
                context.report(job.digest, done / len(chunks))
    for job in jobs:
        job.table(context).merge_small()
        context.finished(job)


@dataclass(frozen=True, eq=False)
class Features(Pass):
    """Array "inputs", float16 [N, D]: the frozen backbone's features."""

    kind = "features"
    version = 3
    backbone: BackboneRef
    precision: str
    pixels: Pixels
    engine: str | None = None  # "plain", or None for every fast path that works
    int8: bool = False  # whether a CPU may compute them in integers

    @property
    def layout(self) -> Layout:
        return {"inputs": ((self.backbone.arch.width,), np.float16)}

    def on(self, images: Images) -> Self:
        return replace(self, pixels=self.pixels.on(images))

    def load(self, context: JobContext) -> InferenceModel:
        encoder = context.encoder(self.backbone, self.precision, self.engine)
        return context.frozen(encoder, self.int8 and encoder.runtime.quantizes)

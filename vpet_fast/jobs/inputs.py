"""Jobs that prepare what models read: resized pixels and frozen features."""

import itertools
import os
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from vpet_fast.data import Images, Unreadable
from vpet_fast.encoders import BackboneRef
from vpet_fast.engine import InferenceModel
from vpet_fast.jobs.base import Job
from vpet_fast.jobs.context import JobContext
from vpet_fast.tuners import TUNERS

_CHUNK = 16  # images; few, so that the decoders still have work while these are written


@dataclass(frozen=True, eq=False)
class Pixels(Job):
    """Array "inputs", uint8 [N, 3, size, size], without the images in meta["skipped"]: (row, reason)."""

    kind = "pixels"
    version = 2
    images: Images
    size: int

    @property
    def count(self) -> int:
        return len(self.images)

    @property
    def host_seconds(self) -> float:
        return self.count * (self.size / 224) ** 2 * 2e-3 / (os.cpu_count() or 1)

    def run(self, context: JobContext) -> None:
        skipped: list[tuple[int, str]] = []
        decoded = enumerate(self.images.read(self.size))
        with context.cache.write(self.kind, self.digest) as entry:
            entry.reserve("inputs", (self.count, 3, self.size, self.size), np.uint8)
            while chunk := list(itertools.islice(decoded, _CHUNK)):
                skipped += [(row, image.reason) for row, image in chunk if isinstance(image, Unreadable)]
                if readable := [image for _, image in chunk if not isinstance(image, Unreadable)]:
                    entry.append("inputs", np.stack(readable))
                context.report(self.digest, chunk[-1][0] / self.count)
            entry.meta["skipped"] = skipped


@dataclass(frozen=True, eq=False)
class Features(Job):
    """Array "inputs", float16 [N, D]: the frozen backbone's features."""

    kind = "features"
    version = 2
    backbone: BackboneRef
    precision: str
    pixels: Pixels
    engine: str | None = None  # "plain", or None for every fast path that works

    @property
    def count(self) -> int:
        return self.pixels.count

    @property
    def group(self) -> Hashable:
        return self.backbone.digest, self.precision, self.engine

    @property
    def flops(self) -> float:
        return self.count * self.backbone.arch.flops

    def run(self, context: JobContext) -> None:
        pixels, done = context.read(self.pixels, "inputs").arrays["inputs"], 0
        encoder = context.encoder(self.backbone, self.precision, self.engine)
        model = InferenceModel(encoder, TUNERS["linear"], {})
        with context.cache.write(self.kind, self.digest) as entry:
            entry.reserve("inputs", (len(pixels), self.backbone.arch.width), np.float16)
            for features, _ in model.stream(pixels):
                entry.append("inputs", features)
                context.report(self.digest, (done := done + len(features)) / len(pixels))
            entry.meta["paths"] = context.paths_used()


@dataclass(frozen=True, eq=False)
class Subset(Job):
    """Array "inputs": some rows of cached features, so that those images need no pass of their own."""

    kind = "features"
    version = 1
    source: Features
    rows: tuple[int, ...]

    @property
    def count(self) -> int:
        return len(self.rows)

    def run(self, context: JobContext) -> None:
        features = context.read(self.source, "inputs").arrays["inputs"]
        with context.cache.write(self.kind, self.digest) as entry:
            entry.add("inputs", features[list(self.rows)])


Inputs = Pixels | Features | Subset

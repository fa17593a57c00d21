"""`embed`: the cached features of images under frozen backbones."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from vpet_fast import encoders
from vpet_fast.cache import Cache, default_cache
from vpet_fast.config import Settings
from vpet_fast.data import Images
from vpet_fast.devices import Runtime
from vpet_fast.jobs import Features, JobContext, Pixels


class Embedded(NamedTuple):
    """The features of the readable ones among some images."""

    features: list[np.ndarray]  # float16 [n, D] for each backbone
    rows: np.ndarray  # [n]: the images that they belong to
    skipped: list[tuple[int, str]]  # the row of each unreadable image, and the cause


class Embedder:
    """The frozen backbones of some settings. It shares its cached features with the sweeps of those settings."""

    def __init__(
        self,
        settings: Settings,
        cache: str | Path | None = None,
        device: str | None = None,
        progress: bool = False,
    ) -> None:
        self.context = JobContext(Cache(cache or default_cache()), device)
        self.precision = Runtime.on(device, settings.precision).precision
        self.backbones = [
            encoders.refer(name, settings.image_size, settings.normalization) for name in settings.backbones
        ]

    def __call__(self, images: Images) -> Embedded:
        jobs = [Features(b, self.precision, Pixels(images, b.arch.image_size)) for b in self.backbones]
        features = [self.context.read(job, "inputs").arrays["inputs"] for job in jobs]
        skipped = self.context.read(jobs[0].pixels).meta["skipped"]
        return Embedded(features, np.delete(np.arange(len(images)), [row for row, _ in skipped]), skipped)

    def cached(self, images: Images) -> np.ndarray:
        """[N] bool: true for the images that would cost no pass through a backbone."""
        jobs = [Features(b, self.precision, Pixels(images, b.arch.image_size)) for b in self.backbones]
        return np.full(len(images), not self.context.missing(jobs))

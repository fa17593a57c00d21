"""What a job runs with: the cache, a device, and the backbones that are loaded on it."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from vpet_fast.cache import Cache
from vpet_fast.cache.hdf5 import CacheEntry
from vpet_fast.devices import Runtime
from vpet_fast.encoders import BackboneRef, Encoder, create_encoder
from vpet_fast.errors import VPetError
from vpet_fast.jobs.base import Job

AnyJob = TypeVar("AnyJob", bound=Job)


class JobContext:
    """Runs jobs on one device and reads their entries. It calls `report(job digest, share done)`."""

    def __init__(
        self, cache: Cache, device: str | None = None, report: Callable[[str, float], None] | None = None
    ) -> None:
        self.cache, self.device = cache, device
        self.report = report or (lambda key, share: None)
        self.computed: set[str] = set()
        self.encoder = functools.lru_cache(2)(self._encoder)

    def _encoder(self, backbone: BackboneRef, precision: str) -> Encoder:
        best = Runtime.on(self.device)
        if best.gpu and (precision, best.precision) == ("bf16", "fp16"):
            raise VPetError(f"{best.device} ({best.description}) is too old for bf16: use --precision fp16")
        return create_encoder(backbone.load(), Runtime.on(self.device, precision))

    def peek(self, job: Job, *prefixes: str) -> CacheEntry | None:
        """The job's entry if it is cached, with the arrays whose names have these prefixes."""
        return self.cache.read(job.kind, job.digest, *prefixes)

    def read(self, job: Job, *prefixes: str) -> CacheEntry:
        """The job's entry, made now if it is missing, was pruned or turns out to be damaged."""
        for _ in range(8):
            if entry := self.peek(job, *prefixes):
                return entry
            self.run([job])
        raise VPetError(
            f"{self.cache.path(job.kind, job.digest)} is removed or damaged as soon as it is written"
        )

    def missing(self, jobs: Sequence[AnyJob]) -> list[AnyJob]:
        """The jobs that no process has finished yet."""
        return [job for job in jobs if self.peek(job) is None]

    def run(self, jobs: Sequence[Job]) -> None:
        """Runs jobs of one kind and group."""
        if missing := self.missing(jobs):
            with Runtime.on(self.device).active():
                type(missing[0]).run_all(missing, self)

    def finished(self, job: Job) -> None:
        self.computed.add(job.digest)
        self.report(job.digest, 1.0)

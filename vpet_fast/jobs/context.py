"""What a job runs with: the cache, a device, and the backbones that are loaded on it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from vpet_fast.cache import Cache
from vpet_fast.cache.hdf5 import CacheEntry
from vpet_fast.devices import Runtime, heap
from vpet_fast.diagnostics.guard import guarded
from vpet_fast.encoders import BackboneRef, Encoder, create_encoder
from vpet_fast.engine import InferenceModel
from vpet_fast.errors import VPetError
from vpet_fast.jobs.base import Job
from vpet_fast.tuners import TUNERS
from vpet_kernels import dispatch


class JobContext:
    """Runs jobs on one device and reads their entries. It calls `report(job digest, share done)`."""

    def __init__(
        self, cache: Cache, device: str | None = None, report: Callable[[str, float], None] | None = None
    ) -> None:
        self.cache, self.device = cache, device
        self.report = report or (lambda key, share: None)
        self.computed: set[str] = set()
        self.encoder = functools.lru_cache(2)(self._encoder)
        self.frozen = functools.lru_cache(2)(
            lambda encoder, int8: InferenceModel(encoder, TUNERS["linear"], {}, int8)
        )
        if not Runtime.on(device).gpu:
            heap.keep_freed_memory()

    def _encoder(self, backbone: BackboneRef, precision: str, engine: str | None = None) -> Encoder:
        return create_encoder(backbone.load(), self._runtime(precision, engine))

    def _runtime(self, precision: str, engine: str | None) -> Runtime:
        best = Runtime.on(self.device)
        if best.gpu and (precision, best.precision) == ("bf16", "fp16"):
            raise VPetError(f"{best.device} ({best.description}) is too old for bf16: use --precision fp16")
        return Runtime.on(self.device, precision, engine or "auto")

    def peek(self, job: Job, *prefixes: str) -> CacheEntry | None:
        """The job's entry if it is cached, with the arrays whose names have these prefixes."""
        return job.peek(self, *prefixes)

    def read(self, job: Job, *prefixes: str) -> CacheEntry:
        """The job's entry, made now if it is missing, was pruned or turns out to be damaged."""
        for _ in range(8):
            if entry := self.peek(job, *prefixes):
                return entry
            self.run([job])
        raise VPetError(
            f"{self.cache.path(job.kind, job.digest)} is removed or damaged as soon as it is written"
        )

    def missing[AnyJob: Job](self, jobs: Sequence[AnyJob]) -> list[AnyJob]:
        """The jobs that no process has finished yet."""
        return [job for job in jobs if self.peek(job) is None]

    def run(self, jobs: Sequence[Job]) -> None:
        """Runs jobs of one group. If a fast path fails, the unfinished ones run without it."""

        def run_missing() -> None:
            if left := self.missing(missing):
                type(left[0]).run_all(left, self)

        if missing := self.missing(jobs):
            guarded(self._runtime(*_settings(missing[0]) or ("auto", "plain")), run_missing, self.cache.root)

    def paths_used(self) -> list[str]:
        """The fast paths that have run since the last job finished. An entry keeps them as meta["paths"]."""
        return sorted(dispatch.used())

    def finished(self, job: Job) -> None:
        """Counts and reports a job whose entry is written."""
        dispatch.used().clear()
        if job.stored:
            self.computed.add(job.digest)
        self.report(job.digest, 1.0)


def _settings(job: Any) -> tuple[str, str | None] | None:
    """The precision and engine of the model that a job runs or rests on. None if there is no such model."""
    if hasattr(job, "engine"):
        return job.precision, job.engine
    return next(filter(None, map(_settings, job.needs)), None)

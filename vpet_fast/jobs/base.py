"""A job makes one cache entry; a worker runs jobs and reads their entries."""

import functools
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

from vpet_fast.cache import Cache
from vpet_fast.cache.hdf5 import CacheEntry
from vpet_fast.config import digest, set_fields
from vpet_fast.devices import Runtime
from vpet_fast.encoders import BackboneRef
from vpet_fast.engine import Network
from vpet_fast.errors import VPetError

AnyJob = TypeVar("AnyJob", bound="Job")


class Job:
    """Subclasses are frozen dataclasses whose fields are all that determines the result."""

    kind: ClassVar[str]
    as_input: ClassVar[str] = "inputs"  # the array that a model trains on, if it has one

    def _fields(self) -> dict[str, Any]:
        return set_fields(self)

    @cached_property
    def digest(self) -> str:
        return digest(self.kind, self._fields())

    @property
    def needs(self) -> list["Job"]:
        """The jobs among its fields."""
        values = (item for v in set_fields(self).values() for item in (v if isinstance(v, tuple) else [v]))
        return [value for value in values if isinstance(value, Job)]

    @property
    def group(self) -> Hashable:
        """Jobs of one kind and group gain from being run together."""
        return self.digest

    @property
    def flops(self) -> float:
        """Backbone compute."""
        return 0

    @property
    def host_seconds(self) -> float:
        """Roughly, the time of its other work."""
        return 0.02

    @classmethod
    def run_all(cls, jobs: Sequence[Self], context: "JobContext") -> None:
        for job in jobs:
            if context.missing([job]):
                job.run(context)
                context.finished(job)

    def run(self, context: "JobContext") -> None:
        raise NotImplementedError


class JobContext:
    """One device and the cache. `report(job digest, share done)` hears of its progress."""

    def __init__(
        self, cache: Cache, device: str | None = None, report: Callable[[str, float], None] | None = None
    ) -> None:
        self.cache, self.device = cache, device
        self.report = report or (lambda key, share: None)
        self.computed: set[str] = set()
        self.network = functools.lru_cache(2)(self._network)

    def _network(self, backbone: BackboneRef, precision: str) -> Network:
        best = Runtime.on(self.device)
        if best.gpu and (precision, best.precision) == ("bf16", "fp16"):
            raise VPetError(f"{best.device} ({best.description}) is too old for bf16: use --precision fp16")
        return Network(backbone.load(), Runtime.on(self.device, precision))

    def peek(self, job: Job, *prefixes: str) -> CacheEntry | None:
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
        """Those that nobody has finished meanwhile."""
        return [job for job in jobs if self.peek(job) is None]

    def run(self, jobs: Sequence[Job]) -> None:
        """Jobs of one kind and group."""
        if missing := self.missing(jobs):
            with Runtime.on(self.device).active():
                type(missing[0]).run_all(missing, self)

    def finished(self, job: Job) -> None:
        self.computed.add(job.digest)
        self.report(job.digest, 1.0)

"""A job: a frozen description of one cache entry, and the code that makes it."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vpet_fast.config import digest, set_fields

if TYPE_CHECKING:
    from vpet_fast.cache.hdf5 import CacheEntry
    from vpet_fast.jobs.context import JobContext


class Job:
    """Subclasses are frozen dataclasses whose fields, with `version`, are all that determines the result."""

    kind: ClassVar[str]  # the cache folder of its entries
    # Raise this whenever the same fields would give another result. That also changes the keys of the jobs
    # that rest on this one. Entries of other versions stay readable, but are never used.
    version: ClassVar[int]
    as_input: ClassVar[str] = "inputs"  # the array that a model trains on, if it has one
    stored: ClassVar[bool] = True  # false if it is read straight from the jobs that it needs

    def _fields(self) -> dict[str, Any]:
        return set_fields(self)

    @cached_property
    def digest(self) -> str:
        """Its key in the cache."""
        return digest(self.kind, self.version, self._fields())

    @property
    def needs(self) -> list["Job"]:
        """The jobs among its fields."""
        values = (item for v in set_fields(self).values() for item in (v if isinstance(v, tuple) else [v]))
        return [value for value in values if isinstance(value, Job)]

    @property
    def group(self) -> Hashable:
        """Jobs of one group gain from being run together, by the `run_all` of the first."""
        return self.digest

    @property
    def flops(self) -> float:
        """The FLOPs of its passes through a backbone."""
        return 0

    @property
    def host_seconds(self) -> float:
        """A rough time for its other work."""
        return 0.02

    @property
    def bytes(self) -> int:
        """Roughly the size of its entry."""
        return 10_000

    def peek(self, context: "JobContext", *prefixes: str) -> "CacheEntry | None":
        """Its entry if it is cached, with the arrays whose names have these prefixes."""
        return context.cache.read(self.kind, self.digest, *prefixes)

    def share_left(self, context: "JobContext", planned: dict[str, Any] | None = None) -> float:
        """The share of its work that is still to do, given that it is not cached whole.

        In a plan, jobs note in `planned` what they will have done for those that come after them.
        """
        return 1.0

    @classmethod
    def divide(cls, jobs: Sequence[Self], count: int, context: "JobContext") -> list[dict["Job", "Job"]]:
        """Divides jobs of one group into up to `count` tasks. Each maps its own jobs to those they serve."""
        return [{job: job for job in jobs[i::count]} for i in range(min(count, len(jobs)))]

    @classmethod
    def run_all(cls, jobs: Sequence[Self], context: "JobContext") -> None:
        """Runs jobs of one group, by default one after another."""
        for job in jobs:
            if context.missing([job]):
                job.run(context)
                context.finished(job)

    def run(self, context: "JobContext") -> None:
        """Writes its entry."""
        raise NotImplementedError

"""What `sweep`, `benchmark` and `analyze` share: their options, and running stages to a plan or a result."""

import dataclasses
import inspect
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vpet_fast.cache import Cache, default_cache
from vpet_fast.data import Dataset, open_dataset
from vpet_fast.data.decode import parse_value_range
from vpet_fast.devices.versions import versions
from vpet_fast.launch import open_launcher
from vpet_fast.launch.scheduler import ResultLookup, Scheduler, Stages


@dataclass(frozen=True)
class RunOptions:
    """Options:
        data_dir: a folder with a local copy of the benchmark set or repository.
        max_pool: the most pool images to use.
        path_column: the column of a label table that names the images, if its header is unusual.
        label_column: the column that holds the labels, likewise.
        value_range: the sample values, as (low, high), that become black and white in images of more than
            8 bits; by default they are chosen from the training images.
        config: a TOML file of settings.
        cache: the cache folder; by default $VPET_CACHE or ~/.cache/vpet-fast.
        out: the output folder; by default one under runs/.
        devices: such as "cuda:0,cuda:2" or "cpu"; by default every GPU, or else the CPU.
        slurm: sbatch's options as "NAME=VALUE ...", to run the jobs on Slurm.
        dry_run: if true, only the plan is returned, and nothing is downloaded or trained.
        progress: whether to show progress bars.
        on_plan: a function that is called with the plan before any job runs.

    Any other keyword is `preset` or a field of `vpet_fast.config.Settings`, such as `method`, `backbones`,
    `peft`, `student`, `image_size` or `seed`. Keywords outrank the `config` file, which outranks the preset.
    """

    data_dir: str | Path | None = None
    max_pool: int | None = None
    path_column: str | None = None
    label_column: str | None = None
    value_range: str | Sequence[float] | None = None
    config: str | Path | None = None
    cache: str | Path | None = None
    out: str | Path | None = None
    devices: str | Sequence[str] | None = None
    slurm: str | None = None
    dry_run: bool = False
    progress: bool = True
    on_plan: Callable[[dict[str, Any]], None] | None = None

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> Self:
        """Removes these options from `keywords`, which leaves the settings."""
        return cls(**{f.name: keywords.pop(f.name) for f in dataclasses.fields(cls) if f.name in keywords})

    @property
    def for_data(self) -> dict[str, Any]:
        """The options that choose the images, as JSON values."""
        named = {name: getattr(self, name) for name in ("max_pool", "path_column", "label_column")}
        return {
            "data_dir": self.data_dir and str(self.data_dir),
            "value_range": parse_value_range(self.value_range),
        } | named


def takes_run_options[Function: Callable[..., Any]](function: Function) -> Function:
    """Adds the options to the function's docstring."""
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{RunOptions.__doc__}".replace("\n    ", "\n  ")
    return function


def as_json(value: dict[str, Any]) -> dict[str, Any]:
    """`value` as results.json holds it, with None for NaN."""
    return json.loads(json.dumps(value), parse_constant=lambda name: None)


class Driver:
    """The cache, launcher and scheduler of one command. Closing it ends the workers."""

    def __init__(self, options: RunOptions) -> None:
        self.options, self.start = options, time.perf_counter()
        self.cache = Cache(options.cache or default_cache())
        self.launcher = open_launcher(self.cache, options.devices, options.slurm)
        self.scheduler = Scheduler(self.launcher, options.progress)

    def close(self) -> None:
        self.launcher.close()

    def open_dataset(self, name: str | Path, shots: int | None, seed: int, needs_unlabeled: bool) -> Dataset:
        """`vpet_fast.data.open_dataset` with this command's options."""
        where: dict[str, Any] = {"cache_dir": self.cache.root, "download": not self.options.dry_run}
        return open_dataset(
            name, shots=shots, seed=seed, needs_unlabeled=needs_unlabeled, **where | self.options.for_data
        )

    def plan(
        self,
        description: dict[str, Any],
        stages: Callable[[ResultLookup], Stages[Any]],
        name: str,
        check_free: Callable[[Path, str], None],
    ) -> dict[str, Any]:
        """Chooses and checks the output folder, makes room in the cache, and returns the plan.

        Args:
            description: what was asked for, with its "run_id".
            stages: what to run.
            name: the start of the default folder's name.
            check_free: refuses a folder that the run with this id must not write in.
        """
        options, run_id = self.options, description["run_id"]
        self.folder = Path(options.out or Path("runs", f"{name}-{run_id[:8]}"))
        if not options.dry_run:
            check_free(self.folder, run_id)
        plan = as_json(description | self.scheduler.plan(stages))
        if options.on_plan:
            options.on_plan(plan)
        if not options.dry_run:
            self.cache.make_room(plan["disk"]["to_store"], plan["disk"]["needed"])
        return plan

    def record(self) -> dict[str, Any]:
        """Where the command ran and what it cost, for results.json."""
        return {
            "versions": versions(),
            "device": self.launcher.runtime.description,
            "paths": self.scheduler.paths(),
            "out": str(self.folder),
            "jobs": self.scheduler.counts,
            "stage_seconds": {title: round(seconds, 2) for title, seconds in self.scheduler.seconds.items()},
            "seconds": round(time.perf_counter() - self.start, 2),
        }

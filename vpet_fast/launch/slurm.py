"""Tasks as Slurm job arrays, through submitit. The cache must be on storage that the nodes share."""

import contextlib
import json
import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vpet_fast.cache import Cache
from vpet_fast.devices import Runtime
from vpet_fast.errors import VPetError
from vpet_fast.launch.local import Task
from vpet_fast.launch.remote import ATTEMPTS, RemoteLauncher, work

DEFAULTS = {"jobs": "16", "time": "4:00:00", "job-name": "vpet-fast", "requeue": True}
GPU_DEFAULTS = {"gres": "gpu:1", "cpus-per-task": "8", "mem": "32G"}
# sbatch refuses, or adds up, a default and another way to ask for the same thing.
_RIVALS = {"gres": "gpus", "cpus-per-task": "cpus-per-", "mem": "mem-per-", "requeue": "no-requeue"}
_RESERVED = ("array", "output", "error", "signal", "nodes", "ntasks", "ntasks-per-node", "wait")
REQUEUES = 100  # how often one Slurm job may be requeued at its time limit
ASSUMED_RATE = {"cuda": 1e14, "cpu": 1e11}  # FLOP/s, for plans and progress bars: no node is at hand


def parse_options(text: str, gpu: bool) -> dict[str, Any]:
    """sbatch's long options and "jobs", from words such as time=60 or exclusive, over the defaults."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise VPetError(f"cannot read the Slurm options {text!r}: {error}") from error
    given: dict[str, Any] = {}
    for word in words:
        if not (match := re.fullmatch(r"(?:--)?([a-z][a-z_-]+)(?:=(.+))?", word)):
            raise VPetError(
                f"cannot read the Slurm option {word!r}: give sbatch's long options as NAME=VALUE"
            )
        given[match[1].replace("_", "-")] = match[2] or True
    if taken := [name for name in _RESERVED if name in given]:
        raise VPetError(f"the Slurm option {taken[0]} cannot be changed; jobs=N limits the jobs at once")
    options = {
        name: value
        for name, value in (DEFAULTS | (GPU_DEFAULTS if gpu else {})).items()
        if not (name in _RIVALS and any(other.startswith(_RIVALS[name]) for other in given))
    } | given
    if not re.fullmatch(r"[1-9]\d{0,2}", str(options["jobs"])):
        raise VPetError(f"the Slurm option jobs must be from 1 to 999, not {options['jobs']}")
    return options


class _Nodes(Runtime):
    """Stands in for the nodes' devices in a plan, since the submit host may have none like them."""

    @property
    def description(self) -> str:
        return f"Slurm {'GPU' if self.gpu else 'CPU'} nodes, {self.precision}"

    def product_rate(self) -> float:
        return ASSUMED_RATE[self.device.type]


@dataclass(frozen=True)
class _Share:
    """What one Slurm job runs. It appends its progress to the file `news`."""

    setup: bytes
    device: str
    tasks: Sequence[Task]
    news: Path

    def __call__(self) -> str | None:
        """Runs the tasks. Returns the message of the error that stopped them, if one did."""
        try:
            with self.news.open("a", buffering=1) as file:
                for task in self.tasks:
                    work(self.setup, self.device, task, lambda news: print(json.dumps(news), file=file))
        except (VPetError, OSError) as error:
            return str(error)
        return None

    def checkpoint(self) -> Any:
        """submitit asks what to requeue: the same again, since the cache holds what is done."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class SlurmLauncher(RemoteLauncher):
    """Submits each wave of tasks as one job array, and resubmits the jobs that end without a result."""

    def __init__(self, cache: Cache, devices: Sequence[str], options: str) -> None:
        if list(devices) not in ([], ["cuda"], ["cpu"]):
            raise VPetError("Slurm chooses the GPUs: leave the devices out, or give cpu for CPU nodes")
        gpu = list(devices) != ["cpu"]
        self._options = parse_options(options, gpu)
        super().__init__(cache, "cpu", threads=None)
        # The precision is part of every key, so it must not depend on this host or on the node a job gets.
        self.runtime = _Nodes(torch.device("cuda" if gpu else "cpu"), "bf16" if gpu else "fp32")
        self.slots = int(self._options.pop("jobs"))
        self._queued: dict[Any, _Share] = {}  # by submitit's job
        self._folder: Path | None = None  # holds their pickles, logs and news files
        self._heard: dict[Path, int] = {}  # the bytes already read of each news file

    @property
    def has_idle_cores(self) -> bool:
        """A submit host's cores are everyone's."""
        return False

    def _run(self, tasks: Sequence[Task]) -> None:
        root, device = self.context.cache.root / "slurm", self.runtime.device.type
        try:
            root.mkdir(parents=True, exist_ok=True)
            folder = self._folder = Path(tempfile.mkdtemp(dir=root))  # private, as it holds pickles
            shares = [
                _Share(self.setup, device, tasks[i :: self.slots], folder / f"{i}.news")
                for i in range(min(self.slots, len(tasks)))
            ]
            for attempt in range(1, ATTEMPTS + 1):
                self._submit(shares, folder)
                if not (lost := self._wait()):
                    break
                shares, job = list(lost.values()), next(iter(lost))
                death = f"Slurm job {job.job_id} ended without a result (see {job.paths.stdout})"
                if attempt == ATTEMPTS:
                    raise VPetError(f"{death}, {ATTEMPTS} times over. Is the cache on shared storage?")
                logging.getLogger("vpet_fast").warning("%s: trying again", death)
        except OSError as error:
            raise VPetError(f"cannot run Slurm jobs from {root}: {error}") from error
        shutil.rmtree(folder, ignore_errors=True)
        self.context.cache.tidy()  # listing its folders also makes NFS forget which entries were missing

    def _submit(self, shares: list[_Share], folder: Path) -> None:
        try:
            import submitit
        except ImportError as error:
            raise VPetError("Slurm needs submitit: install vpet-fast with its extra [slurm]") from error
        if not shutil.which("srun"):
            raise VPetError("Slurm's commands are not on the PATH: run this on a submit host")
        executor = submitit.SlurmExecutor(folder, max_num_timeout=REQUEUES, max_pickle_size_gb=math.inf)
        # This process has downloaded the weights already, and a node may have no network.
        setup = f"export HF_HUB_OFFLINE=1 PYTHONPATH={shlex.quote(os.pathsep.join(sys.path))}"
        executor.update_parameters(
            setup=[setup],
            stderr_to_stdout=True,
            array_parallelism=self.slots,
            additional_parameters={name.replace("-", "_"): value for name, value in self._options.items()},
            # Some versions of srun do not inherit this from sbatch.
            srun_args=[f"--{k}={v}" for k, v in self._options.items() if k == "cpus-per-task"],
        )
        try:
            self._queued = dict(zip(executor.submit_array(shares), shares, strict=True))
        except submitit.core.utils.FailedJobError as error:
            raise VPetError(f"sbatch refused the job: {' '.join(str(error).split())}") from error

    def _wait(self) -> dict[Any, _Share]:
        """Waits until the queue is empty. Returns the jobs that left it without a result."""
        lost, start = {}, time.monotonic()
        asked = start
        while self._queued:
            time.sleep(min(2, 0.1 + (time.monotonic() - start) / 60))
            gone = set()
            if (now := time.monotonic()) - asked > min(30, 1 + (now - start) / 10):  # spare the controller
                gone, asked = self._gone(), now
            for job, share in list(self._queued.items()):
                os.scandir(share.news.parent).close()  # makes NFS look again
                finished = job.paths.result_pickle.exists()
                self._listen(share.news)
                if finished or job in gone:
                    del self._queued[job]
                    if not finished:
                        lost[job] = share
                    elif message := job.result():
                        raise VPetError(message)
        return lost

    def _gone(self) -> set[Any]:
        """Asks squeue, as submitit's sacct says nothing on a cluster without accounting."""
        command = ["squeue", "--noheader", "--all", "--array", "--format=%i", f"--user={os.getuid()}"]
        plain = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        answer = subprocess.run(command, capture_output=True, text=True, env=plain)
        listed = set(answer.stdout.split())
        return {job for job in self._queued if job.job_id not in listed and not answer.returncode}

    def _listen(self, news: Path) -> None:
        with contextlib.suppress(FileNotFoundError), news.open("rb") as file:
            file.seek(self._heard.get(news, 0))
            # NFS shows zeros for bytes that are still on their way.
            while (line := file.readline()).endswith(b"\n") and b"\0" not in line:
                self._heard[news] = file.tell()
                self._hear(json.loads(line))

    def _stop(self) -> None:
        if self._queued:
            subprocess.run(["scancel", "--quiet", *(job.job_id for job in self._queued)])
        for stored in self._folder.glob("*.pkl") if self._folder else ():  # the logs stay
            stored.unlink(missing_ok=True)
        self._queued, self._folder = {}, None

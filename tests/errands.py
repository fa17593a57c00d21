"""Jobs that do to their worker what a test needs. Workers import this module, so it stays light."""

import logging
import os
import signal
import time
from dataclasses import dataclass

import psutil

from vpet_fast.errors import VPetError
from vpet_fast.jobs import Job


@dataclass(frozen=True, eq=False)
class Errand(Job):
    """Logs its process in the file `log`, and acts out the next word of `script` at each attempt."""

    kind = "outputs"
    version = 1
    log: str
    script: str = "finish"
    ballast: str = ""

    def attempts(self):
        try:
            with open(self.log) as file:  # noqa: PTH123
                return [int(line) for line in file]
        except FileNotFoundError:
            return []

    def run(self, context):
        act = self.script.split()[len(self.attempts())]
        with open(self.log, "a") as file:  # noqa: PTH123
            print(os.getpid(), file=file)
        context.report(self.digest, 0.5)
        with context.cache.write(self.kind, self.digest) as entry:
            entry.meta = {name: os.environ.get(name) for name in ("HF_HUB_OFFLINE", "SLURM_RESTART_COUNT")}
            if act == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            elif act == "refuse":
                raise VPetError("a.png: no good")
            elif act == "warn":
                logging.getLogger("vpet_fast").warning("going on without it")
            elif act == "wait":
                time.sleep(100)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

"""Where jobs run: in this process, in one worker process a device, or on a Slurm cluster."""

from collections.abc import Sequence

from vpet_fast.cache import Cache
from vpet_fast.devices.selection import default_devices
from vpet_fast.errors import VPetError
from vpet_fast.launch import remote
from vpet_fast.launch.local import Launcher
from vpet_fast.launch.slurm import SlurmLauncher
from vpet_fast.launch.workers import WorkerPool

__all__ = ["Launcher", "open_launcher"]


def open_launcher(
    cache: Cache, devices: str | Sequence[str] | None = None, slurm: str | None = None
) -> Launcher:
    """Chooses where jobs run.

    Args:
        cache: where the jobs write their entries.
        devices: names, or one string with commas. The default is every usable GPU, or else the CPU.
        slurm: sbatch options, which may be empty, to run on a cluster instead.
    """
    if remote.in_worker:
        raise VPetError('a module starts a sweep when imported: put the call under if __name__ == "__main__"')
    names = [name.strip() for name in (devices.split(",") if isinstance(devices, str) else devices or ())]
    if "" in names:
        raise VPetError(f"the devices {devices!r} hold an empty name: give them as cuda:0,cuda:1")
    if slurm is not None:
        return SlurmLauncher(cache, names, slurm)
    names = names or default_devices()
    return WorkerPool(cache, names) if len(names) > 1 else Launcher(cache, *names)

"""Which devices can be used, and why a GPU that is present cannot."""

import functools
import logging
import re
import shutil
import warnings

import torch

from vpet_fast.errors import VPetError

_INSTALL = "install a PyTorch build that suits it (pytorch.org/get-started)"


def parse_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, once it is checked. The default is the first usable GPU, or else the CPU."""
    kind, _, index = str(name or default_devices()[0]).partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    if kind == "cuda" and (obstacle := _cuda_obstacle()):
        raise VPetError(f"cannot use {name}: {obstacle}")
    if kind == "cuda" and (index or "0").isdigit() and int(index or 0) < torch.cuda.device_count():
        device = torch.device("cuda", int(index or 0))
        if obstacle := _card_obstacle(device):
            raise VPetError(f"cannot use {device}: {obstacle}")
        return device
    present = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    raise VPetError(f"no device {str(name)!r} here: choose from {', '.join(present)}")


def survey() -> dict[str, str | None]:
    """Each GPU's name, with the reason why it cannot be used or None."""
    if obstacle := _cuda_obstacle():
        return {"cuda": obstacle}
    return {f"cuda:{i}": _card_obstacle(torch.device("cuda", i)) for i in range(torch.cuda.device_count())}


def default_devices() -> list[str]:
    """Every usable GPU, or else the CPU. It says once why a GPU is left out."""
    found = survey()
    for name, obstacle in found.items():
        if obstacle:
            say_once(f"Not using {name}: {obstacle}")
    return [name for name, obstacle in found.items() if not obstacle] or ["cpu"]


@functools.cache
def say_once(line: str) -> None:
    """Logs a warning unless this process already has."""
    logging.getLogger("vpet_fast").warning(line)


def first_line(error: BaseException) -> str:
    """The error's type and the start of its message."""
    message = str(error).strip().partition("\n")[0][:240]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _cuda_obstacle() -> str | None:
    """Why CUDA does not start although the machine has a GPU."""
    if not torch.backends.cuda.is_built():
        return f"this PyTorch has no CUDA, so {_INSTALL}" if shutil.which("nvidia-smi") else None
    with warnings.catch_warnings(action="ignore"):  # the line below replaces PyTorch's paragraph
        # `device_count` asks the driver's management library, which answers even if CUDA cannot start.
        if torch.cuda.is_available() or not torch.cuda.device_count():
            return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        return f"CUDA {torch.version.cuda} does not start ({cause}), so update the driver or {_INSTALL}"
    return None


def _card_obstacle(device: torch.device) -> str | None:
    """Why this build of PyTorch cannot run on the card."""
    builds = re.findall(r"\b(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))  # none under ROCm
    with warnings.catch_warnings(action="ignore"):
        major, minor = torch.cuda.get_device_capability(device)
    # A binary (sm) serves later cards of its own generation. PTX (compute) serves every later card.
    if not builds or any(
        int(code) <= 10 * major + minor and (kind == "compute" or int(code) // 10 == major)
        for kind, code in builds
    ):
        return None
    return f"PyTorch {torch.__version__} has no code for this card (sm_{major}{minor}), so {_INSTALL}"

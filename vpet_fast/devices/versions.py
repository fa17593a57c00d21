"""The versions of the libraries that compute."""

import importlib.metadata
import platform

from vpet_fast import __version__

_LIBRARIES = ("torch", "timm", "triton", "faiss-gpu", "faiss-cpu", "numpy", "pillow")


def versions() -> dict[str, str]:
    """The version of each that is installed, by name."""
    installed = {name: d.version for name in _LIBRARIES for d in importlib.metadata.distributions(name=name)}
    return {"vpet-fast": __version__, "python": platform.python_version()} | installed

"""A classifier from a few labelled images and many unlabelled ones, by V-PET."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from vpet_fast.errors import VPetError

if TYPE_CHECKING:
    from vpet_fast.annotation.suggestions import suggest
    from vpet_fast.api import sweep
    from vpet_fast.embedding import embed
    from vpet_fast.estimator import VPETClassifier
    from vpet_fast.paper.commands import analyze, benchmark
    from vpet_fast.runs.classifier import load

__version__ = "0.4.0"
__all__ = ["VPETClassifier", "VPetError", "analyze", "benchmark", "embed", "load", "suggest", "sweep"]

# By default, PyTorch's threads spin for milliseconds while they wait for each other. If another program takes
# a core, training is then five times slower. OpenMP reads this when PyTorch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

# Imported on first use, since PyTorch takes seconds to load.
_FUNCTIONS = {
    "VPETClassifier": "estimator",
    "analyze": "paper.commands",
    "benchmark": "paper.commands",
    "embed": "embedding",
    "load": "runs.classifier",
    "suggest": "annotation.suggestions",
    "sweep": "api",
}
_MODULES = ("data", "export", "objectives", "tuners", "validators")


def __dir__() -> list[str]:
    return sorted({*__all__, *_MODULES, "__version__"})


def __getattr__(name: str) -> Any:
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

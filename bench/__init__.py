"""Benchmarks: `python -m bench --help`, from a checkout that need not be installed."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [str(ROOT / folder) for folder in (".", "kernels", "cli")]

sys.path.append(str(ROOT / "kernels"))

"""Benchmarks: `python -m bench --help`, from a checkout that need not be installed."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "kernels"))

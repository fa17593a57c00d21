"""Benchmarks: `python -m bench --help`, from a checkout that need not be installed."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [str(ROOT / folder) for folder in (".", "kernels", "cli")]

ENVIRONMENT = dict(os.environ)  # for commands that are timed in a process of their own
# Peers keep OpenMP's own spinning, which is the fastest on an idle machine. In one process, ours has it too.
os.environ.setdefault("GOMP_SPINCOUNT", "0" if os.environ.get("OMP_WAIT_POLICY") == "PASSIVE" else "300000")
sys.path.append(str(ROOT / "kernels"))

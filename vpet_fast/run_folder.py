"""A sweep's output folder."""

import json
from pathlib import Path
from typing import Any

from vpet_fast.data.atomic import replacing
from vpet_fast.errors import VPetError
from vpet_fast.jobs import Worker
from vpet_fast.pipeline import Outcome

RESULTS = "results.json"


def check_free(folder: Path, run_id: str) -> None:
    """Refuses a folder that holds a different run."""
    if (folder / RESULTS).exists() and json.loads((folder / RESULTS).read_bytes()).get("run_id") != run_id:
        raise VPetError(f"{folder} holds a different run: choose another --out, or remove it")


def write(folder: Path, results: dict[str, Any], outcome: Outcome, worker: Worker) -> None:
    check_free(folder, results["run_id"])
    with replacing(folder / RESULTS) as scratch:
        scratch.write_text(json.dumps(results, indent=1, allow_nan=False), "utf-8")

"""Writes a sweep's output folder. Each file names its run, so that nothing else is ever replaced."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import SoftFileLock

from vpet_fast.runs import model_file
from vpet_fast.runs import pseudo_labels
from vpet_fast.runs import report
from vpet_fast.encoders import Backbone
from vpet_fast.errors import VPetError
from vpet_fast.jobs import JobContext
from vpet_fast.runs.model_file import StoredModel
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.objectives import Sizes
from vpet_fast.recipes.stages import SweepResult
from vpet_fast.runs.files import MODEL, PSEUDO_LABELS, REPORT, RESULTS, check_writable, read_results

LOCK = ".vpet-fast.lock"
STAGING = ".vpet-fast.partial"
_HEADERS: dict[str, Callable[[Path], dict[str, Any]]] = {
    RESULTS: lambda path: read_results(path.parent),
    MODEL: model_file.read_header,
    PSEUDO_LABELS: pseudo_labels.read_header,
    REPORT: report.read_header,
}


def locked(folder: Path) -> SoftFileLock:
    """A marker file, since NFS may refuse real locks. One left by a dead process of this host is broken."""
    return SoftFileLock(folder / LOCK, timeout=300)


def check_free(folder: Path, run_id: str) -> None:
    """Refuses a folder that cannot be written, or where writing would replace what is not this run's."""
    check_writable(folder)
    for name, read_header in _HEADERS.items():
        if not os.path.lexists(folder / name):
            continue
        try:
            owner = read_header(folder / name)["run_id"]
        except VPetError as error:
            if not os.path.lexists(folder / name):  # another sweep is replacing it right now
                continue
            raise VPetError(f"{error}; move that file away, or choose another --out") from error
        if owner != run_id:
            raise VPetError(f"{folder} holds a different run: choose another --out, or remove it")


def write(folder: Path, results: dict[str, Any], outcome: SweepResult, context: JobContext) -> None:
    """All files are made aside and then moved in, results.json last: a folder that has it is complete."""
    staging = folder / STAGING
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            check_free(folder, results["run_id"])  # much may have happened during training
            shutil.rmtree(staging, ignore_errors=True)  # of a killed sweep
            staging.mkdir()
            try:
                _fill(staging, folder, results, outcome, context)
                _move(staging, folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except (OSError, VPetError) as error:
        cause = (
            f"cannot write in {folder}: {error.strerror or error}" if isinstance(error, OSError) else error
        )
        raise VPetError(f"{cause}. The training is cached, so the same sweep ends quickly") from error


def _fill(staging: Path, folder: Path, results: dict[str, Any], outcome: SweepResult, context: JobContext) -> None:
    run_id, builder, labels = results["run_id"], outcome.builder, None
    model = _model(run_id, outcome, context)
    if not _is_stored(model, folder / MODEL):
        model.save(staging / MODEL)
    if outcome.pseudo_labels is not None:
        labels = pseudo_labels.unlabelled(builder, outcome.pseudo_labels, context)
        pseudo_labels.store(staging / PSEUDO_LABELS, run_id, builder, labels)
    (staging / REPORT).write_text(
        report.render(results, outcome, context, labels), "utf-8", "backslashreplace"
    )
    (staging / RESULTS).write_text(json.dumps(results, indent=1, allow_nan=False), "utf-8")


def _move(staging: Path, folder: Path) -> None:
    files = sorted(staging.iterdir(), key=lambda file: file.name == RESULTS)
    for file in files:
        with file.open("r+b") as written:
            os.fsync(written.fileno())
    (folder / RESULTS).unlink(missing_ok=True)
    for file in files:
        file.replace(folder / file.name)


def _model(run_id: str, outcome: SweepResult, context: JobContext) -> StoredModel:
    job = outcome.final.winner
    backbone, params = job.backbone.load(), job.params(context)
    for name in OBJECTIVES[job.trial.objective].init_params(Sizes(job.classes, backbone.arch.width, 1)):
        del params[name]  # they serve only the loss
    if job.trial.peft == "full":  # the pretrained weights would double the file for nothing
        backbone = Backbone(backbone.arch, backbone.state | {n: params.pop(n) for n in backbone.parameters})
    classes = outcome.builder.data.classes
    return StoredModel(run_id, classes, job.backbone.name, backbone, job.trial.peft, params)


def _is_stored(model: StoredModel, path: Path) -> bool:
    """Checking a backbone's worth of bytes takes a fraction of the time of writing them again."""
    with contextlib.suppress(VPetError):
        return model_file.read_model(path).checksum == model.checksum
    return False

"""Writes a sweep's output folder. Each file names its run, so that nothing else is ever replaced."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import SoftFileLock, Timeout

from vpet_fast import atomic
from vpet_fast.encoders import Backbone
from vpet_fast.errors import VPetError
from vpet_fast.jobs import JobContext
from vpet_fast.objectives import OBJECTIVES, Sizes
from vpet_fast.recipes.stages import SweepResult
from vpet_fast.runs import calibration, kept_images, model_file, pseudo_labels, report, trust
from vpet_fast.runs.files import MODEL, PSEUDO_LABELS, REPORT, RESULTS, check_writable, read_results
from vpet_fast.runs.model_file import StoredModel
from vpet_fast.runs.seen import Seen

LOCK = ".vpet-fast.lock"
LOCK_SECONDS = 5  # it is held only to rename files, so an older one was left by a dead process
_HEADERS: dict[str, Callable[[Path], dict[str, Any]]] = {
    RESULTS: lambda path: read_results(path.parent),
    MODEL: model_file.read_header,
    PSEUDO_LABELS: pseudo_labels.read_header,
    REPORT: report.read_header,
    kept_images.NAME: kept_images.read_header,
}
FILES = tuple(_HEADERS)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder's lock. That is a marker file, since NFS may refuse real locks."""
    lock, age = SoftFileLock(folder / LOCK), 0.0
    with contextlib.suppress(FileNotFoundError):
        age = max(0.0, time.time() - (folder / LOCK).stat().st_mtime)
    patience = max(0.0, LOCK_SECONDS - age)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=patience)
        except Timeout:
            logging.getLogger("vpet_fast").warning("Removing %s, which a stopped run left", folder / LOCK)
            (folder / LOCK).unlink(missing_ok=True)
            patience = LOCK_SECONDS
    try:
        yield
    finally:
        lock.release()


def check_free(folder: Path, run_id: str) -> None:
    """Refuses a folder that cannot be written, or where writing would replace what is not this run's."""
    check_writable(folder)
    foreign = []
    for name, read_header in _HEADERS.items():
        try:
            foreign += (
                [name]
                if os.path.lexists(folder / name) and read_header(folder / name)["run_id"] != run_id
                else []
            )
        except VPetError as error:
            if os.path.lexists(folder / name):  # or else another sweep is replacing it right now
                raise VPetError(f"{error}; move that file away, or choose another --out") from error
    if foreign:
        raise VPetError(
            f"{folder} holds a different run: choose another --out, or move away its {', '.join(foreign)}"
        )


def publish(
    folder: Path, fill: Callable[[Path], None], check: Callable[[], None], marker_last: bool = True
) -> None:
    """Writes a run's files aside, and moves them into `folder` under its lock.

    Args:
        folder: the output folder.
        fill: writes the files in the folder that it is given.
        check: raises if `folder` has become another run's during training.
        marker_last: whether results.json comes last, to mark the folder complete, or first, to claim it.
    """
    try:
        with atomic.staging(folder) as scratch:
            fill(scratch)
            atomic.flush(scratch)
            with locked(folder):
                check()
                (folder / RESULTS).unlink(missing_ok=True)
                for file in sorted(scratch.iterdir(), key=lambda file: (file.name == RESULTS) == marker_last):
                    atomic.move(file, folder / file.name)
    except (OSError, VPetError) as error:
        cause = (
            f"cannot write in {folder}: {error.strerror or error}" if isinstance(error, OSError) else error
        )
        raise VPetError(f"{cause}. The training is cached, so the same command ends quickly") from error


def write(
    folder: Path, results: dict[str, Any], outcome: SweepResult, context: JobContext, keep_images: bool = True
) -> None:
    """Writes a sweep's files. A folder that has results.json is complete."""
    publish(
        folder,
        lambda scratch: _fill(scratch, folder, results, outcome, context, keep_images),
        lambda: check_free(folder, results["run_id"]),
    )


def restore(folder: Path, results: dict[str, Any], files: dict[str, bytes]) -> None:
    """Writes a finished run in `folder`, from its `results` and the content of its other `files`."""

    def fill(scratch: Path) -> None:
        for name, content in files.items():
            (scratch / name).write_bytes(content)
        if kept_images.NAME in files:
            kept_images.make_private(scratch / kept_images.NAME)
        (scratch / RESULTS).write_text(json.dumps(results | {"out": str(folder)}, indent=1), "utf-8")

    check_free(folder, results["run_id"])
    publish(folder, fill, lambda: check_free(folder, results["run_id"]))


def _fill(
    staging: Path,
    folder: Path,
    results: dict[str, Any],
    outcome: SweepResult,
    context: JobContext,
    keep_images: bool,
) -> None:
    run_id, builder, labels = results["run_id"], outcome.builder, None
    model = _model(results, outcome, context)
    if not _is_stored(model, folder / MODEL):
        model.save(staging / MODEL)
    if outcome.pseudo_labels is not None:
        labels = pseudo_labels.unlabelled(builder, outcome.pseudo_labels, context)
        pseudo_labels.store(staging / PSEUDO_LABELS, run_id, builder, labels)
    if keep_images and not (folder / kept_images.NAME).exists():  # `check_free` refuses another run's
        kept_images.write(staging / kept_images.NAME, run_id, builder, model.backbone_name, context)
    (staging / REPORT).write_text(
        report.render(results, outcome, context, labels), "utf-8", "backslashreplace"
    )
    (staging / RESULTS).write_text(json.dumps(results, indent=1, allow_nan=False), "utf-8")


def _model(results: dict[str, Any], outcome: SweepResult, context: JobContext) -> StoredModel:
    job = outcome.final.winner
    backbone, params = job.backbone.load(), job.params(context)
    for name in OBJECTIVES[job.trial.objective].init_params(Sizes(job.classes, backbone.arch.width, 1)):
        del params[name]  # they serve only the loss
    if job.trial.peft == "full":  # the pretrained weights would double the file for nothing
        backbone = Backbone(backbone.arch, backbone.state | {n: params.pop(n) for n in backbone.parameters})
    data = outcome.builder.data
    return StoredModel(
        results["run_id"],
        data.classes,
        job.backbone.name,
        backbone,
        job.trial.peft,
        calibration.fold(params, results["calibration"]["temperature"]),
        data.value_range,
        strict=True,
        calibration=results["calibration"]["kind"],
        familiar=trust.familiar(outcome, context, backbone),
        seen=Seen.of(data, trust.uses_pool(outcome.builder)),
    )


def _is_stored(model: StoredModel, path: Path) -> bool:
    """True if the file holds this model. Checking it is much faster than writing it again."""
    with contextlib.suppress(VPetError):
        stored = model_file.read_model(path)
        return (stored.run_id, stored.checksum) == (model.run_id, model.checksum)
    return False

"""The files of a run folder, and the checks that its readers and writers share. Needs no PyTorch."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from vpet_fast.errors import VPetError

FORMAT = 2  # of the folder and of every file in it
RESULTS = "results.json"
MODEL = "model.safetensors"
PSEUDO_LABELS = "pseudo_labels.parquet"
REPORT = "report.html"


def parse_header(path: Path, text: str | bytes) -> dict[str, Any]:
    """Parses the JSON in which one of these files gives its format and its run."""
    try:
        header = json.loads(text)
        newer, _ = header["format"] > FORMAT, header["run_id"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise VPetError(f"{path} was not written by vpet-fast, or is damaged") from error
    if newer:
        raise VPetError(
            f"{path} has format {header['format']}, and this vpet-fast reads up to {FORMAT}: upgrade it"
        )
    return header


def read_results(folder: Path) -> dict[str, Any]:
    """The content of a finished run's results.json."""
    try:
        return parse_header(folder / RESULTS, (folder / RESULTS).read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        cause = f"it has no {RESULTS}" if folder.is_dir() else "there is no such folder"
        raise VPetError(f"{folder} is not a finished run: {cause}") from error
    except OSError as error:
        raise VPetError(f"cannot read {folder / RESULTS}: {error.strerror}") from error


def check_writable(folder: Path) -> None:
    """Tries to write where the folder is or would be made, and leaves nothing there."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        if not nearest.is_dir():
            raise VPetError(f"cannot write in {folder}: {nearest} is not a folder")
        with contextlib.suppress(FileNotFoundError):
            folder.stat()  # raises if no folder can have this name
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise VPetError(f"cannot write in {folder}: {error.strerror}") from error


def check_output(path: Path, force: bool, is_folder: bool = False) -> None:
    """Refuses, before any work is done, an output that cannot be written or would replace something."""
    check_writable(path.parent)
    if os.path.lexists(path):
        if not (path.is_dir() if is_folder else path.is_file()):
            raise VPetError(f"{path} is not a {'folder' if is_folder else 'file'}: choose another --out")
        if not force:
            raise VPetError(f"{path} exists: choose another --out, or replace it with --force")

"""A trained model in formats that load without this package."""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vpet_fast import atomic
from vpet_fast.config import choose
from vpet_fast.errors import VPetError
from vpet_fast.export import int8, preprocess, to_onnx, to_timm
from vpet_fast.export.int8 import Report
from vpet_fast.runs.files import MODEL, check_output
from vpet_fast.runs.model_file import StoredModel, read_model

__all__ = ["FORMATS", "Exported", "export"]

# While an export moves its files in, this one lists them, so that a repeat after a kill may replace them.
UNFINISHED = ".vpet-fast.export"
INT8 = "onnx-int8"  # written only if it is asked for, since it needs images and may be refused


class Format(NamedTuple):
    """How to write one format, and why a model may not have it."""

    name: str  # of its file or folder
    write: Callable[..., Any]  # takes the model and the path
    obstacle: Callable[[StoredModel], str | None] = lambda model: None


FORMATS = {
    "safetensors": Format(MODEL, StoredModel.save),
    "onnx": Format("model.onnx", to_onnx.write, to_onnx.obstacle),
    INT8: Format("model.int8.onnx", int8.write, int8.obstacle),
    "timm": Format("timm", to_timm.write_merged, to_timm.merged_obstacle),
    "peft": Format("peft", to_timm.write_adapter, to_timm.adapter_obstacle),
}


class _Paths(NamedTuple):
    written: dict[str, Path]
    skipped: dict[str, str]  # the formats that do not apply, and why


class Exported(_Paths):
    """What `export` did. It unpacks into `written` and `skipped`, and `int8` reports on that format."""

    int8: Report | None = None


def export(
    source: str | os.PathLike[str],
    formats: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
    images: Any = None,
) -> Exported:
    """Writes a trained model in other formats. No file appears until all are made.

    A folder with an ONNX, timm or peft model also gets the package `preprocess`, which reads images for it.

    Args:
        source: a run folder, or a safetensors file that vpet-fast wrote.
        formats: any of safetensors, onnx, onnx-int8, timm and peft; by default all that apply to the model,
            except onnx-int8.
        out: a folder, by default RUN/export, or the name of one .safetensors or .onnx file.
        force: whether to replace files that are already there.
        images: a folder or a list of images to calibrate and check onnx-int8 on; by default the run's own.
    """
    model, source = read_model(source), Path(source).expanduser()
    folder = Path(out).expanduser() if out else (source if source.is_dir() else source.parent) / "export"
    usual = [kind for kind in FORMATS if kind != INT8]
    names = {kind: FORMATS[choose("format", kind, FORMATS)].name for kind in formats or usual}
    if single := (kind := folder.suffix[1:].lower()) in ("safetensors", "onnx"):
        kind = INT8 if kind == "onnx" and INT8 in formats else kind
        if set(formats) - {kind}:
            raise VPetError(f"{folder} can hold only the format {kind}: give a folder as --out")
        folder, names = folder.parent, {kind: folder.name}
    if images is not None and INT8 not in names:
        raise VPetError(f"only the format {INT8} uses images: add --format {INT8}")
    skipped = {kind: why for kind in names if (why := FORMATS[kind].obstacle(model))}
    if skipped and (formats or single):
        raise VPetError("; ".join(f"cannot export to {kind}: {why}" for kind, why in skipped.items()))
    names = {kind: name for kind, name in names.items() if kind not in skipped}
    parts = {kind: FORMATS[kind]._replace(name=name) for kind, name in names.items()}
    if INT8 in parts:
        parts[INT8] = parts[INT8]._replace(
            write=partial(int8.write, pixels=int8.sample(model, source, images))
        )
    try:
        wanted = not single and names.keys() != {"safetensors"}
        if wanted and (force or not preprocess.is_written(model, folder / preprocess.NAME)):
            parts[preprocess.NAME] = Format(preprocess.NAME, preprocess.write)
        reports = _write(model, parts, folder, force)
    except OSError as error:
        raise VPetError(f"cannot write in {folder}: {error.strerror or error}") from error
    exported = Exported({kind: folder / name for kind, name in names.items()}, skipped)
    exported.int8 = reports.get(INT8)
    return exported


def _write(model: StoredModel, parts: dict[str, Format], folder: Path, force: bool) -> dict[str, Any]:
    """Writes the parts, and returns what each one's writer returned."""
    marker = folder / UNFINISHED
    unfinished = marker.read_text("utf-8").splitlines() if marker.is_file() else []

    def signed(name: str) -> str:
        return json.dumps([model.checksum, name])

    def check(name: str, is_folder: bool) -> None:
        check_output(folder / name, force or signed(name) in unfinished, is_folder)

    for part in parts.values():
        check(part.name, is_folder=not Path(part.name).suffix)
    with atomic.staging(folder) as scratch:
        reports = {kind: part.write(model, scratch / part.name) for kind, part in parts.items()}
        made = list(scratch.iterdir())  # a large ONNX model has a second file
        for path in made:
            check(path.name, path.is_dir())
        marker.write_text("\n".join(signed(path.name) for path in made), "utf-8")
        atomic.move(scratch, folder)
        marker.unlink()
    return reports

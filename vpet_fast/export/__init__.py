"""A trained model in formats that load without this package."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from vpet_fast import atomic
from vpet_fast.config import choose
from vpet_fast.errors import VPetError
from vpet_fast.export import preprocess, to_onnx, to_timm
from vpet_fast.runs.files import MODEL, check_output
from vpet_fast.runs.model_file import StoredModel, read_model

__all__ = ["FORMATS", "Exported", "export"]

# While an export moves its files in, this one lists them, so that a repeat after a kill may replace them.
UNFINISHED = ".vpet-fast.export"


class Format(NamedTuple):
    """How to write one format, and why a model may not have it."""

    name: str  # of its file or folder
    write: Callable[[StoredModel, Path], None]
    obstacle: Callable[[StoredModel], str | None] = lambda model: None


FORMATS = {
    "safetensors": Format(MODEL, StoredModel.save),
    "onnx": Format("model.onnx", to_onnx.write, to_onnx.obstacle),
    "timm": Format("timm", to_timm.write_merged, to_timm.merged_obstacle),
    "peft": Format("peft", to_timm.write_adapter, to_timm.adapter_obstacle),
}


class Exported(NamedTuple):
    """What `export` did."""

    written: dict[str, Path]
    skipped: dict[str, str]  # the formats that do not apply, and why


def export(
    source: str | os.PathLike[str],
    formats: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Exported:
    """Writes a trained model in other formats. No file appears until all are made.

    A folder with an ONNX, timm or peft model also gets the package `preprocess`, which reads images for it.

    Args:
        source: a run folder, or a safetensors file that vpet-fast wrote.
        formats: any of safetensors, onnx, timm and peft; by default all that apply to the model.
        out: a folder, by default RUN/export, or the name of one .safetensors or .onnx file.
        force: whether to replace files that are already there.
    """
    model, source = read_model(source), Path(source).expanduser()
    folder = Path(out).expanduser() if out else (source if source.is_dir() else source.parent) / "export"
    names = {kind: FORMATS[choose("format", kind, FORMATS)].name for kind in formats or FORMATS}
    if single := (kind := folder.suffix[1:].lower()) in ("safetensors", "onnx"):
        if set(formats) - {kind}:
            raise VPetError(f"{folder} can hold only the format {kind}: give a folder as --out")
        folder, names = folder.parent, {kind: folder.name}
    skipped = {kind: why for kind in names if (why := FORMATS[kind].obstacle(model))}
    if skipped and (formats or single):
        raise VPetError("; ".join(f"cannot export to {kind}: {why}" for kind, why in skipped.items()))
    names = {kind: name for kind, name in names.items() if kind not in skipped}
    try:
        parts = [FORMATS[kind]._replace(name=name) for kind, name in names.items()]
        wanted = not single and names.keys() != {"safetensors"}
        if wanted and (force or not preprocess.is_written(model, folder / preprocess.NAME)):
            parts.append(Format(preprocess.NAME, preprocess.write))
        _write(model, parts, folder, force)
    except OSError as error:
        raise VPetError(f"cannot write in {folder}: {error.strerror or error}") from error
    return Exported({kind: folder / name for kind, name in names.items()}, skipped)


def _write(model: StoredModel, parts: list[Format], folder: Path, force: bool) -> None:
    marker = folder / UNFINISHED
    unfinished = marker.read_text("utf-8").splitlines() if marker.is_file() else []

    def signed(name: str) -> str:
        return json.dumps([model.checksum, name])

    def check(name: str, is_folder: bool) -> None:
        check_output(folder / name, force or signed(name) in unfinished, is_folder)

    for part in parts:
        check(part.name, is_folder=not Path(part.name).suffix)
    with atomic.staging(folder) as scratch:
        for part in parts:
            part.write(model, scratch / part.name)
        made = list(scratch.iterdir())  # a large ONNX model has a second file
        for path in made:
            check(path.name, path.is_dir())
        marker.write_text("\n".join(signed(path.name) for path in made), "utf-8")
        atomic.move(scratch, folder)
        marker.unlink()

"""model.safetensors: a trained model with all that it needs to predict."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from vpet_fast.config import digest, set_fields
from vpet_fast.encoders import Architecture, Backbone, short_name
from vpet_fast.errors import VPetError
from vpet_fast.runs.familiarity import Familiar
from vpet_fast.runs.files import FORMAT, MODEL, parse_header, read_results
from vpet_fast.runs.seen import Seen
from vpet_fast.tuners import TUNERS, Tuner, Weights

KEY = "vpet_fast"  # of the header in the file's metadata


@dataclass(frozen=True, eq=False)
class StoredModel:
    """The content of a model file."""

    run_id: str
    classes: tuple[str, ...]
    backbone_name: str
    backbone: Backbone
    peft: str
    params: Weights  # the trainables and the head
    value_range: tuple[float, float] | None = None  # these two are the arguments of `load_image`
    strict: bool = False
    # Format 1 has none of the rest.
    calibration: str = "none"  # what the temperature that is folded into the head was fitted to
    familiar: Familiar | None = None
    seen: Seen | None = None

    @property
    def tuner(self) -> Tuner:
        if self.peft not in TUNERS:
            raise VPetError(
                f"this model was trained with the PEFT method {self.peft!r}, which is not built in: "
                "put it in vpet_fast.tuners.TUNERS first"
            )
        return TUNERS[self.peft]

    @property
    def preprocessing(self) -> dict[str, Any]:
        """What `load_image` and the encoder do to an image, for readers without this package."""
        arch = self.backbone.arch
        steps: dict[str, Any] = {"color": "RGB", "resize": "whole image", "interpolation": "bicubic"}
        steps |= {"value_range": self.value_range, "strict": self.strict}
        return steps | {"image_size": arch.image_size, "mean": arch.mean, "std": arch.std}

    @property
    def tensors(self) -> Weights:
        parts = {"backbone": self.backbone.state, "trained": self.params}
        if self.familiar:
            parts["familiar"] = {"centres": self.familiar.centres}
        if self.seen:
            parts["seen"] = {name: torch.from_numpy(hashes) for name, hashes in self.seen._asdict().items()}
        return {f"{part}.{name}": w for part, weights in parts.items() for name, w in weights.items()}

    @cached_property
    def checksum(self) -> str:
        """A hash of all that determines a prediction, since the safetensors format has none."""
        hashes = {n: (w.shape, xxhash.xxh3_64_hexdigest(w.numpy().data)) for n, w in self.tensors.items()}
        reading = [self.value_range, self.strict] if self.value_range or self.strict else []
        trust = [self.calibration, self.familiar.threshold] if self.familiar else []  # format 1 has neither
        return digest(hashes, self.classes, self.backbone.arch, self.peft, *reading, *trust)

    def save(self, path: Path) -> None:
        header = {
            "format": FORMAT,
            "run_id": self.run_id,
            "classes": self.classes,
            "backbone": short_name(self.backbone_name),
            "architecture": set_fields(self.backbone.arch),
            "peft": self.peft,
            "preprocessing": self.preprocessing,
            "calibration": self.calibration,
            "unfamiliar_above": self.familiar and self.familiar.threshold,
            "checksum": self.checksum,
        }
        save_tensors(self.tensors, path, {KEY: json.dumps(header)})


def save_tensors(tensors: Weights, path: Path, metadata: dict[str, str] | None = None) -> None:
    """`save_file` with the permissions and the errors of an ordinary write."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(None, str(error)) from error
    path.chmod(mode)


def read_header(path: Path) -> dict[str, Any]:
    try:
        path.open("rb").close()  # safetensors gives no cause
        with safe_open(path, "pt") as file:
            return parse_header(path, (file.metadata() or {}).get(KEY, ""))
    except OSError as error:
        raise VPetError(f"cannot read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise VPetError(f"{path} is not a {MODEL} of vpet-fast, or is cut short") from error


def read_model(source: str | os.PathLike[str]) -> StoredModel:
    """Reads the model of a run folder, or a model file under any name."""
    path = Path(source).expanduser()
    run_id = read_results(path)["run_id"] if path.is_dir() else None
    path = path / MODEL if run_id else path
    header, tensors = read_header(path), load_file(path)
    if run_id not in (None, header["run_id"]):
        raise VPetError(f"{path} is from another run than the rest of its folder")

    def part(prefix: str) -> Weights:
        return {name.removeprefix(prefix): w for name, w in tensors.items() if name.startswith(prefix)}

    try:
        backbone = Backbone(Architecture.from_json(header["architecture"]), part("backbone."))
        classes, steps = tuple(header["classes"]), header["preprocessing"]
        reading = steps.get("value_range") and tuple(steps["value_range"]), steps.get("strict", False)
        summary, seen = part("familiar."), {name: hashes.numpy() for name, hashes in part("seen.").items()}
        model = StoredModel(
            header["run_id"],
            classes,
            header["backbone"],
            backbone,
            header["peft"],
            part("trained."),
            *reading,
            calibration=header.get("calibration", "none"),
            familiar=Familiar(summary["centres"], header["unfamiliar_above"]) if summary else None,
            seen=Seen(**seen) if seen else None,
        )
        if model.checksum == header["checksum"]:
            return model
    except (KeyError, TypeError, AttributeError):
        pass
    raise VPetError(f"{path} is damaged: its content does not match its checksum")

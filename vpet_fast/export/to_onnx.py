"""The ONNX export."""

import contextlib
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from vpet_fast.devices import Runtime
from vpet_fast.encoders import create_encoder
from vpet_fast.engine import InferenceModel
from vpet_fast.errors import VPetError
from vpet_fast.runs.model_file import StoredModel

_OPSET = 18


def obstacle(model: StoredModel) -> str | None:
    """Why the model cannot be written, if there is a reason."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        return "it needs the extra, pip install 'vpet-fast[onnx]'"
    return None


def write(stored: StoredModel, path: Path) -> None:
    """Traces the encoder's own forward pass, from uint8 pixels to probabilities and the mark `unfamiliar`."""
    from onnxscript import optimizer
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    model = InferenceModel(
        create_encoder(stored.backbone, Runtime.on("cpu", "fp32")), stored.tuner, stored.params
    )
    model.encoder = model.encoder.traceable()

    class Graph(torch.nn.Module):
        def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
            features, logits = model(pixels)
            assert logits is not None
            return logits, logits.softmax(-1), *([stored.familiar.marks(features)] if stored.familiar else [])

    size = stored.backbone.arch.image_size
    with _tracing(stored.peft):
        program = torch.onnx.export(
            Graph().eval(),
            (torch.zeros(2, 3, size, size, dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=["logits", "probabilities", *(["unfamiliar"] if stored.familiar else [])],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=_OPSET,
            verbose=False,
            optimize=False,  # its rewrites take a third of the time, and a runtime makes its own
        )
    assert program is not None
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with the paths of this computer
    # The graph scales and normalises its input itself.
    steps = {name: value for name, value in stored.preprocessing.items() if name not in ("mean", "std")}
    facts = {"classes": stored.classes, "preprocessing": steps, "calibration": stored.calibration}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in facts.items()})
    program.save(path)


@contextlib.contextmanager
def _tracing(peft: str) -> Iterator[None]:
    """Hides the exporter's warnings, which are about PyTorch's internals. A user's own tuner may fail."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise VPetError(f"cannot export to onnx: PyTorch cannot trace {peft} ({cause})") from error
    finally:
        logger.setLevel(level)

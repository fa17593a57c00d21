"""The int8 ONNX export. It is calibrated on some images, and written only if it agrees on the others."""

import importlib.util
import itertools
import logging
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from vpet_fast.data import Unreadable, find_images, read_images
from vpet_fast.data.sources.memory import image_sources
from vpet_fast.errors import VPetError
from vpet_fast.export import to_onnx
from vpet_fast.runs import kept_images
from vpet_fast.runs.model_file import StoredModel

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_DISAGREEMENT = 3.0  # percent of the images that may get another label than from the float model
CALIBRATION_IMAGES = 100  # or a third of the images, if that is fewer
MIN_IMAGES, MAX_IMAGES = 30, 1000
FLOAT_SHARES = (0, 0.08, 0.25, 0.5)  # of the layers, from the first on, that each attempt leaves in float
MIN_WIDTH = 32  # a narrower linear layer, such as an adapter's, stays in float
MAX_BYTES = 2 * 10**9  # of a float model that is one protobuf message


class Report(NamedTuple):
    """How the int8 model compares with the float one on this computer."""

    agreement: float  # the percentage of the checked images that get the same label
    checked: int  # images; none of them was calibrated on
    calibrated: int
    bytes: int
    float_bytes: int
    milliseconds: float  # for one image on one core
    float_milliseconds: float
    layers: int  # in int8
    all_layers: int


def obstacle(model: StoredModel) -> str | None:
    """Why the model cannot be written, if there is a reason."""
    if not importlib.util.find_spec("onnxruntime"):
        return "it needs the extra, pip install 'vpet-fast[onnx]'"
    if sum(weight.nbytes for weight in model.tensors.values()) > MAX_BYTES:
        return "the model is over 2 GB; distil it into a smaller one with --student"
    return to_onnx.obstacle(model)


def sample(model: StoredModel, source: Path, images: Any) -> np.ndarray:
    """Distinct images in a random order, as uint8 [N, 3, S, S].

    Args:
        model: says how to read them.
        source: the model's run folder or file.
        images: a folder, or a list of folders and images. None stands for those kept with the run.
    """
    if images is not None:
        sources, where = list(_each(images)), "the images given"
        random.Random(0).shuffle(sources)
    elif (kept := (source if source.is_dir() else source.parent) / kept_images.NAME).exists():
        sources, where = kept_images.read(kept, model.run_id), str(kept)
    else:
        raise VPetError(
            f"onnx-int8 needs images to calibrate and check the model on, and {source} has kept none: "
            "give a folder of a few hundred with --images"
        )
    decoded = read_images(sources, model.backbone.arch.image_size, model.value_range, strict=model.strict)
    distinct = {}
    for pixels in decoded:
        if isinstance(pixels, Unreadable):
            logging.getLogger("vpet_fast").warning("Skipped %s", pixels)
            continue
        distinct[xxhash.xxh3_128_digest(pixels.tobytes())] = pixels
        if len(distinct) == MAX_IMAGES:
            break
    if len(distinct) < MIN_IMAGES:
        raise VPetError(
            f"onnx-int8 needs {MIN_IMAGES} different images to calibrate and check the model on, and found "
            f"{len(distinct)} in {where}: give a folder of a few hundred with --images"
        )
    return np.stack(list(distinct.values()))


def _each(images: Any) -> Iterator[Any]:
    if isinstance(images, str | os.PathLike):
        images = [images]
    if isinstance(images, list | tuple) and all(isinstance(item, str | os.PathLike) for item in images):
        return iter(find_images(images))
    return iter(image_sources("images", images))


def write(stored: StoredModel, path: Path, pixels: np.ndarray) -> Report:
    """Writes the first attempt that agrees with the float model, or raises VPetError if none does.

    Args:
        stored: the model.
        path: the file to write.
        pixels: from `sample`. The last ones calibrate, since a run keeps the pool's after the held-out ones.
    """
    from vpet_fast.export.int8.graph import open_session

    count = min(CALIBRATION_IMAGES, len(pixels) // 3)
    checking, calibration = pixels[:-count], pixels[-count:]
    with tempfile.TemporaryDirectory() as scratch:
        to_onnx.write(stored, original := Path(scratch, "float.onnx"))
        expected, fewest = labels(open_session(original), checking), len(checking)
        for model, layers, all_layers in _attempts(original, calibration):
            differ = int((labels(open_session(model), checking) != expected).sum())
            fewest = min(fewest, differ)
            if 100 * differ <= MAX_DISAGREEMENT * len(checking):
                path.write_bytes(model.SerializeToString())
                milliseconds, float_milliseconds = latencies([path, original], [checking[:1]] * 2)
                return Report(
                    100 - 100 * differ / len(checking),
                    len(checking),
                    count,
                    path.stat().st_size,
                    sum(file.stat().st_size for file in Path(scratch).iterdir()),
                    milliseconds,
                    float_milliseconds,
                    layers,
                    all_layers,
                )
    raise VPetError(
        f"no int8 model was written: at best it gave another label than the float model to {fewest} of "
        f"{len(checking)} images ({fewest / len(checking):.1%}), and the limit is {MAX_DISAGREEMENT:g}%. "
        "Use --format onnx, or add labels, since it is the images near a class boundary that change"
    )


def labels(session: Any, pixels: np.ndarray) -> np.ndarray:
    """[N]: the class that an onnxruntime `session` gives to each of the `pixels`."""
    batches = np.array_split(pixels, math.ceil(len(pixels) / 8))
    return np.concatenate([session.run(["logits"], {"pixels": batch})[0].argmax(1) for batch in batches])


def latencies(paths: Sequence[Path], inputs: Iterable[np.ndarray], rounds: int = 3) -> list[float]:
    """The median milliseconds that each model takes for its input on one core. They take turns of 10 runs."""
    from vpet_fast.export.int8.graph import open_session

    runs = [
        (open_session(path, threads=1), pixels, list[float]())
        for path, pixels in zip(paths, inputs, strict=True)
    ]
    for _, (session, pixels, seconds), _ in itertools.product(range(rounds), runs, range(10)):
        start = time.perf_counter()
        session.run(None, {"pixels": pixels})
        seconds.append(time.perf_counter() - start)
    return [1000 * statistics.median(seconds) for _, _, seconds in runs]


def _attempts(original: Path, pixels: np.ndarray) -> Iterator[tuple["ModelProto", int, int]]:
    """Models with ever more layers in float, each with the number of its int8 layers and of all layers.

    Errors in the early layers cost most. The first layer and the head always stay in float.
    """
    from vpet_fast.export.int8 import convolutions, matmuls
    from vpet_fast.export.int8.graph import Graph, simplified

    graph = Graph(simplified(original))
    convolutions.equalize(graph, pixels)

    def shape(node: Any) -> tuple[int, ...]:
        return np.shape(graph.constants.get(node.input[1], 0)) if node.op_type in ("MatMul", "Gemm") else ()

    layers = [n for n in graph.ancestors("logits") if convolutions.is_layer(graph, n) or len(shape(n)) == 2]
    inner = [
        n
        for n in layers[1:-1]
        if n.op_type == "Conv" or (n.op_type == "MatMul" and min(shape(n)) >= MIN_WIDTH)
    ]
    if not inner:
        raise VPetError("cannot export to onnx-int8: the model has no layer that is large enough to quantise")
    linear = matmuls.calibrate(graph, [node for node in inner if node.op_type == "MatMul"], pixels)
    for first in dict.fromkeys(round(share * len(inner)) for share in FLOAT_SHARES):
        chosen = [node for node in inner[first:] if node.op_type == "Conv"]
        attempt = convolutions.quantize(graph, chosen, pixels) if chosen else Graph(graph.model())
        matmuls.replace(attempt, {n.name: linear[n.name] for n in inner[first:] if n.name in linear})
        attempt.halve_floats()
        yield attempt.model(), len(inner) - first, len(layers)

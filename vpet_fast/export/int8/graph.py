"""An ONNX model as the int8 export edits and runs it."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import NodeProto, helper, numpy_helper

BATCH = 4  # images whose activations are held at once
_LARGE = 1024  # values; a smaller constant is not worth halving


def open_session(model: Path | onnx.ModelProto, threads: int | None = None) -> Any:
    """A session of `model` on the CPU, with so many `threads` or else as many as PyTorch uses."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    source = model if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def simplified(path: Path) -> onnx.ModelProto:
    """The model at `path` with its constants and batch norms folded, still in standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as scratch:
        options.optimized_model_filepath = str(Path(scratch, path.name))
        onnxruntime.InferenceSession(
            path, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
        )
        return onnx.load(options.optimized_model_filepath)


def weight_scales(rows: np.ndarray) -> np.ndarray:
    """[O]: a step for each of the [O, I] `rows`, with which int8 holds its weights and neighbours' sums.

    A CPU without VNNI adds the products of two neighbours in 16 bits, which just fit 255 x 128.
    """
    return np.abs(np.hstack([rows, rows[:, 1:] + rows[:, :-1]])).max(1).clip(1e-12) / 127


class Graph:
    """A copy of a model's nodes, in the order of running, and its constants as arrays."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes = [NodeProto.FromString(node.SerializeToString()) for node in model.graph.node]
        for node in self.nodes:
            node.name = node.output[0]  # which is unique
        self.constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        self._model = model

    def constant(self, name: str, value: np.ndarray | np.generic) -> str:
        """Adds or replaces a constant, and returns its `name`."""
        self.constants[name] = np.asarray(value)
        return name

    def ancestors(self, name: str) -> list[NodeProto]:
        """The nodes that the tensor `name` is computed by, in order."""
        needed, found = {name}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                found.append(node)
        return found[::-1]

    def activations(self, names: Sequence[str], pixels: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        """The tensors with these `names`, for each batch of the uint8 [N, 3, S, S] `pixels`."""
        model, names = self.model(), list(dict.fromkeys(names))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        session = open_session(model)
        for start in range(0, len(pixels), BATCH):
            yield dict(zip(names, session.run(names, {"pixels": pixels[start : start + BATCH]}), strict=True))

    def halve_floats(self) -> None:
        """Stores the large float constants in 16 bits. A runtime widens them once, when it loads."""
        for name, value in self._used().items():
            if value.dtype == np.float32 and value.size > _LARGE and value.ndim > 1:
                with np.errstate(over="ignore"):
                    half = value.astype(np.float16)
                if np.abs(half - value).max() <= 1e-3 * np.abs(value).max():  # it is within the type's range
                    stored = self.constant(f"{name}.fp16", half)
                    self.nodes.insert(
                        0, helper.make_node("Cast", [stored], [name], to=onnx.TensorProto.FLOAT)
                    )
                    del self.constants[name]

    def _used(self) -> dict[str, np.ndarray]:
        read = {name for node in self.nodes for name in node.input}
        return {name: value for name, value in self.constants.items() if name in read}

    def model(self) -> onnx.ModelProto:
        """The model as it now stands, with the original's inputs, outputs and metadata."""
        old = self._model
        constants = [numpy_helper.from_array(value, name) for name, value in self._used().items()]
        graph = helper.make_graph(self.nodes, old.graph.name, old.graph.input, old.graph.output, constants)
        domains = {node.domain for node in self.nodes}
        opsets = [opset for opset in old.opset_import if opset.domain in domains]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=old.ir_version)
        model.metadata_props.extend(old.metadata_props)
        return model

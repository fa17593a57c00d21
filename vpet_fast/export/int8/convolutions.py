"""Convolutions in int8: cross-layer equalisation (Nagel et al. 2019), then onnxruntime's static quantiser.

A tensor has one range for all its channels, which in a MobileNet differ a hundredfold. A channel can be
scaled in the layers that write it and scaled back in those that read it, as long as only sums, ReLUs and
max-pooling lie between. That evens the channels out and leaves the float model's results as they are.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto
from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from vpet_fast.export.int8.graph import BATCH, Graph, weight_scales

MIGRATION = 0.5  # the share of the channels' imbalance, as an exponent, that goes to a dense layer's weights
FLOOR = 0.3  # of the median range; a channel that stayed below it may still fire on other images
_SCALABLE = ("Relu", "Add", "MaxPool")


def equalize(graph: Graph, pixels: np.ndarray) -> None:
    """Evens out the ranges that the channels between the convolutions of `graph` have on these `pixels`."""
    layers = [node for node in graph.nodes if is_layer(graph, node)]
    groups = []
    for group in _tied_tensors(graph, layers, _SCALABLE):
        users = [node for node in graph.nodes if group.intersection(node.input)]
        readers = [node for node in users if node.op_type == "Conv" or node.name not in group]
        if readers and all(is_layer(graph, node) for node in readers):
            groups.append((group, readers))
    rectified = {node.input[0] for node in graph.nodes if node.op_type == "Relu"}  # these are never stored
    stored = [name for group, _ in groups for name in sorted(group - rectified)]
    ranges: dict[str, np.ndarray] = {}
    for batch in graph.activations(stored, pixels) if stored else ():
        for name, x in batch.items():
            ranges[name] = np.maximum(ranges.get(name, 0), np.abs(x).max((0, 2, 3)))

    for group, readers in groups:
        reach = np.max([ranges[name] for name in group - rectified], 0)
        reach = reach.clip(FLOOR * np.median(reach[reach > 0]) if reach.any() else 1)
        # A depthwise layer has a scale for each channel, so it takes any imbalance for free.
        weights = [graph.constants[node.input[1]] for node in readers]
        if dense := [np.abs(weight) for weight in weights if weight.shape[1] == len(reach)]:
            shares = [(w / w.max((1, 2, 3), keepdims=True).clip(1e-12)).max((0, 2, 3)) for w in dense]
            reach = reach**MIGRATION / np.max(shares, 0).clip(0.01) ** (1 - MIGRATION)
        for node in layers:
            for slot in range(1, len(node.input)) if node.name in group else ():  # the weight and the bias
                _set(graph, node, slot, (graph.constants[node.input[slot]].T / reach).T)
        for node in readers:
            weight = graph.constants[node.input[1]]
            by_group = reach.reshape(-1, weight.shape[1])
            _set(graph, node, 1, weight * by_group.repeat(len(weight) // len(by_group), 0)[..., None, None])


def is_layer(graph: Graph, node: NodeProto) -> bool:
    """True if `node` is a two-dimensional convolution whose weight and bias are constants of `graph`."""
    constant = node.op_type == "Conv" and all(name in graph.constants for name in node.input[1:])
    return constant and graph.constants[node.input[1]].ndim == 4


def quantize(graph: Graph, layers: Sequence[NodeProto], pixels: np.ndarray) -> Graph:
    """`graph` with the convolutions `layers` in int8, and with ranges that cover these `pixels`."""
    between = {name for group in _tied_tensors(graph, layers, (*_SCALABLE, "Clip")) for name in group}
    overrides = {node.input[1]: _channel_scales(graph.constants[node.input[1]]) for node in layers}
    model = graph.model()
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    add_pre_process_metadata(model)  # it is simplified already
    with tempfile.TemporaryDirectory() as scratch:
        quantization.quantize_static(
            model,
            path := Path(scratch, "model.onnx"),
            _Batches(pixels),
            op_types_to_quantize=["Conv", *_SCALABLE, "Clip"],
            nodes_to_quantize=sorted(between),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"TensorQuantOverrides": overrides},
        )
        quantized = onnx.load(path)
    onnx.helper.set_model_props(quantized, metadata)  # without the quantiser's own marks
    return Graph(quantized)


def _channel_scales(weight: np.ndarray) -> list[dict[str, object]]:
    """How onnxruntime is to round each output of a weight. A depthwise layer sums in 32 bits."""
    rows = weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)
    scales = weight_scales(np.abs(rows).max(1, keepdims=True) if weight.shape[1] == 1 else rows)
    return [{"axis": 0, "scale": np.array(scale), "zero_point": np.array(0, np.int8)} for scale in scales]


class _Batches(quantization.CalibrationDataReader):
    """The calibration images, as onnxruntime reads them."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.batches = ({"pixels": pixels[start : start + BATCH]} for start in range(0, len(pixels), BATCH))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.batches, None)


def _tied_tensors(graph: Graph, layers: Sequence[NodeProto], through: Sequence[str]) -> list[set[str]]:
    """The outputs of the `layers` and of the operators `through` after them, grouped by shared channels."""
    group_of = {node.name: {node.name} for node in layers}
    for node in graph.nodes:
        inputs = node.input if node.op_type == "Add" else node.input[:1]
        if node.op_type in through and all(name in group_of for name in inputs):
            group = {node.name}.union(*(group_of[name] for name in inputs))
            group_of |= dict.fromkeys(sorted(group), group)
    return [group for name, group in group_of.items() if name == min(group)]


def _set(graph: Graph, node: NodeProto, slot: int, value: np.ndarray) -> None:
    """Gives `node` a constant of its own, since equal ones may be shared."""
    node.input[slot] = graph.constant(f"{node.name}.{slot}", value.astype(np.float32))

"""Linear layers in int8, with SmoothQuant (Xiao et al. 2023) and GPTQ (Frantar et al. 2023).

A ViT's activations have a few channels far larger than the rest, which would leave those few of the 256
levels. Dividing each channel by its range, and multiplying the weights' rows by it, moves the difficulty to
the weights. Those are rounded so that the errors cancel on the calibration images.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper

from vpet_fast.export.int8.graph import BATCH, Graph, weight_scales

MIGRATION = 0.8  # the share of the channels' imbalance, as an exponent, that goes to the weights
HEADROOM = 1.15  # over the calibrated range, since clipping costs far more than a coarser step
DAMPING = 0.01  # of the inputs' mean square, added to their second moments
_ROWS = 8000  # about this many tokens give the second moments
_BLOCK = 32  # rows of a weight that are rounded between two updates of the rest


class QuantizedLinear(NamedTuple):
    """x @ weight is about (round(x * gains / step) @ integers) * step * scales."""

    gains: np.ndarray  # [I]
    step: np.float32
    zero: np.uint8  # the level of 0 among the input's 256
    integers: np.ndarray  # [I, O] int8
    scales: np.ndarray  # [O]


def calibrate(graph: Graph, layers: Sequence[NodeProto], pixels: np.ndarray) -> dict[str, QuantizedLinear]:
    """The int8 form of each of the MatMul `layers` of `graph`, by name, for images like these `pixels`."""
    ranges: dict[str, list[np.ndarray]] = {}
    moments: dict[str, torch.Tensor] = {}
    random, rows_a_batch = np.random.default_rng(0), max(1, _ROWS * BATCH // len(pixels))
    for batch in graph.activations([layer.input[0] for layer in layers], pixels) if layers else ():
        for name, x in batch.items():
            x = x.reshape(-1, x.shape[-1])
            ranges.setdefault(name, []).extend([x.min(0), x.max(0)])
            some = torch.from_numpy(x[random.permutation(len(x))[:rows_a_batch]])
            if name not in moments:
                moments[name] = some.new_zeros(x.shape[1], x.shape[1])
            moments[name].addmm_(some.T, some)
    return {
        layer.name: quantize(
            graph.constants[layer.input[1]], np.stack(ranges[layer.input[0]]), moments[layer.input[0]]
        )
        for layer in layers
    }


def quantize(weight: np.ndarray, extremes: np.ndarray, moments: torch.Tensor) -> QuantizedLinear:
    """One layer's [I, O] `weight`, given [n, I] inputs with each channel's `extremes`, and [I, I] x.T @ x."""
    reach, sizes = np.abs(extremes).max(0), np.abs(weight).max(1)
    reach, sizes = (values.clip(0.01 * np.median(values) + 1e-12) for values in (reach, sizes))
    gains = (sizes ** (1 - MIGRATION) / reach**MIGRATION).astype(np.float32)
    scaled = HEADROOM * extremes * gains
    low, high = min(scaled.min(), 0), max(scaled.max(), 1e-12)
    step, weight = np.float32((high - low) / 255), weight / gains[:, None]
    scales = weight_scales(weight.T)
    integers = round_together(weight / scales, moments * torch.from_numpy(np.outer(gains, gains)))
    return QuantizedLinear(gains, step, np.uint8(round(-low / step)), integers, scales)


def round_together(weight: np.ndarray, moments: torch.Tensor) -> np.ndarray:
    """Rounds the [I, O] `weight` to int8 a row at a time, and lets the later rows make up for each error.

    The errors are weighed by the inputs' [I, I] second `moments`, so it is x @ weight that stays close.
    Neighbouring rows keep to the limit of `weight_scales`.
    """
    moments = moments / moments.diagonal().mean().clamp(min=1e-30) + DAMPING * torch.eye(len(moments))
    # With inverse(moments) = U.T @ U, an error e in row i is best undone by e * U[i, j] / U[i, i] in row j.
    # U is the inverse of the upper factor in moments = R @ R.T, which is Cholesky's with the order reversed.
    factor = torch.linalg.cholesky(moments.flip(0, 1).double()).float().flip(0, 1)
    shares = torch.linalg.solve_triangular(factor, torch.eye(len(factor)), upper=True)
    shares /= shares.diagonal().clone()[:, None]
    rest, rounded = torch.tensor(weight), np.zeros_like(weight[0])
    for start in range(0, len(rest), _BLOCK):
        own, later = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        block, within = rest[own].numpy(), shares[own, own].numpy()
        errors = np.empty_like(block)
        for i in range(len(block)):
            rounded = np.rint(block[i]).clip(-127 - rounded, 127 - rounded).clip(-127, 127)
            errors[i], block[i] = block[i] - rounded, rounded
            block[i + 1 :] -= within[i, i + 1 :, None] * errors[i]
        rest[later].addmm_(shares[own, later].T, torch.from_numpy(errors), alpha=-1)
    return rest.numpy().astype(np.int8)


def replace(graph: Graph, layers: dict[str, QuantizedLinear]) -> None:
    """Puts the `layers` in the place of the MatMul nodes of `graph` that have their names."""
    graph.nodes = [
        new
        for node in graph.nodes
        for new in (_nodes(graph, node, layers[node.name]) if node.name in layers else [node])
    ]


def _nodes(graph: Graph, node: NodeProto, layer: QuantizedLinear) -> list[NodeProto]:
    values = layer._replace(scales=layer.scales * layer.step)._asdict()
    gains, step, zero, integers, scales = (graph.constant(f"{node.name}.{k}", v) for k, v in values.items())
    even, levels, sums, floats = (f"{node.name}.{part}" for part in ("even", "levels", "sums", "floats"))
    return [
        helper.make_node("Mul", [node.input[0], gains], [even]),
        helper.make_node("QuantizeLinear", [even, step, zero], [levels]),
        helper.make_node("MatMulInteger", [levels, integers, zero], [sums]),
        helper.make_node("Cast", [sums], [floats], to=TensorProto.FLOAT),
        helper.make_node("Mul", [floats, scales], node.output),
    ]

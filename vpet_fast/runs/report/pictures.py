"""The charts of a report, as SVG coordinates and data URIs."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vpet_fast.runs.scorecard import Scorecard

POINTS = 60  # of a loss curve
HEAT_MAP_SIDE = 1000  # with more classes, neighbours share a pixel


class Curves(NamedTuple):
    """The loss curves of one grid."""

    top: float  # the loss at the upper edge; the lower edge is 0
    lines: list[str]  # each trial's points, in a 100 x 100 box


def curves(grid: list[dict[str, Any]]) -> Curves:
    """Losses averaged over equal spans of steps. The scale is the first trial's, whatever the others do."""
    means = []
    for trial in grid:
        spans = np.array_split(trial["loss"], min(POINTS, len(trial["loss"])))
        with np.errstate(invalid="ignore"):
            means.append(np.array([span.mean(dtype=float) for span in spans]))
    top = float(f"{1.2 * np.max(means[0], where=np.isfinite(means[0]), initial=1e-3):.2g}")
    lines = []
    for values in means:
        heights = 100 - 100 * np.nan_to_num(values / top, nan=2).clip(0, 2).repeat(1 + (len(values) == 1))
        points = zip(np.linspace(0, 100, len(heights)), heights, strict=True)
        lines.append(" ".join(f"{x:.1f},{y:.1f}" for x, y in points))
    return Curves(top, lines)


def heat_map(card: Scorecard) -> str:
    """A row for each true class. The square root of its shares keeps rare mistakes visible."""
    classes = len(card.classes)
    side = min(classes, HEAT_MAP_SIDE)
    table = np.zeros((side, side), np.float32)
    for (true, given), count in card.confusion.items():
        table[true * side // classes, given * side // classes] += count
    depth = np.sqrt(table / table.sum(1, keepdims=True).clip(min=1))
    image = Image.fromarray(np.rint(255 * depth).astype(np.uint8))
    image.putpalette(np.linspace((255, 255, 255), (8, 48, 107), 256).astype(np.uint8).tobytes())
    encoded = io.BytesIO()
    image.save(encoded, "png")
    return data_uri(encoded.getvalue(), "png")


def data_uri(content: bytes, kind: str) -> str:
    """An image file of the format `kind` as an address that holds it."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"

"""The pictures of a report, as SVG coordinates and data URIs."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vpet_fast.data.splits import rank_in_class
from vpet_fast.jobs import JobContext, Train
from vpet_fast.recipes.builder import JobBuilder
from vpet_fast.runs.metrics import Choices
from vpet_fast.runs.pseudo_labels import readable_rows
from vpet_fast.runs.report.findings import Test

POINTS = 60  # of a loss curve
HEAT_MAP_SIDE = 1000  # with more classes, neighbours share a pixel
THUMBNAILS = 24
THUMBNAIL_SIDE = 128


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


def heat_map(test: Test) -> str:
    """A row for each true class. The square root of its shares keeps rare mistakes visible."""
    side = min(test.classes, HEAT_MAP_SIDE)
    table = np.zeros((side, side), np.float32)
    for (true, given), count in test.confusion.items():
        table[true * side // test.classes, given * side // test.classes] += count
    depth = np.sqrt(table / table.sum(1, keepdims=True).clip(min=1))
    image = Image.fromarray(np.rint(255 * depth).astype(np.uint8))
    image.putpalette(np.linspace((255, 255, 255), (8, 48, 107), 256).astype(np.uint8).tobytes())
    return _uri(image, "png")


class Thumbnail(NamedTuple):
    """A validation image with the model's answer."""

    uri: str
    path: str
    label: str
    confidence: float


def gallery(
    builder: JobBuilder, model: Train, choices: Choices, context: JobContext
) -> dict[str, list[Thumbnail]]:
    """Validation images as the model saw them. The most certain take the classes in turn."""
    pixels = context.read(builder.pixels("validation", model.backbone.name), "inputs").arrays["inputs"]
    rows, order = readable_rows(builder, "validation"), np.argsort(choices.doubt, kind="stable")
    count = min(THUMBNAILS, len(order) // 2)
    sure = order[: len(order) - count]
    sure = sure[np.argsort(rank_in_class(choices.label[sure]), kind="stable")[:count]]

    def thumbnail(i: int) -> Thumbnail:
        image = Image.fromarray(pixels[i].transpose(1, 2, 0))
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        path, label = (
            builder.data.relative(builder.data.validation.names[rows[i]]),
            builder.data.classes[choices.label[i]],
        )
        return Thumbnail(_uri(image, "jpeg", quality=85), path, label, 1 - choices.doubt[i])

    most = sorted(sure, key=lambda i: choices.doubt[i])
    return {"least": [*map(thumbnail, order[::-1][:count])], "most": [*map(thumbnail, most)]}


def _uri(image: Image.Image, kind: str, **options: Any) -> str:
    encoded = io.BytesIO()
    image.save(encoded, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"

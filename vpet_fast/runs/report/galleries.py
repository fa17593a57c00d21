"""Chooses the images that a report shows, and decodes them from their files."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vpet_fast.data import Dataset, Images, Unreadable
from vpet_fast.data.thumbnails import thumbnail
from vpet_fast.errors import VPetError
from vpet_fast.runs.metrics import Choices
from vpet_fast.runs.report.pictures import data_uri
from vpet_fast.runs.scorecard import Scorecard

SIDE = 400  # pixels, at most
ROW = 5  # images of one class or one kind of mistake
CLASSES = 10
MISTAKES = 20  # images
SINGLES = 10  # the least certain images, and the strays


class Shown(NamedTuple):
    """An image on the page, with the model's answer where that matters."""

    uri: str
    path: str
    truth: str | None = None
    label: str | None = None
    confidence: float | None = None


def _show(images: Images, rows: Sequence[int] | np.ndarray) -> dict[int, Shown]:
    """The images at `rows`. One that was moved or changed during training is no reason to lose the run."""
    chosen, shown = sorted(set(map(int, rows))), {}
    decoded = images.take(chosen).map(
        partial(thumbnail, side=SIDE, value_range=images.value_range, quality=80)
    )
    with contextlib.suppress(VPetError):
        for row, content in zip(chosen, decoded, strict=True):
            if not isinstance(content, Unreadable):
                shown[row] = Shown(data_uri(content, "jpeg"), images.relative(images.names[row]))
    return shown


def _grouped(images: Images, groups: dict[int, np.ndarray]) -> dict[int, list[Shown]]:
    shown = _show(images, [row for rows in groups.values() for row in rows])
    return {key: [shown[row] for row in rows if row in shown] for key, rows in groups.items()}


def labeled(data: Dataset, order: np.ndarray) -> dict[int, list[Shown]]:
    """Some labelled images of the first classes in `order`."""
    return _grouped(data.labeled, {c: np.flatnonzero(data.labels == c)[:ROW] for c in order[:CLASSES]})


def predicted(images: Images, answers: Choices, order: np.ndarray) -> dict[int, list[Shown]]:
    """Random ones among the `images` that the model gives to each of the first classes in `order`."""
    shuffled = np.random.default_rng(0).permutation(len(images))
    return _grouped(images, {c: shuffled[answers.label[shuffled] == c][:ROW] for c in order[:CLASSES]})


def mistakes(images: Images, card: Scorecard) -> list[Shown]:
    """The most confident mistakes of the commonest kinds."""
    kinds = sorted((cell for cell in card.confusion if cell[0] != cell[1]), key=lambda c: -card.confusion[c])
    order, rows = np.argsort(-card.confidence, kind="stable"), []
    for true, given in kinds[:MISTAKES]:
        rows += order[(card.truth[order] == true) & (card.labels[order] == given)][:ROW].tolist()
    shown, names = _show(images, rows[:MISTAKES]), card.classes
    return [
        shown[r]._replace(
            truth=names[card.truth[r]], label=names[card.labels[r]], confidence=card.confidence[r]
        )
        for r in rows
        if r in shown
    ]


def least_certain(images: Images, answers: Choices, classes: Sequence[str]) -> list[Shown]:
    """The `images` with the lowest confidence."""
    rows = np.argsort(-answers.doubt, kind="stable")[:SINGLES]
    shown = _show(images, rows)
    return [
        shown[row]._replace(label=classes[answers.label[row]], confidence=1 - answers.doubt[row])
        for row in rows
        if row in shown
    ]


def strays(pool: Images, listed: list[dict[str, Any]]) -> list[Shown]:
    """The first of the strays that results.json lists."""
    return _grouped(pool, {0: np.array([image["row"] for image in listed[:SINGLES]])})[0]

"""`evaluate`: scores a finished model on labelled images, without the cache or the training data."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from vpet_fast.data import Unreadable
from vpet_fast.data.sources.catalog import read_path
from vpet_fast.data.splits import TEST, UNLABELED, Splits, some
from vpet_fast.errors import VPetError, exists
from vpet_fast.runs.scorecard import Scorecard, accuracy_of
from vpet_fast.runs.seen import Seen

if TYPE_CHECKING:
    from vpet_fast.runs.classifier import Prediction


def read(data: str | os.PathLike[str], path_column: str | None, label_column: str | None) -> Splits:
    """Reads a folder or a label table without a cache. The arguments are `Classifier.evaluate`'s."""
    if not isinstance(data, str | os.PathLike):
        raise VPetError(f"the data must be the path of a folder or a label table, not {type(data).__name__}")
    if not exists(Path(data).expanduser()):
        raise VPetError(f"{data}: no such folder or label table")
    with tempfile.TemporaryDirectory() as index:
        return read_path(data, Path(index), path_column=path_column, label_column=label_column)


def score(
    splits: Splits,
    known: Sequence[str],
    predict: Callable[[Sequence[str]], Iterable["Prediction | Unreadable"]],
    seen: Seen | None,
    progress: bool,
) -> dict[str, Any]:
    """A scorecard's summary, with what could make it misleading. Every readable image counts.

    Args:
        splits: the images and their labels.
        known: the model's classes.
        predict: gives the model's answer for each file.
        seen: the images that the model was trained on, if it recorded them.
        progress: whether to show a progress bar.
    """
    rows, notes = _rows_to_score(splits)
    present = [splits.classes[label] for label in np.unique(splits.labels[rows])]
    unknown = sorted(set(present) - set(known))
    if len(unknown) == len(present):
        raise VPetError(
            f"the model knows no class of {splits.name} ({_quoted(unknown)}), only {_quoted(known)}"
        )
    classes = [*known, *unknown]
    number = {name: c for c, name in enumerate(classes)}

    answers, skipped = [], []
    bar = tqdm(predict(splits.names(rows)), total=len(rows), unit=" images", delay=2, disable=not progress)
    for row, result in zip(rows, bar, strict=True):
        if isinstance(result, Unreadable):
            skipped.append({"path": splits.images.relative(result.name), "reason": result.reason})
        else:
            true = number[splits.classes[splits.labels[row]]]
            answers.append((row, true, number[result.label], result.confidence, result.unfamiliar))
    causes = some([f"{image['path']} ({image['reason']})" for image in skipped])
    if not answers:
        raise VPetError(f"no image of {splits.name} can be read: {causes}")
    rows, truth, labels, confidence, unfamiliar = map(np.array, zip(*answers, strict=True))
    card = Scorecard(classes, truth, labels, confidence)

    if skipped:
        notes.append(f"Unreadable images, which are not scored: {causes}.")
    if (foreign := truth >= len(known)).any():
        notes.append(
            f"The model does not know these classes: {_quoted(unknown)}. "
            f"Their images ({foreign.sum():,}) count as wrong. {_without(card, foreign)}"
        )
    trained = None
    if seen is None:
        notes.append("This model is of format 1, so it cannot tell which images it was trained on.")
    else:
        labeled, unlabeled = seen.find(splits.images.hashes[rows])
        trained = {
            "labeled": list(splits.relative_names(rows[labeled])),
            "unlabeled": list(splits.relative_names(rows[unlabeled])),
        }
        if labeled.any():
            notes.append(
                f"The model was trained on {labeled.sum():,} of these images and their labels, which "
                f"flatters it: {some(trained['labeled'])}. {_without(card, labeled)}"
            )
        if unlabeled.any():
            notes.append(
                f"It saw {unlabeled.sum():,} of these images in training, without their labels: "
                f"{some(trained['unlabeled'])}. New images may score a little lower."
            )
    return card.summary() | {
        "unfamiliar": None if unfamiliar[0] is None else int(unfamiliar.sum()),
        "unknown_classes": unknown,
        "trained_on": trained,
        "skipped": skipped,
        "notes": notes,
    }


def _rows_to_score(splits: Splits) -> tuple[np.ndarray, list[str]]:
    """The test images if there are any, and otherwise all that have a label; and the notes on that."""
    labeled = splits.labels != UNLABELED
    test, notes = labeled & (splits.parts == TEST), list(splits.notes)
    if test.any() and (others := int((labeled & ~test).sum())):
        notes.append(f"Only the test split is scored, and not the {others:,} other labelled images.")
    elif blank := int((~labeled).sum()):
        notes.append(f"Images without a label, which are not scored: {blank:,}.")
    return np.flatnonzero(test if test.any() else labeled), notes


def _without(card: Scorecard, left_out: np.ndarray) -> str:
    rest = accuracy_of(card.right[~left_out])
    if not rest["images"]:
        return "There are no others, so this accuracy says nothing about new images."
    return f"On the other {rest['images']:,}, the accuracy is {rest['accuracy']:.1f}%."


def _quoted(names: Sequence[str]) -> str:
    return some([*map(repr, names)], 10)

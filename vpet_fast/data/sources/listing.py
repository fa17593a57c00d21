"""Turns a list of a user's image files and their labels into `Splits`."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vpet_fast.data.images import Images
from vpet_fast.data.sources.roles import role_of
from vpet_fast.data.splits import TEST, TRAIN, UNLABELED, Splits, some
from vpet_fast.errors import VPetError


class ListedImage(NamedTuple):
    """An image's absolute path, its class or None, and whether it is for training, validation or test."""

    path: str
    label: str | None
    part: int


def build(
    root: Path,
    source: str,
    entries: list[ListedImage],
    notes: list[str],
    cache_dir: Path,
    images: Images | None = None,
) -> Splits:
    """Number the classes and hash the images.

    Args:
        root: The data set's folder or table.
        source: What results give as the origin of the data.
        entries: The images. There is at least one.
        notes: What the reader has to tell the user.
        cache_dir: The folder that holds the index of file hashes.
        images: The entries' images, if they are already hashed.
    """
    paths, written, parts = zip(*entries, strict=True)
    found = {label for label in set(written) if label is not None}
    names = class_names(root, found)
    if markers := found - names.keys():
        count = sum(label in markers for label in written)
        notes = [
            *notes,
            f"Unlabelled, not a class: {count:,} images under {some(sorted(map(repr, markers)))}.",
        ]
        parts = tuple(TRAIN if e.part == TEST and e.label in markers else e.part for e in entries)
    classes = sorted(set(names.values()))
    if not names:
        raise no_labels(root, len(entries), notes)
    alike = defaultdict(list)
    for name in classes:
        alike[" ".join(name.casefold().split())].append(repr(name))
    if clashes := [" and ".join(group) for group in alike.values() if len(group) > 1]:
        notes = [*notes, f"Kept as different classes, though only case or spaces differ: {some(clashes)}."]
    numbers = {name: number for number, name in enumerate(classes)}
    number_of: dict[str | None, int] = {label: numbers[name] for label, name in names.items()}
    labels = np.array([number_of.get(label, UNLABELED) for label in written], np.int64)
    images = images or Images.from_files(paths, root, cache_dir)
    # Ordered by content, rows tell nothing of labels, and renaming or labelling a file keeps the digest.
    order = np.argsort(images.hashes, kind="stable")
    return Splits(
        name=root.name,
        source=source,
        classes=tuple(classes),
        images=images.take(order),
        labels=labels[order],
        parts=np.array(parts)[order],
        notes=tuple(notes),
    )


def class_names(root: Path, labels: set[str]) -> dict[str, str]:
    """The class of each of the `labels` of the data set `root`, except those that mean "unlabelled"."""
    # macOS spells an accented letter as two code points, other systems as one.
    names = {label: unicodedata.normalize("NFC", label) for label in labels - _markers(root, labels)}
    spellings = set(names.values())
    if floats := sorted(n for n in spellings if re.fullmatch(r"\d+\.0", n) and n[:-2] in spellings):
        raise VPetError(  # pandas writes whole numbers as floats in a column that has empty cells
            f"{root}: the labels {floats[0][:-2]!r} and {floats[0]!r} could be one class or two; "
            "spell them alike, or give one another name"
        )
    return names


def no_labels(root: Path, count: int, notes: list[str]) -> VPetError:
    """The error for the `count` images of `root`, none of which has a label. It ends with the `notes`."""
    advice = (
        "fill in its labels"
        if root.is_file()
        else (
            "label a few with `vpet-fast label`, put a few of each class in labeled/CLASS/ "
            "and the rest in unlabeled/, or list them in labels.csv with the columns path and label"
        )
    )
    images = f"{count:,} image{'s' * (count != 1)}"
    return VPetError(" ".join([f"{root} has {images}, no labels: {advice}.", *notes]))


def _markers(root: Path, labels: set[str]) -> set[str]:
    """The labels that mean "unlabelled": that word, and -1 beside numbers from 0 up, as in scikit-learn."""
    words = {label for label in labels if role_of(label) == "unlabeled"}
    minus_one = {label for label in labels if re.fullmatch(r"-1(\.0+)?", label)}
    others = labels - words - minus_one
    if not minus_one or any(re.fullmatch(r"-\d+(\.\d+)?", label) for label in others):
        return words  # Other negative numbers show that the labels are a scale.
    numbers = {float(label) for label in others if re.fullmatch(r"\+?\d+(\.0+)?", label)}
    if not others or (0 in numbers and len(numbers) == len(others)):
        return words | minus_one
    if numbers == {1} and len(others) == 1:
        return words  # The two classes are -1 and +1.
    raise VPetError(
        f"{root}: beside {some(sorted(map(repr, others)))}, the label -1 could be a class or mean "
        "unlabelled; give the class another name, or write `unlabeled` in its place"
    )

"""A user's own images: class folders, folders of splits, or a CSV."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vpet_fast.data.images import Images
from vpet_fast.data.splits import TEST, TRAIN, UNLABELED, VALIDATION, Splits, some
from vpet_fast.data.tables import read_csv
from vpet_fast.data.walk import is_image, list_folder, walk
from vpet_fast.errors import VPetError

# The spellings of a split, as a folder's name or in a CSV, in any letter case.
ROLES = {
    **dict.fromkeys(("labeled", "labelled", "train", "training"), "labeled"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabeled"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
PARTS = {"labeled": TRAIN, "unlabeled": TRAIN, "validation": VALIDATION, "test": TEST}
COLUMNS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "class", "classname", "category"),
    "split": ("split", "subset"),
}


class ListedImage(NamedTuple):
    path: str
    label: str | None
    part: int


def read_folder(root: Path, cache_dir: Path) -> Splits:
    loose, folders = list_folder(root)
    roles = _roles(root, folders)
    ignored = [file for file in loose if is_image(file)]
    if not roles:
        splits = _splits(root, "class folders", _class_entries(folders, TRAIN), ignored, cache_dir)
        if not any(Path(name).parent.parent == root for name in splits.images.names):
            note = f"The classes are the top folders ({some(splits.classes)}), not the folders inside them."
            return replace(splits, notes=(*splits.notes, note))
        return splits
    ignored += [f"{folder}{os.sep}" for folder in folders if folder not in roles.values()]
    entries = []
    for role, folder in roles.items():
        if role in ("unlabeled", "validation"):
            entries += [ListedImage(file, None, PARTS[role]) for file in walk(folder)]
            continue
        loose, classes = list_folder(folder)
        if role == "labeled" and (stray := [file for file in loose if is_image(file)]):
            raise VPetError(f"labelled images must be in a folder named after their class: {some(stray)}")
        ignored += loose
        entries += _class_entries(classes, PARTS[role])
    return _splits(root, "folders", entries, ignored, cache_dir)


def read_table(file: Path, cache_dir: Path) -> Splits:
    entries = []
    for line, row in read_csv(file, COLUMNS, required=("path", "label")):
        role = ROLES.get(row.get("split", "").lower() or "train")
        if role is None:
            raise VPetError(
                f"{file}, line {line}: split {row['split']!r} is not train, unlabeled, val or test"
            )
        if not row["path"] or re.search("[\0\n]", row["path"]):
            raise VPetError(f"{file}, line {line}: the path is empty or has a line break or NUL in it")
        if role == "test" and not row["label"]:
            raise VPetError(f"{file}, line {line}: a test image needs a label")
        label = (
            " ".join(row["label"].split()) if role in ("labeled", "test") else ""
        )  # any space is one space
        entries.append(ListedImage(locate(file.parent, row["path"]), label or None, PARTS[role]))
    return _build(file, "CSV", entries, [], cache_dir)


def locate(folder: Path, written: str) -> str:
    """The file that a list in `folder` means, though the list was written on another system."""
    slashed = written.replace("\\", "/")
    spellings = (written, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    paths = [os.path.join(folder, spelling) for spelling in dict.fromkeys(spellings)]  # noqa: PTH118
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])


def _roles(root: Path, folders: list[Path]) -> dict[str, Path]:
    """The folder of each split; none if these are class folders, of which one may well be `train`."""
    named = defaultdict(list)
    for folder in folders:
        if role := ROLES.get(folder.name.lower()):
            named[role].append(folder)
    has_classes = any(list_folder(folder)[1] for folder in named.get("labeled", ()))
    if not has_classes and "unlabeled" not in named and not {"labeled", "test"} <= named.keys():
        return {}
    if "labeled" not in named:
        raise VPetError(f"{root} has unlabelled images but no labeled/ folder; put the class folders in one")
    for role, rivals in named.items():
        if len(rivals) > 1:
            raise VPetError(f"{rivals[0]} and {rivals[1]} both hold the {role} images; merge them")
    return {role: folder for role, (folder,) in named.items()}


def _class_entries(folders: list[Path], part: int) -> list[ListedImage]:
    return [ListedImage(file, folder.name, part) for folder in folders for file in walk(folder)]


def _splits(root: Path, layout: str, files: list[ListedImage], ignored: list[str], cache_dir: Path) -> Splits:
    notes = [f"Outside the layout, so not used: {some(ignored)}."] if ignored else []
    if others := [entry.path for entry in files if not is_image(entry.path)]:
        notes.append(f"Not named like images, so not used: {some(others)}.")
    return _build(root, layout, [entry for entry in files if is_image(entry.path)], notes, cache_dir)


def _build(root: Path, layout: str, entries: list[ListedImage], notes: list[str], cache_dir: Path) -> Splits:
    if not entries:
        where = (
            "" if layout == "CSV" else "; expected CLASS/IMAGE, or labeled/CLASS/IMAGE and unlabeled/IMAGE"
        )
        raise VPetError(f"{root} has no images{where}")
    paths, written, parts = zip(*entries, strict=True)
    # macOS spells an accented letter as two code points, other systems as one.
    names = {label: unicodedata.normalize("NFC", label) for label in set(written) if label is not None}
    classes = sorted({names[label] for _, label, part in entries if label is not None and part == TRAIN})
    if unknown := sorted(set(names.values()) - set(classes)):
        raise VPetError(f"{root}: test classes without a labelled image: {some([*map(repr, unknown)])}")
    alike = defaultdict(list)
    for name in classes:
        alike[" ".join(name.casefold().split())].append(repr(name))
    if clashes := [" and ".join(group) for group in alike.values() if len(group) > 1]:
        notes = [*notes, f"Kept as different classes, though only case or spaces differ: {some(clashes)}."]
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([UNLABELED if label is None else numbers[names[label]] for label in written], np.int64)
    images = Images.from_files(paths, root, cache_dir)
    # Ordered by content, rows tell nothing of labels, and renaming or labelling a file keeps the digest.
    order = np.argsort(images.hashes, kind="stable")
    return Splits(
        name=root.name,
        source=f"{layout} {root}",
        classes=tuple(classes),
        images=images.take(order),
        labels=labels[order],
        parts=np.array(parts)[order],
        notes=tuple(notes),
    )

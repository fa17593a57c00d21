"""Folders with list files: the authors' archive and VTAB-1k dumps."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from vpet_fast.data.images import Images
from vpet_fast.data.sources.locating import locate
from vpet_fast.data.splits import TRAIN, Splits
from vpet_fast.data.tables import read_lines
from vpet_fast.errors import VPetError

# Each layout has a list of training, of validation and of test images.
LAYOUTS = {
    "the authors' archive": ("train.list", "val.list", "test.list"),
    "VTAB-1k": ("train800.txt", "val200.txt", "test.txt"),
}


def layout_of(root: Path) -> str | None:
    """The key in LAYOUTS of the list files in the folder `root`, or None if it has none."""
    return next((layout for layout, files in LAYOUTS.items() if os.access(root / files[0], os.F_OK)), None)


def read_lists(root: Path, layout: str, cache_dir: Path) -> Splits:
    """Read a folder by its list files.

    Args:
        root: The folder.
        layout: A key of LAYOUTS.
        cache_dir: The folder that holds the index of file hashes.
    """
    lists = [_read_list(root, root / file, "path label") for file in LAYOUTS[layout]]
    paths, numbers = zip(*(row for rows in lists for row in rows), strict=True)
    classes, labels = np.unique(np.array(numbers)[:, 0], return_inverse=True)
    return Splits(
        name=root.name,
        source=f"{layout} {root.name}",
        classes=tuple(map(str, classes)),
        images=Images.from_files(paths, root, cache_dir),
        labels=labels,
        parts=np.repeat(range(3), [len(rows) for rows in lists]),
        published=True,
    )


def with_authors_labels(splits: Splits, root: Path, shots: int | None, seed: int) -> Splits:
    """Fix the labelled images to the authors' subset for these shots and this seed, if there is one.

    Args:
        splits: The data set that was read from `root`.
        root: Its folder.
        shots: The number of labels a class, or None for all.
        seed: The seed in the subset's file name.
    """
    if shots is None or layout_of(root) != "the authors' archive":
        return splits
    name = f"lb_labels{shots * len(splits.classes)}_1_seed{seed}_train_idx.list"
    # The authors' README spells the folder in the second way.
    candidates = (root / folder / name for folder in ("labeled_idx", "labeded_idx"))
    if (file := next(filter(Path.is_file, candidates), None)) is None:
        note = f"{root.name} has no labeled_idx/{name}, so the labelled images are not the authors'."
        return replace(splits, notes=(*splits.notes, note))
    # The paths in these files start at the authors' own data folder, so only their ends can be compared.
    chosen: dict[int, None] = {}
    for path, (label, row) in _read_list(root, file, "path label row"):
        if not (
            row < len(splits.parts)
            and splits.parts[row] == TRAIN
            and splits.classes[splits.labels[row]] == str(label)
            and _file_name(splits.images.names[row]) == _file_name(path)
        ):
            raise VPetError(f"{file}: row {row} of train.list is not {_file_name(path)} with label {label}")
        chosen[row] = None
    if len(chosen) != shots * len(splits.classes):
        raise VPetError(f"{file} lists {len(chosen)} images, not {shots * len(splits.classes)}")
    return replace(splits, chosen=np.array([*chosen]), source=f"{splits.source}, labelled as in {name}")


def _file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def _read_list(root: Path, file: Path, form: str) -> list[tuple[str, list[int]]]:
    """Each line's path, which may hold spaces, and the whole numbers that `form` puts after it."""
    count = len(form.split()) - 1
    rows = []
    for number, line in enumerate(read_lines(file), 1):
        if not (fields := line.strip().rsplit(maxsplit=count)):
            continue
        path, *numbers = fields
        if len(numbers) != count or "\0" in path or not all(re.fullmatch(r"\d{1,9}", n) for n in numbers):
            raise VPetError(f"{file}, line {number}: expected '{form}', found {line.strip()[:80]!r}")
        rows.append((locate(root, path), [*map(int, numbers)]))
    if not rows:
        raise VPetError(f"{file} lists no images")
    return rows

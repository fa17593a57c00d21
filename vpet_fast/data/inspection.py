"""The checks that a sweep makes of a folder or CSV, without the sweep."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vpet_fast.data.dataset import draw, needs_shots
from vpet_fast.data.decode import Unreadable
from vpet_fast.data.sources.catalog import StrPath, read_path
from vpet_fast.data.splits import TEST, TRAIN, UNLABELED, VALIDATION, some
from vpet_fast.errors import VPetError


@dataclass(frozen=True)
class Inspection:
    source: str
    classes: dict[str, dict[str, int]]  # class -> "labeled" or "test" -> images
    splits: dict[str, int]  # as the source gives them, before anything is cut or left out
    unreadable: tuple[Unreadable, ...]
    duplicates: tuple[tuple[str, ...], ...]  # groups of byte-identical images
    conflicts: tuple[tuple[str, ...], ...]  # those with different labels
    overlaps: tuple[tuple[str, ...], ...]  # those in both training and test data
    notes: tuple[str, ...]
    problems: tuple[str, ...]  # each would stop a sweep


def inspect_dataset(path: StrPath, cache_dir: Path) -> Inspection:
    """Decode every image of a folder or CSV, and report what is there and what is wrong."""
    from tqdm import tqdm

    splits = read_path(path, Path(cache_dir))
    images, known = splits.images, splits.labels != UNLABELED
    masks = {
        "labeled": (splits.parts == TRAIN) & known,
        "unlabeled": (splits.parts == TRAIN) & ~known,
        "validation": splits.parts == VALIDATION,
        "test": splits.parts == TEST,
    }
    progress = tqdm(
        images.read(32), "Decoding", len(images), unit="image", delay=1, leave=False, disable=None
    )
    unreadable = {row: item for row, item in enumerate(progress) if isinstance(item, Unreadable)}

    notes, problems = splits.notes, []
    if needed := sorted(
        item.name for row, item in unreadable.items() if (masks["labeled"][row] or masks["test"][row])
    ):
        problems.append(f"Labelled or test images cannot be read: {some(needed)}.")
    try:
        dataset = draw(splits, 1 if needs_shots(splits) else None, seed=0, max_pool=None)
        notes = dataset.notes
        usable = set(dataset.validation.names) - {item.name for item in unreadable.values()}
        if len(usable) < len(splits.classes):
            problems.append(
                f"Only {len(usable)} validation images can be read, for {len(splits.classes)} classes."
            )
    except VPetError as error:
        problems.append(str(error))
    if needs_shots(splits):
        notes += ("Every image has a label, so a sweep needs --shots N.",)

    counts = {
        split: np.bincount(splits.labels[masks[split]], minlength=len(splits.classes)).tolist()
        for split in ("labeled", "test")
    }
    return Inspection(
        source=splits.source,
        classes={
            name: {split: n[at] for split, n in counts.items()} for at, name in enumerate(splits.classes)
        },
        splits={split: int(mask.sum()) for split, mask in masks.items()},
        unreadable=tuple(sorted(unreadable.values(), key=lambda item: item.name)),
        duplicates=tuple(map(splits.names, splits.twins)),
        conflicts=tuple(splits.conflicts()),
        overlaps=tuple(splits.overlaps()),
        notes=notes,
        problems=tuple(problems),
    )

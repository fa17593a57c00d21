"""The checks that a sweep makes of a data set, without the sweep."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vpet_fast.data.dataset import check_request, is_fully_labeled, prepare, select, without_folder
from vpet_fast.data.decode import Unreadable, ValueRange, parse_value_range
from vpet_fast.data.images import Images
from vpet_fast.data.sources.catalog import StrPath, read_source
from vpet_fast.data.splits import TEST, TRAIN, UNLABELED, VALIDATION, some
from vpet_fast.errors import VPetError


@dataclass(frozen=True)
class Inspection:
    """What a data set holds, and what is wrong with it."""

    source: str
    classes: dict[str, dict[str, int]]  # class -> "labeled" or "test" -> images
    splits: dict[str, int]  # as the source gives them, before anything is cut or left out
    value_range: ValueRange | None
    unreadable: tuple[Unreadable, ...]
    duplicates: tuple[tuple[str, ...], ...]  # groups of identical images
    conflicts: tuple[tuple[str, ...], ...]  # those with different labels
    overlaps: tuple[tuple[str, ...], ...]  # those in both training and test data
    notes: tuple[str, ...]
    problems: tuple[str, ...]  # the first is the error that a sweep would stop with
    needs_shots: bool  # every image has a label and no shots were given, so one shot was checked


def inspect_dataset(
    path: StrPath,
    cache_dir: Path,
    *,
    shots: int | None = None,
    seed: int = 0,
    data_dir: StrPath | None = None,
    max_pool: int | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    value_range: str | Iterable[float] | None = None,
    needs_unlabeled: bool = True,
) -> Inspection:
    """Takes a sweep's steps up to training, decodes every image, and reports what is there and what is wrong.

    `path` is what `open_dataset` calls `name_or_path`. The other arguments are the same as there, except that
    fully labelled data may come without `shots`. It is then checked for one shot and any seed.
    """
    value_range, cache_dir = parse_value_range(value_range), Path(cache_dir)
    given, shots = read_source(
        path,
        shots=shots,
        seed=seed,
        data_dir=data_dir,
        cache_dir=cache_dir,
        path_column=path_column,
        label_column=label_column,
    )
    if needs_shots := shots is None and needs_unlabeled and is_fully_labeled(given):
        shots = 1
    problems, data = [], None
    splits = replace(given, images=replace(given.images, value_range=value_range))
    try:
        check_request(given, shots, seed, needs_unlabeled)
    except VPetError as error:
        problems.append(str(error))
    try:  # even after a problem, so that the images are read in their value range
        prepared = prepare(given, shots, cache_dir, value_range)
        splits = prepared.splits
        data = None if problems else select(prepared, shots, seed, max_pool, needs_unlabeled)
    except VPetError as error:
        problems.append(str(error))

    unreadable = _unreadable(splits.images)
    if needs_shots and unreadable:  # a seed may draw any of them
        problems.append(
            f"Labelled or test images cannot be read: {some([item.name for item in unreadable])}."
        )
    elif data is not None:
        causes = {item.name: item.reason for item in unreadable}
        drawn = {"labeled": data.labeled, "test": data.test, "validation": data.validation}
        skipped = {
            split: [(row, causes[name]) for row, name in enumerate(images.names) if name in causes]
            for split, images in drawn.items()
            if images is not None
        }
        try:
            data.check_readable(skipped)
        except VPetError as error:
            problems.append(str(error))

    known = given.labels != UNLABELED
    masks = {
        "labeled": (given.parts == TRAIN) & known,
        "unlabeled": (given.parts == TRAIN) & ~known,
        "validation": given.parts == VALIDATION,
        "test": given.parts == TEST,
    }
    counts = {
        split: np.bincount(given.labels[masks[split]], minlength=len(splits.classes)).tolist()
        for split in ("labeled", "test")
    }
    notes = data.notes if data else tuple(without_folder(note, splits.images) for note in splits.notes)
    if needs_shots:
        notes += ("Every image has a label, so a sweep needs --shots N.",)
    return Inspection(
        source=splits.source,
        classes={
            name: {split: n[at] for split, n in counts.items()} for at, name in enumerate(splits.classes)
        },
        splits={split: int(mask.sum()) for split, mask in masks.items()},
        value_range=splits.images.value_range,
        unreadable=unreadable,
        duplicates=tuple(map(splits.names, splits.twins)),
        conflicts=tuple(map(splits.names, splits.conflicts())),
        overlaps=tuple(map(splits.names, splits.overlaps())),
        notes=notes,
        problems=tuple(problems),
        needs_shots=needs_shots,
    )


def _unreadable(images: Images) -> tuple[Unreadable, ...]:
    from tqdm import tqdm

    progress = tqdm(
        images.read(32), "Decoding", len(images), unit="image", delay=1, leave=False, disable=None
    )
    return tuple(
        sorted((item for item in progress if isinstance(item, Unreadable)), key=lambda item: item.name)
    )

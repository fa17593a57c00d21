"""What a sweep may see of a data set, and how it is drawn from the source."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vpet_fast.data.images import Images
from vpet_fast.data.index import NO_CONTENT
from vpet_fast.data.sources.catalog import StrPath, read_source
from vpet_fast.data.splits import TEST, TRAIN, UNLABELED, VALIDATION, Splits, cut, rank_in_class, some
from vpet_fast.errors import VPetError

# Every trial embeds the validation images, so those drawn from a pool are capped at the larger of:
VALIDATION_IMAGES = 2000
VALIDATION_PER_CLASS = 10


@dataclass(frozen=True, eq=False)
class Dataset:
    """Holds no label of a pool or validation image, so none can leak into training or selection."""

    name: str
    classes: tuple[str, ...]
    shots: int | None  # None: every label that the user gave
    labeled: Images
    labels: np.ndarray  # [labeled] int64
    pool: Images  # includes the labelled images
    labeled_rows: np.ndarray  # [labeled] int64: rows of the pool
    validation: Images
    test: Images | None
    test_labels: np.ndarray | None
    flip: bool  # does a mirrored image keep its class?
    source: str
    notes: tuple[str, ...]  # for the user to read


def open_dataset(
    name_or_path: StrPath,
    *,
    shots: int | None = None,
    seed: int = 0,
    data_dir: StrPath | None = None,
    cache_dir: Path,
    max_pool: int | None = None,
    download: bool = True,
    path_column: str | None = None,
    label_column: str | None = None,
) -> Dataset:
    """Open a named data set, `hf:OWNER/NAME`, a folder or a CSV. Decodes no image.

    Without `download` or `data_dir`, a benchmark set is made of placeholders, which serve only a plan.
    """
    splits, shots = read_source(
        name_or_path,
        shots=shots,
        seed=seed,
        data_dir=data_dir,
        cache_dir=cache_dir,
        download=download,
        path_column=path_column,
        label_column=label_column,
    )
    return draw(splits, shots, seed, max_pool)


def draw(splits: Splits, shots: int | None, seed: int, max_pool: int | None) -> Dataset:
    """Complete the split, choose the labelled images and hide every other label but the test set's."""
    if len(splits.classes) < 2:
        raise VPetError(f"{splits.name} needs at least 2 classes; it has {some(splits.classes) or 'none'}")
    if shots is not None and shots < 1:
        raise VPetError(f"shots must be at least 1, not {shots}")
    if seed < 0:
        raise VPetError(f"the seed must be 0 or more, not {seed}")
    if needs_shots(splits):
        if shots is None:
            raise VPetError(
                f"{splits.name} has no unlabelled images: add some, or keep N labels a class with --shots N"
            )
        splits = _hold_out(splits)
    keep, twin_notes = _separate_twins(splits)
    train, validation, test = (keep & (splits.parts == part) for part in (TRAIN, VALIDATION, TEST))
    if not validation.any():
        validation = _validation_from(splits, train)
    if validation.sum() < len(splits.classes):
        raise VPetError(
            f"{splits.name} gives {validation.sum()} validation images for {len(splits.classes)} classes; "
            "choosing a model needs at least one a class, so add images"
        )

    random = np.random.default_rng(seed)
    shuffled = random.permutation(np.flatnonzero(train))
    labeled = _labeled(splits, shuffled, shots)
    notes = splits.notes + twin_notes
    if max_pool is not None and len(shuffled) > max(max_pool, len(labeled)):
        others = random.permutation(np.setdiff1d(shuffled, labeled))[: max(max_pool - len(labeled), 0)]
        pool = np.union1d(labeled, others)
        notes += (f"The pool is cut from {len(shuffled):,} to {len(pool):,} images.",)
    else:
        pool = np.flatnonzero(train)
    return Dataset(
        name=splits.name,
        classes=splits.classes,
        shots=shots,
        labeled=splits.images.take(labeled),
        labels=splits.labels[labeled],
        pool=splits.images.take(pool),
        labeled_rows=np.searchsorted(pool, labeled),
        validation=splits.images.take(validation),
        test=splits.images.take(test) if test.any() else None,
        test_labels=splits.labels[test] if test.any() else None,
        flip=splits.flip,
        source=splits.source,
        notes=notes,
    )


def needs_shots(splits: Splits) -> bool:
    """Is there nothing to validate on, unless labels are hidden?"""
    return not ((splits.parts == VALIDATION) | (splits.labels == UNLABELED)).any()


def _hold_out(splits: Splits) -> Splits:
    """Cut validation images, and test images if there are none, from fully labelled data."""
    train = splits.parts == TRAIN
    percents = (60, 15, 25) if train.all() else (80, 20)
    parts = splits.parts.copy()
    parts[train] = cut(splits.images.hashes[train], splits.labels[train], percents)
    how = "60/15/25 into pool, validation and test" if train.all() else "80/20 into pool and validation"
    published = splits.published and not train.all()  # a test set of our own making is not
    return replace(splits, parts=parts, published=published, source=f"{splits.source}, cut {how}")


def _separate_twins(splits: Splits) -> tuple[np.ndarray, tuple[str, ...]]:
    """[N] bool: the images to keep so that no test image is trained on; and what to tell the user."""
    keep, test = np.ones(len(splits.images), bool), splits.parts == TEST
    notes = []
    if conflicts := splits.conflicts():
        notes.append(f"Byte-identical images have different labels: {_pairs(conflicts)}.")
    if overlaps := splits.overlaps():
        outcome = "The published split is kept"
        if not splits.published:
            # A label is worth more than a test image, and a test image more than an unlabelled one.
            kept_test = test & ~splits.has_twin_in(~test & (splits.labels != UNLABELED))
            keep = kept_test | (~test & ~splits.has_twin_in(kept_test))
            outcome = f"Left out: {(test & ~keep).sum():,} test, {(~test & ~keep).sum():,} unlabelled"
        notes.append(
            f"Byte-identical images are in both training and test data: {_pairs(overlaps)}. {outcome}."
        )
    return keep, tuple(notes)


def _pairs(groups: list[tuple[str, ...]]) -> str:
    return some([" = ".join(names[:3]) for names in groups])


def _validation_from(splits: Splits, train: np.ndarray) -> np.ndarray:
    """[N] bool: the unlabelled images with the lowest hashes, a draw that no label or seed can move."""
    hashes = splits.images.hashes
    rows = np.flatnonzero(train & (splits.labels == UNLABELED) & (hashes != NO_CONTENT))
    cap = max(VALIDATION_IMAGES, VALIDATION_PER_CLASS * len(splits.classes))
    drawn = np.zeros_like(train)
    drawn[rows[np.argsort(hashes[rows], kind="stable")[:cap]]] = True
    return drawn


def _labeled(splits: Splits, shuffled: np.ndarray, shots: int | None) -> np.ndarray:
    """The first `shots` rows of each class, so that with one seed more shots only add images."""
    if splits.chosen is not None:
        return np.sort(splits.chosen)
    rows = shuffled[splits.labels[shuffled] != UNLABELED]
    counts = np.bincount(splits.labels[rows], minlength=len(splits.classes))
    if counts.min() < (shots or 1):
        raise VPetError(
            f"{splits.name}: class {splits.classes[counts.argmin()]!r} has {counts.min()} images "
            "in the training split" + (f", too few for {shots} shots" if shots else "")
        )
    return np.sort(rows if shots is None else rows[rank_in_class(splits.labels[rows]) < shots])

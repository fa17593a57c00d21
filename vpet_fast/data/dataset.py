"""What a sweep may see of a data set, and how it is drawn from the source."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vpet_fast.data import digests
from vpet_fast.data.decode import ValueRange, parse_value_range
from vpet_fast.data.decoding import ImageSource, load_image
from vpet_fast.data.findings import pixel_notes
from vpet_fast.data.images import Images
from vpet_fast.data.index import NO_CONTENT
from vpet_fast.data.ranges import choose_range
from vpet_fast.data.sources.catalog import StrPath, read_source
from vpet_fast.data.splits import TEST, TRAIN, UNLABELED, VALIDATION, Splits, cut, rank_in_class, some
from vpet_fast.data.survey import Survey
from vpet_fast.data.twins import pixel_digests
from vpet_fast.errors import VPetError

# Every trial embeds the validation images, so those drawn from a pool are capped at the larger of:
VALIDATION_IMAGES = 2000
VALIDATION_PER_CLASS = 10
_ORDER_SIDE = 112  # of the pixels that order the labelled images


@dataclass(frozen=True, eq=False)
class Dataset:
    """The images and labels of one sweep.

    It holds no label of a pool or validation image, so none can leak into training or selection.
    """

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
    flip: bool  # true if a mirrored image keeps its class
    source: str
    notes: tuple[str, ...]  # for the user to read
    value_range: ValueRange | None = None  # black and white in images of more than 8 bits, signed or float

    def relative(self, name: str) -> str:
        """An image's `name` as a path from the data set's folder, for anything that is written or shared."""
        return self.pool.relative(name)

    def check_readable(self, skipped: Mapping[str, Sequence[tuple[int, str]]]) -> None:
        """Raises VPetError if a sweep cannot do without the images that could not be read.

        `skipped` maps "labeled", "test" and "validation" to the row and cause of each such image.
        """
        needed = {"labeled": self.labeled, "test": self.test}
        if bad := [
            f"{images.names[row]}: {cause}"
            for split, images in needed.items()
            if images is not None
            for row, cause in skipped.get(split, ())
        ]:
            raise VPetError("\n  ".join([f"{len(bad)} labelled or test images cannot be read:", *bad]))
        if (usable := len(self.validation) - len(skipped.get("validation", ()))) < len(self.classes):
            raise VPetError(
                f"{self.name} has {usable} readable validation images for {len(self.classes)} classes"
            )


class Prepared(NamedTuple):
    """A data set after all the steps that no seed affects: the cut, the value range and the twins."""

    splits: Splits  # with every part cut, and with the value range, the pixel digests and all notes
    keep: np.ndarray  # [N] bool: false for an image that is left out as a twin
    readable: np.ndarray  # [N] bool: false for an image that is already known to be unreadable


def open_dataset(
    name_or_path: Any,
    *,
    shots: int | None = None,
    seed: int = 0,
    data_dir: StrPath | None = None,
    cache_dir: Path,
    max_pool: int | None = None,
    download: bool = True,
    path_column: str | None = None,
    label_column: str | None = None,
    value_range: str | Iterable[float] | None = None,
    needs_unlabeled: bool = True,
) -> Dataset:
    """Opens a data set and draws the images of one sweep from it.

    Args:
        name_or_path: A built-in name, `hf:OWNER/NAME`, a folder, a table, a pandas DataFrame, or a
            `datasets.Dataset` or `DatasetDict`.
        shots: How many labels of each class to keep. None keeps all, or takes a built-in set's default.
        seed: Draws the labelled images, and the pool if `max_pool` cuts it.
        data_dir: Holds local copies of built-in and Hugging Face data sets.
        cache_dir: Holds the index, which makes the next opening quick.
        max_pool: The most images that the pool may have.
        download: If false and there is no `data_dir`, a benchmark set is made of placeholders, for a plan.
        path_column: The column of a table that names the images, if its header is not a usual one.
        label_column: The column of a table that holds the labels, likewise.
        value_range: The sample values that become black and white in images of more than 8 bits, signed or
            float, as two numbers or "LOW,HIGH". None chooses them from the training images.
        needs_unlabeled: False for a method that trains on labels alone, and so can do without other images.
    """
    value_range = parse_value_range(value_range)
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
    return draw(
        splits,
        shots,
        seed,
        max_pool,
        cache_dir=Path(cache_dir),
        value_range=value_range,
        needs_unlabeled=needs_unlabeled,
    )


def draw(
    splits: Splits,
    shots: int | None,
    seed: int,
    max_pool: int | None,
    *,
    cache_dir: Path | None = None,
    value_range: ValueRange | None = None,
    needs_unlabeled: bool = True,
) -> Dataset:
    """Completes `splits`, chooses the labelled images and hides every other label but the test set's.

    The other arguments are those of `open_dataset`.
    """
    check_request(splits, shots, seed, needs_unlabeled)
    data = select(prepare(splits, shots, cache_dir, value_range), shots, seed, max_pool, needs_unlabeled)
    return _ordered_by_pixels(data, cache_dir) if shots is None else data


def check_request(splits: Splits, shots: int | None, seed: int, needs_unlabeled: bool) -> None:
    """Raises VPetError if `splits` cannot be drawn from with these arguments of `open_dataset`."""
    if len(splits.classes) < 2:
        raise VPetError(f"{splits.name} needs at least 2 classes; it has {some(splits.classes) or 'none'}")
    if shots is not None and shots < 1:
        raise VPetError(f"shots must be at least 1, not {shots}")
    if seed < 0:
        raise VPetError(f"the seed must be 0 or more, not {seed}")
    if shots is None and needs_unlabeled and is_fully_labeled(splits):
        raise VPetError(
            f"{splits.name} has no unlabelled images: add some, or keep N labels a class with --shots N"
        )


def prepare(
    splits: Splits, shots: int | None, cache_dir: Path | None, value_range: ValueRange | None
) -> Prepared:
    """Cuts `splits` if `shots` hide labels, finds its twins and, unless `value_range` is given, its range.

    What is measured of the images is remembered in `cache_dir`.
    """
    to_cut, test = shots is not None and is_fully_labeled(splits), splits.parts == TEST
    survey = Survey(splits.images, splits.name, cache_dir)
    facts = survey.facts(compare=to_cut or bool(test.any()))

    def range_of(mask: np.ndarray) -> ValueRange | None:
        return value_range or choose_range(splits, facts, mask)

    if to_cut or test.any():
        found = pixel_digests(survey, facts, test if test.any() else None, range_of(splits.parts == TRAIN))
        splits = replace(splits, pixel_digests=found)
    if to_cut:
        splits = _hold_out(splits)
    train = splits.parts == TRAIN
    keep, twin_notes = _separate_twins(splits)
    chosen = range_of(train & keep)  # a twin that was left out is a test image, and has no say
    notes = (*splits.notes, *twin_notes, *pixel_notes(splits, facts, train, chosen))
    splits = replace(splits, images=replace(splits.images, value_range=chosen), notes=notes)
    return Prepared(splits, keep, facts["readable"])


def select(
    prepared: Prepared, shots: int | None, seed: int, max_pool: int | None, needs_unlabeled: bool
) -> Dataset:
    """Draws the labelled, pool and validation images from `prepared`, by the arguments of `open_dataset`."""
    splits, keep, readable = prepared
    train, validation, test = (keep & (splits.parts == part) for part in (TRAIN, VALIDATION, TEST))
    if not validation.any():
        validation = _validation_from(splits, train & (splits.labels == UNLABELED))
    if needs_unlabeled and validation.sum() < len(splits.classes):
        raise VPetError(
            f"{splits.name} gives {validation.sum()} validation images for {len(splits.classes)} classes; "
            "choosing a model needs at least one a class, so add images"
        )

    random = np.random.default_rng(seed)
    shuffled = random.permutation(np.flatnonzero(train))
    labeled = _labeled(splits, shuffled, shots)
    notes = splits.notes
    is_placeholder = splits.images.locations[0] is None
    if not needs_unlabeled and not is_placeholder and (validation & readable).sum() < len(splits.classes):
        validation = _validation_from(splits, np.isin(np.arange(len(train)), labeled))
        notes += ("There are too few unlabelled images, so the labelled images serve as validation images.",)
    if shots is None and is_fully_labeled(splits) and not test.any():
        notes += ("Every label is trained on. There is no test set, so no accuracy is measured.",)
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
        source=without_folder(splits.source, splits.images),
        notes=tuple(without_folder(note, splits.images) for note in notes),
        value_range=splits.images.value_range,
    )


def is_fully_labeled(splits: Splits) -> bool:
    """True if `splits` has no unlabelled or validation image, so that only hiding labels gives any."""
    return not ((splits.parts == VALIDATION) | (splits.labels == UNLABELED)).any()


def without_folder(text: str, images: Images) -> str:
    """`text` with paths inside the folder of `images` made relative, and that folder called by its name."""
    if (folder := images.folder) is None or not folder.name:
        return text
    start = rf"(?<![^\s('\"]){re.escape(str(folder))}"
    text = re.sub(rf"{start}{re.escape(os.sep)}", "", text)
    return re.sub(rf"{start}(?![^\s,;:.)'\"])", lambda _: folder.name, text)


def _ordered_by_pixels(data: Dataset, cache_dir: Path | None) -> Dataset:
    """Orders the labelled images by what they show, so that an array trains as its file does."""

    def digest(source: ImageSource) -> int:
        pixels = load_image(source, _ORDER_SIDE, data.value_range)
        return digests.digest((_ORDER_SIDE, _ORDER_SIDE), [pixels.tobytes()])

    survey, every = Survey(data.labeled, data.name, cache_dir), np.ones(len(data.labeled), bool)
    order = np.lexsort(
        (data.labels, survey.measure(f"order {data.value_range}", every, np.dtype("u8"), digest))
    )
    return replace(
        data,
        labeled=data.labeled.take(order),
        labels=data.labels[order],
        labeled_rows=data.labeled_rows[order],
    )


def _hold_out(splits: Splits) -> Splits:
    """Cuts validation images, and test images if there are none, from fully labelled data."""
    train = splits.parts == TRAIN
    percents = (60, 15, 25) if train.all() else (80, 20)
    parts, hashes = splits.parts.copy(), splits.images.hashes.copy()
    if train.all():
        for rows in splits.twins:  # under one hash they are neighbours, so the cut seldom parts them
            hashes[rows] = min(hashes[rows])
    parts[train] = cut(hashes[train], splits.labels[train], percents)
    how = "60/15/25 into pool, validation and test" if train.all() else "80/20 into pool and validation"
    published = splits.published and not train.all()  # a test set that is cut here is not a published one
    return replace(splits, parts=parts, published=published, source=f"{splits.source}, cut {how}")


def _separate_twins(splits: Splits) -> tuple[np.ndarray, tuple[str, ...]]:
    """The mask of images to keep so that no test image is trained on, and the notes that say so."""
    keep, test = np.ones(len(splits.images), bool), splits.parts == TEST
    notes = []
    if conflicts := splits.conflicts():
        notes.append(f"Identical images have different labels: {_pairs(splits, conflicts)}.")
    if overlaps := splits.overlaps():
        outcome = "The published split is kept"
        if not splits.published:
            # A label is worth more than a test image, and a test image more than an unlabelled one.
            kept_test = test & ~splits.has_twin_in(~test & (splits.labels != UNLABELED))
            keep = kept_test | (~test & ~splits.has_twin_in(kept_test))
            outcome = f"Left out: {(test & ~keep).sum():,} test, {(~test & ~keep).sum():,} unlabelled"
        notes.append(
            f"Identical images are in both training and test data: {_pairs(splits, overlaps)}. {outcome}."
        )
    return keep, tuple(notes)


def _pairs(splits: Splits, groups: list[list[int]]) -> str:
    return some([" = ".join(splits.relative_names(rows[:3])) for rows in groups[:3]], total=len(groups))


def _validation_from(splits: Splits, candidates: np.ndarray) -> np.ndarray:
    """[N] bool: the `candidates` with the lowest hashes, a draw that no label or seed can change."""
    hashes = splits.images.hashes
    rows = np.flatnonzero(candidates & (hashes != NO_CONTENT))
    cap = max(VALIDATION_IMAGES, VALIDATION_PER_CLASS * len(splits.classes))
    drawn = np.zeros_like(candidates)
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

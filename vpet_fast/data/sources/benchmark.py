"""The paper's six data sets."""

from dataclasses import dataclass, replace

import numpy as np

from vpet_fast.data.images import Images
from vpet_fast.data.splits import TEST, TRAIN, VALIDATION, Splits
from vpet_fast.errors import VPetError


@dataclass(frozen=True)
class Benchmark:
    classes: int
    train: int
    validation: int
    test: int
    shots: tuple[int, ...]  # the paper's settings; the first is the default
    repo: str  # on Hugging Face
    folder: str  # in the authors' archive


_WDS = "clip-benchmark/wds_vtab-"
BENCHMARK = {
    "dtd": Benchmark(47, 3_008, 752, 1_880, (3, 6), "tanganke/dtd", "dtd"),
    "sun397": Benchmark(397, 69_602, 17_401, 21_750, (3, 6), "dpdl-benchmark/sun397", "sun397"),
    "resisc45": Benchmark(45, 20_160, 5_040, 6_300, (1, 2), "timm/resisc45", "resisc45"),
    "retinopathy": Benchmark(
        5, 36_825, 9_207, 42_670, (40, 80), f"{_WDS}diabetic_retinopathy", "diabetic_retinopathy"
    ),
    "clevr-count": Benchmark(8, 56_000, 14_000, 15_000, (10, 20), f"{_WDS}clevr_count_all", "clevr_count"),
    "kitti": Benchmark(4, 5_416, 1_354, 711, (5, 10), f"{_WDS}kitti_closest_vehicle_distance", "kitti"),
}
# VTAB's own training splits, which are all that these copies on the hub may hold besides the test split.
_WITHOUT_VALIDATION = {"retinopathy": 35_126, "clevr-count": 63_000, "kitti": 6_347}


def from_hub_copy(splits: Splits) -> Splits:
    """Check the row counts, and pool the training and validation images, as the paper does before its cut."""
    spec, test = BENCHMARK[splits.name], splits.parts == TEST
    pooled, whole = int((~test).sum()), spec.train + spec.validation
    counts = (whole, _WITHOUT_VALIDATION.get(splits.name))
    if pooled not in counts or (test.sum(), len(splits.classes)) != (spec.test, spec.classes):
        raise VPetError(
            f"{splits.source} has {pooled:,} + {test.sum():,} images in {len(splits.classes)} classes, not "
            f"{whole:,} + {spec.test:,} in {spec.classes}; pass the authors' archive with --data-dir, "
            f"or take it as it is with --dataset hf:{spec.repo}"
        )
    notes = ["The pool, validation and labelled images are drawn here; they are not the authors' own."]
    if pooled < whole:
        notes.append(f"This copy has {pooled:,} images for pool and validation; the paper had {whole:,}.")
    return replace(splits, parts=np.where(test, TEST, TRAIN), notes=(*splits.notes, *notes))


def from_archive(splits: Splits) -> Splits:
    """Say so if the lists do not have the published sizes."""
    spec = BENCHMARK[splits.name]
    found = (*np.bincount(splits.parts).tolist(), len(splits.classes))
    published = (spec.train, spec.validation, spec.test, spec.classes)
    if found == published:
        return splits
    sizes = "{:,} / {:,} / {:,} images in {} classes".format
    note = f"The lists hold {sizes(*found)}; the paper had {sizes(*published)}."
    return replace(splits, notes=(*splits.notes, note))


def placeholder(name: str) -> Splits:
    """The published sizes, without images."""
    spec = BENCHMARK[name]
    sizes = (spec.train, spec.validation, spec.test)
    return Splits(
        name=name,
        source="the published sizes; nothing was downloaded",
        classes=tuple(map(str, range(spec.classes))),
        images=Images.placeholder(sum(sizes), name),
        labels=np.arange(sum(sizes)) % spec.classes,
        parts=np.repeat((TRAIN, VALIDATION, TEST), sizes),
        published=True,
    )

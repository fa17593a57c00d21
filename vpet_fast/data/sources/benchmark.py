"""The paper's six data sets."""

from dataclasses import dataclass, replace

import numpy as np

from vpet_fast.data.images import Images
from vpet_fast.data.splits import TEST, TRAIN, VALIDATION, Splits
from vpet_fast.errors import VPetError

# A copy may differ from a published count by this share. Mirrors drop a few unreadable images.
TOLERANCE = 0.01


@dataclass(frozen=True)
class Benchmark:
    """One of the paper's data sets: its published sizes, and where copies of it are.

    Attributes:
        classes: The number of classes.
        train: The number of images in the pool.
        validation: The number of validation images.
        test: The number of test images.
        shots: The paper's numbers of labels a class. The first is the default.
        repo: The repository on Hugging Face.
        folder: The folder in the authors' archive.
        revision: The commit of `repo` to use, where a public one is known.
        pooled: The training and validation images of `repo`, where they are fewer than the paper's.
    """

    classes: int
    train: int
    validation: int
    test: int
    shots: tuple[int, ...]
    repo: str
    folder: str
    revision: str | None = None
    pooled: int | None = None

    @property
    def pool_sizes(self) -> list[int]:
        """The numbers of training and validation images that a whole copy may have."""
        return [self.train + self.validation, *([self.pooled] if self.pooled else [])]


# The revisions are those that the MTEB benchmark pins. The WebDataset copies lack VTAB's validation split.
_WDS = "clip-benchmark/wds_vtab-"
# fmt: off
BENCHMARK = {
    "dtd": Benchmark(47, 3_008, 752, 1_880, (3, 6), "tanganke/dtd", "dtd",
                     revision="d2afa97d9f335b1a6b3b09c637aef667f98f966e"),
    "sun397": Benchmark(397, 69_602, 17_401, 21_750, (3, 6), "dpdl-benchmark/sun397", "sun397",
                        revision="7e6af6a2499ad708618be868e1471eac0aca1168", pooled=87_002),
    "resisc45": Benchmark(45, 20_160, 5_040, 6_300, (1, 2), "timm/resisc45", "resisc45",
                          revision="fe12fc5f1b7606543b0355eda392f1ddc54625c6"),
    "retinopathy": Benchmark(5, 36_825, 9_207, 42_670, (40, 80), f"{_WDS}diabetic_retinopathy",
                             "diabetic_retinopathy", pooled=35_126),
    "clevr-count": Benchmark(8, 56_000, 14_000, 15_000, (10, 20), f"{_WDS}clevr_count_all", "clevr_count",
                             revision="8b5dce4d5393a04fb58b9261b22a881b02e379b1", pooled=63_000),
    "kitti": Benchmark(4, 5_416, 1_354, 711, (5, 10), f"{_WDS}kitti_closest_vehicle_distance", "kitti",
                       pooled=6_347),
}
# fmt: on


def from_hub_copy(splits: Splits) -> Splits:
    """Check the row counts of `splits`, and pool its training and validation images as the paper does."""
    spec, is_test = BENCHMARK[splits.name], splits.parts == TEST
    pooled, test, whole = int((~is_test).sum()), int(is_test.sum()), spec.train + spec.validation
    near = any(_near(pooled, size) for size in spec.pool_sizes) and _near(test, spec.test)
    if not near or len(splits.classes) != spec.classes:
        raise VPetError(
            f"{splits.source} has {pooled:,} + {test:,} images in {len(splits.classes)} classes, not "
            f"{whole:,} + {spec.test:,} in {spec.classes}; pass the authors' archive with --data-dir, "
            f"or take it as it is with --dataset hf:{spec.repo} --shots {spec.shots[0]}"
        )
    notes = ["The pool, validation and labelled images are drawn here; they are not the authors' own."]
    if pooled != whole:
        notes.append(f"This copy has {pooled:,} images for pool and validation; the paper had {whole:,}.")
    if test != spec.test:
        notes.append(f"This copy has {test:,} test images; the paper had {spec.test:,}.")
    return replace(splits, parts=np.where(is_test, TEST, TRAIN), notes=(*splits.notes, *notes))


def _near(count: int, published: int) -> bool:
    return abs(count - published) <= TOLERANCE * published


def from_archive(splits: Splits) -> Splits:
    """Add a note to `splits` if the authors' lists do not have the published sizes."""
    spec = BENCHMARK[splits.name]
    found = (*np.bincount(splits.parts).tolist(), len(splits.classes))
    published = (spec.train, spec.validation, spec.test, spec.classes)
    if found == published:
        return splits
    sizes = "{:,} / {:,} / {:,} images in {} classes".format
    note = f"The lists hold {sizes(*found)}; the paper had {sizes(*published)}."
    return replace(splits, notes=(*splits.notes, note))


def placeholder(name: str) -> Splits:
    """The data set `name` with its published sizes and no pixels, for a dry run."""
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

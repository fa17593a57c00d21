"""The paper's six data sets."""

from dataclasses import dataclass

import numpy as np

from vpet_fast.data.images import Images
from vpet_fast.data.splits import TEST, TRAIN, VALIDATION, Splits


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
        shots=spec.shots[0],
    )

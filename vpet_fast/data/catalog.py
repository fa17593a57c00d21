"""From what the user typed to a data set."""

import difflib
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from vpet_fast.data import benchmark, folders
from vpet_fast.data.benchmark import BENCHMARK
from vpet_fast.data.dataset import Dataset, draw
from vpet_fast.data.images import Images
from vpet_fast.data.splits import TRAIN, Splits
from vpet_fast.errors import VPetError

StrPath = str | os.PathLike[str]


def open_dataset(
    name_or_path: StrPath,
    *,
    shots: int | None = None,
    seed: int = 0,
    data_dir: StrPath | None = None,
    cache_dir: Path,
    max_pool: int | None = None,
) -> Dataset:
    """Open a named data set, `hf:OWNER/NAME`, a folder or a CSV. Decodes no image."""
    name = os.fspath(name_or_path)
    splits = _digits() if name == "digits" else read_path(name, Path(cache_dir))
    return draw(splits, shots, seed, max_pool)


def describe_dataset(
    name_or_path: StrPath,
    *,
    shots: int | None = None,
    seed: int = 0,
    data_dir: StrPath | None = None,
    cache_dir: Path,
    max_pool: int | None = None,
) -> Dataset:
    """`open_dataset` that never downloads: a benchmark set without `data_dir` is made of placeholders."""
    name = os.fspath(name_or_path)
    if name in BENCHMARK and data_dir is None:
        return draw(benchmark.placeholder(name), shots, seed, max_pool)
    return open_dataset(
        name, shots=shots, seed=seed, data_dir=data_dir, cache_dir=cache_dir, max_pool=max_pool
    )


def read_path(name: StrPath, cache_dir: Path) -> Splits:
    path = Path(name).expanduser().resolve()
    if path.is_dir():
        return folders.read_folder(path, cache_dir)
    if path.is_file():
        return folders.read_table(path, cache_dir)
    known = ["digits", *BENCHMARK]
    nearest = difflib.get_close_matches(os.fspath(name).lower(), known, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"the data sets are {', '.join(known)}"
    raise VPetError(f"{name}: no such data set, folder or CSV file; {hint}")


def _digits() -> Splits:
    # scikit-learn's file is read directly: importing the library takes longer than a cached sweep.
    (package,) = find_spec("sklearn").submodule_search_locations  # type: ignore[union-attr,misc]
    table = np.loadtxt(Path(package, "datasets", "data", "digits.csv.gz"), np.int64, delimiter=",")
    pixels = (table[:, :-1].reshape(-1, 8, 8) * 255 // 16).astype(np.uint8)  # from 0..16
    return Splits(
        name="digits",
        source="scikit-learn's digits",
        classes=tuple("0123456789"),
        images=Images.from_arrays(pixels, "digits"),
        labels=table[:, -1],
        parts=np.full(len(table), TRAIN),
        shots=2,
        flip=False,
    )

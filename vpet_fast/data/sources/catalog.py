"""Chooses the reader for the name or path that the user gave."""

import difflib
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from vpet_fast.data.images import Images
from vpet_fast.data.sources import benchmark, hub, lists, memory, own, shards
from vpet_fast.data.sources.benchmark import BENCHMARK
from vpet_fast.data.sources.label_tables import Columns
from vpet_fast.data.splits import TRAIN, UNLABELED, Splits, some
from vpet_fast.errors import VPetError, exists

StrPath = str | os.PathLike[str]

DIGITS_SHOTS = 2


def read_source(
    name_or_path: Any,
    *,
    shots: int | None = None,
    seed: int = 0,
    data_dir: StrPath | None = None,
    cache_dir: Path,
    download: bool = True,
    path_column: str | None = None,
    label_column: str | None = None,
) -> tuple[Splits, int | None]:
    """Read any data set.

    Args:
        name_or_path: A built-in name, `hf:OWNER/NAME`, a folder, a label table, or what
            `memory.read_memory` takes.
        shots: The number of labels a class, or None for the source's default.
        seed: The seed that chooses among the authors' labelled subsets.
        data_dir: A folder that holds a local copy of a built-in or `hf:` data set.
        cache_dir: The folder that holds the index of file hashes.
        download: False to make no request. A built-in set is then made of placeholders.
        path_column: The column of a label table that names the images.
        label_column: The column of a label table or parquet file that holds the labels.

    Returns:
        The images with all their labels, and the shots to draw.
    """
    cache_dir = Path(cache_dir)
    if not isinstance(name_or_path, str | os.PathLike):
        splits = memory.read_memory(name_or_path, Columns(path_column, label_column), cache_dir)
        _check_test_classes(splits, splits.name)
        return splits, shots
    name = os.fspath(name_or_path)
    if name == "digits" or name in BENCHMARK:
        _refuse_columns(name, path_column, label_column)
    if name == "digits":
        return _digits(), DIGITS_SHOTS if shots is None else shots
    if name in BENCHMARK:
        shots = BENCHMARK[name].shots[0] if shots is None else shots
        return _benchmark(name, shots, seed, data_dir, cache_dir, download), shots
    if name.startswith("hf:"):
        _refuse_columns(name, path_column)
        repo = hub.Repository(name.removeprefix("hf:"))
        root = None if data_dir is None else _local_copy(data_dir, repo.id.split("/")[-1])
        splits = _repository(repo, name, root, cache_dir, download, label_column)
        if shots is None and not (splits.labels[splits.parts == TRAIN] == UNLABELED).any():
            raise VPetError(f"{name} has a label for every training image: keep N a class with --shots N")
        return splits, shots
    splits = read_path(name, cache_dir, path_column=path_column, label_column=label_column)
    _check_test_classes(splits, _absolute(name))
    return lists.with_authors_labels(splits, _absolute(name), shots, seed), shots


def read_path(
    name: StrPath, cache_dir: Path, *, path_column: str | None = None, label_column: str | None = None
) -> Splits:
    """Read a folder of any layout, or a label table.

    Args:
        name: The path of the folder or table.
        cache_dir: The folder that holds the index of file hashes.
        path_column: The column of a label table that names the images.
        label_column: The column of a label table that holds the labels.
    """
    path, columns = _absolute(name), Columns(path_column, label_column)
    if exists(path) and path.is_file():
        return own.read_table(path, columns, cache_dir)
    if path.is_dir():
        if (layout := lists.layout_of(path)) is None:
            return own.read_folder(path, columns, cache_dir)
        _refuse_columns(name, *columns)
        return lists.read_lists(path, layout, cache_dir)
    known = ["digits", *BENCHMARK]
    nearest = difflib.get_close_matches(os.fspath(name).lower(), known, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"the data sets are {', '.join(known)}"
    raise VPetError(f"{name}: no such data set, folder or CSV file; {hint}")


def _check_test_classes(splits: Splits, name: StrPath) -> None:
    untrained = np.setdiff1d(splits.labels, [UNLABELED, *np.unique(splits.labels[splits.parts == TRAIN])])
    if len(untrained) and not splits.published:
        names = some([repr(splits.classes[label]) for label in untrained])
        raise VPetError(f"{name}: test classes without a labelled image: {names}")


def _refuse_columns(name: StrPath, *columns: str | None) -> None:
    if given := [column for column in columns if column]:
        raise VPetError(f"{name} is not read from a label table, so it has no column {given[0]!r}")


def _benchmark(
    name: str, shots: int, seed: int, data_dir: StrPath | None, cache_dir: Path, download: bool
) -> Splits:
    spec = BENCHMARK[name]
    root = None if data_dir is None else _local_copy(data_dir, spec.folder, name, spec.repo.split("/")[1])
    if root and (layout := lists.layout_of(root)):
        splits = benchmark.from_archive(replace(lists.read_lists(root, layout, cache_dir), name=name))
        return lists.with_authors_labels(splits, root, shots, seed)
    if root or download:
        repo = hub.Repository(spec.repo, spec.revision, [size + spec.test for size in spec.pool_sizes])
        return benchmark.from_hub_copy(_repository(repo, name, root, cache_dir, download))
    return benchmark.placeholder(name)


def _absolute(name: StrPath) -> Path:
    """Resolve links, except a link to a table: its paths start from the folder that holds the link."""
    path = Path(name).expanduser()
    return path.parent.resolve() / path.name if path.is_file() else Path(os.path.realpath(path))


def _local_copy(data_dir: StrPath, *names: str) -> Path:
    """Find a data set's folder. `data_dir` is that folder, or holds it, or holds it inside `vtab`."""
    base = _absolute(data_dir)
    places = [parent / name for parent in (base / "vtab", base) for name in names]
    if Path(data_dir).name in names or base.name in names:
        places.append(base)
    if (root := next(filter(Path.is_dir, places), None)) is None:
        raise VPetError(f"{data_dir} has no folder {names[0]} or vtab/{names[0]}")
    return root


def _repository(
    repo: hub.Repository,
    name: str,
    copy: Path | None,
    cache_dir: Path,
    download: bool,
    label_column: str | None = None,
) -> Splits:
    if copy is None:
        return hub.read_hub(repo, name, cache_dir, download, label_column)
    files = shards.files_in(copy)
    if gaps := shards.gaps(copy, shards.find_shards(files, str(copy))):
        raise VPetError(f"{copy} lacks {some(gaps)}; finish its download")
    source = f"the copy of {repo.id} in {copy.name}"
    return shards.read_shards(copy, files, name, source, cache_dir, label_column)


def _digits() -> Splits:
    # scikit-learn's file is read directly: importing the library takes longer than a cached sweep.
    (package,) = find_spec("sklearn").submodule_search_locations  # type: ignore[union-attr,misc]
    table = np.loadtxt(Path(package, "datasets", "data", "digits.csv.gz"), np.int64, delimiter=",")
    pixels = (table[:, :-1].reshape(-1, 8, 8) * 255 // 16).astype(np.uint8)  # The values run from 0 to 16.
    return Splits(
        name="digits",
        source="scikit-learn's digits",
        classes=tuple("0123456789"),
        images=Images.from_arrays(pixels, "digits"),
        labels=table[:, -1],
        parts=np.full(len(table), TRAIN),
        flip=False,
    )

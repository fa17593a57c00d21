"""From what the user typed to the reader of that layout."""

import difflib
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from vpet_fast.data.images import Images
from vpet_fast.data.sources import benchmark, folders, hub, lists, shards
from vpet_fast.data.sources.benchmark import BENCHMARK
from vpet_fast.data.splits import TRAIN, Splits
from vpet_fast.data.walk import walk
from vpet_fast.errors import VPetError

StrPath = str | os.PathLike[str]

DIGITS_SHOTS = 2


def read_source(
    name_or_path: StrPath,
    *,
    shots: int | None = None,
    seed: int = 0,
    data_dir: StrPath | None = None,
    cache_dir: Path,
    download: bool = True,
    path_column: str | None = None,
    label_column: str | None = None,
) -> tuple[Splits, int | None]:
    """The source's images and labels, and the shots to draw: those given, or else its own default."""
    name, cache_dir = os.fspath(name_or_path), Path(cache_dir)
    if name == "digits":
        return _digits(), DIGITS_SHOTS if shots is None else shots
    if name in BENCHMARK:
        spec = BENCHMARK[name]
        shots = spec.shots[0] if shots is None else shots
        root = None if data_dir is None else _local_copy(data_dir, spec.folder, name, spec.repo.split("/")[1])
        if root and (layout := lists.layout_of(root)):
            splits = benchmark.from_archive(replace(lists.read_lists(root, layout, cache_dir), name=name))
            splits = lists.with_authors_labels(splits, root, shots, seed)
        elif root or download:
            splits = benchmark.from_hub_copy(_repository(spec.repo, name, root, cache_dir, download))
        else:
            splits = benchmark.placeholder(name)
    elif name.startswith("hf:"):
        repo = name.removeprefix("hf:")
        root = None if data_dir is None else _local_copy(data_dir, repo.split("/")[-1])
        splits = _repository(repo, name, root, cache_dir, download)
    else:
        splits = lists.with_authors_labels(read_path(name, cache_dir), _absolute(name), shots, seed)
    return splits, shots


def read_path(name: StrPath, cache_dir: Path) -> Splits:
    """A folder of any layout, or a CSV."""
    path = _absolute(name)
    if path.is_dir():
        layout = lists.layout_of(path)
        return lists.read_lists(path, layout, cache_dir) if layout else folders.read_folder(path, cache_dir)
    if path.is_file():
        return folders.read_table(path, cache_dir)
    known = ["digits", *BENCHMARK]
    nearest = difflib.get_close_matches(os.fspath(name).lower(), known, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"the data sets are {', '.join(known)}"
    raise VPetError(f"{name}: no such data set, folder or CSV file; {hint}")


def _absolute(name: StrPath) -> Path:
    """The folder in which a linked CSV stands, not that of its target, is the one its paths start from."""
    path = Path(name).expanduser()
    return path.parent.resolve() / path.name if path.is_file() else Path(os.path.realpath(path))


def _local_copy(data_dir: StrPath, *names: str) -> Path:
    """`data_dir` is a data set's own folder, or holds it, or holds the archive's `vtab` folder."""
    base = _absolute(data_dir)
    places = [parent / name for parent in (base / "vtab", base) for name in names]
    if Path(data_dir).name in names or base.name in names:
        places.append(base)
    if (root := next(filter(Path.is_dir, places), None)) is None:
        raise VPetError(f"{data_dir} has no folder {names[0]} or vtab/{names[0]}")
    return root


def _repository(repo: str, name: str, copy: Path | None, cache_dir: Path, download: bool) -> Splits:
    if copy is None:
        return hub.read_hub(repo, name, cache_dir, download)
    files = [Path(file).relative_to(copy).as_posix() for file in walk(copy)]
    return shards.read_shards(copy, files, name, f"the copy of {repo} in {copy}", cache_dir)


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
        flip=False,
    )

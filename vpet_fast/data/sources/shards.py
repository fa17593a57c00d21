"""Data sets as Hugging Face stores them: parquet files, or WebDataset tar files. Nothing is unpacked."""

import json
import posixpath
import re
import tarfile
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vpet_fast.data.images import Images, ParquetCell, TarMember
from vpet_fast.data.index import HASH, Arrays, hash_bytes, scan_once
from vpet_fast.data.sources.roles import PARTS, ROLES, role_of
from vpet_fast.data.splits import TEST, UNLABELED, VALIDATION, Splits, some
from vpet_fast.data.tables import read_lines
from vpet_fast.data.walk import is_image, walk
from vpet_fast.errors import VPetError

CLASS_NAMES = "classnames.txt"
SHARD_COUNT = "nshards.txt"  # It lies beside the tar files of each split.
CARD = "README.md"
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "cls")
# This matches data/train-00000-of-00002.parquet, train/0.tar and test.parquet.
_SHARD = re.compile(
    rf"(?P<config>(.*[/-])?)(?P<split>{'|'.join(ROLES)})([-_/](?P<number>\d+)[^/]*)?\.(?P<kind>parquet|tar)"
)


class Shard(NamedTuple):
    """One file of a split: the split's role, the file's number, and its path in the repository."""

    role: str
    number: int
    file: str


def files_in(root: Path) -> list[str]:
    """The files in the copy of a repository at `root`, by their paths in the repository."""
    return [file.relative_to(root).as_posix() for file in map(Path, walk(root)) if file.is_file()]


def find_shards(files: Iterable[str], name: str) -> list[Shard]:
    """The shards, in order, among the `files` of a repository. Errors call the repository `name`."""
    found = [match for match in map(_SHARD.fullmatch, files) if match]
    if len(configs := sorted({f"{match['config']}*.{match['kind']}" for match in found})) > 1:
        raise VPetError(
            f"{name} holds several data sets ({some(configs)}); download one of them and pass --data-dir"
        )
    shards = sorted(Shard(ROLES[match["split"]], int(match["number"] or 0), match[0]) for match in found)
    if not any(shard.role == "labeled" for shard in shards):
        raise VPetError(
            f"{name} has no train split in parquet or tar files; pass a folder of its images instead"
        )
    return shards


def needed_files(files: Collection[str], name: str, extras: bool = True) -> list[str]:
    """The files to download.

    Args:
        files: All files of the repository.
        name: The repository's name in errors.
        extras: Whether to include the small files that only show that a copy is whole.
    """
    needed = [shard.file for shard in find_shards(files, name)]
    counts = sorted({posixpath.join(posixpath.dirname(file), SHARD_COUNT) for file in needed})
    return [file for file in (CLASS_NAMES, *[CARD, *counts] * extras) if file in files] + needed


def count_of(root: Path, shard: Shard) -> int | None:
    """How many files the split of `shard` has in all, if the copy at `root` says so."""
    if total := re.search(r"-of-(\d{1,6})\b", shard.file):
        return int(total[1])
    if (file := (root / shard.file).with_name(SHARD_COUNT)).is_file():
        count = "".join(read_lines(file)).strip()
        return int(count) if count.isdecimal() and len(count) < 7 else None
    return None if _SHARD.fullmatch(shard.file)["number"] else 1  # type: ignore[index]


def gaps(root: Path, shards: list[Shard]) -> list[str]:
    """A phrase for each split of which the copy at `root` has only some files among its `shards`."""
    found = Counter(shard.role for shard in shards)
    last = {shard.role: shard for shard in shards}.values()
    return [
        f"{count - found[shard.role]} of the {count} files like {shard.file}"
        for shard in last
        if (count := count_of(root, shard) or 0) > found[shard.role]
    ]


def read_shards(
    root: Path, files: Iterable[str], name: str, source: str, cache_dir: Path, label_column: str | None = None
) -> Splits:
    """Read a repository's images and labels.

    Args:
        root: The folder that holds the repository.
        files: The repository's files, relative to `root`.
        name: The data set's name in messages and results.
        source: What results give as the origin of the data.
        cache_dir: The folder that holds our index of the files.
        label_column: The parquet column that holds the labels, if it has an unusual name.
    """
    from tqdm import tqdm

    shards = find_shards(files, source)
    progress = tqdm(shards, f"Indexing {name}", unit="file", delay=2, leave=False, disable=None)
    scans = [_read_shard(root / shard.file, label_column, cache_dir) for shard in progress]
    sizes = [len(scan["hashes"]) for scan in scans]
    roles = np.repeat([shard.role for shard in shards], sizes)
    parts = np.repeat([PARTS[shard.role] for shard in shards], sizes)

    written = np.concatenate([scan["labels"] for scan in scans])
    known = (written != "") & (written != "-1") & (roles != "unlabeled")
    classes = scans[0]["classes"].tolist()
    if (root / CLASS_NAMES).is_file():
        classes = [*filter(None, map(str.strip, read_lines(root / CLASS_NAMES)))]
    values = [*map(str, range(len(classes)))]
    if not classes:
        values = classes = sorted(set(written[known].tolist()), key=lambda v: (v.isdigit() and len(v), v))
    if strays := sorted(set(written[known].tolist()) - set(values)):
        raise VPetError(f"{name} names {len(classes)} classes but has the labels {some(strays)}")
    real = {value: text for value, text in zip(values, classes, strict=True) if role_of(text) != "unlabeled"}
    classes, numbers = [*real.values()], {value: number for number, value in enumerate(real)}
    labels = np.full(len(written), UNLABELED)
    labels[known] = [numbers.get(value, UNLABELED) for value in written[known].tolist()]
    known = labels != UNLABELED

    # Many sets withhold their test labels, and are then scored on their validation split.
    keep = known | (parts != TEST)
    validation = parts == VALIDATION
    if not (parts[keep] == TEST).any() and validation.any() and known[validation].all():
        parts[validation] = TEST
        source += ", its validation split as the test set"
    images = Images.join([_images(root, shard.file, scan) for shard, scan in zip(shards, scans, strict=True)])
    return Splits(name, source, tuple(classes), images.take(keep), labels[keep], parts[keep], published=True)


def _images(root: Path, shard: str, scan: Arrays) -> Images:
    file, places = str(root / shard), scan["places"].tolist()
    if "column" in scan:
        column = str(scan["column"])
        locations = tuple(ParquetCell(file, column, *place) for place in places)
        return Images(tuple(f"{shard}#{row}" for row in range(len(places))), locations, scan["hashes"])
    names = tuple(f"{shard}#{member}" for member in scan["members"].tolist())
    return Images(names, tuple(TarMember(file, *place) for place in places), scan["hashes"])


def _read_shard(file: Path, label_column: str | None, cache_dir: Path) -> Arrays:
    """Each image's hash, place and label as text, and the class names if the file has them."""
    import pyarrow as pa

    try:
        if file.suffix == ".tar":
            return scan_once(file, _scan_tar, cache_dir)
        return scan_once(file, _scan_parquet, cache_dir) | _parquet_labels(file, label_column)
    except (OSError, ValueError, tarfile.TarError, pa.ArrowException) as error:
        cause = " ".join(str(error).split())
        raise VPetError(f"{file.resolve()} is damaged ({cause}); delete it and download it again") from error


def _scan_tar(file: Path) -> Arrays:
    """A sample is the members that share a name: KEY.cls holds the label of KEY.jpg."""
    members, places, hashes, labels = [], [], [], {}
    with tarfile.open(file, "r:") as archive:
        for member in archive:
            if not member.isfile() or (content := archive.extractfile(member)) is None:
                continue
            if member.name.endswith(".cls"):
                labels[member.name.removesuffix(".cls")] = content.read(256).decode().strip()
            elif is_image(member.name):
                members.append(member.name)
                places.append((member.offset_data, member.size))
                hashes.append(hash_bytes(content.read()))
    return {
        "hashes": np.array(hashes, HASH),
        "places": np.array(places, np.int64),
        "labels": np.array([labels.get(member.rpartition(".")[0], "") for member in members], str),
        "classes": np.array([], str),
        "members": np.array(members, str),
    }


def _scan_parquet(file: Path) -> Arrays:
    """Hash the images. An image column is a struct with a `bytes` field."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    places, hashes = [], []
    with pq.ParquetFile(file) as table:
        schema = table.schema_arrow
        images = [
            f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0
        ]
        if len(images) != 1:
            raise VPetError(f"{file} needs one column of images; its columns are {some(schema.names, 20)}")
        for group in range(table.num_row_groups):
            cells = table.read_row_group(group, images).column(0)
            places += [(group, row) for row in range(len(cells))]
            hashes += [hash_bytes(ParquetCell.content(cell)) for cell in cells]
    return {
        "hashes": np.array(hashes, HASH),
        "places": np.array(places, np.int64),
        "column": np.array(images[0]),
    }


def _parquet_labels(file: Path, column: str | None) -> Arrays:
    """Read the labels. The names of a ClassLabel column are in the schema's metadata."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetFile(file) as table:
        schema = table.schema_arrow
        label = next((name for name in ([column] if column else LABEL_COLUMNS) if name in schema.names), None)
        if label is None or pa.types.is_nested(schema.field(label).type):
            raise VPetError(
                f"{file} has no column {column or 'label'!r} with one class a row; "
                f"its columns are {some(schema.names, 20)}: name one with --label-column"
            )
        labels = ["" if value is None else str(value) for value in table.read([label]).column(0).to_pylist()]
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    names = info.get("features", {}).get(label, {}).get("names", [])
    return {"labels": np.array(labels, str), "classes": np.array(names, str)}

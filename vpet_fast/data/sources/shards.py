"""Data sets as Hugging Face stores them: parquet files, or WebDataset tar files. Nothing is unpacked."""

import json
import re
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vpet_fast.data.images import Images, ParquetCell, TarMember
from vpet_fast.data.index import HASH, Arrays, hash_bytes, scan_once
from vpet_fast.data.sources.folders import PARTS, ROLES
from vpet_fast.data.splits import TEST, UNLABELED, VALIDATION, Splits, some
from vpet_fast.data.tables import read_text
from vpet_fast.data.walk import is_image
from vpet_fast.errors import VPetError

CLASS_NAMES = "classnames.txt"
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "cls")
# data/train-00000-of-00002.parquet, train/0.tar, test.parquet
_SHARD = re.compile(
    rf"(?P<config>(.*[/-])?)(?P<split>{'|'.join(ROLES)})([-_/](?P<number>\d+)[^/]*)?\.(?P<kind>parquet|tar)"
)


class Shard(NamedTuple):
    role: str
    number: int
    file: str


def find_shards(files: Iterable[str], name: str) -> list[Shard]:
    """The shards, in order, among the files of a repository."""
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


def read_shards(root: Path, files: Iterable[str], name: str, source: str, cache_dir: Path) -> Splits:
    from tqdm import tqdm

    shards = find_shards(files, source)
    progress = tqdm(shards, f"Indexing {name}", unit="file", delay=2, leave=False, disable=None)
    scans = [scan_once(root / shard.file, _scan, cache_dir) for shard in progress]
    sizes = [len(scan["hashes"]) for scan in scans]
    roles = np.repeat([shard.role for shard in shards], sizes)
    parts = np.repeat([PARTS[shard.role] for shard in shards], sizes)

    written = np.concatenate([scan["labels"] for scan in scans])
    known = (written != "") & (written != "-1") & (roles != "unlabeled")
    classes = scans[0]["classes"].tolist()
    if (root / CLASS_NAMES).is_file():
        classes = read_text(root / CLASS_NAMES).strip().splitlines()
    values = [*map(str, range(len(classes)))]
    if not classes:
        values = classes = sorted(set(written[known].tolist()), key=lambda v: (v.isdigit() and len(v), v))
    numbers = {value: number for number, value in enumerate(values)}
    if strays := sorted(set(written[known].tolist()) - numbers.keys()):
        raise VPetError(f"{name} names {len(classes)} classes but has the labels {some(strays)}")
    labels = np.full(len(written), UNLABELED)
    labels[known] = [numbers[value] for value in written[known].tolist()]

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


def _scan(file: Path) -> Arrays:
    """Each image's hash, place and label as text, and the class names if the file has them."""
    import pyarrow as pa

    try:
        return _scan_tar(file) if file.suffix == ".tar" else _scan_parquet(file)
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
    """An image is a struct with a `bytes` field; the names of a ClassLabel are in the schema's metadata."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    places, hashes, labels = [], [], []
    with pq.ParquetFile(file) as table:
        schema = table.schema_arrow
        images = [
            f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0
        ]
        label = next((name for name in LABEL_COLUMNS if name in schema.names), None)
        if len(images) != 1 or label is None or pa.types.is_nested(schema.field(label).type):
            raise VPetError(
                f"{file} needs one image column and a `label` column with one class a row; "
                f"it has {some(schema.names, 8)}"
            )
        for group in range(table.num_row_groups):
            rows = table.read_row_group(group, [*images, label])
            places += [(group, row) for row in range(len(rows))]
            hashes += [hash_bytes(ParquetCell.content(cell)) for cell in rows[images[0]]]
            labels += ["" if value is None else str(value) for value in rows[label].to_pylist()]
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    return {
        "hashes": np.array(hashes, HASH),
        "places": np.array(places, np.int64),
        "labels": np.array(labels, str),
        "classes": np.array(features.get(label, {}).get("names", []), str),
        "column": np.array(images[0]),
    }

"""Stores the teachers' labels for the unlabelled pool in a run folder, and lists them as CSV."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vpet_fast.data import write_csv
from vpet_fast.data.tables import escape_bytes, unescape_bytes
from vpet_fast.errors import VPetError
from vpet_fast.runs.files import FORMAT, PSEUDO_LABELS, check_output, parse_header, read_results

if TYPE_CHECKING:
    from vpet_fast.jobs import Job, JobContext
    from vpet_fast.recipes.builder import JobBuilder, Split

COLUMNS = ("path", "label", "agreement", "confidence")
KEY = b"vpet_fast"  # The file's metadata has our header under this key.
_GROUP = 2**16  # This many rows are in memory at once.


def unlabelled(builder: "JobBuilder", job: "Job", context: "JobContext") -> dict[str, np.ndarray]:
    """The pseudo-labels of the images that have no label and are no copy of a labelled image.

    Args:
        builder: The run's jobs and data set.
        job: The job that pseudo-labelled the pool.
        context: Reads that job's result.

    Returns:
        Each such image's "label", "agreement" and "confidence", and its "row" in the pool.
    """
    rows = readable_rows(builder, "pool")
    new = ~np.isin(builder.data.pool.hashes, builder.data.labeled.hashes)[rows]
    arrays = context.read(job, *COLUMNS[1:]).arrays
    return {"row": rows[new]} | {name: arrays[name][new] for name in COLUMNS[1:]}


def readable_rows(builder: "JobBuilder", split: "Split") -> np.ndarray:
    """The image of `split` that each row of a job's arrays stands for, given those that `builder` skipped."""
    return np.delete(
        np.arange(len(builder.images(split))), [row for row, _ in builder.skipped.get(split, ())]
    )


def store(path: Path, run_id: str, builder: "JobBuilder", labels: dict[str, np.ndarray]) -> None:
    """Write pseudo-labels as parquet, least certain first.

    Args:
        path: The file to write.
        run_id: The run that they belong to.
        builder: Has the names of the images and classes.
        labels: What `unlabelled` returned.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    def texts(names: Any, rows: np.ndarray) -> Any:
        return pa.array([escape_bytes(names[row]) for row in rows.tolist()], pa.string())

    types = pa.string(), pa.string(), pa.float32(), pa.float32()
    header = json.dumps({"format": FORMAT, "run_id": run_id})
    schema = pa.schema(zip(COLUMNS, types, strict=True), {KEY: header})
    order = np.lexsort((labels["confidence"], labels["agreement"]))
    with path.open("wb") as file, pq.ParquetWriter(file, schema, write_page_checksum=True) as writer:
        for start in range(0, len(order), _GROUP):
            row, label, *shares = (labels[n][order[start : start + _GROUP]] for n in ("row", *COLUMNS[1:]))
            columns = [texts(builder.data.pool.names, row), texts(builder.data.classes, label), *shares]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def read_header(path: Path) -> dict[str, Any]:
    """The format and the run's id, from the parquet file at `path`."""
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            return parse_header(path, (pq.read_schema(file).metadata or {}).get(KEY, ""))
    except (OSError, ValueError) as error:
        raise VPetError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or 'it is damaged'}"
        ) from error


def write_pseudo_labels(run: Path, out: Path, limit: int | None = None, force: bool = False) -> int:
    """Write a run's pseudo-labels as CSV, least certain first, and return the number of rows.

    Args:
        run: The run folder.
        out: The CSV to write.
        limit: The most rows to write, or None for all.
        force: Whether to replace an existing `out`.
    """
    import pyarrow.parquet as pq

    results, path = read_results(run), run / PSEUDO_LABELS
    if not path.exists() and not any(trial["role"] == "student" for trial in results["trials"]):
        raise VPetError(
            f"{run} has no pseudo-labels, since no teachers vote in {results['method']}: "
            "vpet-fast predict gives its model's label and confidence for any image"
        )
    if read_header(path)["run_id"] != results["run_id"]:
        raise VPetError(f"{path} is from another run than the rest of its folder")
    check_output(out, force)
    count = 0

    def rows() -> Iterator[tuple[str, str, float, float]]:
        nonlocal count
        try:
            with path.open("rb") as file:
                for batch in pq.ParquetFile(file, page_checksum_verification=True).iter_batches(_GROUP):
                    for name, label, agreement, confidence in zip(*batch.to_pydict().values(), strict=True):
                        count += 1
                        shares = round(agreement, 6), round(confidence, 6)
                        yield unescape_bytes(name), unescape_bytes(label), *shares
        except (OSError, ValueError) as error:
            raise VPetError(f"cannot read {path}: it is damaged") from error

    write_csv(out, COLUMNS, itertools.islice(rows(), limit))
    return count

"""sample_images.zip: a run's images without names or labels, to calibrate and check the int8 export on."""

import io
import json
import stat
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from vpet_fast.data import Images
from vpet_fast.data.decode import parallel_map
from vpet_fast.errors import VPetError
from vpet_fast.runs.files import FORMAT, parse_header
from vpet_fast.runs.pseudo_labels import readable_rows

if TYPE_CHECKING:
    from vpet_fast.jobs import JobContext
    from vpet_fast.recipes.builder import JobBuilder, Split

NAME = "sample_images.zip"
COUNT = 500
_MAX_BYTES = 2**23  # of one image; noise at the largest image size takes a quarter of that


def write(path: Path, run_id: str, builder: "JobBuilder", backbone: str, context: "JobContext") -> None:
    """Writes the validation images, and pool images after them, as JPEGs of the pixels that the model sees.

    Args:
        path: the file to write.
        run_id: the run that it belongs to.
        builder: has the images.
        backbone: the name of the model's backbone.
        context: reads the cached pixels.
    """
    splits: list[Split] = ["validation", "labeled" if builder.settings.method == "labeled-only" else "pool"]
    images = Images.join([_shuffled(builder, split) for split in splits])
    rows = np.sort(np.unique(images.hashes, return_index=True)[1])[:COUNT]
    job = builder.pixels("validation", backbone).on(images.take(rows))
    pixels = context.read(job, "inputs").arrays["inputs"][:]
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = json.dumps({"format": FORMAT, "run_id": run_id}).encode()
        for number, encoded in enumerate(parallel_map(_encode, pixels)):
            archive.writestr(zipfile.ZipInfo(f"{number:03}.jpg"), encoded)
    make_private(path)


def _shuffled(builder: "JobBuilder", split: "Split") -> Images:
    """Up to COUNT of the split's readable images. Content hashes are as good as a random order."""
    images, rows = builder.images(split), readable_rows(builder, split)
    return images.take(rows[images.hashes[rows].argsort(kind="stable")[:COUNT]])


def make_private(path: Path) -> None:
    """Closes the file at `path` to other users, unless setgid marks its folder as a shared one."""
    if not path.parent.stat().st_mode & stat.S_ISGID:
        path.chmod(0o600)


def _encode(pixels: np.ndarray) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).save(encoded, "jpeg", quality=95, subsampling=0)
    return encoded.getvalue()


def read_header(path: Path) -> dict[str, Any]:
    """The format and the run's id, from the file at `path`."""
    return _read(path, 0)[0]


def read(path: Path, run_id: str) -> list[bytes]:
    """The encoded images in the file at `path`, which must belong to the run `run_id`."""
    header, images = _read(path, COUNT)
    if header["run_id"] != run_id:
        raise VPetError(f"{path} is from another run than the model")
    return images


def _read(path: Path, count: int) -> tuple[dict[str, Any], list[bytes]]:
    try:
        with zipfile.ZipFile(path) as archive:
            header, members = parse_header(path, archive.comment), archive.infolist()[:count]
            if any(m.file_size > _MAX_BYTES or m.compress_type or m.flag_bits & 1 for m in members):
                raise zipfile.BadZipFile  # ours are small, and neither compressed nor encrypted
            return header, [archive.read(member) for member in members]
    except (OSError, EOFError, NotImplementedError, ValueError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or "it was not written by vpet-fast, or is damaged"
        raise VPetError(f"cannot read {path}: {cause}") from error

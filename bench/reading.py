"""Reading and resizing against torchvision's ImageFolder, and opening a large folder."""

import io
import json
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from vpet_fast.data import Images, find_images, index, open_dataset

SIZE = 224
CASES = {  # width, height, format, files
    "64 px JPEG": (64, 64, "jpeg", 600),
    "500 x 375 JPEG": (500, 375, "jpeg", 120),
    "480 x 320 PNG": (480, 320, "png", 40),
    "12-megapixel JPEG": (4000, 3000, "jpeg", 4),
}


def photo(width: int, height: int, kind: str, seed: int = 0) -> bytes:
    """A file of this `width`, `height` and `kind` of format that is about as large as a photograph's.

    It shows shapes at several scales under grain, drawn from `seed`.
    """
    random = np.random.default_rng(seed)
    pixels = random.integers(0, 16, (height, width, 1), np.uint8)
    for cell, contrast in ((64, 180), (6, 60)):
        coarse = random.integers(0, contrast, (height // cell + 2, width // cell + 2, 3), np.uint8)
        pixels = pixels + np.asarray(
            Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)
        )
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, quality=90)
    return buffer.getvalue()


@contextmanager
def one_core() -> Iterator[None]:
    """Holds this process to one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def seconds(work: Callable[[], object]) -> float:
    """The time that `work` takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write_case(root: Path, width: int, height: int, kind: str, count: int) -> None:
    """Writes `count` copies of one `photo` of this `width`, `height` and `kind` under `root`."""
    (root / "class").mkdir(parents=True)
    data = photo(width, height, kind)
    for number in range(count):
        (root / "class" / f"{number}.{kind}").write_bytes(data)


def write_classes(root: Path, classes: int, count: int) -> None:
    """Writes `count` different photographs under `root`, spread over this many `classes`."""
    for number in range(count):
        (folder := root / str(number % classes)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpeg").write_bytes(photo(500, 375, "jpeg", number))


def write_large_folder(root: Path, count: int) -> None:
    """Writes `count` different JPEGs of one size under `root`: 2% labelled, 2% test, the rest unlabelled."""
    side = 64 + int(count**0.5) + 1
    whole = Image.open(io.BytesIO(photo(side, side, "png")))
    known = [root / split / name for split in ("labeled", "test") for name in "ab"]
    folders = [*known, *(root / f"unlabeled/{n}" for n in range(96))]
    for folder in folders:
        folder.mkdir(parents=True)
    for number in range(count):
        top, left = divmod(number, side - 64)
        whole.crop((left, top, left + 64, top + 64)).save(folders[number % len(folders)] / f"{number}.jpg")


def reading(root: Path) -> dict[str, float]:
    """Images a second for the files under `root`: the best of three passes, from the page cache."""
    from torchvision import datasets, transforms

    paths = list(find_images([root]))
    count = len(paths)
    images = Images.from_files([*map(str, paths)], root, root.parent / "cache")
    resize = transforms.Resize((SIZE, SIZE), transforms.InterpolationMode.BICUBIC)
    folder = datasets.ImageFolder(root, transforms.Compose([resize, transforms.PILToTensor()]))

    def ours() -> None:
        deque(images.read(SIZE), 0)

    def peer() -> None:
        deque((folder[row] for row in range(count)), 0)

    rates = {"ours_all_cores": count / min(seconds(ours) for _ in range(3))}
    if hasattr(os, "sched_setaffinity"):  # elsewhere our threads cannot be held to one core
        with one_core():
            best = np.min([(seconds(ours), seconds(peer)) for _ in range(3)], axis=0).tolist()
        rates |= {"ours": count / best[0], "image_folder": count / best[1], "speedup": best[1] / best[0]}
    return {"file_bytes": paths[0].stat().st_size, **rates}


def opening(root: Path) -> dict[str, float]:
    """Seconds to open the folder `root`, before and after it is in the index."""
    first, again = (seconds(lambda: open_dataset(root, cache_dir=root.parent / "cache")) for _ in range(2))
    return {"first_seconds": first, "again_seconds": again}


def measure(files: int = 100_000) -> dict:
    """Times each case, and the opening of a folder of this many `files`."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in CASES.items():
            write_case(Path(scratch, name), *case)
        write_large_folder(Path(scratch, "large"), files)
        time.sleep(index.SETTLED_NS / 1e9)  # younger files are not remembered
        return {
            "images_per_second": {name: reading(Path(scratch, name)) for name in CASES},
            "opening": {"files": files, **opening(Path(scratch, "large"))},
        }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))

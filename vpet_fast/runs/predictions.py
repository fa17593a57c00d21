"""Writes the labels of any number of image files as one CSV."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from vpet_fast.atomic import replacing
from vpet_fast.data import PassedOver, Unreadable, find_images, write_csv
from vpet_fast.data.splits import some
from vpet_fast.errors import VPetError
from vpet_fast.runs.classifier import Classifier
from vpet_fast.runs.files import check_output


def write_predictions(
    classifier: Classifier,
    paths: Sequence[Path],
    out: Path,
    top_k: int = 1,
    force: bool = False,
    warn: Callable[[str], None] = lambda message: None,
) -> tuple[int, int]:
    """Write a row for each image. An unreadable image gets a row without a label.

    `out` is written only if the run ends and some image could be read. After an interruption, the
    finished rows are kept under another name.

    Args:
        classifier: The model.
        paths: Image files, and folders to search at any depth.
        out: The CSV to write.
        top_k: How many classes to list for each image.
        force: Whether to replace an existing `out`.
        warn: Receives a line for each unreadable image, and for each kind of file that is left out.

    Returns:
        The number of images that got a label, and the number that could not be read.
    """
    check_output(out, force)
    # Counting first also finds a wrong path or a closed folder before any work is done.
    passed = PassedOver()
    total = sum(1 for _ in find_images(paths, passed))
    if not total:
        raise VPetError(" ".join([f"no images in {some(paths)}.", *passed.notes()]))
    for note in passed.notes():
        warn(note)
    ranks = ["", *(f"_{k}" for k in range(2, min(top_k, len(classifier.classes)) + 1))]
    header = ["path", *(column + rank for rank in ranks for column in ("label", "confidence")), "unfamiliar"]
    cell = _path_cell(out)
    done, unreadable, stopped = 0, 0, ""

    def rows() -> Iterator[list[object]]:
        nonlocal done, unreadable, stopped
        try:
            for result in tqdm(classifier.stream(paths, top_k), total=total, unit=" images", delay=2):
                done += 1
                if isinstance(result, Unreadable):
                    unreadable += 1
                    warn(f"Unreadable: {result}")
                    yield [cell(result.name), *[""] * (len(header) - 1)]
                else:
                    top = (value for name, p in result.top.items() for value in (name, round(p, 6)))
                    yield [
                        cell(str(result.path)),
                        *top,
                        "" if result.unfamiliar is None else int(result.unfamiliar),
                    ]
        except (KeyboardInterrupt, VPetError) as error:
            if not done:
                raise
            stopped = str(error) or "interrupted"

    with replacing(out.resolve()) as scratch:
        write_csv(scratch, header, rows())
        if stopped:
            kept = shutil.move(scratch, out.with_stem(f"{out.stem}.partial-{os.urandom(3).hex()}"))
            raise VPetError(f"{stopped}; the first {done:,} of {total:,} rows are in {kept}")
        if done == unreadable:
            raise VPetError(f"no image could be read, so {out} is not written")
    return done - unreadable, unreadable


def _path_cell(out: Path) -> Callable[[str], str]:
    """Spells a path so that it leads to the image from the folder of `out`, where a reader starts.

    A relative path stays relative if the image is inside that folder. Any other becomes absolute.
    """
    here, folder = Path.cwd(), out.parent.resolve()
    movable = not out.is_symlink()  # A link and its target may be in different folders.

    def cell(path: str) -> str:
        absolute = here / path
        if movable and not Path(path).is_absolute() and absolute.is_relative_to(folder):
            inside = absolute.relative_to(folder).as_posix()
            return f"./{inside}" if inside[:1].isspace() else inside  # A reader strips a leading space.
        return str(absolute)

    return cell

"""The labels of any number of image files, as one CSV."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from vpet_fast.runs.classifier import Classifier
from vpet_fast.data import Unreadable
from vpet_fast.data import find_images
from vpet_fast.data import write_csv
from vpet_fast.atomic import replacing
from vpet_fast.data.splits import some
from vpet_fast.errors import VPetError
from vpet_fast.runs.files import check_output


def write_predictions(
    classifier: Classifier,
    paths: Sequence[Path],
    out: Path,
    top_k: int = 1,
    force: bool = False,
    on_unreadable: Callable[[Unreadable], None] = lambda image: None,
) -> tuple[int, int]:
    """Writes a row for each image, empty for an unreadable one. Returns the counts of both kinds.

    If it is interrupted, the finished rows are kept under another name than `out`.
    """
    check_output(out, force)
    # Counting first also finds a wrong path or a closed folder before any work is done.
    if not (total := sum(1 for _ in find_images(paths))):
        raise VPetError(f"no images in {some(paths)}")
    ranks = ["", *(f"_{k}" for k in range(2, min(top_k, len(classifier.classes)) + 1))]
    header = ["path", *(column + rank for rank in ranks for column in ("label", "confidence"))]
    done, unreadable, stopped = 0, 0, ""

    def rows() -> Iterator[list[object]]:
        nonlocal done, unreadable, stopped
        try:
            for result in tqdm(classifier.stream(paths, top_k), total=total, unit=" images", delay=2):
                done += 1
                if isinstance(result, Unreadable):
                    unreadable += 1
                    on_unreadable(result)
                    yield [result.name, *[""] * (len(header) - 1)]
                else:
                    yield [result.path, *(x for name, p in result.top.items() for x in (name, round(p, 6)))]
        except (KeyboardInterrupt, VPetError) as error:
            if not done:
                raise
            stopped = str(error) or "interrupted"

    with replacing(out.resolve()) as scratch:
        write_csv(scratch, header, rows())
        if stopped:
            kept = scratch.rename(out.with_stem(f"{out.stem}.partial-{os.urandom(3).hex()}"))
            raise VPetError(f"{stopped}; the first {done:,} of {total:,} rows are in {kept}")
    return done - unreadable, unreadable

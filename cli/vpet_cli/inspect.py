"""`vpet-fast inspect`."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vpet_cli import options

if TYPE_CHECKING:
    from vpet_fast.data import Inspection


@click.command()
@click.argument("path", metavar="DIR_OR_CSV")
@click.option("--shots", type=int, metavar="N", help="Labelled images to draw for each class.")
@click.option("--seed", type=int, default=0, metavar="N", help="Draws the labelled images.  [default: 0]")
@click.option("--method", metavar="NAME", help="labeled-only needs no unlabelled images.  [default: v-pet]")
@click.option("--max-pool", type=click.IntRange(1), metavar="N", help="Use at most N pool images.")
@click.option("--data-dir", type=options.PATH, metavar="DIR", help="Holds copies of built-in data sets.")
@options.reading
@options.cache
@options.as_json
def inspect(path: str, method: str | None, cache: Path | None, as_json: bool, **asked: Any) -> None:
    """Check a data set without training on it.

    Decodes every image, counts classes and splits, and lists unreadable files and duplicates.
    Exits with status 1 if a sweep with the same options would stop. Fully labelled data
    needs no --shots here: a note says that a sweep does.
    """
    from vpet_fast.cache import default_cache
    from vpet_fast.data import inspect_dataset

    if method not in (None, "labeled-only"):  # listing the methods imports PyTorch
        from vpet_fast.config import choose
        from vpet_fast.recipes.builder import methods

        choose("method", method, methods())
    needs_unlabeled = method != "labeled-only"
    found = inspect_dataset(path, cache or default_cache(), needs_unlabeled=needs_unlabeled, **asked)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        click.echo(click.format_filename("\n".join(_lines(found))))
    if found.problems:
        raise click.ClickException(click.format_filename(" ".join(found.problems)))


def _lines(found: "Inspection") -> Iterator[str]:
    yield found.source
    yield ", ".join(f"{count:,} {split}" for split, count in found.splits.items())
    yield f"\n{'labeled':>9} {'test':>9}  class"
    yield from (f"{n['labeled']:9,} {n['test']:9,}  {name}" for name, n in found.classes.items())
    reported = {*found.conflicts, *found.overlaps}
    sections = {
        "Unreadable": [str(item) for item in found.unreadable],
        "Identical, with different labels": [" = ".join(group) for group in found.conflicts],
        "Identical, in both training and test data": [" = ".join(group) for group in found.overlaps],
        "Other duplicates": [" = ".join(group) for group in found.duplicates if group not in reported],
        "Notes": list(found.notes),
    }
    for title, items in sections.items():
        if items:
            yield f"\n{title} ({len(items):,})"
            yield from (f"  {item}" for item in items)
    if not found.problems and found.needs_shots:
        yield "\nA sweep needs --shots N. Nothing else here would stop it."
    elif not found.problems:
        yield "\nNothing here would stop a sweep."

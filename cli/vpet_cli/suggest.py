"""`vpet-fast suggest`."""

from pathlib import Path
from typing import Any

import click

from vpet_cli import options
from vpet_cli.predict import force

# How `suggest` and `label` read and compare images.
comparing = options.several(
    click.option("--preset", metavar="NAME", help="Whose backbones compare the images.  [default: small]"),
    click.option("--backbones", metavar="A,B", help="[default: the preset's]"),
    click.option("--image-size", type=int, metavar="N", help="Pixels a side.  [default: the preset's]"),
    click.option("--seed", default=0, metavar="N", help="Draws the random images.  [default: 0]"),
    options.reading,
    click.option("--devices", metavar="A,B", help="Such as cuda:0,cuda:2.  [default: every GPU, or the CPU]"),
    options.cache,
)


def note(text: str) -> None:
    """Prints a remark that may name files."""
    click.echo(click.format_filename(text), err=True)


@click.command()
@click.argument("dataset", metavar="DIR")
@click.option(
    "--count", default=20, type=click.IntRange(1), metavar="N", help="Images to list.  [default: 20]"
)
@click.option("--out", required=True, type=options.PATH, metavar="FILE.csv", help="The table to write.")
@click.option("--random", is_flag=True, help="Draw test images at random instead, to measure accuracy.")
@comparing
@force
def suggest(dataset: str, out: Path, **arguments: Any) -> None:
    """List the images to label next, as rows of a table to fill in.

    DIR is a folder, with or without labels, or any other data set. About 2 labels a class are a good start.
    """
    from vpet_fast.annotation.suggestions import suggest as run

    count = len(run(dataset, out=out, on_note=note, **arguments))
    click.echo(
        f"Listed {count:,} {'random ' * arguments['random']}image{'s' * (count != 1)} in "
        f"{click.format_filename(out)}. Fill in the labels. A sweep of DIR reads the table if it is in there."
    )

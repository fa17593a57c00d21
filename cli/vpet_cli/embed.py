"""`vpet-fast embed`."""

from pathlib import Path
from typing import Any

import click

from vpet_cli import options
from vpet_cli.predict import force


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option("--out", required=True, type=options.PATH, metavar="FILE.npz", help="The file to write.")
@click.option("--backbone", default="dinov2", metavar="NAME", help="Any backbone.  [default: dinov2]")
@options.image_size
@options.value_range
@options.running
@force
def embed(paths: tuple[Path, ...], out: Path, force: bool, **how: Any) -> None:
    """Write a frozen backbone's features of images, from the cache where it has them.

    PATH is an image, or a folder to search at any depth. FILE.npz gets the arrays "paths" and "features". An
    unreadable image is named on the terminal and left out.
    """
    from vpet_fast.embedding import write_embeddings

    count = write_embeddings(
        paths, out, force, lambda line: click.echo(click.format_filename(line), err=True), **how
    )
    click.echo(f"Wrote the features of {count:,} image{'s' * (count > 1)} to {click.format_filename(out)}")

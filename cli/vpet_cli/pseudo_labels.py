"""`vpet-fast pseudo-labels`."""

from pathlib import Path

import click

from vpet_cli import options
from vpet_cli.predict import force


@click.command("pseudo-labels")
@click.argument("run", type=options.PATH)
@click.option("--out", type=options.PATH, metavar="FILE.csv", help="[default: RUN/pseudo_labels.csv]")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the N least certain images.")
@force
def pseudo_labels(run: Path, out: Path | None, limit: int | None, force: bool) -> None:
    """List the teachers' labels for the unlabelled images, least certain first."""
    from vpet_fast.runs.pseudo_labels import write_pseudo_labels

    out = out or run / "pseudo_labels.csv"
    count = write_pseudo_labels(run, out, limit, force)
    click.echo(f"Wrote {count:,} pseudo-labels, least certain first, to {click.format_filename(out)}")

"""`vpet-fast predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vpet_cli import options

if TYPE_CHECKING:
    from vpet_fast.runs.classifier import Classifier

force = click.option("--force", is_flag=True, help="Replace what is already there.")
loading = options.several(
    click.option(
        "--device", metavar="NAME", help="Such as cpu or cuda:1.  [default: the first GPU, or the CPU]"
    ),
    click.option(
        "--precision", default="fp32", metavar="NAME", help="fp32, bf16, fp16 or auto.  [default: fp32]"
    ),
    options.engine,
)


def open_model(run: Path, how: dict[str, Any]) -> "Classifier":
    """Loads the model of `run` with the options `loading` and `--value-range`."""
    from vpet_fast.devices import heap
    from vpet_fast.runs.classifier import load

    heap.keep_freed_memory()  # `load` leaves this alone, since its process may be someone else's
    return load(run, **{name: value for name, value in how.items() if value is not None})


@click.command()
@click.argument("run", type=options.PATH)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option("--out", required=True, type=options.PATH, metavar="FILE.csv", help="The table to write.")
@click.option(
    "--top-k", default=1, type=click.IntRange(1), metavar="K", help="Classes to list.  [default: 1]"
)
@loading
@options.value_range
@force
def predict(run: Path, paths: tuple[Path, ...], out: Path, top_k: int, force: bool, **how: Any) -> None:
    """Label image files, and the images at any depth of folders.

    RUN is a run folder or an exported safetensors file. An unreadable image is named on the terminal and
    gets a row without a label. Files that are not named like images are left out, with a note. The last
    column, unfamiliar, is 1 for an image that is unlike those that the model was trained on.
    """
    from tqdm import tqdm

    from vpet_fast.runs.predictions import write_predictions

    def warn(message: str) -> None:
        with tqdm.external_write_mode():
            click.echo(click.format_filename(message), err=True)

    labelled, unreadable = write_predictions(open_model(run, how), paths, out, top_k, force, warn)
    failed = f"; {unreadable:,} more could not be read and have no label" if unreadable else ""
    click.echo(f"Labelled {labelled:,} image{'s' * (labelled > 1)} in {click.format_filename(out)}{failed}")

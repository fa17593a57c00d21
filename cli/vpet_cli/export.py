"""`vpet-fast export`."""

from pathlib import Path

import click

from vpet_cli import options
from vpet_cli.predict import force


@click.command()
@click.argument("run", type=options.PATH)
@click.option(
    "--format",
    "formats",
    multiple=True,
    metavar="A,B",
    help="safetensors, onnx, timm or peft.  [default: all that apply]",
)
@click.option(
    "--out", type=options.PATH, help="A folder, or one .safetensors or .onnx file.  [default: RUN/export]"
)
@force
def export(run: Path, formats: tuple[str, ...], out: Path | None, force: bool) -> None:
    """Write the model with its head, class names and preprocessing, for use elsewhere."""
    from vpet_fast.export import export as write

    written, skipped = write(
        run, [name.strip() for names in formats for name in names.split(",")], out, force
    )
    for name, path in written.items():
        click.echo(f"{name:<12} {click.format_filename(path)}")
    for name, reason in skipped.items():
        click.echo(f"{name:<12} skipped: {reason}")

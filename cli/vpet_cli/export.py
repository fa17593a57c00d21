"""`vpet-fast export`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from vpet_cli import options
from vpet_cli.output import table
from vpet_cli.predict import force

if TYPE_CHECKING:
    from vpet_fast.export.int8 import Report


@click.command()
@click.argument("run", type=options.PATH)
@click.option(
    "--format",
    "formats",
    multiple=True,
    metavar="A,B",
    help="safetensors, onnx, onnx-int8, timm or peft.  [default: all that apply, except onnx-int8]",
)
@click.option(
    "--out", type=options.PATH, help="A folder, or one .safetensors or .onnx file.  [default: RUN/export]"
)
@click.option(
    "--images",
    type=options.PATH,
    multiple=True,
    metavar="DIR",
    help="Images to calibrate and check onnx-int8 on.  [default: those kept with the run]",
)
@force
def export(
    run: Path, formats: tuple[str, ...], out: Path | None, images: tuple[Path, ...], force: bool
) -> None:
    """Write the model with its head, class names and preprocessing, for use elsewhere."""
    from vpet_fast.export import export as write

    names = [name.strip() for names in formats for name in names.split(",")]
    exported = write(run, names, out, force, images or None)
    for name, path in exported.written.items():
        click.echo(f"{name:<12} {click.format_filename(path)}")
    for name, reason in exported.skipped.items():
        click.echo(f"{name:<12} skipped: {reason}")
    if exported.int8:
        click.echo(_comparison(exported.int8))


def _comparison(report: "Report") -> str:
    rows = [
        ("float", f"{report.float_bytes / 1e6:.1f}", f"{report.float_milliseconds:.2f}"),
        ("int8", f"{report.bytes / 1e6:.1f}", f"{report.milliseconds:.2f}"),
    ]
    return (
        f"\n{table(('Model', 'Size, MB', 'Latency on one core, ms'), rows)}\n\n"
        f"Agreement: {report.agreement:.1f}% of {report.checked:,} images get the same label from both.\n"
        f"{report.layers} of {report.all_layers} layers are in int8, "
        f"calibrated on {report.calibrated} other images."
    )

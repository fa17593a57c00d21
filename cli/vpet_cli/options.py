"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path)


def several(*options: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
cache = click.option("--cache", type=PATH, metavar="DIR", help="[default: $VPET_CACHE or ~/.cache/vpet-fast]")
engine = click.option("--engine", metavar="NAME", help="auto, or plain for PyTorch alone.  [default: auto]")
dry_run = click.option("--dry-run", is_flag=True, help="Stop after the plan, and download nothing.")

value_range = click.option(
    "--value-range", metavar="LOW,HIGH", help="Black and white in images of more than 8 bits."
)
reading = several(
    click.option("--path-column", metavar="NAME", help="The label table's column of image paths."),
    click.option("--label-column", metavar="NAME", help="The label table's column of labels."),
    value_range,
)

image_size = click.option(
    "--image-size", type=int, metavar="N", help="Pixels a side, rounded to whole patches."
)

# Where and in what precision jobs run.
running = several(
    click.option("--precision", metavar="NAME", help="auto, bf16, fp16, fp32 or fp32-int8.  [default: auto]"),
    engine,
    click.option("--devices", metavar="A,B", help="Such as cuda:0,cuda:2.  [default: every GPU, or the CPU]"),
    click.option(
        "--slurm",
        is_flag=False,
        flag_value="",
        metavar='["NAME=VALUE ..."]',
        help='Run the jobs on Slurm, with these sbatch options: "partition=gpu time=8:00:00 jobs=32".',
    ),
    cache,
)
experiment = several(
    reading,
    image_size,
    click.option("--max-pool", type=click.IntRange(1), metavar="N", help="Use at most N pool images."),
    click.option("--data-dir", type=PATH, metavar="DIR", help="The V-PET authors' archive, unpacked."),
    click.option("--config", type=PATH, metavar="FILE.toml", help="Settings that change the preset's."),
    running,
)

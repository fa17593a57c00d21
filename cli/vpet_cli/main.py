"""The `vpet-fast` command. Each subcommand imports the library only when it runs, so `--help` is instant."""

import atexit
import gc
import os
from typing import Any

import click

from vpet_cli.analyze import analyze
from vpet_cli.benchmark import benchmark
from vpet_cli.cache import cache
from vpet_cli.doctor import doctor
from vpet_cli.embed import embed
from vpet_cli.evaluate import evaluate
from vpet_cli.export import export
from vpet_cli.inspect import inspect
from vpet_cli.label import label
from vpet_cli.predict import predict
from vpet_cli.pseudo_labels import pseudo_labels
from vpet_cli.suggest import suggest
from vpet_cli.sweep import sweep
from vpet_fast import VPetError, __version__


class _Commands(click.Group):
    """Turns a VPetError into one line and exit status 1."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except VPetError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[
        *(suggest, label, inspect, sweep, evaluate, predict, pseudo_labels, export),
        *(embed, benchmark, analyze, cache, doctor),
    ],
    context_settings={"max_content_width": 100},
)
@click.version_option(__version__)
def main() -> None:
    """A classifier from a few labelled images and many unlabelled ones."""
    # Searching PyTorch's objects for cycles again and again, and at exit, is a quarter of a short command.
    gc.set_threshold(50_000)
    atexit.register(_end_quickly)


def _end_quickly() -> None:
    """Leaves all objects to the operating system, and keeps Triton from reporting them as leaks."""
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

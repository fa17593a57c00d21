"""`vpet-fast label`."""

import os
import signal
import sys
import threading
import webbrowser
from typing import Any

import click

from vpet_cli import options
from vpet_cli.suggest import comparing, note
from vpet_fast import VPetError


@click.command()
@click.argument("dataset", metavar="DIR")
@click.option("--labels", type=options.PATH, metavar="FILE.csv", help="[default: DIR/labels.csv]")
@click.option("--classes", metavar="A,B", help="Classes to offer from the start. The page can add more.")
@click.option("--port", default=0, type=click.IntRange(0, 65535), metavar="N", help="[default: a free one]")
@click.option(
    "--browser/--no-browser", default=None, help="Open the page.  [default: from a terminal, unless over SSH]"
)
@comparing
def label(dataset: str, port: int, browser: bool | None, **arguments: Any) -> None:
    """Label a folder of images on a local page, which picks the images and guesses their classes.

    Each label is saved at once, and no image is moved. End with Ctrl-C, which prints the command to train.
    """
    from vpet_cli.page import create_server
    from vpet_fast.annotation.session import Session

    session = Session(dataset, on_note=note, **arguments)
    try:
        server, address = create_server(session, port)
        port = server.effective_port
        click.echo(
            f"Label {len(session.pool.entries):,} images at {address}\n"
            f"From another machine, first run there: ssh -L {port}:127.0.0.1:{port} THIS-MACHINE\n"
            f"Labels are saved in {click.format_filename(session.labels.file.path)}. End with Ctrl-C."
        )
        if browser or (browser is None and sys.stdout.isatty() and "SSH_CONNECTION" not in os.environ):
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        server.run()  # until it is interrupted
    finally:
        session.close()
    try:
        click.echo(f"\nTo train on these labels:\n  {click.format_filename(session.command())}")
    except VPetError as error:
        click.echo(f"\n{error}")

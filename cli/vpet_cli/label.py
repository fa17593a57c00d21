"""`vpet-fast label`."""

import click


@click.command()
def label() -> None:
    """Label images on a local page."""
    raise NotImplementedError

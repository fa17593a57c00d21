"""`vpet-fast evaluate`."""

import click


@click.command()
def evaluate() -> None:
    """Score a model on labelled images."""
    raise NotImplementedError

"""`vpet-fast embed`."""

import click


@click.command()
def embed() -> None:
    """Write the frozen features of images."""
    raise NotImplementedError

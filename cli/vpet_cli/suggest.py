"""`vpet-fast suggest`."""

import click


@click.command()
def suggest() -> None:
    """List the images to label next."""
    raise NotImplementedError

"""`vpet-fast doctor`."""

import click

from vpet_cli import options
from vpet_cli.output import echo_json, table


@click.command()
@options.as_json
def doctor(as_json: bool) -> None:
    """Show the devices and code paths in use, and check every kernel on them."""
    from vpet_fast.doctor import diagnose

    report = diagnose()
    if as_json:
        echo_json(report)
    else:
        click.echo(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
        for device in report["devices"]:
            click.echo(f"\n{device['device']}: {device['description']}")
            click.echo("\n".join(f"  {name}: {path}" for name, path in device["paths"].items()) + "\n")
            rows = [
                (
                    k["name"],
                    k["path"],
                    f"{k['error']:.1e}",
                    f"{k['limit']:.1e}",
                    "ok" if k["ok"] else "FAILED",
                )
                for k in device["kernels"]
            ]
            click.echo(table(("Kernel", "Path", "Error", "Limit", "Check"), rows, left=2))
    if not report["ok"]:
        raise click.ClickException("a kernel disagrees with its float64 reference")

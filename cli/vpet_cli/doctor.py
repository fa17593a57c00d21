"""`vpet-fast doctor`."""

from pathlib import Path
from typing import Any

import click

from vpet_cli import options
from vpet_cli.output import echo_json, table


@click.command()
@click.option("--device", metavar="NAME", help="Such as cpu or cuda:1.  [default: every GPU, or the CPU]")
@options.cache
@options.as_json
def doctor(device: str | None, cache: Path | None, as_json: bool) -> None:
    """Run each fast path on this machine, and compare it with plain PyTorch."""
    from vpet_fast.diagnostics.doctor import diagnose

    report = diagnose(cache, device)
    if as_json:
        echo_json(report)
    else:
        click.echo(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
        for name, obstacle in report["unusable"].items():
            click.echo(f"\n{name} cannot be used: {obstacle}")
        for each in report["devices"]:
            click.echo(f"\n{each['device']}: {each['description']}\n{_describe(each['paths'])}")
    if not report["ok"]:
        raise click.ClickException(
            "a GPU or a fast path does not work here; --engine plain uses no fast path"
        )


def _describe(paths: dict[str, Any]) -> str:
    lines = [f"  {name}: {p['state']}{': ' * bool(p['reason'])}{p['reason']}" for name, p in paths.items()]
    rows = [
        (
            name,
            check["name"],
            f"{check['error']:.1e}",
            f"{check['limit']:.1e}",
            "ok" if check["ok"] else "FAILED",
        )
        for name, path in paths.items()
        for check in path["checks"]
    ]
    checks = ["", table(("Path", "Check", "Error", "Limit", "Result"), rows, left=2)] if rows else []
    return "\n".join(lines + checks)

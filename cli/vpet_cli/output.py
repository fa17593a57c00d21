"""Terminal output."""

import json
from collections.abc import Sequence
from typing import Any

import click


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1))


def table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Aligned columns: the first `left` to the left, the others to the right."""
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


def plan_table(plan: dict[str, Any]) -> str:
    rows = [
        (
            stage["stage"],
            f"{stage['jobs']:,}",
            f"{stage['backbone_flops'] / 1e12:,.1f}",
            duration(stage["seconds"]),
        )
        for stage in plan["stages"]
        if stage["jobs"]
    ]
    jobs, workers = plan["jobs"], f"{plan['workers']} x " * (plan["workers"] > 1)
    total = (
        f"{jobs['to_compute']:,} jobs to compute, {jobs['cached']:,} cached: "
        f"about {duration(plan['estimated_seconds'])} on {workers}{plan['device']}"
    )
    return f"{table(('Stage', 'Jobs', 'TFLOP', 'Estimate'), rows)}\n{total}" if rows else total

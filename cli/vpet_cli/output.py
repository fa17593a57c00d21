"""Terminal output."""

import json
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import click


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1))


def echo_text(text: str, err: bool = False) -> None:
    """Prints `text`, although it may hold a file name that is not UTF-8."""
    click.echo(click.format_filename(text), err=err)


def paragraphs(items: Iterable[object], bullet: str = "") -> str:
    """Each of the `items` that is not None, wrapped to the terminal's width. Words and paths stay whole."""
    width = min(shutil.get_terminal_size((110, 0)).columns, 110)
    wrapper = textwrap.TextWrapper(
        width, bullet, " " * len(bullet), break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(str(item)) for item in items if item is not None)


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


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{max(count / 1e6, 1):.0f} MB"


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
    if rows and (disk := plan.get("disk")):
        more, free = _size(disk["to_store"]), _size(disk["free"])
        total += f"\nThe cache will grow by about {more}, and {free} are free"
    if quicker := plan.get("quicker"):
        total += f"\nWith --preset {quicker['preset']} it would take about {duration(quicker['seconds'])}"
    return f"{table(('Stage', 'Jobs', 'TFLOP', 'Estimate'), rows)}\n{total}" if rows else total

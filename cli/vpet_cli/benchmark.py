"""`vpet-fast benchmark`, and what `analyze` shares with it."""

from collections.abc import Callable
from typing import Any

import click

from vpet_cli import options
from vpet_cli.output import duration, echo_json, plan_table, table


def some(name: str, metavar: str, text: str, *keyword: str) -> options.Decorator:
    """An option that may be repeated, and whose values may hold commas."""
    return click.option(name, *keyword, multiple=True, metavar=metavar, help=text)


grid = options.several(
    some("--dataset", "NAME_OR_FOLDER[:SHOTS]", "Any that sweep takes.  [default: the paper's]"),
    some("--shots", "N,M", "For every --dataset; without one, the paper's settings with these shots."),
    some("--method", "A,B", "labeled-only, fixmatch, flexmatch, softmatch, finessl, st, pet, v-pet."),
    some("--backbones", "A,B", "The students' backbones.  [default: the paper's]"),
    some("--peft", "A,B", "The students' PEFT methods, or full.  [default: the paper's]"),
    some("--seeds", "N,M", "The seeds themselves, not their number.  [default: 0]"),
    some("--teacher-backbones", "A,B", "[default: the preset's, unless --backbones names another]"),
    some("--teacher-peft", "A,B", "[default: the preset's, unless --peft names another]"),
    click.option("--preset", metavar="NAME", help="Any that sweep takes.  [default: paper]"),
    options.experiment,
    click.option(
        "--out", type=options.PATH, metavar="DIR", help="The output folder.  [default: under runs/]"
    ),
    options.dry_run,
    options.as_json,
)


@click.command()
@some("--table", "N,M", "Of the paper: 1, 3, 7, 8, 9 or 10.  [default: all but 10]", "tables")
@grid
def benchmark(**arguments: Any) -> None:
    """Make the paper's tables, or any part of them, with its figures beside ours.

    Options that take several values may also be repeated.
    """
    from vpet_fast.paper import commands

    run_and_show(commands.benchmark, **arguments)


def run_and_show(command: Callable[..., dict[str, Any]], as_json: bool, **arguments: Any) -> None:
    dry_run = arguments["dry_run"]
    shown: list[str] = []

    def show_plan(plan: dict[str, Any]) -> None:
        shown.extend(plan["notes"])
        _echo([_heading(plan), *shown, "", plan_table(plan), ""], err=as_json or not dry_run)

    result = command(on_plan=show_plan, **arguments)
    if as_json:
        echo_json(result)
    elif not dry_run:
        titles: dict[str, str] = {}
        for record in result["tables"].values():  # each once: without full fine-tuning, Table 7 is Table 3
            titles.setdefault(_text(record), record["title"])
        for text, title in titles.items():
            _echo(["", title, text])
        jobs = result["jobs"]
        _echo(
            [
                "",
                *(note for note in result["notes"] if note not in shown),
                f"Preset {result['preset']}: {jobs['computed']} jobs computed and {jobs['cached']} cached "
                f"in {duration(result['seconds'])}. The tables are in {result['out']}",
            ]
        )


def _echo(lines: list[str], err: bool = False) -> None:
    click.echo(click.format_filename("\n".join(lines)), err=err)


def _heading(plan: dict[str, Any]) -> str:
    settings = ", ".join(f"{each['dataset']} {each['shots'] or ''}".strip() for each in plan["settings"])
    sources = dict.fromkeys(f"\nData of {each['dataset']}: {each['source']}" for each in plan["settings"])
    return (
        f"{', '.join(plan['views'])} with preset {plan['preset']}; "
        f"seeds: {', '.join(map(str, plan['seeds']))}\nSettings: {settings}{''.join(sources)}"
    )


def _text(record: dict[str, Any]) -> str:
    rows = [[*row["labels"], *(cell["text"] for cell in row["cells"])] for row in record["rows"]]
    return f"{table([*record['keys'], *record['columns']], rows, len(record['keys']))}\n{record['notes'][0]}"

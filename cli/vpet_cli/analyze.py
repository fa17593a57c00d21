"""`vpet-fast analyze`."""

from typing import Any

import click

from vpet_cli.benchmark import grid, run_and_show, some


@click.command()
@click.argument("analyses", nargs=-1, metavar="[ANALYSIS]...")
@some("--rules", "A,B", "The ensemble rules that `ensemble` compares.  [default: all four]")
@grid
def analyze(**arguments: Any) -> None:
    """Make the paper's analyses as tables and plots, running any job that the cache lacks.

    \b
    validators    each validator's distance from the best trial (Tables 4 and 12)
    ensemble      the student's accuracy against its teachers' number (Figure 6, Table 11)
    full-vs-peft  full fine-tuning against PEFT (Figure 3)
    overlap       of the teachers' most confident 20% (Figure 1, left)
    entropy       of the teachers' predictions (Figure 4)
    ranks         how often each method takes each rank (Figure 5; Figure 1, right)

    By default all six. Options that take several values may also be repeated.
    """
    from vpet_fast.paper import commands

    run_and_show(commands.analyze, **arguments)

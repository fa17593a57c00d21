"""Figures that sum up the benchmark's runs over its settings: 3, 5 and the right of 1."""

from collections.abc import Iterator

import numpy as np

from vpet_fast import validators
from vpet_fast.paper import plots
from vpet_fast.paper.experiments import GAIN, Experiment, Table8, grouped
from vpet_fast.paper.runs import Runs
from vpet_fast.paper.scope import METHODS, Scope
from vpet_fast.paper.tables import Cell, Table


class FullAgainstPeft(Table8):
    """Table 8 averaged over the settings."""

    def tables(self, runs: Runs) -> Iterator[Table]:
        comparisons = dict(self.comparisons(runs))
        columns = [*next(iter(comparisons.values()))]
        rows = [(labels, [Cell.of(v.mean(0)) for v in each.values()]) for labels, each in comparisons.items()]
        title = "Figure 3: full fine-tuning against PEFT, averaged over the settings"
        plot = plots.bars("Test accuracy (%)", without=GAIN)
        yield Table(
            "figure-3", title, ("Backbone", "Method"), columns, rows, plot=plot, notes=self.summed(runs)
        )


class Ranks(Experiment):
    """How often each method takes each rank, and its mean accuracy."""

    needs = "two methods"

    def __init__(self, scope: Scope) -> None:
        self.settings, self.rows = scope.settings(), scope.rows(METHODS) if len(scope.methods) != 1 else []

    def tables(self, runs: Runs) -> Iterator[Table]:
        methods = grouped(self.rows, lambda row: row.method)
        # [methods, settings, seeds + 1], averaged over the students
        accuracy = np.array(
            [np.mean([self.across(runs, row) for row in rows], 0) for rows in methods.values()]
        )
        rounded = accuracy.round(9)  # so that the order of a sum breaks no tie
        ranks = validators.ranks(rounded)
        unpublished = np.zeros(accuracy.shape[-1])
        unpublished[-1] = 0 * accuracy[..., -1].sum()  # NaN, unless the paper has every cell
        places = range(1, len(methods) + 1)
        rows = [
            (
                (method,),
                [Cell.of(v + unpublished) for v in (*((own == p).sum(0) for p in places), own.mean(0))],
            )
            for method, own in zip(methods, ranks, strict=True)
        ]
        rows.sort(key=lambda row: row[1][-1].mean)
        students = dict.fromkeys(":".join(self.labels(row)[:2]) for row in self.rows)
        notes = [*self.summed(runs), f"A method's accuracy is its mean over {', '.join(students)}."]
        title = "Figure 5: in how many settings each method takes each rank"
        yield Table(
            "figure-5",
            title,
            ["Method"],
            [*map(str, places), "Mean rank"],
            rows,
            plot=plots.ranks,
            notes=notes,
        )

        means = dict(zip(methods, accuracy.mean(1), strict=True))
        steps = [((m,), [Cell.of(means[m])]) for m in ("labeled-only", "st", "pet", "v-pet") if m in means]
        if len(steps) > 1:
            title = "Figure 1, right: the gain from more teachers, on average"
            column = "Test accuracy (%)"
            yield Table(
                "figure-1-right", title, ["Method"], [column], steps, plot=plots.bars(column), notes=notes
            )

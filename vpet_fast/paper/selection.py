"""How well the validators choose a trial: Tables 4 and 12. Test labels only grade the choices."""

import math
from collections.abc import Iterator

import numpy as np

from vpet_fast import validators
from vpet_fast.launch.scheduler import ResultLookup, Stage, Stages
from vpet_fast.paper import plots, published
from vpet_fast.paper.experiments import ROW, Experiment
from vpet_fast.paper.runs import Key, Runs
from vpet_fast.paper.scope import BASELINES, Scope
from vpet_fast.paper.tables import Cell, Table

SELECTORS = (*validators.NAMES, "random", "mean-rank")
_PAPER_GRIDS = 240  # 12 settings, 5 methods, 2 backbones, 2 PEFT methods


class Selection(Experiment):
    """Tests every trial of each grid, to see how much each validator's choice loses."""

    def __init__(self, scope: Scope) -> None:
        self.settings, self.rows = scope.settings(), scope.rows(BASELINES)

    def stages(self, runs: Runs, lookup: ResultLookup) -> Stages[None]:
        keys = ((s, row, seed) for s in self.settings for row in self.rows for seed in runs.scope.seeds)
        outcomes = filter(None, map(runs.outcomes.get, keys))
        yield Stage("Test of every trial", [o.test_outputs(t) for o in outcomes for t in o.final.trials])

    def _choices(self, runs: Runs, key: Key) -> list[float]:
        """The test accuracy of the grid's best trial, then of each selector's."""
        if (outcome := runs.outcomes.get(key)) is None:
            return [math.nan] * (1 + len(SELECTORS))
        grid = outcome.final
        accuracy = np.array([outcome.accuracy(trial, runs.context) for trial in grid.trials])
        alone = (validators.mean_rank({name: grid.scores[name]}).argmin() for name in validators.NAMES)
        return [accuracy.max(), *accuracy[[*alone]], accuracy.mean(), accuracy[grid.mean_ranks.argmin()]]

    def tables(self, runs: Runs) -> Iterator[Table]:
        accuracy = np.array(  # [rows, settings, seeds, 1 + selectors]
            [
                [
                    [self._choices(runs, (setting, row, seed)) for seed in runs.scope.seeds]
                    for setting in self.settings
                ]
                for row in self.rows
            ]
        )
        distance = accuracy[..., :1] - accuracy[..., 1:]
        same = [
            math.isfinite(runs.paper(setting, row, "best")) for row in self.rows for setting in self.settings
        ]
        whole = all(same) and len(same) == _PAPER_GRIDS
        rows = [
            ((name,), [Cell.over(distance[..., i], published.distance(name) if whole else math.nan)])
            for i, name in enumerate(SELECTORS)
        ]
        title, column = "Table 4: how far the chosen trial is from the best", "Test accuracy lost (points)"
        plot, notes = plots.bars(column), self.summed(runs)
        yield Table("table-4", title, ["Chosen by"], [column], rows, spread="grids", plot=plot, notes=notes)

        cells = [
            (
                (*self.labels(row), name),
                [
                    Cell.over(
                        accuracy[r, s, :, i], runs.paper(setting, row, name.replace("mean-rank", "accuracy"))
                    )
                    for s, setting in enumerate(self.settings)
                ],
            )
            for r, row in enumerate(self.rows)
            for i, name in enumerate(("best", *SELECTORS))
        ]
        title = "Table 12: test accuracy (%) of the best trial and of the chosen ones"
        yield Table("table-12", title, (*ROW, "Chosen by"), self.headings(runs), cells)

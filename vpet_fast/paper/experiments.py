"""An experiment names the runs that it needs and turns them into tables. These are the benchmark's."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from vpet_fast.launch.scheduler import ResultLookup, Stages
from vpet_fast.paper.runs import Runs, Values
from vpet_fast.paper.scope import BASELINES, METHODS, MORE, DatasetSetting, Row, Scope, short
from vpet_fast.paper.tables import Cell, Table
from vpet_fast.recipes.builder import SELF_TRAINING
from vpet_fast.tuners import TUNERS

ROW = ("Backbone", "PEFT", "Method")
GAIN = "PEFT - full"


class Experiment:
    """Some of the paper's tables or figures. Each of its `rows` runs in each of its `settings`."""

    needs = "a setting and a row"  # what it lacks when it is `empty`
    tested = True  # whether it reads test labels
    settings: list[DatasetSetting]
    rows: list[Row]

    @property
    def empty(self) -> bool:
        return not (self.settings and self.rows)

    def prepare(self, runs: Runs) -> None:
        """Names any further job builders to `runs`, before anything is computed."""

    def stages(self, runs: Runs, lookup: ResultLookup) -> Stages[None]:
        """Its own jobs, which follow the runs of its rows."""
        yield from ()

    def tables(self, runs: Runs) -> Iterator[Table]:
        raise NotImplementedError

    def headings(self, runs: Runs) -> list[str]:
        """The column headings of its settings, such as "dtd 3-shot"."""
        label = short(setting.dataset for setting in self.settings)
        shots = (runs.data[setting, runs.scope.seeds[0]].shots for setting in self.settings)
        return [
            label[s.dataset] + (f" {n}-shot" if n else "") for s, n in zip(self.settings, shots, strict=True)
        ]

    def summed(self, runs: Runs) -> list[str]:
        """The note of a table that has no column for each setting."""
        return [f"Over the settings {', '.join(self.headings(runs))}."]

    def labels(self, row: Row) -> tuple[str, str, str]:
        return short(other.backbone for other in self.rows)[row.backbone], row.peft, row.method

    def across(self, runs: Runs, row: Row) -> Values:
        """The row's accuracies, of shape [settings, seeds + 1]."""
        return np.array([runs.values(setting, row) for setting in self.settings])


def grouped[K: Hashable](rows: Iterable[Row], key: Callable[[Row], K]) -> dict[K, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def with_average(values: Values) -> list[Cell]:
    """[settings, seeds + 1] -> a cell for each setting, and one for each seed's average over them."""
    return [*map(Cell.of, values), Cell.of(values.mean(0))]


def is_full(row: Row) -> bool:
    return TUNERS[row.peft].kind == "full"


class Table7(Experiment):
    """Every method with every student, full fine-tuning included."""

    name, title = "table-7", "Table 7: test accuracy (%) of every method and every student"

    def __init__(self, scope: Scope) -> None:
        self.settings, self.rows = scope.settings(), scope.rows(METHODS, ["full"])

    def tables(self, runs: Runs) -> Iterator[Table]:
        rows = [(self.labels(row), with_average(self.across(runs, row))) for row in self.rows]
        table = Table(self.name, self.title, ROW, [*self.headings(runs), "Average"], rows, best=True)
        label, scope = short(runs.scope.teacher_backbones), runs.scope
        if {"pet", "v-pet"} & {row.method for row in self.rows}:
            table.notes.append(
                f"Teachers: {', '.join(scope.teacher_peft)} on the row's backbone for pet, "
                f"and on {', '.join(label.values())} for v-pet."
            )
        yield table


class Table3(Table7):
    """Table 7 without full fine-tuning."""

    name, title = "table-3", "Table 3: test accuracy (%) of every method with PEFT"
    needs = "a PEFT method other than full"

    def __init__(self, scope: Scope) -> None:
        self.settings, self.rows = scope.settings(), [row for row in scope.rows(METHODS) if not is_full(row)]


class Table8(Experiment):
    """Full fine-tuning against PEFT, for the methods without a student."""

    needs = "full and another PEFT method"

    def __init__(self, scope: Scope) -> None:
        rows = scope.rows(BASELINES, ["full"])
        self.settings, self.rows = scope.settings(), rows if len(set(map(is_full, rows))) == 2 else []

    def comparisons(self, runs: Runs) -> Iterator[tuple[tuple[str, str], dict[str, Values]]]:
        """For each backbone and method: each PEFT method's accuracies, and their mean's gain over full."""
        for rows in grouped(self.rows, lambda row: (row.backbone, row.method)).values():
            values = {row.peft: self.across(runs, row) for row in rows}
            full, peft = (
                np.mean([values[r.peft] for r in rows if is_full(r) == f], 0) for f in (True, False)
            )
            yield (self.labels(rows[0])[0], rows[0].method), values | {GAIN: peft - full}

    def tables(self, runs: Runs) -> Iterator[Table]:
        rows = [
            ((*labels, peft), [*map(Cell.of, values)])
            for labels, comparison in self.comparisons(runs)
            for peft, values in comparison.items()
        ]
        title = "Table 8: test accuracy (%) of full fine-tuning and PEFT"
        yield Table("table-8", title, ("Backbone", "Method", "PEFT"), self.headings(runs), rows)


class Table1(Experiment):
    """A linear probe on each backbone."""

    name, title = "table-1", "Table 1: test accuracy (%) of a linear probe"

    def __init__(self, scope: Scope, others: Sequence[str] = ()) -> None:
        self.settings = scope.settings(shots=MORE)
        backbones = dict.fromkeys(row.backbone for row in scope.rows(METHODS))
        self.rows = [Row(name, peft) for name in backbones for peft in dict.fromkeys(["linear", *others])]

    def tables(self, runs: Runs) -> Iterator[Table]:
        rows = [(self.labels(row)[:2], [*map(Cell.of, self.across(runs, row))]) for row in self.rows]
        yield Table(self.name, self.title, ("Backbone", "Trained"), self.headings(runs), rows, best=True)


class Table9(Table1):
    """Probes against PEFT, on the labelled images alone."""

    name, title = "table-9", "Table 9: test accuracy (%) of probes and PEFT on the labelled images"
    needs = "the method labeled-only"

    def __init__(self, scope: Scope) -> None:
        adapter = "lora" if "lora" in scope.base.peft else scope.base.peft[0]
        super().__init__(scope, scope.peft or ("mlp-96", "mlp-768", adapter))
        if "labeled-only" not in (scope.methods or METHODS):
            self.rows = []


class Table10(Experiment):
    """An SSL method from a cold start, and from the labelled-only model."""

    needs = "an SSL method, and one of the table's settings or a --dataset"

    def __init__(self, scope: Scope) -> None:
        self.settings = scope.settings(("dtd", "retinopathy", "kitti"), MORE)
        ssl = [m for m in scope.methods or ["softmatch"] if m not in (*SELF_TRAINING, "labeled-only")]
        runs = [("labeled-only", "one-rank"), *((m, v) for m in ssl for v in ("one-rank", "warm-start"))]
        self.rows = [
            Row(backbone, peft, *run)
            for backbone in scope.backbones or scope.base.backbones[:1]
            for peft in scope.peft or ["lora"]
            for run in runs
            if ssl
        ]

    def tables(self, runs: Runs) -> Iterator[Table]:
        rows = []
        for row in self.rows:
            backbone, peft, method = self.labels(row)
            method = f"labeled-only, then {method}" if row.variant == "warm-start" else method
            rows.append(((backbone, peft, method), [*map(Cell.of, self.across(runs, row))]))
        title = "Table 10: test accuracy (%) of SSL started from the labelled-only model"
        notes = ["Every model has the rank of the SSL runs."]
        yield Table("table-10", title, ROW, self.headings(runs), rows, best=True, notes=notes)


TABLES: dict[str, Callable[[Scope], Experiment]] = {
    "3": Table3,
    "7": Table7,
    "8": Table8,
    "1": Table1,
    "9": Table9,
    "10": Table10,
}

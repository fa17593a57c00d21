"""A table of figures, written as Markdown, CSV and LaTeX."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vpet_fast.data import write_csv


class Cell(NamedTuple):
    """A figure over several runs, beside the paper's."""

    mean: float
    sd: float  # the sample's; NaN for one run
    runs: int
    diverged: int  # further runs, which are not in the mean
    paper: float

    @classmethod
    def over(cls, runs: ArrayLike, paper: float = math.nan) -> "Cell":
        values = np.asarray(runs, float).ravel()
        sound = values[np.isfinite(values)]
        mean = float(sound.mean()) if len(sound) else math.nan
        sd = float(sound.std(ddof=1)) if len(sound) > 1 else math.nan
        return cls(mean, sd, len(sound), len(values) - len(sound), float(paper))

    @classmethod
    def of(cls, values: np.ndarray) -> "Cell":
        """The cell of a figure for each seed, followed by the paper's."""
        return cls.over(values[:-1], values[-1])


@dataclass
class Table:
    """Rows of cells, with all that their files and their plot need."""

    name: str  # of its files
    title: str
    keys: Sequence[str]  # headings of the columns that label a row
    columns: Sequence[str]
    rows: Sequence[tuple[Sequence[str], list[Cell]]]
    digits: int = 1
    spread: str = "seeds"  # what the mean is taken over
    best: bool = False  # mark each column's best among rows that differ only in their last label
    plot: Callable[["Table", Any], None] | None = None  # draws it on a matplotlib Figure
    # Where it comes from, set for every table by whoever writes it:
    preset: str = ""
    seeds: Sequence[int] = ()
    sources: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def origin(self) -> str:
        return f"Preset {self.preset}; seed{'s' * (len(self.seeds) > 1)} {', '.join(map(str, self.seeds))}."

    def text(self, cell: Cell) -> str:
        def number(value: float, form: str) -> str:
            # A half rounds up, as it does from the paper's Table 7 to its Table 3.
            return form.format(f"{value + 1e-9:z.{self.digits}f}") if math.isfinite(value) else ""

        ours = number(cell.mean, "{}") + number(cell.sd, " ± {}") + " †" * (cell.diverged > 0)
        return (ours if cell.runs else "diverged") + number(cell.paper, " ({})")

    def footnotes(self) -> list[str]:
        cells = [cell for _, row in self.rows for cell in row]
        legend = {
            f"Mean ± standard deviation over {self.spread}.": any(cell.runs > 1 for cell in cells),
            "In brackets: from the paper's figures.": any(math.isfinite(cell.paper) for cell in cells),
            "† Without the runs that diverged.": any(cell.runs and cell.diverged for cell in cells),
        }
        return [
            " ".join([self.origin, *(line for line, needed in legend.items() if needed)]),
            *(f"Data of {source}." for source in self.sources),
            *self.notes,
        ]

    def lines(self, escape: Callable[[str], str], bold: str) -> Iterator[list[str]]:
        """The header and the rows as text."""
        yield [escape(name) for name in (*self.keys, *self.columns)]
        for labels, cells in self.rows:
            rivals = [other for names, other in self.rows if self.best and names[:-1] == labels[:-1]]
            texts = []
            for c, cell in enumerate(cells):
                wins = len(rivals) > 1 and cell.runs and not any(row[c].mean > cell.mean for row in rivals)
                texts.append((bold if wins else "%s") % escape(self.text(cell)))
            yield [*map(escape, labels), *texts]

    def record(self) -> dict[str, Any]:
        return {
            "title": self.title,
            "keys": self.keys,
            "columns": self.columns,
            "rows": [
                {"labels": labels, "cells": [cell._asdict() | {"text": self.text(cell)} for cell in cells]}
                for labels, cells in self.rows
            ],
            "notes": self.footnotes(),
        }

    def write(self, folder: Path) -> None:
        for suffix, render in ((".md", markdown), (".tex", latex)):
            (folder / f"{self.name}{suffix}").write_text(render(self), "utf-8", "replace")
        # The means in the paper's layout, then a like block for each other part of a cell.
        header = [
            f"{column} {part}".removesuffix(" mean") for part in Cell._fields for column in self.columns
        ]
        rows = (
            [
                *labels,
                *(round(x, 4) if math.isfinite(x) else "" for part in zip(*cells, strict=True) for x in part),
                self.preset,
                "; ".join(self.sources),
            ]
            for labels, cells in self.rows
        )
        write_csv(folder / f"{self.name}.csv", [*self.keys, *header, "preset", "data"], rows)


def markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))

    header, *rows = table.lines(escape, "**%s**")
    rule = [":--"] * len(table.keys) + ["--:"] * len(table.columns)
    grid = (f"| {' | '.join(line)} |" for line in (header, rule, *rows))
    notes = (f"- {escape(note)}" for note in table.footnotes())
    return "\n".join([f"# {escape(table.title)}", "", *grid, "", *notes, ""])


_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # which `\\` would take for its own argument
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "†": r"\dag{}"}
)


def latex(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(_LATEX))

    header, *rows = (" & ".join(line) + r" \\" for line in table.lines(escape, r"\textbf{%s}"))
    number, _, subject = table.title.partition(": ")  # LaTeX gives a table a number of its own
    caption = f"{subject[:1].upper()}{subject[1:]} ({number})" if subject else number
    groups = [labels[:-1] for labels, _ in table.rows]
    ruled = (r"\midrule " * (r == 0 or groups[r] != groups[r - 1]) + row for r, row in enumerate(rows))
    return "\n".join(
        [
            r"% \usepackage{adjustbox,booktabs}",
            r"\begin{table*}",
            rf"\caption{{{escape(caption)}}}",
            r"\centering\begin{adjustbox}{max width=\linewidth,max totalheight=0.75\textheight}",
            rf"\begin{{tabular}}{{{'l' * len(table.keys)}{'r' * len(table.columns)}}}",
            rf"\toprule {header}",
            *ruled,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{adjustbox}",
            r"\par\smallskip\raggedright\footnotesize",
            *map(escape, table.footnotes()),
            r"\end{table*}",
            "",
        ]
    )

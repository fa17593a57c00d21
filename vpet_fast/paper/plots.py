"""Each plot draws one `Table`, so it shows the figures that are written beside it."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vpet_fast.paper.tables import Cell, Table

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c8c8c")  # after Okabe and Ito
MAX_REGIONS = 15  # all those of four teachers

Panels = dict[tuple[str, ...], list[tuple[Sequence[str], list[Cell]]]]


def save(table: Table, folder: Path) -> None:
    """Writes the table's plot as PNG and PDF."""
    import matplotlib as mpl
    from matplotlib.container import ErrorbarContainer
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    style: Any = {
        "text.parse_math": False,  # a $ in a folder's name is a $
        "text.usetex": False,
        "figure.constrained_layout.h_pad": 0.07,
        "figure.constrained_layout.w_pad": 0.1,
        "font.size": 9,
        "axes.titlesize": 10,
        "axes.axisbelow": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": cycler(color=COLOURS),
        "grid.color": "0.9",
        "legend.frameon": False,
    }
    assert table.plot
    with mpl.rc_context(style):
        figure = Figure(layout="constrained")
        table.plot(table, figure)
        width = figure.get_figwidth()
        figure.suptitle(textwrap.fill(table.title, int(10 * width)), fontsize=11, fontweight="bold")
        spread = f" Error bars: standard deviation over {table.spread}." * any(
            errors.has_xerr or errors.has_yerr
            for axes in figure.axes
            for errors in axes.containers
            if isinstance(errors, ErrorbarContainer)
        )
        caption = textwrap.fill(f"{table.origin}{spread} Data: {'; '.join(table.sources)}.", int(18 * width))
        figure.supxlabel(caption, fontsize=7, color="0.35", x=0.01, ha="left")
        figure.set_figheight(figure.get_figheight() + 0.12 * caption.count("\n"))
        for kind in ("png", "pdf"):
            figure.savefig(folder / f"{table.name}.{kind}", dpi=150)


def _panels(table: Table, depth: int) -> Panels:
    """The rows by their first `depth` labels, with the labels that remain."""
    panels = defaultdict(list)
    for labels, cells in table.rows:
        panels[tuple(labels[:depth])].append((labels[depth:], cells))
    return panels


def _axes(figure: Any, count: int, size: tuple[float, float], **shared: Any) -> Any:
    """`count` panels of `size` inches, two abreast."""
    columns, rows = min(count, 2), math.ceil(count / 2)
    figure.set_size_inches(max(6.5, size[0] * columns), size[1] * rows + 0.8)
    axes = figure.subplots(rows, columns, squeeze=False, **shared).ravel()
    for spare in axes[count:]:
        spare.set_visible(False)
    return axes[:count]


def _errors(sd: np.ndarray) -> np.ndarray | None:
    return sd if np.isfinite(sd).any() else None


def _legend(figure: Any, axes: Any) -> None:
    entries = {name: mark for ax in axes for mark, name in zip(*ax.get_legend_handles_labels(), strict=True)}
    if entries:
        names = sorted(entries, key=lambda name: name == "paper")
        figure.legend([entries[name] for name in names], names, loc="outside right center")


def bars(measure: str, without: str = "") -> Callable[[Table, Any], None]:
    """A group of bars for each row and a colour for each column. All labels but the last name a panel."""

    def draw(table: Table, figure: Any) -> None:
        panels = _panels(table, len(table.keys) - 1)
        columns = [c for c, name in enumerate(table.columns) if name != without]
        longest, thickness = max(map(len, panels.values())), 0.8 / len(columns)
        axes = _axes(figure, len(panels), (4.6, 0.7 + longest * (0.14 + 0.17 * len(columns))), sharex=True)
        for ax, (names, rows) in zip(axes, panels.items(), strict=True):
            for i, c in enumerate(columns):
                cells = [row[c] for _, row in rows]
                mean, sd, _, _, paper = np.array(cells).T
                y = np.arange(len(rows)) + (i + 0.5) * thickness - 0.4
                label = table.columns[c] if table.columns[c] != measure else None
                ax.barh(y, mean, thickness, xerr=_errors(sd), label=label, error_kw={"lw": 0.8, "capsize": 2})
                if np.isfinite(paper).any():
                    ax.plot(paper, y, "D", ms=4, mfc="white", mec="black", label="paper")
                for cell, height in zip(cells, y, strict=True):  # a column beside the panel
                    text = table.text(cell._replace(sd=math.nan))
                    ax.text(1.01, height, text, transform=ax.get_yaxis_transform(), va="center", fontsize=8)
            ax.set_yticks(range(len(rows)), [labels[0] for labels, _ in rows])
            ax.set(title=", ".join(names), xlabel=measure, ylim=(len(rows) - 0.5, -0.5))
            ax.grid(axis="x")
        axes[0].set_xlim(left=0)
        _legend(figure, axes)

    return draw


def curves(table: Table, figure: Any) -> None:
    """Figure 6: a line for each column, against the rows' last label."""
    panels = _panels(table, 2)
    axes = _axes(figure, len(panels), (4.6, 3.0), sharey="row")
    for ax, ((setting, across), rows) in zip(axes, panels.items(), strict=True):
        sizes = np.array([int(labels[0]) for labels, _ in rows])
        for c, rule in enumerate(table.columns):
            mean, sd, *_ = np.array([cells[c] for _, cells in rows]).T
            x = sizes + 0.012 * len(rows) * (c - (len(table.columns) - 1) / 2)  # so that none hides another
            ax.errorbar(
                x, mean, _errors(sd), marker="os^v"[c % 4], ms=4, elinewidth=0.8, capsize=2, label=rule
            )
        ax.set(
            title=f"{setting}: across {across}", xlabel="Teachers", ylabel="Test accuracy (%)", xticks=sizes
        )
        ax.tick_params(labelleft=True)
        ax.grid(axis="y")
    _legend(figure, axes)


def ranks(table: Table, figure: Any) -> None:
    """Figure 5: a matrix of counts, with the last column beside each row's name."""
    counts = np.array([[cell.mean for cell in cells[:-1]] for _, cells in table.rows])
    (ax,) = _axes(figure, 1, (0.6 * len(counts) + 2, 0.42 * len(counts) + 0.7))
    ax.imshow(counts, cmap="Blues", vmin=0, aspect="auto")
    for (r, c), count in np.ndenumerate(counts):
        colour = "white" if count > 0.6 * counts.max() else "black" if count else "0.7"
        ax.text(c, r, f"{round(count, 1):g}", ha="center", va="center", color=colour)
    ax.set_xticks(range(len(counts)), table.columns[:-1])
    ax.set_yticks(range(len(counts)), [f"{labels[0]} ({cells[-1].mean:.2f})" for labels, cells in table.rows])
    mean = "; counts are means over seeds" * (len(table.seeds) > 1)
    ax.set(xlabel=f"Rank (1 is best{mean})", ylabel="Method (mean rank)")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def regions(table: Table, figure: Any) -> None:
    """An UpSet plot, since circles cannot show four sets: a bar for each region, over its sets."""
    panels, teachers = _panels(table, 1), table.keys[1:]
    heights = (2.0, 0.25 * len(teachers) + 0.1)
    figure.set_size_inches(8, len(panels) * (sum(heights) + 0.4) + 0.7)
    grid = figure.subplots(2 * len(panels), height_ratios=heights * len(panels)).reshape(-1, 2)
    for (top, bottom), ((setting,), rows) in zip(grid, panels.items(), strict=True):
        title = setting + f": the {MAX_REGIONS} largest of {len(rows)} regions" * (len(rows) > MAX_REGIONS)
        inside = np.array([labels for labels, _ in rows[:MAX_REGIONS]]) == "yes"  # [regions, teachers]
        mean, sd, *_ = np.array([cells[0] for _, cells in rows[:MAX_REGIONS]]).T
        drawn = top.bar(range(len(mean)), mean, 0.7, yerr=_errors(sd), error_kw={"lw": 0.8, "capsize": 2})
        values = [table.text(cells[0]._replace(sd=math.nan)) for _, cells in rows[:MAX_REGIONS]]
        top.bar_label(drawn, values, padding=2, fontsize=8)
        top.set(title=title, ylabel=table.columns[0], xticks=[], xlim=(-0.6, len(mean) - 0.4))
        top.margins(y=0.12)
        top.set_ylim(bottom=0)
        top.grid(axis="y")
        bottom.plot(*np.nonzero(~inside), "o", color="0.87", ms=7)
        for x, members in enumerate(map(np.flatnonzero, inside)):
            bottom.plot([x] * len(members), members, "o-", color="0.15", ms=7)
        bottom.set_yticks(range(len(teachers)), teachers)
        bottom.set(xticks=[], xlim=top.get_xlim(), ylim=(len(teachers) - 0.5, -0.5))
        bottom.tick_params(length=0)
        bottom.spines[:].set_visible(False)

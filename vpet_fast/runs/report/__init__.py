"""report.html: one page without scripts, which asks the network for nothing."""

import html
import re
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from vpet_fast.encoders import short_name
from vpet_fast.errors import VPetError
from vpet_fast.jobs import JobContext
from vpet_fast.recipes.stages import SweepResult
from vpet_fast.runs import metrics, verdict
from vpet_fast.runs.files import FORMAT, parse_header
from vpet_fast.runs.pseudo_labels import readable_rows
from vpet_fast.runs.report import findings, galleries, pictures
from vpet_fast.runs.results import scorecard
from vpet_fast.runs.scorecard import mistakes


def render(
    results: dict[str, Any], outcome: SweepResult, context: JobContext, pool: dict[str, np.ndarray] | None
) -> str:
    """The page of a finished sweep. `pool` holds its pseudo-labels, if there are any."""
    import jinja2

    builder, data, final = outcome.builder, outcome.builder.data, outcome.final.winner
    temperature, scores = results["calibration"]["temperature"], results["evaluation"]
    validation = data.validation.take(readable_rows(builder, "validation"))
    answers = metrics.choices(builder.outputs(final, "validation").logits(context), temperature)
    counts = {"labelled": data.labels, "predicted": answers.label}
    counts = {name: np.bincount(labels, minlength=len(data.classes)) for name, labels in counts.items()}
    card = scorecard(outcome, final, context, temperature) if scores else None
    # The classes to look at come first: the least accurate, or else the most predicted.
    order = np.argsort(card.recall if card else -counts["predicted"], kind="stable")

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"n": "{:,}".format, "percent": _percent, "short": short_name}
    page = environment.from_string(resources.files(__name__).joinpath("page.html").read_text("utf-8"))
    return page.render(
        header={"format": FORMAT, "run_id": results["run_id"]},
        run=results,
        classes=data.classes,
        census=verdict.census(results["dataset"]),
        findings=verdict.findings(results),
        steps=verdict.next_steps(results, *_paths(results)),
        confidence=verdict.CONFIDENCE[results["calibration"]["kind"]],
        order=order.tolist(),
        counts={name: values.tolist() for name, values in counts.items()},
        scores=scores,
        confusions=mistakes(scores) if scores else [],
        heat_map=card and pictures.heat_map(card),
        labeled=galleries.labeled(data, order),
        predicted={} if card else galleries.predicted(validation, answers, order),
        mistakes=galleries.mistakes(data.test, card) if card and data.test else [],
        least_certain=galleries.least_certain(validation, answers, data.classes),
        strays=galleries.strays(data.pool, results["strays"]["images"]),
        baseline=outcome.models["labeled-only"].digest,
        agreement=None if pool is None else findings.agreement(pool["agreement"]),
        grids=findings.grids(results["trials"], outcome, context),
        curves=pictures.curves,
    )


def _paths(results: dict[str, Any]) -> tuple[str | None, str]:
    """The data set and the run for the page's commands. A report gets passed on, so no path is absolute."""
    data, run = results["repeat"]["dataset"], results["out"]
    data = Path(data).name if data and Path(data).is_absolute() else data
    return data, "RUN" if Path(run).is_absolute() else run


def _percent(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.1f}%"


def read_header(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            found = re.search('<meta name="vpet-fast" content="(.*?)">', file.read(1024))
    except OSError as error:
        raise VPetError(f"cannot read {path}: {error.strerror}") from error
    return parse_header(path, html.unescape(found[1]) if found else "")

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
from vpet_fast.runs import metrics
from vpet_fast.runs.files import FORMAT, parse_header
from vpet_fast.runs.report import findings, pictures


def render(
    results: dict[str, Any], outcome: SweepResult, context: JobContext, pool: dict[str, np.ndarray] | None
) -> str:
    """The page of a finished sweep. `pool` holds its pseudo-labels, if there are any."""
    import jinja2

    builder, data = outcome.builder, outcome.builder.data
    final, baseline = outcome.final.winner, outcome.models["labeled-only"]
    validation = [
        metrics.choices(builder.outputs(m, "validation").logits(context)) for m in (final, baseline)
    ]
    counts = {"labelled": data.labels, "predicted": validation[0].label}
    counts |= {} if pool is None else {"pseudo": pool["label"]}
    counts = {name: np.bincount(labels, minlength=len(data.classes)) for name, labels in counts.items()}
    test = None
    if data.test_labels is not None:
        labels = (metrics.choices(outcome.test_outputs(m).logits(context)).label for m in (final, baseline))
        test = findings.Test(len(data.classes), data.test_labels, *labels)

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"n": "{:,}".format, "percent": "{:.1%}".format, "short": short_name}
    page = environment.from_string(resources.files(__name__).joinpath("page.html").read_text("utf-8"))
    return page.render(
        header={"format": FORMAT, "run_id": results["run_id"]},
        run=results,
        classes=data.classes,
        counts={name: values.tolist() for name, values in counts.items()},
        # The classes to look at come first: the least accurate, or else the least predicted.
        order=np.argsort(counts["predicted"] if test is None else test.recall(test.final), kind="stable"),
        effective_classes=metrics.effective_classes(counts["predicted"]),
        baseline=baseline.digest,
        changed=float((validation[0].label != validation[1].label).mean()),
        agreement=None if pool is None else findings.agreement(pool["agreement"]),
        test=test,
        heat_map=None if test is None else pictures.heat_map(test),
        grids=findings.grids(results["trials"], outcome, context),
        curves=pictures.curves,
        gallery=pictures.gallery(builder, final, validation[0], context),
    )


def read_header(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            found = re.search('<meta name="vpet-fast" content="(.*?)">', file.read(1024))
    except OSError as error:
        raise VPetError(f"cannot read {path}: {error.strerror}") from error
    return parse_header(path, html.unescape(found[1]) if found else "")

"""The paper's own figures, and when a run of ours is the same setting as theirs."""

import csv
import functools
import math
from importlib import resources

from vpet_fast.data import BENCHMARK, Dataset
from vpet_fast.paper.scope import DatasetSetting, Row, Scope
from vpet_fast.recipes import PRESETS


@functools.cache
def _figures() -> dict[tuple[str, ...], dict[str, str]]:
    lines = resources.files(__package__).joinpath("published.csv").read_text("utf-8").splitlines()
    records = csv.DictReader(line for line in lines if not line.startswith("#"))
    return {(r["quantity"], r["backbone"], r["peft"], r["method"]): r for r in records}


def figure(
    scope: Scope, setting: DatasetSetting, data: Dataset, row: Row, quantity: str = "accuracy"
) -> float:
    """NaN unless the paper ran this row on this data set, with these teachers and this protocol."""
    paper, known = PRESETS["paper"], BENCHMARK.get(setting.dataset)
    same = (
        scope.base.preset in ("paper", "released")
        and not scope.changes
        and (known is None or (len(data.classes), len(data.test or ())) == (known.classes, known.test))
        and (row.method not in ("pet", "v-pet") or set(scope.teacher_peft) == set(paper.peft))
        and (row.method != "v-pet" or set(scope.teacher_backbones) == set(paper.backbones))
    )
    record = _figures().get((row.variant or quantity, row.backbone, row.peft, row.method), {})
    return float(record.get(f"{setting.dataset}:{setting.shots}") or math.nan) if same else math.nan


def distance(selector: str) -> float:
    """Table 4's mean over all its 240 grids."""
    return float(_figures()[f"distance {selector}", "", "", ""]["all"])

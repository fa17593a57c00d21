"""Sweeps over a practitioner's folder, with what training knew, for tests of what they leave behind."""

import csv
import shutil
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from click.testing import CliRunner

import vpet_fast
from conftest import write_classes
from vpet_cli.main import main
from vpet_fast.runs import folder as run_folder

CLASSES = ("<script>", "=1+1", "café")


class Run(NamedTuple):
    folder: Path
    results: dict
    outcome: Any
    context: Any

    def logits(self, split, model=None):
        """As the sweep computed them, from its cached pixels."""
        return self.outcome.builder.outputs(model or self.outcome.final.winner, split).logits(self.context)

    def calibrated_logits(self):
        """Of the test images, as the stored model should give them."""
        return self.logits("test") / self.results["calibration"]["temperature"]


def write_photos(root, test=True):
    write_classes(root / "labeled", CLASSES, 2)
    write_classes(root / "unlabeled", ("x", "y", "z"), 8, seed=1)
    if test:
        write_classes(root / "test", CLASSES, 5, seed=2)
    shutil.copy(root / "labeled/café/0.png", root / "unlabeled/copy.png")
    for i in range(4):
        (root / f"unlabeled/broken{i}.jpg").write_text(f"not an image {i}")
    return root


def sweep(dataset, out, **options):
    with mock.patch.object(run_folder, "write", wraps=run_folder.write) as write:
        results = vpet_fast.sweep(dataset, out=out, progress=False, devices="cpu", **options)
    return Run(out, results, *write.call_args.args[2:4])


def command(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))

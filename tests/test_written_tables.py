"""What `predict` and `pseudo-labels` write, leave alone and say."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from finished_runs import command, read_rows
from image_files import put
from vpet_fast.data.sources.catalog import read_path
from vpet_fast.runs import pseudo_labels
from vpet_fast.runs.files import PSEUDO_LABELS, read_results

RUN = Path(__file__).parent / "fixtures/format-1/run"
NAMES = ["a.png", "=b.png", " c,d.mpo", "e\nf.png", os.fsdecode(b"caf\xe9.png"), "caf\\udce9.png"]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [put(tmp_path / "new" / name, number) for number, name in enumerate(NAMES)]


def files_of(table):
    return sorted(Path(image.path).resolve() for image in read_path(table, Path("cache")).images.locations)


@pytest.mark.parametrize("out", ["p.csv", "new/p.csv", "elsewhere/deep/p.csv"])
def test_predictions_read_back_from_wherever_they_were_written(photos, out):
    assert command("predict", RUN, "new", "--out", out).exit_code == 0
    assert (Path(out).parent / read_rows(Path(out))[0]["path"]).is_file()
    assert files_of(out) == sorted(photos)


def test_pseudo_labels_read_back(photos):
    run = shutil.copytree(RUN, Path("run"))
    data = SimpleNamespace(pool=SimpleNamespace(names=[*map(str, photos)]), classes=["a", NAMES[4]])
    rows = np.arange(len(photos))
    labels = {"row": rows, "label": rows % 2} | dict.fromkeys(["agreement", "confidence"], np.ones(6, "f"))
    pseudo_labels.store(run / PSEUDO_LABELS, read_results(run)["run_id"], SimpleNamespace(data=data), labels)
    assert command("pseudo-labels", run).exit_code == 0
    assert files_of(run / "pseudo_labels.csv") == sorted(photos)
    assert read_path(run / "pseudo_labels.csv", Path("cache")).classes == tuple(data.classes)


def test_predict_says_what_it_passes_over(photos):
    for name in ("no-suffix", "scan.dcm", ".old/a.png"):
        put(Path("new", name), name)
    result = command("predict", RUN, "new", "--out", "p.csv")
    assert len(read_rows(Path("p.csv"))) == len(photos)
    assert all(
        said in result.stderr for said in ("no-suffix (not named", "scan.dcm (DICOM", ".old (the name")
    )


def test_a_failed_predict_keeps_the_old_file(tmp_path):
    (bad := tmp_path / "bad.jpg").write_text("<html>")
    (out := tmp_path / "p.csv").write_text("mine")
    result = command("predict", RUN, bad, "--out", out, "--force")
    assert result.exit_code == 1 and "no image could be read" in result.stderr
    assert out.read_text() == "mine" and sorted(tmp_path.iterdir()) == [bad, out]

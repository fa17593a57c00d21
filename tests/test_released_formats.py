"""What a released version stored must open whole in every later one. Never regenerate the fixtures."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import vpet_fast
from vpet_fast.cache import Cache
from vpet_fast.export import export
from vpet_fast.runs.pseudo_labels import write_pseudo_labels


@pytest.fixture(
    params=sorted((Path(__file__).parent / "fixtures").glob("format-*")), ids=lambda path: path.name
)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("run/results.json").read_text())


def read_csv(name):
    with Path(name).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_the_cache_answers_the_same_sweep_in_full(stored):
    cache = Cache("cache")
    assert len(cache.listing()) == stored["jobs"]["computed"]
    assert all(cache.read(entry.kind, entry.key, "") for entry in cache.listing())
    again = vpet_fast.sweep(
        **stored["repeat"], **stored["settings"], cache="cache", out="again", progress=False
    )
    assert again["jobs"]["computed"] == 0
    assert again["accuracy"] == stored["accuracy"]


def test_the_run_predicts_lists_and_exports(stored):
    shutil.rmtree("cache")
    shutil.rmtree("backbone")
    expected = read_csv("predictions.csv")
    for row, prediction in zip(expected, vpet_fast.load("run").predict("images"), strict=True):
        assert prediction.label == row["label"]
        assert prediction.confidence == pytest.approx(float(row["confidence"]), abs=1e-4)
    images = stored["dataset"]["images"]
    assert write_pseudo_labels(Path("run"), Path("pool.csv")) == images["pool"] - images["labeled"]
    export("run", ["safetensors"], "shipped")
    assert vpet_fast.load("shipped/model.safetensors").classes == ("ant", "bee")

"""What a released version stored must open whole in every later one. Never regenerate the fixtures."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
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


def test_the_cache_opens_whole_and_gives_the_same_sweep_only_what_we_would_compute_now(stored):
    """If this fails on the newest format, a job's result has changed: raise its `version`."""
    cache = Cache("cache")
    assert len(cache.listing()) == len(list(Path("cache/entries").rglob("*.h5"))) > 10
    old = {entry[:2]: cache.read(*entry[:2], "") for entry in cache.listing()}
    assert all(old.values())
    again, fresh = (
        vpet_fast.sweep(
            **stored["repeat"], **stored["settings"], cache=name, out=f"{name}-run", progress=False
        )
        for name in ("cache", "fresh")
    )
    assert again["accuracy"] == fresh["accuracy"] and all(cache.read(*name, "") for name in old)
    reused = old.keys() & {entry[:2] for entry in Cache("fresh").listing()}
    assert (again["jobs"]["computed"] < fresh["jobs"]["computed"]) == bool(reused)
    for name in reused:
        for array, values in Cache("fresh").read(*name, "").arrays.items():
            np.testing.assert_allclose(old[name].arrays[array], values, atol=0.02, err_msg=f"{name} {array}")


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

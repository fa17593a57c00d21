"""The presets `fast` and `instant`, through whole sweeps."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import vpet_fast
from conftest import write_backbone, write_classes
from finished_runs import command, sweep
from vpet_fast import VPetError, recipes
from vpet_fast.cache import Cache
from vpet_fast.data import open_dataset
from vpet_fast.launch import open_launcher
from vpet_fast.launch.scheduler import Scheduler
from vpet_fast.recipes import create_builder
from vpet_fast.recipes.stages import stages

TINY = {"image_size": 16, "precision": "fp32"}


def test_the_fast_student_goes_on_from_its_teacher_and_a_head_fitted_to_refined_labels(
    tmp_path, class_folders, tiny_dino
):
    photos = shutil.copytree(class_folders, tmp_path / "photos" / "unlabeled").parent
    (photos / "unlabeled" / "ant" / "0.png").write_bytes(b"not an image")  # shifts the pool's later rows
    write_classes(photos / "labeled", count=2, seed=1)
    data = open_dataset(photos, cache_dir=tmp_path)
    data = replace(
        data,
        pool=data.pool.take(np.arange(len(data.pool))[::-1]),
        labeled_rows=len(data.pool) - 1 - data.labeled_rows,
    )
    settings = recipes.resolve(
        backbones=tiny_dino, image_size=16, precision="fp32", max_validation=20, students={"lr": 1e-12}
    )
    scheduler = Scheduler(open_launcher(Cache(tmp_path)), progress=False)
    outcome = scheduler.run(partial(stages, create_builder(data, settings, "fp32")))
    assert len(outcome.builder.data.validation) == 20

    targets = scheduler.context.read(outcome.pseudo_labels, "targets").arrays["targets"]
    names = [name for name in data.pool.names if not name.endswith("unlabeled/ant/0.png")]
    truth = np.array([data.classes.index(Path(name).parent.name) for name in names])
    known = np.isin(names, data.labeled.names)
    assert np.array_equal(targets[known], np.eye(3)[truth[known]]) and (targets[~known].max(1) < 1).any()
    assert (targets.argmax(1) == truth).mean() > 0.9

    student, head, teacher = outcome.final.trials
    assert (student.start, head.start) == ((head,), (teacher,))
    assert teacher is outcome.models["labeled-only"] and head.targets is outcome.pseudo_labels
    ours, theirs = student.params(scheduler.context), teacher.params(scheduler.context)
    torch.testing.assert_close(ours, head.params(scheduler.context))
    changed = {name for name in ours if not torch.allclose(ours[name], theirs[name], atol=1e-6)}
    assert changed == {"head.weight", "head.bias"}


@pytest.mark.parametrize("dataset", ["dtd", "sun397"])
def test_the_default_recipe_takes_a_twentieth_of_the_papers_compute(dataset):
    fast, paper = (vpet_fast.sweep(dataset, preset=preset, dry_run=True) for preset in (None, "paper"))
    assert fast["preset"] == "fast" and 0 < 20 * fast["backbone_flops"] < paper["backbone_flops"]


@pytest.mark.parametrize(
    ("peft", "changes", "expected"),
    [
        ("lora", {}, [(1e-3, "mild", False)]),
        ("convpass", {}, [(2e-4, "mild", False)]),
        ("vpt-deep", {}, [(1e-3, "weak", True)]),
        ("convpass", {"lr": 0.5, "augment": "weak,mild"}, [(0.5, "weak", True), (0.5, "mild", False)]),
    ],
)
def test_default_teachers_take_their_methods_own_rate_and_views(tmp_path, peft, changes, expected):
    data = vpet_fast.data.open_dataset("dtd", download=False, shots=3, cache_dir=tmp_path)
    jobs = create_builder(data, recipes.resolve(teachers=changes), "bf16", weights=False).teachers(
        ("clip", peft)
    )
    assert [(job.trial.lr, job.trial.augment, job.start is not None) for job in jobs] == expected


def test_a_diverged_student_gives_way_to_its_head(class_folders, tiny_dino, tmp_path):
    run = sweep(class_folders, tmp_path, shots=2, backbones=tiny_dino, students={"lr": 1e38}, **TINY)
    assert run.outcome.final.winner is not run.outcome.final.trials[0]
    assert run.results["accuracy"]["v-pet"] > 90 and "head only" in (tmp_path / "report.html").read_text()


@pytest.fixture(scope="module")
def projections(tmp_path_factory):
    """Two random backbones of one patch, whose features keep most of a digit's pixels."""
    shape = {"patch_size": 16, "embed_dim": 64, "depth": 1}
    folders = (tmp_path_factory.mktemp("projection") for _ in range(2))
    return [write_backbone(folder, "vit_small_patch16_224", i, **shape) for i, folder in enumerate(folders)]


def test_the_default_student_beats_its_teacher_on_digits(tmp_path, projections):
    accuracy = sweep("digits", tmp_path, shots=3, backbones=projections, **TINY).results["accuracy"]
    assert accuracy["v-pet"] > accuracy["labeled-only"] + 5


@pytest.mark.parametrize("family", ["dinov3", "resnet"])
def test_instant_takes_new_labels_without_a_pass_through_the_backbone(other, tmp_path, monkeypatch, family):
    photos = tmp_path / "photos"
    write_classes(photos / "labeled", count=2)
    write_classes(photos / "unlabeled", count=30, seed=1)
    write_classes(photos / "test", count=10, seed=2)
    options = {"preset": "instant", "backbones": other(family), "image_size": 32, "precision": "fp32"}
    first = sweep(photos, tmp_path / "first", **options)
    assert first.results["accuracy"]["v-pet"] > 80
    found = vpet_fast.load(first.folder).predict(first.outcome.builder.data.test.names)
    assert [p.label for p in found] == [("ant", "bee", "cat")[i] for i in first.logits("test").argmax(1)]

    (photos / "unlabeled/ant/7.png").rename(photos / "labeled/ant/new.png")
    monkeypatch.setattr("vpet_fast.jobs.Features.run", None)
    second = sweep(photos, tmp_path / "second", **options).results
    assert second["dataset"]["images"]["labeled"] == 7 and second["accuracy"]["v-pet"] > 80


def test_class_shares_reach_the_model(class_folders, tiny_dino, tmp_path):
    options = ["--dataset", class_folders, "--shots", 2, "--preset", "instant", "--backbones", tiny_dino]
    counts = []
    for name, shares in (("free", []), ("told", ["--class-shares", "bee=0.7"])):
        assert (
            command("sweep", *options, "--image-size", 16, "--out", tmp_path / name, *shares).exit_code == 0
        )
        counts.append([p.label for p in vpet_fast.load(tmp_path / name).predict(class_folders)].count("bee"))
    assert counts[0] < 25 < counts[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"class_shares": "bea=0.5"}, "did you mean 'bee'"),
        ({"class_shares": "bee=70"}, "under 1"),
        ({"class_shares": "bee"}, "NAME=0.7"),
        ({"class_shares": "bee=.5,bee=.2"}, "only one share"),
        ({"class_shares": {"ant": 0.6, "bee": 0.6}}, "add up to 1.2"),
        ({"class_shares": {"ant": 0.2, "bee": 0.2, "cat": 0.2}}, "must add up to 1"),
        ({"class_shares": "bee=0.5", "preset": "paper"}, "need the preset"),
    ],
)
def test_class_shares_that_cannot_hold_are_refused(class_folders, options, cause):
    with pytest.raises(VPetError, match=cause):
        vpet_fast.sweep(class_folders, shots=2, dry_run=True, **options)


@pytest.mark.parametrize("method", ["flexmatch", "softmatch"])
def test_a_short_schedule_does_not_keep_every_pseudo_label(tmp_path, projections, monkeypatch, method):
    objective, weights = vpet_fast.objectives.OBJECTIVES[method], []
    weight = objective.weight
    monkeypatch.setattr(objective, "weight", lambda *given: weights.append(weight(*given)) or weights[-1])
    sweep("digits", tmp_path, method=method, backbones=projections, ssl={"lr": 3e-2}, **TINY)
    assert 0.05 < torch.cat(weights[len(weights) // 2 :]).float().mean() < 0.95

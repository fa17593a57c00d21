"""Students whose backbone is no teacher's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import vpet_fast
from finished_runs import sweep
from vpet_fast import VPetError, encoders
from vpet_fast.engine.optimizer import schedule
from vpet_fast.jobs import FitHead


@pytest.fixture(scope="module")
def options(tiny_dino, tmp_path_factory):
    short = {"teachers": {"epochs": 6}, "students": {"epochs": 2, "full_epochs": 2}}
    where = {"cache": tmp_path_factory.mktemp("cache"), "backbones": tiny_dino}
    return short | where | {"shots": 3, "image_size": 16, "precision": "fp32"}


@pytest.fixture(scope="module")
def resnet(other, tmp_path_factory):
    """A ConvNet that says it was pretrained at 40 pixels."""
    folder = shutil.copytree(other("resnet").removeprefix("local-dir:"), tmp_path_factory.mktemp("at") / "40")
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_cfg"]["input_size"] = [3, 40, 40]
    (folder / "config.json").write_text(json.dumps(config))
    return f"local-dir:{folder}"


@pytest.fixture(scope="module")
def default(class_folders, options, tmp_path_factory):
    return sweep(class_folders, tmp_path_factory.mktemp("run"), **options | {"students": {}})


def test_students_learn_the_default_runs_targets_at_their_own_size(
    class_folders, options, default, resnet, tiny_clip, tmp_path
):
    stored = set(Path(options["cache"], "entries/pseudo-labels").iterdir())
    for number, (student, size, expected) in enumerate(
        [(f"{resnet}:full", None, 40), (f"{resnet}:linear", 32, 32), (f"{tiny_clip}:lora", 24, 24)]
    ):
        run = sweep(class_folders, tmp_path / str(number), student=student, student_size=size, **options)
        first = run.outcome.final.trials[0]
        assert first.targets.digest == default.outcome.pseudo_labels.digest
        assert isinstance(first, FitHead) == student.endswith("linear")
        assert list(run.outcome.teachers) == list(default.outcome.teachers)
        accuracy, usual = run.results["accuracy"], default.results["accuracy"]
        assert accuracy == usual | {"undistilled": usual["v-pet"], "v-pet": accuracy["v-pet"]}
        assert accuracy["v-pet"] > 70 and f"distilled at {expected} px" in run.results["notes"][-1]

        classifier, test = vpet_fast.load(run.folder), run.outcome.builder.data.test.names
        assert classifier.image_size == expected
        assert classifier.outputs(test)[1].argmax(1).tolist() == run.logits("test").argmax(1).tolist()
    assert set(Path(options["cache"], "entries/pseudo-labels").iterdir()) == stored


def test_a_diverged_student_gives_way_to_the_head_on_its_frozen_backbone(
    class_folders, options, resnet, tmp_path
):
    wild = {"students": {"full_lr": 1e30, "full_epochs": 1}}
    run = sweep(class_folders, tmp_path, student=f"{resnet}:full", **options | wild)
    assert run.outcome.final.winner.trial.peft == "linear" and run.results["accuracy"]["v-pet"] > 70


@pytest.mark.parametrize(("pool", "epochs"), [(900, 6.4), (160_000, 1)])
def test_the_schedule_covers_the_whole_pool(default, resnet, pool, epochs, monkeypatch):
    usual = default.outcome.builder
    settings = vpet_fast.recipes.resolve(backbones=usual.settings.backbones, student=f"{resnet}:full")
    builder = vpet_fast.recipes.create_builder(usual.data, settings, "fp32")
    monkeypatch.setattr(builder, "size", lambda split: pool)
    (job,) = builder.students(builder.student, default.outcome.pseudo_labels)
    assert job.trial.steps * job.trial.batch == epochs * pool and job.trial.anneal


def test_an_annealed_rate_is_pytorchs_cosine():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 45), []
    for _ in range(45):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(schedule(50, 0.1, anneal=True)[5:], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "size"), [("mobilenetv4_conv_small_035", 224), ("test_resnet", 160), ("dinov2-s", 224)]
)
def test_a_backbones_own_size_is_that_of_its_pretraining_unless_that_is_huge(name, size):
    assert encoders.load(name, None, weights=False).arch.image_size == size


def test_a_teachers_backbone_has_no_size_of_its_own(class_folders, options):
    with pytest.raises(VPetError, match="student_size needs"):
        vpet_fast.sweep(class_folders, student_size=32, **options)

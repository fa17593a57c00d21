import errno
import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import softmax

import vpet_fast
from conftest import tinted, write_backbone, write_classes
from vpet_fast import VPetError, recipes
from vpet_fast.cache import Cache
from vpet_fast.data import open_dataset
from vpet_fast.engine import Trainer
from vpet_fast.labeling.ensemble import RULES
from vpet_fast.launch import open_launcher
from vpet_fast.launch.scheduler import Scheduler
from vpet_fast.recipes import create_builder
from vpet_fast.recipes.stages import stages


@pytest.fixture
def sweep(tmp_path, monkeypatch, class_folders, tiny_settings):
    monkeypatch.chdir(tmp_path)
    return partial(
        vpet_fast.sweep, dataset=class_folders, shots=2, cache="cache", progress=False, **tiny_settings
    )


def keys(kind, cache="cache"):
    return {entry.key for entry in Cache(cache).listing() if entry.kind == kind}


def weights(result, cache="cache"):
    return [Cache(cache).read("trained", trial["key"], "param/").arrays for trial in result["trials"]]


def test_a_sweep_reports_selects_and_computes_nothing_twice(sweep):
    first = sweep(out="run", shots=5)
    assert json.loads(Path("run/results.json").read_text()) == first
    assert list(first["accuracy"]) == ["linear-probe", "labeled-only", "v-pet"]
    assert first["accuracy"]["v-pet"] > 90
    assert first["jobs"] == {"computed": len(Cache("cache").listing()), "cached": 0}
    families = {}
    for trial in first["trials"]:
        families.setdefault((trial["role"], trial["backbone"], trial["peft"]), []).append(trial)
    assert sorted(map(len, families.values())) == [1, 1, 2, 2, 2, 2]  # student, probe, four grids
    for trials in families.values():
        ranks = [
            np.mean(
                [1 + sum(other["scores"][v] > value for other in trials) for v, value in t["scores"].items()]
            )
            for t in trials
        ]
        assert [t["mean_rank"] for t in trials] == pytest.approx(ranks)
        assert [t["selected"] for t in trials] == [i == np.argmin(ranks) for i in range(len(trials))]
    # Validation for nine trials, the pool for four winners, the test for two, and the summary of the pool.
    assert len(keys("outputs")) == 9 + 4 + 2 + 1

    again = sweep(out="run", shots=5)
    assert again["jobs"]["computed"] == 0 < again["jobs"]["cached"]
    assert (again["accuracy"], again["trials"]) == (first["accuracy"], first["trials"])
    repeated = vpet_fast.sweep(
        **first["repeat"], **first["settings"], cache="other", out="repeated", progress=False
    )
    assert (repeated["run_id"], repeated["trials"]) == (first["run_id"], first["trials"])


def test_a_file_system_that_refuses_locks(sweep, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    for name in ("flock", "lockf"):
        monkeypatch.setattr(f"fcntl.{name}", refuse)
    result = sweep(method="labeled-only", out="run")
    assert json.loads(Path("run/results.json").read_text()) == result


def test_a_new_student_rule_or_method_trains_no_teacher(sweep, tiny_dino, tiny_clip):
    sweep()
    for change, models in [
        ({"ensemble": "mean-logits"}, 1),
        ({"student": f"{tiny_dino}:lora"}, 1),
        ({"student": f"{tiny_clip}:lora"}, 2),  # and that backbone's probe
        ({"method": "pet"}, 1),
        ({"method": "st"}, 1),
        ({"method": "labeled-only"}, 0),
        ({"method": "softmatch"}, 1),
        ({"method": "softmatch", "warm_start": True}, 1),
        ({"peft": "lora,adaptformer", "student": f"{tiny_dino}:adaptformer"}, 0),
    ]:
        before = keys("trained")
        result = sweep(**change)
        assert len(keys("trained") - before) == models, change
        assert result["method"] in result["accuracy"]


def test_keys_follow_contents_weights_settings_and_seed(sweep, tmp_path, class_folders):
    backbone = write_backbone(tmp_path / "vit", "vit_small_patch16_224")
    data = shutil.copytree(class_folders, tmp_path / "data")
    run = partial(sweep, dataset=data, backbones=backbone, method="labeled-only")

    def trials(**change):
        return {trial["key"] for trial in run(**change)["trials"]}

    base = trials()
    assert trials(dataset=shutil.copytree(data, tmp_path / "moved")) == base
    for change in ({"seed": 1}, {"image_size": 20}, {"normalization": "imagenet"}, {"precision": "bf16"}):
        assert not trials(**change) & base, change
    assert not trials(dataset=write_classes(tmp_path / "repainted", seed=1)) & base
    write_backbone(tmp_path / "vit", "vit_small_patch16_224", seed=1)
    assert not trials() & base


@pytest.mark.parametrize("preset", ["paper", "fast"])
@pytest.mark.parametrize("method", ["v-pet", "flexmatch"])
def test_shuffling_the_hidden_labels_changes_no_selection_and_no_weight(sweep, tmp_path, method, preset):
    """In the authors' archive every image has a label, and a list says which of them may be used."""
    from PIL import Image

    labels, results = np.arange(80) % 4, []
    parts = {"train": range(40), "val": range(40, 60), "test": range(60, 80)}
    for name, given in (
        ("true", labels),
        ("shuffled", np.r_[labels[:8], np.random.default_rng(0).permutation(labels[8:])]),
    ):
        folder = tmp_path / name / "vtab" / "kitti"
        (folder / "images").mkdir(parents=True)
        (folder / "labeled_idx").mkdir()
        for row, pixels in enumerate(tinted(labels)):
            Image.fromarray(pixels.transpose(1, 2, 0)).save(folder / "images" / f"{row}.png")
        for part, rows in parts.items():
            (folder / f"{part}.list").write_text("".join(f"images/{row}.png {given[row]}\n" for row in rows))
        chosen = "".join(f"images/{row}.png {given[row]} {row}\n" for row in range(8))
        (folder / "labeled_idx" / "lb_labels8_1_seed0_train_idx.list").write_text(chosen)
        with pytest.MonkeyPatch.context() as patch:
            kitti = vpet_fast.data.BENCHMARK["kitti"]
            patch.setitem(vpet_fast.data.BENCHMARK, "kitti", replace(kitti, train=40, validation=20, test=20))
            options = {"method": method, "preset": preset, "cache": f"{name}/cache"}
            results.append(sweep(dataset="kitti", data_dir=tmp_path / name, **options))
    true, shuffled = results
    assert true["accuracy"] != shuffled["accuracy"]
    assert true["trials"] == shuffled["trials"]
    for first, second in zip(weights(true, "true/cache"), weights(shuffled, "shuffled/cache"), strict=True):
        assert all(np.array_equal(first[name], second[name]) for name in first)


def test_a_diverged_trial_ranks_last_and_a_diverged_sweep_is_an_error(sweep, tiny_settings):
    teachers = tiny_settings["teachers"]
    result = sweep(method="labeled-only", teachers=teachers | {"lr": [1e38, 1e-2]})
    wild, calm = result["trials"][:2]
    assert (wild["rank"], calm["selected"], set(wild["scores"].values())) == (2, True, {None})
    with pytest.raises(VPetError, match="diverged"):
        sweep(teachers=teachers | {"lr": 1e38})


def test_out_of_memory_halves_the_stack_and_changes_nothing(sweep, monkeypatch, tiny_settings):
    run = partial(
        sweep, method="labeled-only", teachers=tiny_settings["teachers"] | {"lr": [1e-2, 3e-3, 1e-3, 1e-4]}
    )
    plain, depths, step = run(), [], Trainer._step

    def tight(self, *inputs):
        if self.done == 1 and self.trials[0].peft != "linear":
            depths.append(len(self.trials))
            if len(self.trials) > limit:
                raise torch.OutOfMemoryError
        step(self, *inputs)

    monkeypatch.setattr("vpet_fast.jobs.training.stack", Trainer)  # as on a GPU
    monkeypatch.setattr(Trainer, "_step", tight)
    limit = 2
    halved = run(cache="tight")
    assert depths == [4, 2, 2]
    for first, second in zip(weights(plain), weights(halved, "tight"), strict=True):
        np.testing.assert_allclose(first["param/head.weight"], second["param/head.weight"], atol=1e-4)
    limit = 0
    with pytest.raises(VPetError, match="does not fit"):
        run(cache="tighter")


@pytest.mark.parametrize("rule", RULES)
def test_ensemble_rules(rule):
    logits = np.random.default_rng(0).normal(0, 3, (4, 9, 5)).astype(np.float32)
    counts = np.eye(5)[logits.argmax(-1)].sum(0)
    expected = {
        "mean-labels": counts / 4,
        "vote-softmax": softmax(counts, -1),
        "mean-probs": softmax(logits, -1).mean(0),
        "mean-logits": softmax(logits.mean(0), -1),
    }
    np.testing.assert_allclose(RULES[rule](torch.from_numpy(logits)), expected[rule], atol=1e-6)


def test_a_student_learns_the_winners_votes(tmp_path, class_folders, tiny_settings):
    data = open_dataset(class_folders, shots=2, cache_dir=tmp_path)
    scheduler = Scheduler(open_launcher(Cache(tmp_path)), progress=False)
    outcome = scheduler.run(partial(stages, create_builder(data, recipes.resolve(**tiny_settings), "fp32")))
    winners = [search.winner for (_, peft), search in outcome.teachers.items() if peft != "linear"]
    pool = torch.from_numpy(np.stack(list(data.pool.read(16))))
    votes = sum(np.eye(3)[job.model(scheduler.context)(pool)[1].argmax(1).cpu()] for job in winners) / 4
    assert outcome.final.winner.targets is outcome.pseudo_labels and outcome.final.winner.start is None
    np.testing.assert_allclose(
        scheduler.context.read(outcome.pseudo_labels, "targets").arrays["targets"], votes
    )


@pytest.mark.parametrize(
    ("preset", "teacher_steps", "student_steps", "students"),
    [("paper", 50 * 5, 30 * 94, 3), ("released", 50 * 9, 30 * 114, 1)],
)
def test_the_protocols_grids_on_dtd(tmp_path, preset, teacher_steps, student_steps, students):
    data = vpet_fast.data.open_dataset("dtd", download=False, shots=3, cache_dir=tmp_path)
    builder = create_builder(data, recipes.resolve(preset=preset), "bf16", weights=False)
    jobs = {stage.title: stage.jobs for stage in stages(builder, lambda job: None)}
    teachers = [job.trial for job in jobs["Teachers"] if job.trial.peft != "linear"]
    assert len(teachers) == 96 and {trial.steps for trial in teachers} == {teacher_steps}
    assert len({(t.lr, t.rank, t.drop_path, t.augment) for t in teachers}) == 24
    assert [(job.trial.steps, job.trial.rank) for job in jobs["Student"]] == [(student_steps, 16)] * students
    assert jobs["Student"][0].backbone.name == "dinov2"
    full = builder.teachers(("clip", "full"))
    assert len(full) == 12 and {(job.trial.epochs, job.trial.lr) for job in full} == {
        (60, 1e-4),
        (60, 1e-5),
        (60, 1e-6),
    }

"""Interrupted and damaged sweeps, within one process. test_faults.py sends real signals."""

from functools import partial

import numpy as np
import pytest
import torch

import vpet_fast
from fault_drill import contents
from vpet_fast.cache import Cache
from vpet_fast.engine import Trainer
from vpet_fast.errors import VPetError
from vpet_fast.jobs import training


@pytest.fixture
def sweep(class_folders, tiny_settings, tmp_path, monkeypatch):
    monkeypatch.setenv("VPET_CHECKPOINT_SECONDS", "0")
    grid = {
        "epochs": 2,
        "batch": 7,
        "lr": [1e-2, 1e-3],
        "probe_lr": 1e-2,
        "augment": "strong",
        "drop_path": 0.1,
    }
    settings = tiny_settings | {"method": "labeled-only", "peft": "lora", "teachers": grid | {"rank": 4}}

    def run(name, **changes):
        cache, out = tmp_path / name, tmp_path / f"{name}-run"
        arguments = settings | {"shots": 3, "devices": "cpu", "progress": False} | changes
        return vpet_fast.sweep(class_folders, cache=cache, out=out, **arguments), Cache(cache)

    return run


class Steps:
    """Counts the steps of all trials that `counted` accepts, and presses Ctrl-C before one of them."""

    def __init__(self, monkeypatch, counted=lambda trial: trial.peft == "lora"):
        self.count, self.stop, step = 0, None, Trainer._step

        def counting(trainer, *inputs):
            if counted(trainer.trials[0]):
                if self.count == self.stop:
                    raise KeyboardInterrupt
                self.count += len(trainer.trials)
            step(trainer, *inputs)

        monkeypatch.setattr(Trainer, "_step", counting)

    def interrupt(self, stop, run):
        self.count, self.stop = 0, stop
        with pytest.raises(KeyboardInterrupt):
            run()
        self.stop = None


def checkpoints(root):
    return sorted(root.glob("entries/checkpoint/*.h5"))


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "st"},
        {"method": "softmatch", "precision": "bf16"},
        {"method": "finessl", "finessl_heads": 1, "warm_start": True},
        {"method": "finessl", "precision": "fp16"},
    ],
    ids=lambda changes: "-".join(map(str, changes.values())),
)
def test_a_trial_goes_on_from_its_last_step_to_the_same_bits(sweep, monkeypatch, tmp_path, changes):
    steps = Steps(monkeypatch, lambda trial: trial.batch == 16)
    grid = {"epochs": 2, "batch": 16, "lr": 1e-2}
    changes = changes | {"students": grid, "ssl": grid}
    expected, unbroken = sweep("unbroken", **changes)
    total = steps.count
    steps.interrupt(4, lambda: sweep("broken", **changes))
    assert len(checkpoints(tmp_path / "broken")) == 1
    results, cache = sweep("broken", **changes)
    assert steps.count == total
    assert results["trials"] == expected["trials"] and contents(cache) == contents(unbroken)
    assert not checkpoints(cache.root)


@pytest.mark.parametrize("peft", ["lora", "adaptformer"])
def test_a_compiled_grid_stopped_between_two_turns_ends_with_the_same_bits(
    sweep, monkeypatch, compiler, peft
):
    monkeypatch.setattr("vpet_fast.engine.train.WORTH_FUSING", 0)
    steps, run = (
        Steps(monkeypatch, lambda trial: True),
        partial(sweep, peft=peft, precision=compiler.precision),
    )
    _, unbroken = run("unbroken")
    steps.interrupt(3, lambda: run("broken"))
    assert contents(run("broken")[1]) == contents(unbroken)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_damaged_checkpoint_costs_its_trial_alone(sweep, monkeypatch, tmp_path, depth):
    monkeypatch.setattr(training, "stack_depth", lambda *_: depth)
    steps = Steps(monkeypatch)
    _, unbroken = sweep("unbroken")
    total = steps.count
    steps.interrupt(2 * depth, lambda: sweep("broken"))
    saved = checkpoints(tmp_path / "broken")
    assert len(saved) == depth
    moment = Cache(tmp_path / "broken").read("checkpoint", saved[0].stem, "exp_avg/").arrays
    part = max(moment.values(), key=lambda array: (array != 0).sum()).tobytes()
    saved[0].write_bytes(saved[0].read_bytes().replace(part, bytes(len(part))))
    _, cache = sweep("broken")
    assert steps.count == total + 2
    for kind, key, *_ in unbroken.listing():
        if kind == "trained":  # a stack may move the last bits
            for name, expected in unbroken.read(kind, key, "").arrays.items():
                np.testing.assert_allclose(cache.read(kind, key, name).arrays[name], expected, atol=1e-4)


def test_a_stack_too_deep_for_the_device_is_halved(sweep, monkeypatch):
    def limited(jobs, *rest):
        if len(jobs) > fits:
            raise torch.OutOfMemoryError
        return train(jobs, *rest)

    _, unbroken = sweep("unbroken")
    train, fits = training._train_stack, 0
    monkeypatch.setattr(training, "stack_depth", lambda *_: 2)
    monkeypatch.setattr(training, "_train_stack", limited)
    with pytest.raises(VPetError, match="does not fit the device's memory"):
        sweep("small")
    fits = 1
    assert contents(sweep("small")[1]) == contents(unbroken)


def test_only_what_was_pruned_is_computed_again(sweep):
    first, cache = sweep("cache")
    assert first["jobs"] == {"computed": len(cache.listing()), "cached": 0}
    assert sweep("cache")[0]["jobs"]["computed"] == 0
    removed = cache.prune(("scores",))
    again, _ = sweep("cache")
    assert again["jobs"]["computed"] == len(removed) and again["trials"] == first["trials"]


def test_a_different_run_is_not_overwritten(sweep, tmp_path):
    sweep("cache")
    before = {path: path.read_bytes() for path in (tmp_path / "cache-run").rglob("*") if path.is_file()}
    with pytest.raises(VPetError, match="cache-run"):
        sweep("cache", seed=1)
    assert before and all(path.read_bytes() == content for path, content in before.items())

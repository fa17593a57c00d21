"""What trials share: their views, and the forward pass up to the first trainable."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from conftest import DEVICES, write_backbone
from stacks import DATA, PIXELS, network, random_params, stacked, train
from vpet_fast.config import Trial
from vpet_fast.encoders import FusedViT
from vpet_fast.engine import stack, stack_depth
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.tuners import TUNERS, Tuner


class InPlace(Tuner):
    def init(self, backbone, rank, rng):
        return {"shared.shift": torch.zeros(backbone.arch.width)}

    def beside_mlp(self, block, x, normed, out):
        return out.add_(normed).add_(block["shared.shift"][:, None, None])


class FirstNorm(Tuner):
    def init(self, backbone, rank, rng):
        return {"blocks.0.norm1.weight": backbone.state["blocks.0.norm1.weight"]}


class WiderLoRA(type(TUNERS["lora"])):
    def linear(self, block, name, x):
        return super().linear(block, name, x) * (2 if name == "mlp.fc1" else 1)


class LateHooks(Tuner):
    def __init__(self):
        self.beside_attention = lambda block, x, normed, out: out + block["shared.shift"][:, None, None]
        self.linear = lambda block, name, x: block.linear(name, x) / 2

    init = InPlace.init


OWN = {"late-hooks": LateHooks(), "in-place": InPlace(), "first-norm": FirstNorm(), "wider-lora": WiderLoRA()}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for name, tuner in OWN.items():
        monkeypatch.setitem(TUNERS, name, tuner)


def grid(peft, objective="supervised"):
    base = Trial(peft, 1e-3, TUNERS[peft].rank, objective=objective, batch=6, epochs=3)
    changes = {}, {"lr": 3e-3, "drop_path": 0.4}, {"augment": "strong"}, {"seed": 1}
    return [replace(base, **each) for each in changes]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("peft", [*TUNERS, *OWN])
def test_going_on_from_an_opening_is_the_whole_forward_pass(tmp_path, peft, depth, device):
    net = network(write_backbone(tmp_path, "vit_small_patch14_reg4_dinov2", depth=depth), device)
    params = {name: p.to(device) for name, p in stacked(random_params(net, peft)).items()}
    pixels, results = PIXELS[None].to(device), []
    for inputs in (pixels, net.frozen_prefix(pixels, TUNERS[peft], params)):
        features = net.features(inputs, TUNERS[peft], params)
        loss = net.logits(features, TUNERS[peft], params).square().mean()
        results.append([features, *torch.autograd.grad(loss, list(params.values()), materialize_grads=True)])
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp32-int8"])
@pytest.mark.parametrize(
    ("peft", "objective"),
    [(name, "supervised") for name in ("lora", "adaptformer", "bitfit", "in-place")]
    + [("adaptformer", name) for name in OBJECTIVES if name != "supervised"],
)
def test_trials_that_take_turns_have_the_bits_of_lone_ones(tiny_dino, peft, objective, precision):
    net, trials = network(tiny_dino, precision=precision), grid(peft, objective)
    together = stack(net, trials, DATA._replace(unlabeled=None) if objective == "supervised" else DATA)
    assert list(together.run()) == [1, 2, 3]
    for t, each in enumerate(trials):
        np.testing.assert_equal(together.save(t, resumable=True), train(net, [each]).save(0, resumable=True))


def test_a_view_is_opened_once_a_step(tiny_dino, monkeypatch):
    opened, real = [], FusedViT.frozen_prefix
    monkeypatch.setattr(FusedViT, "frozen_prefix", lambda *a: opened.append(real(*a)) or opened[-1])
    list(stack(network(tiny_dino), grid("adaptformer"), DATA).run())
    assert [len(frozen_prefix) for frozen_prefix in opened] == 3 * 3 * [
        3
    ]  # steps, views, and through the first MLP


def test_fewer_trials_take_turns_if_they_are_large_or_slow():
    net = network("in21k-s@random")
    depths = [stack_depth(net, Trial(peft, 1e-3), 24, 47) for peft in ("lora", "full")]
    assert depths == [24, 1] and 1 < stack_depth(net, Trial("lora", 1e-3), 24, 10_000) < 8
    assert 1 < stack_depth(net, Trial("lora", 1e-3, batch=50_000), 24, 47) < 8


def test_no_short_cut_passes_a_layer_that_a_subclass_wraps(tiny_dino):
    net = network(tiny_dino)
    params = stacked(random_params(net, "lora"))
    with torch.no_grad():
        wider = net.features(PIXELS[None], TUNERS["wider-lora"], params)
        doubled = {name: 2 * weight for name, weight in net.backbone.state.items() if "mlp.fc1" in name}
        assert_close(wider, net.replaced(doubled).features(PIXELS[None], TUNERS["lora"], params))


@pytest.mark.parametrize("peft", [name for name, tuner in TUNERS.items() if tuner.kind == "peft"])
def test_a_cpus_compiled_gradients_are_as_close_to_fp32_as_its_eager_ones(tiny_dino, compiler, peft):
    exact, low = network(tiny_dino), network(tiny_dino, precision=compiler.precision)
    params = stacked(random_params(exact, peft))

    def gradient(net):
        logits = net.logits(net.features(PIXELS[None], TUNERS[peft], params), TUNERS[peft], params)
        loss = F.cross_entropy(logits[0], torch.arange(len(PIXELS)) % 3)
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(params.values()))])

    expected = gradient(exact)
    eager = (gradient(low) - expected).norm() / expected.norm()
    with mock.patch("vpet_kernels.cpu.packed.round_eagerly", side_effect=AssertionError):
        fused = (gradient(low.with_compiled_backward()) - expected).norm() / expected.norm()
    assert 0 < fused < min(0.1, 1.2 * eager)


def test_fp32_int8_differs_from_fp32_in_its_gradients_alone(tiny_dino):
    if not (low := network(tiny_dino, precision="fp32-int8")).runtime.rounds:
        pytest.skip("this CPU has no fp32-int8")
    params = stacked(random_params(low, "lora"))
    ours, exact = (net.features(PIXELS[None], TUNERS["lora"], params) for net in (low, network(tiny_dino)))
    rounded, expected = (
        torch.autograd.grad(x[..., 0].sum(), params["blocks.0.lora.b"])[0] for x in (ours, exact)
    )
    assert torch.equal(ours, exact) and 1e-4 < (rounded - expected).norm() / expected.norm() < 0.05

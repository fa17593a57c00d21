"""Backbones beyond the classic ViT, against timm and peft."""

import itertools
from dataclasses import replace

import numpy as np
import peft
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from conftest import DEVICES, OTHERS, tinted
from stacks import LABELS, model, network, normalised, random_params, stacked, train
from vpet_fast import encoders
from vpet_fast.config import Trial
from vpet_fast.engine import InferenceModel, Trainer, TrainingData
from vpet_fast.tuners import TUNERS, Tuner

PIXELS = torch.from_numpy(tinted(range(5), 32, seed=2))
DATA = TrainingData(tinted(LABELS, 32), LABELS, 3, tinted(np.arange(20) % 3, 32, seed=1))
FUSED = ("dinov3", "dinov3-plus", "dinov2-giant")
TOLERANCE = {"atol": 1e-4, "rtol": 1e-3}


def oracle_of(name):
    return timm.create_model(name, pretrained=True, num_classes=0).eval()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", OTHERS)
def test_features_equal_timms(other, family, device):
    net = network(other(family), device, size=32)
    expected = oracle_of(other(family))(normalised(PIXELS, net.arch))
    assert net.arch.fused == (family in FUSED) and expected.std(0).mean() > 0.01
    assert_close(net.features(PIXELS[None].to(device), Tuner(), {})[0].cpu(), expected, **TOLERANCE)
    low = network(other(family), device, "bf16", 32).features(PIXELS[None].to(device), Tuner(), {})[0].cpu()
    assert 0 < (low - expected).norm() < 0.25 * expected.norm()


def test_rotary_positions_follow_the_image_size(other):
    net, pixels = network(other("dinov3"), size=48), torch.from_numpy(tinted([0, 1], 48))
    expected = oracle_of(other("dinov3"))(normalised(pixels, net.arch))
    assert_close(net.features(pixels[None], Tuner(), {})[0], expected, **TOLERANCE)


@pytest.mark.parametrize("method", ["lora", "full", "bitfit"])
@pytest.mark.parametrize("family", OTHERS)
def test_outputs_and_gradients_equal_timms_and_pefts(other, family, method):
    net, tuner = network(other(family), size=32), TUNERS[method]
    if method == "lora" and family in ("convnext", "resnet", "mobilenetv4"):
        assert not tuner.suits(net.arch)
        return
    trials = [random_params(net, method, seed=seed) for seed in range(2)]
    ours = stacked(*trials)
    logits = net.logits(net.features(PIXELS.expand(2, -1, -1, -1, -1), tuner, ours), tuner, ours)
    logits.square().sum().backward()

    theirs, oracle = {name: nn.Parameter(p) for name, p in trials[1].items()}, oracle_of(other(family))
    if method == "lora":
        layers = net.arch.lora_layers
        oracle = peft.inject_adapter_in_model(
            peft.LoraConfig(r=3, lora_alpha=3, target_modules=list(layers.values())), oracle
        )
        for prefix, name in layers.items():
            oracle.get_submodule(name).lora_A["default"].weight = theirs[f"{prefix}.lora.a"]
            oracle.get_submodule(name).lora_B["default"].weight = theirs[f"{prefix}.lora.b"]
            oracle.get_submodule(name.rpartition(".")[0]).qkv_bias_separate = True
    own = {name: p for name, p in theirs.items() if name in net.backbone.state}
    features = torch.func.functional_call(oracle, own, normalised(PIXELS, net.arch))
    expected = F.linear(features, theirs["head.weight"], theirs["head.bias"])
    expected.square().sum().backward()
    scale = expected.abs().max().item()
    assert_close(logits[1], expected, atol=1e-4 * scale, rtol=1e-3)
    for name, p in theirs.items():
        assert (ours[name].grad[1] - p.grad).norm() <= 1e-2 * p.grad.norm() + 1e-4 * scale**2, name
    assert_close(InferenceModel(net, tuner, trials[1])(PIXELS)[1], expected, atol=1e-3 * scale, rtol=1e-3)


@pytest.mark.parametrize("method", ["adaptformer", "convpass", "vpt-deep", "fact-tt"])
def test_block_hooks_train_on_dinov3_and_do_not_suit_a_wrapped_model(other, method):
    trial = Trial(method, 3e-3, batch=6, epochs=25, drop_path=0.1)
    trainer = train(network(other("dinov3-plus"), size=32), [trial], DATA)
    assert (model(trainer)(torch.from_numpy(DATA.labeled))[1].argmax(1).numpy() == LABELS).mean() > 0.9
    assert not TUNERS[method].suits(network(other("siglip2"), size=32).arch)


def test_attention_made_of_convolutions_takes_lora():
    backbone = encoders.load("mobilenetv4_hybrid_medium_075@random", 32)
    net = encoders.create_encoder(backbone, network("in21k-s@random").runtime)
    params = random_params(net, "lora")
    params |= {name: p / 30 for name, p in params.items() if name.endswith(".b")}
    adapted = net.features(PIXELS[None], TUNERS["lora"], stacked(params))[0]
    assert (adapted - net.features(PIXELS[None], Tuner(), {})[0]).norm() > 3e-3 * adapted.norm()
    assert (InferenceModel(net, TUNERS["lora"], params)(PIXELS)[0] - adapted).norm() < 1e-4 * adapted.norm()


@pytest.mark.parametrize(("family", "method"), [("resnet", "full"), ("eva02", "lora")])
def test_a_wrapped_model_resumes_exactly_stacks_and_ignores_its_batch(other, family, method):
    """BatchNorm keeps its pretrained statistics, and dropout follows the seed and the step."""
    net = network(other(family), size=32)
    trial = Trial(method, 1e-3, objective="fixmatch", batch=6, epochs=6)
    before = {name: weight.clone() for name, weight in net.backbone.state.items()}
    broken, resumed, whole = (
        Trainer(net, [trial], DATA),
        Trainer(net, [trial], DATA),
        train(net, [trial], DATA),
    )
    resumed.done = list(itertools.islice(broken.run(), 3))[-1]
    resumed.load(0, broken.save(0, resumable=True))
    torch.manual_seed(1)
    list(resumed.run())
    np.testing.assert_equal(resumed.save(0, resumable=True), whole.save(0, resumable=True))
    assert_close(train(net, [replace(trial, seed=1), trial], DATA).losses[1], whole.losses[0], **TOLERANCE)

    trained = model(whole)
    assert_close(trained(PIXELS[:1])[1], trained(PIXELS)[1][:1], **TOLERANCE)
    assert_close(net.model.state_dict(), before, rtol=0, atol=0)
    assert not any("running" in name for name in whole.params)

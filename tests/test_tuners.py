"""Each PEFT method against peft, or against plain modules hooked into timm."""

import peft
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from conftest import DEVICES
from stacks import PIXELS, network, normalised, random_params, stacked
from vpet_fast.engine import InferenceModel
from vpet_fast.tuners import TUNERS, Block

TOLERANCE = {"atol": 5e-5, "rtol": 1e-3}


def part(params, prefix):
    return {name.removeprefix(prefix): p for name, p in params.items() if name.startswith(prefix)}


def with_lora(model, params):
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=3, target_modules=["qkv"]))
    for i, block in enumerate(model.blocks):
        block.attn.qkv.lora_A["default"].weight = params[f"blocks.{i}.lora.a"]
        block.attn.qkv.lora_B["default"].weight = params[f"blocks.{i}.lora.b"]
    return model


def each_block(forward):
    def attach(model, params):
        for i, block in enumerate(model.blocks):
            own = part(params, f"blocks.{i}.") | part(params, "shared.")
            block.forward = lambda x, b=block, p=own: forward(x, b, p, model.num_prefix_tokens)
        return model

    return attach


def dense(x, p, name):
    return F.linear(x, p[f"{name}.weight"], p[f"{name}.bias"])


@each_block
def with_adaptformer(x, b, p, prefix):
    x = x + b.ls1(b.attn(b.norm1(x)))
    return x + b.ls2(b.mlp(b.norm2(x))) + b.ls2(0.1 * dense(dense(x, p, "down").relu(), p, "up"))


@each_block
def with_convpass(x, b, p, prefix):
    def bypass(x, q):
        def conv(image):
            return F.conv2d(image, q["conv.weight"], q["conv.bias"], padding=1)

        low = dense(x, q, "down")
        low = low * torch.sigmoid(1.702 * low)
        singles = conv(low[:, :prefix].reshape(-1, 8, 1, 1)).view(len(x), prefix, 8)
        low = torch.cat([singles, conv(low[:, prefix:].mT.unflatten(2, (4, 4))).flatten(2).mT], 1)
        return 10 * dense(low * torch.sigmoid(1.702 * low), q, "up")

    x = x + b.ls1(b.attn(b.norm1(x)) + bypass(b.norm1(x), part(p, "pass1.")))
    return x + b.ls2(b.mlp(b.norm2(x)) + bypass(b.norm2(x), part(p, "pass2.")))


@each_block
def with_prompts(x, b, p, prefix):
    return type(b).forward(b, torch.cat([p["prompts"].expand(len(x), -1, -1), x], 1))[:, 10:]


def with_fact(model, params):
    u, v = params["shared.u"], params["shared.v"]
    for name, layer in model.named_modules():
        if (cores := params.get(f"{name}.core")) is not None:
            change = torch.cat([torch.cat([v @ c @ u for c in row.split(8, 1)], 1) for row in cores.split(8)])
            layer.register_forward_hook(lambda _, x, y, change=change: y + x[0] @ change.T)
    return model


def with_own_weights(model, params):
    own = {name: p for name, p in params.items() if not name.startswith("head.")}
    return lambda x: torch.func.functional_call(model, own, x)


ORACLES = {
    "lora": with_lora,
    "adaptformer": with_adaptformer,
    "convpass": with_convpass,
    "vpt-deep": with_prompts,
    "fact-tt": with_fact,
    "bitfit": with_own_weights,
    "full": with_own_weights,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("backbone", ["tiny_dino", "tiny_clip"])
@pytest.mark.parametrize("name", ORACLES)
def test_outputs_and_gradients_equal_the_oracle(request, name, backbone, depth, device):
    backbone = request.getfixturevalue(backbone)
    net, tuner = network(backbone, device), TUNERS[name]
    trials = [random_params(net, name, seed=seed) for seed in range(depth)]
    ours = stacked(*trials)
    on_device = {key: p.to(device) for key, p in ours.items()}
    features = net.features(PIXELS.expand(depth, -1, -1, -1, -1).to(device), tuner, on_device)
    logits = net.logits(features, tuner, on_device).cpu()
    logits.square().sum().backward()

    theirs = {key: nn.Parameter(p) for key, p in trials[-1].items()}
    oracle = ORACLES[name](timm.create_model(backbone, pretrained=True, num_classes=0).eval(), theirs)
    expected = dense(oracle(normalised(PIXELS, net.arch)), theirs, "head")
    expected.square().sum().backward()
    assert_close(logits[-1], expected, **TOLERANCE)
    for key, p in theirs.items():
        assert_close(
            ours[key].grad[-1], p.grad, atol=1e-4 * (1 + p.grad.abs().max().item()), rtol=1e-3, msg=key
        )
    assert_close(
        InferenceModel(net, tuner, trials[-1])(PIXELS)[1].cpu(), expected, **TOLERANCE
    )  # merged, if it can be


def test_bitfit_trains_every_bias_and_full_every_weight(tiny_dino):
    net, names = (
        network(tiny_dino),
        dict(timm.create_model(tiny_dino, num_classes=0).named_parameters()).keys(),
    )
    assert TUNERS["full"].init(net.backbone, 0, None).keys() == names
    assert TUNERS["bitfit"].init(net.backbone, 0, None).keys() == {name for name in names if "bias" in name}


def test_mlp_probe(tiny_dino):
    net = network(tiny_dino)
    params, features = random_params(net, "mlp-96"), torch.randn(5, 32)
    assert params["head.hidden.weight"].shape == (96, 32)
    expected = dense(F.gelu(dense(features, params, "head.hidden")), params, "head")
    assert_close(InferenceModel(net, TUNERS["mlp-96"], params)(features)[1], expected)


def test_dropout_and_drop_path_have_their_rates_and_keep_the_mean(tiny_dino):
    block = Block(network(tiny_dino).arch, {}, {}, torch.tensor([1, 2]), torch.tensor([0.0, 0.2]))
    first, second = (block.dropout(torch.ones(2, 50, 20, 200)) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert first.mean() == pytest.approx(1, abs=0.003)
    for a, b in (
        (first, second),
        (first[0], first[1]),
        (first[..., 1:], first[..., :-1]),
        (first[:, 1:], first[:, :-1]),
    ):
        assert ((a == 0) & (b == 0)).float().mean() == pytest.approx(0.01, abs=0.0015)  # independent
    alive = block.survival(20_000)
    assert (alive[0] == 1).all()
    assert (alive[1] == 0).float().mean() == pytest.approx(0.2, abs=0.01)
    assert alive[1].mean() == pytest.approx(1, abs=0.015)

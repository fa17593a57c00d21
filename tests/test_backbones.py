import importlib.util
import json

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from conftest import DEVICES, TINY, randomise, tinted, write_backbone
from stacks import PIXELS, network, normalised
from vpet_fast import VPetError, encoders
from vpet_fast.tuners import Tuner

FAMILIES = [
    *((encoders.ALIASES[name], {}) for name in ("clip", "dinov2", "openclip", "in21k")),
    ("vit_small_patch14_dinov2", {}),
    ("deit3_small_patch16_224", {}),
    ("vit_small_patch16_224", {"qkv_bias": False, "act_layer": "gelu_tanh", "mlp_ratio": 2.5}),
    ("vit_small_patch16_224", {"reg_tokens": 2}),
]
needs_open_clip = pytest.mark.skipif(not importlib.util.find_spec("open_clip"), reason="needs open_clip")


def features(net, pixels=PIXELS):
    return net.features(pixels[None].to(net.runtime.device), Tuner(), {})[0].cpu()


def timm_twin(name, net, **options):
    model = timm.create_model(encoders.ALIASES.get(name, name), num_classes=0, **options).eval()
    model.load_state_dict(net.backbone.state)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("architecture", "changes"), FAMILIES)
def test_forward_equals_timm(tmp_path, architecture, changes, device):
    name = write_backbone(tmp_path, architecture, **changes)
    net = network(name, device)
    oracle = timm.create_model(name, pretrained=True, num_classes=0).eval()
    assert_close(features(net), oracle(normalised(PIXELS, net.arch)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["dinov2-s", "in21k-s"])
def test_full_sized_forward_equals_timm(name):
    net, pixels = network(f"{name}@random", size=112), torch.from_numpy(tinted([0], 112))
    expected = timm_twin(name, net, img_size=112)(normalised(pixels, net.arch))
    assert_close(features(net, pixels), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_is_as_close_as_timms_bf16(tiny_dino, device):
    net = network(tiny_dino, device, "bf16")
    oracle, x = timm_twin(tiny_dino, net), normalised(PIXELS, net.arch)
    exact = oracle(x)
    theirs = oracle.bfloat16()(x.bfloat16()).float()
    assert (features(net) - exact).norm() < 1.3 * (theirs - exact).norm()


def test_another_image_size_resamples_positions_as_timm_does(tiny_dino):
    net, pixels = network(tiny_dino, size=25), torch.from_numpy(tinted([0, 1], 24))
    assert net.arch.image_size == 24  # whole patches
    oracle = timm.create_model(tiny_dino, pretrained=True, num_classes=0, img_size=24).eval()
    assert_close(features(net, pixels), oracle(normalised(pixels, net.arch)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", encoders.ALIASES)
def test_every_named_backbone_is_accepted_without_a_download(name):
    arch = encoders.load(name, weights=False).arch
    assert arch.activation == ("quick_gelu" if name.startswith("clip") else "gelu")
    assert arch.tokens == (261 if "dinov2" in name else 257 if name == "clip-l" else 197)
    assert arch.mean == tuple(timm.get_pretrained_cfg(encoders.ALIASES[name]).mean)


@pytest.mark.parametrize(
    "name",
    ["vit_base_patch16_clip_224.openai", pytest.param("open_clip:ViT-B-16.openai", marks=needs_open_clip)],
)
def test_openai_weights_always_get_their_activation(name):
    assert encoders.load(name, weights=False).arch.activation == "quick_gelu"


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("origin", ["file", "hub"])
def test_forward_equals_open_clip(tmp_path, monkeypatch, quick, origin):
    open_clip = pytest.importorskip("open_clip")
    config = {
        "embed_dim": 8,
        "quick_gelu": quick,
        "vision_cfg": {"image_size": 16, "patch_size": 4, "layers": 2, "width": 32, "head_width": 16},
        "text_cfg": {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1},
    }
    (tmp_path / f"Tiny-{quick}.json").write_text(json.dumps(config))
    open_clip.add_model_config(tmp_path / f"Tiny-{quick}.json")
    clip = open_clip.create_model(f"Tiny-{quick}").eval()
    randomise(clip.visual).proj = None
    state = clip.state_dict() | {"visual.proj": torch.zeros(32, 8)}
    save_file(state, tmp_path / "open_clip_model.safetensors")
    name = f"open_clip:Tiny-{quick}@{tmp_path / 'open_clip_model.safetensors'}"
    if origin == "hub":
        stored = {"model_cfg": config, "preprocess_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}}
        (tmp_path / "open_clip_config.json").write_text(json.dumps(stored))
        for module in ("huggingface_hub", "open_clip.pretrained"):
            monkeypatch.setattr(
                f"{module}.hf_hub_download", lambda repo_id, filename, **_: str(tmp_path / filename)
            )
        name = f"open_clip:hf-hub:someone/tiny-{quick}"
    net = network(name)
    assert net.arch.mean == ((0.1, 0.2, 0.3) if origin == "hub" else open_clip.OPENAI_DATASET_MEAN)
    assert_close(features(net), clip.visual(normalised(PIXELS, net.arch)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("resnet18", "it is a ResNet"),
        ("eva02_tiny_patch14_224", "it is a Eva"),
        ("deit_tiny_distilled_patch16_224", "VisionTransformerDistilled"),
        ("vit_base_patch16_siglip_224", "pools by 'map'"),
        ("vit_giant_patch14_dinov2", "GluMlp"),
        ("vit_small_patch16_18x2_224", "ParallelThingsBlock"),
        ("vit_tiny_r_s16_p8_224", "HybridEmbed"),
        pytest.param("open_clip:RN50.openai", "not a plain ViT", marks=needs_open_clip),
        pytest.param("open_clip:ViT-L-14-CLIPA.datacomp1b", "pool_type", marks=needs_open_clip),
        ("dinov3", "did you mean 'dinov2'"),
        ("vit_base_patch16_224.augreg_in21", "did you mean"),
        ("in21k-s@missing.safetensors", "missing.safetensors: no such weights file"),
    ],
)
def test_refusals(name, cause):
    with pytest.raises(VPetError, match=cause):
        encoders.load(name)


def test_normed_queries_are_refused(tmp_path):
    with pytest.raises(VPetError, match="q_norm"):
        encoders.load(write_backbone(tmp_path, "vit_small_patch16_224", qk_norm=True))


def test_a_weights_file_must_be_whole_and_no_pickle(tmp_path, tiny_dino):
    state = timm.create_model(tiny_dino, pretrained=True, num_classes=0).state_dict()
    torch.save(state, tmp_path / "pickled.pth")
    with pytest.raises(VPetError, match=r"pickled\.pth: not a safetensors file"):
        encoders.load(f"{tiny_dino}@{tmp_path / 'pickled.pth'}", 16)
    del state["reg_token"]
    save_file(state, tmp_path / "partial.safetensors")
    with pytest.raises(VPetError, match=r"partial\.safetensors: .*reg_token"):
        encoders.load(f"{tiny_dino}@{tmp_path / 'partial.safetensors'}", 16)


def test_the_digest_follows_the_weights_not_their_name(tmp_path):
    def digest(folder, seed):
        name = write_backbone(tmp_path / folder, "vit_small_patch16_224", seed)
        return encoders.refer(name, TINY["img_size"], "backbone").digest

    assert digest("a", 0) == digest("me@b", 0) != digest("a", 1)

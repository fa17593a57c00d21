import importlib.util
import json
import shutil
from unittest import mock

import pytest
import timm
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import save_file
from torch.testing import assert_close

from conftest import DEVICES, TINY, randomise, tinted, write_backbone
from stacks import PIXELS, network, normalised
from vpet_fast import VPetError, encoders
from vpet_fast.encoders import sources
from vpet_fast.tuners import Tuner

FAMILIES = [
    *((encoders.ALIASES[name], {}) for name in ("clip", "dinov2", "openclip", "in21k")),
    ("vit_small_patch14_dinov2", {}),
    ("deit3_small_patch16_224", {}),
    ("vit_small_patch16_224", {"qkv_bias": False, "act_layer": "gelu_tanh", "mlp_ratio": 2.5}),
    ("vit_small_patch16_224", {"reg_tokens": 2}),
]
needs_open_clip = pytest.mark.skipif(not importlib.util.find_spec("open_clip"), reason="needs open_clip")


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    """Takes the hub offline, and gives the folder of a repository's files in an empty cache of the hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", mock.Mock(side_effect=OSError("offline")))

    def snapshot(repository):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text("a" * 40)
        (folder := root / "snapshots" / ("a" * 40)).mkdir(parents=True)
        return folder

    return snapshot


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


@pytest.mark.parametrize("name", sorted(encoders.ALIASES.keys() - {"siglip2-l"}))
def test_every_named_backbone_is_accepted_without_a_download(name):
    arch = encoders.load(name, weights=False).arch
    assert arch.fused == ("siglip" not in name) and arch.image_size == 224
    assert not arch.fused or arch.activation == ("quick_gelu" if name.startswith("clip") else "gelu")
    assert not getattr(arch, "mean_pooled", None)
    assert arch.mean == tuple(timm.get_pretrained_cfg(encoders.ALIASES[name]).mean)


@needs_open_clip
def test_every_timm_weight_that_open_clip_runs_with_quick_gelu_gets_it():
    import open_clip

    configs = [open_clip.get_pretrained_cfg(*pair) for pair in open_clip.list_pretrained()]
    quick = {config["hf_hub"].rstrip("/") for config in configs if config.get("quick_gelu")}
    plain = {config["hf_hub"].rstrip("/") for config in configs} - quick
    found = [sources.find(name) for name in timm.list_models("vit_*clip*", pretrained=True)]
    activations = {source.repository: source.arguments.get("act_layer") for source in found}
    assert [activations[name] for name in quick & activations.keys()].count("quick_gelu") >= 13
    assert {activations[name] for name in quick & activations.keys()} == {"quick_gelu"}
    assert {activations[name] for name in plain & activations.keys()} == {None}


@pytest.mark.parametrize(
    "name",
    [
        "vit_base_patch32_clip_224.metaclip_400m",
        "hf-hub:timm/vit_base_patch32_clip_224.openai",
        "openai/clip-vit-base-patch32",
        pytest.param("open_clip:ViT-B-16.openai", marks=needs_open_clip),
    ],
)
def test_quick_gelu_weights_get_their_activation_under_any_name(name, downloads):
    config = {"architecture": "vit_base_patch32_clip_224", "pretrained_cfg": {}}
    (downloads("timm/vit_base_patch32_clip_224.openai") / "config.json").write_text(json.dumps(config))
    assert encoders.load(name, weights=False).arch.activation == "quick_gelu"


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("origin", ["file", "hub"])
def test_forward_equals_open_clip(tmp_path, downloads, quick, origin):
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
        folder = downloads(f"someone/tiny-{quick}")
        (folder / "open_clip_config.json").write_text(json.dumps(stored))
        shutil.copy(tmp_path / "open_clip_model.safetensors", folder)
        name = "open_clip:hf-hub:" * quick + f"someone/tiny-{quick}"
    net = network(name)
    assert net.arch.mean == ((0.1, 0.2, 0.3) if origin == "hub" else open_clip.OPENAI_DATASET_MEAN)
    assert_close(features(net), clip.visual(normalised(PIXELS, net.arch)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("vit_small_patch16_18x2_224", "names no weights"),
        ("resnet81", "did you mean 'resnet18'"),
        pytest.param("open_clip:RN50.openai", "not a plain ViT", marks=needs_open_clip),
        pytest.param("open_clip:ViT-L-14-CLIPA.datacomp1b", "pool_type", marks=needs_open_clip),
        ("dinov4", "did you mean 'dinov"),
        ("vit_base_patch16_224.augreg_in21", "did you mean"),
        ("in21k-s@missing.safetensors", "missing.safetensors: no such weights file"),
    ],
)
def test_refusals(name, cause):
    with pytest.raises(VPetError, match=cause):
        encoders.load(name)


@pytest.mark.parametrize(
    "changes", [{"qk_norm": True}, {"global_pool": "avg"}, {"class_token": False, "global_pool": "max"}]
)
def test_a_vit_with_a_part_that_the_fused_one_lacks_runs_through_timm(tmp_path, changes):
    net = network(name := write_backbone(tmp_path, "vit_small_patch16_224", **changes))
    oracle = timm.create_model(name, pretrained=True, num_classes=0).eval()
    assert not net.arch.fused
    assert_close(features(net), oracle(normalised(PIXELS, net.arch)), atol=2e-5, rtol=1e-4)


def test_a_transformers_checkpoint_is_its_twin_or_names_it(downloads):
    assert sources.find("facebook/dinov2-small").repository == "timm/vit_small_patch14_dinov2.lvd142m"
    config = {"model_type": "dinov2", "hidden_size": 384, "patch_size": 14}
    (downloads("someone/tuned") / "config.json").write_text(json.dumps(config))
    with pytest.raises(
        VPetError, match=r"checkpoint of transformers.*twin.* vit_small_patch14_dinov2\.lvd142m"
    ):
        encoders.load("hf-hub:someone/tuned")


def test_timms_own_weights_load_from_disk_and_are_offered_when_another_fails(downloads):
    state = timm.create_model("test_resnet").state_dict()
    save_file(state, downloads("timm/test_resnet.r160_in1k") / "model.safetensors")
    (downloads("timm/vit_small_patch16_224.augreg_in21k") / "model.safetensors").touch()
    (downloads("timm/resnet18.a1_in1k") / "config.json").touch()
    assert encoders.load("test_resnet.r160_in1k").state["conv1.0.weight"].equal(state["conv1.0.weight"])
    with pytest.raises(VPetError, match=r"on disk: in21k-s, test_resnet\.r160_in1k$"):
        encoders.load("dinov2-s")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (GatedRepoError("401", response=mock.Mock(headers={})), "is gated.*hf auth login"),
        (mock.Mock(size=10**18), r"needs 1\.00EB more in .* free"),
    ],
)
def test_a_download_that_cannot_start_says_why(monkeypatch, answer, message):
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", mock.Mock(side_effect=[answer]))
    with pytest.raises(VPetError, match=message):
        encoders.load("dinov3-s")


def test_a_config_cannot_make_timm_load_a_pickle(tmp_path, tiny_dino, monkeypatch):
    folder = shutil.copytree(tiny_dino.removeprefix("local-dir:"), tmp_path / "backbone")
    torch.save({}, tmp_path / "weights.pth")
    config = json.loads((folder / "config.json").read_text())
    config["model_args"] |= {"checkpoint_path": str(tmp_path / "weights.pth"), "pretrained": True}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was opened"))
    assert encoders.load(f"local-dir:{folder}", 16).state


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

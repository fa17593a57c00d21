"""The forward pass in integers, against the one in floats."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import vpet_fast
from conftest import tinted
from finished_runs import sweep
from vpet_fast import encoders
from vpet_fast.devices import Runtime, threads
from vpet_fast.encoders import FusedViT, IntegerViT, integer
from vpet_fast.engine import InferenceModel
from vpet_fast.tuners import TUNERS
from vpet_kernels import dispatch
from vpet_kernels.cpu import quantized
from vpet_kernels.cpu.packed import Packed

RUNTIME = Runtime.on("cpu")
needs_int8 = pytest.mark.skipif(not RUNTIME.quantizes, reason="needs AVX2")


@pytest.fixture(params=["dino", "clip", "dinov3", "dinov3-plus", "dinov2-giant"])
def backbone(request, other, tiny_dino, tiny_clip):
    return encoders.load(
        {"dino": tiny_dino, "clip": tiny_clip}.get(request.param) or other(request.param), 32
    )


def features(encoder, peft="linear", params=None, int8=False):
    return InferenceModel(encoder, TUNERS[peft], params or {}, int8)(torch.from_numpy(tinted(range(6), 32)))[
        0
    ]


def test_the_rotation_alone_changes_no_feature(backbone, monkeypatch):
    monkeypatch.setattr(IntegerViT, "_quantize", lambda self, name, weight: Packed(weight, False))
    monkeypatch.setattr(IntegerViT, "replaced", lambda self, state: self)
    exact = Runtime.on("cpu", "fp32")
    torch.testing.assert_close(
        features(IntegerViT(backbone, exact, TUNERS["linear"])),
        features(FusedViT(backbone, exact)),
        atol=1e-4,
        rtol=0,
    )
    assert not torch.allclose(integer.rotation(32), torch.eye(32), atol=0.3)


@needs_int8
@pytest.mark.parametrize("peft", ["lora", "bitfit"])
def test_integers_stay_close_to_floats_with_a_merged_tuner(backbone, peft):
    rng = torch.Generator().manual_seed(0)
    params = TUNERS[peft].init(backbone, 4, rng) | TUNERS[peft].init_head(32, 3, rng)
    params = {name: p + 0.3 * torch.randn(p.shape, generator=rng) for name, p in params.items()}
    exact = FusedViT(backbone, Runtime.on("cpu", "fp32"))
    with RUNTIME.active():
        ours, expected = (
            features(FusedViT(backbone, RUNTIME), peft, params, True),
            features(exact, peft, params),
        )
        assert "cpu-int8" in dispatch.used()
    assert (ours - expected).norm() < 0.05 * expected.norm() < (features(exact) - expected).norm()


@needs_int8
@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.sampled_from([16, 40, 384]), st.floats(-6, 6), st.booleans())
def test_a_layer_follows_any_rows_scale(rows, width, power, after_gelu):
    rng = torch.Generator().manual_seed(rows)
    weight, bias = torch.randn(24, width, generator=rng), torch.randn(24, generator=rng)
    x = torch.randn(rows, width, generator=rng) * 10 ** (power * torch.rand(rows, 1, generator=rng))
    x = F.gelu(x) if after_gelu else x
    x[0] = 0
    found = quantized.AnyInput(weight, after_gelu)(x.clone(), bias)
    scale = x.abs().amax(1, keepdim=True).clamp(min=2.6 * after_gelu)
    assert (
        (found - F.linear(x.double(), weight.double(), bias.double())).abs()
        <= 0.04 * width**0.5 * scale + 1e-6
    ).all()


@needs_int8
@pytest.mark.parametrize("activation", [F.gelu, encoders.ACTIVATIONS["quick_gelu"]])
def test_an_mlp_clips_no_row_that_its_first_call_did_not_foresee(activation):
    rng = torch.Generator().manual_seed(0)
    up, down, x = (torch.randn(shape, generator=rng) for shape in ((96, 32), (32, 96), (50, 32)))
    first, second = quantized.StandardInput(up, torch.float32), quantized.AnyInput(down, after_gelu=True)
    first.mlp(x / 4, None, activation, second, None)
    x[::2] /= 4
    found, expected = (
        first.mlp(x, None, activation, second, None),
        activation(x.double() @ up.double().T) @ down.double().T,
    )
    assert ((found - expected).norm(dim=1) < 0.1 * expected.norm(dim=1)).all()


@needs_int8
def test_the_largest_codes_overflow_no_sum():
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 64)
    found = quantized.AnyInput(x.repeat(8, 1))(x.clone(), None)
    torch.testing.assert_close(found, x @ x.repeat(8, 1).T)


@needs_int8
def test_a_standard_input_is_clipped_and_never_wraps_round():
    x = torch.tensor([-1e6, -5, -1, 0, 0.5, 5, 1e6]).repeat(16, 1).T.contiguous()
    found = quantized.StandardInput(torch.eye(16), torch.float32)(x, None)
    torch.testing.assert_close(found, x.clamp(-128 / 30, 127 / 30), atol=0.02, rtol=0)


@needs_int8
def test_only_the_default_recipe_uses_integers_and_its_test_figure_is_of_floats(
    class_folders, tiny_dino, tmp_path
):
    options = {
        "backbones": [tiny_dino],
        "image_size": 16,
        "shots": 2,
        "teachers": {"epochs": 2},
        "preset": "small",
    }
    run = sweep(class_folders, tmp_path / "run", **options)
    final = run.outcome.builder.outputs(run.outcome.final.winner, "test")
    assert "cpu-int8" in run.results["paths"] and "cpu-int8" not in run.context.read(final).meta["paths"]
    for i, change in enumerate([{"precision": "fp32"}, {"engine": "plain"}, {"int8": False}]):
        assert "cpu-int8" not in sweep(class_folders, tmp_path / str(i), **options | change).results["paths"]
    assert not any(vpet_fast.recipes.PRESETS[name].int8 for name in ("paper", "released"))


def test_batches_side_by_side_follow_the_callers_switches_and_leave_its_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)

    def run(item):
        dispatch.used().add(str(item))
        return item, torch.get_num_threads(), dispatch.allows("onednn")

    try:
        with dispatch.without(["onednn"]):
            assert threads.side_by_side(run, range(3)) == [(item, 1, False) for item in range(3)]
            assert dispatch.used() == {"0", "1", "2"} and torch.get_num_threads() == 2
        assert threads.side_by_side(run, [0]) == [(0, 2, True)]
    finally:
        torch.set_num_threads(before)

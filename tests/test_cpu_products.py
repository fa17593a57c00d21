"""The CPU's own ways to multiply and attend, against float64."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from vpet_fast.encoders import ACTIVATIONS
from vpet_kernels.attention import attention, class_attention
from vpet_kernels.cpu.mlp import frozen_mlp
from vpet_kernels.cpu.packed import in_integers, pack
from vpet_kernels.cpu.rounding import round_compiled
from vpet_kernels.linear import Linear

LEVELS = {torch.bfloat16: 127, torch.float32: 63}  # of compiled codes, on each side of zero


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def exact_attention(qkv, heads):
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def with_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, inputs, normal(*out.shape, seed=7).to(out.dtype))]


def row_errors(actual, expected):
    return (actual.double() - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.fixture(scope="module", params=["eager", "compiled"])
def packing(request, rounding):
    if request.param == "eager":
        return lambda weight: pack(weight, rounds=True)
    request.getfixturevalue("compiler")
    return lambda weight: pack(weight).fused


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(1, 70), st.integers(30, 200), st.integers(30, 200))
def test_an_integer_gradient_is_close_in_every_row_whatever_its_size(
    rounding, packing, rows, inputs, outputs
):
    weight = (normal(outputs, inputs) * torch.logspace(-0.5, 0.5, inputs)).to(rounding.dtype)
    grad = (normal(rows, outputs, seed=1) * torch.logspace(-12, 6, rows)[:, None]).to(rounding.dtype)
    assert row_errors(packing(weight).backward(grad), grad.double() @ weight.double()).max() < 0.04


def test_the_largest_codes_and_weights_do_not_saturate(rounding, packing):
    weight = torch.tensor([1, -1], dtype=rounding.dtype).repeat(64, 16)
    grad = weight.T.contiguous()
    assert_close(packing(weight).backward(grad), grad @ weight)


def test_integer_rounding_has_no_bias(rounding, packing):
    weight, grad = torch.eye(64, dtype=rounding.dtype), normal(4000, 64).to(rounding.dtype)
    error = packing(weight).backward(grad).double() - grad
    assert abs(error.mean()) < 2e-4 and abs((error * grad).mean()) < 1e-3


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_zero_gradient_stays_zero_and_a_diverged_one_diverged(rounding, packing, bad):
    grad = normal(3, 40).to(rounding.dtype)
    grad[0], grad[1, 5] = 0, bad
    zero, diverged, sound = packing(normal(40, 24).to(grad.dtype)).backward(grad)
    assert (zero == 0).all() and not diverged.isfinite().any() and sound.isfinite().all()


def test_no_code_wraps_around_whatever_the_largest_value(compiler):
    """Every bf16 input from 0.5 to 4 scales the gradient by another factor, which `largest` must round."""
    inputs = torch.arange(0x3F00, 0x4080, dtype=torch.int16).view(torch.bfloat16)[:, None].repeat(1, 64)
    grad = torch.tensor([1.0, -1.0]).repeat(len(inputs), 32).to(compiler.dtype)
    codes = round_compiled(grad, F.gelu, inputs.to(grad.dtype)).codes
    assert (codes[:, 0::2] >= 2 * LEVELS[grad.dtype]).all() and (codes[:, 1::2] <= 2).all()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_compiled_slope_of_an_activation_is_right_everywhere(compiler, name):
    x = torch.cat([torch.linspace(-8, 8, 1001), torch.tensor([-3e4, -50, 50, 3e4])]).to(compiler.dtype)
    inputs = x[:, None].repeat(1, 2)
    codes, largest, levels = round_compiled(torch.ones_like(inputs), ACTIVATIONS[name], inputs)
    slope = (codes[:, 0].double() - levels - 1) / levels * largest[:, 0]
    [expected] = torch.autograd.grad(ACTIVATIONS[name](x := x.double().requires_grad_()).sum(), x)
    assert_close(slope, expected, atol=0.0013, rtol=2**-8)
    assert slope[-4:-2].abs().max() < 1e-4


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_frozen_mlp_is_close_in_every_row(compiler, name):
    x, activation = normal(1, 3, 21, 48).to(compiler.dtype), ACTIVATIONS[name]
    w1, b1, w2, b2 = (
        (normal(*shape, seed=3) / 5).to(x.dtype) for shape in ([190, 48], [190], [48, 190], [48])
    )
    sizes = torch.logspace(-10, 4, 21)[:, None].to(x.dtype)

    def ours(x):
        return frozen_mlp(x, Linear(w1, b1, pack(w1).fused), activation, Linear(w2, b2, pack(w2).fused))

    def exact(x):
        return activation(x @ w1.double().T + b1) @ w2.double().T + b2

    y, grad = with_gradients(lambda x: ours(x) * sizes, x)
    expected = with_gradients(lambda x: exact(x) * sizes, x.double())
    limit = 0.03 if x.dtype == torch.bfloat16 else 0.04  # for codes of 8 bits, or 7
    assert row_errors(y, expected[0]).max() < 0.01 and row_errors(grad, expected[1]).max() < limit
    assert row_errors(ours(x), exact(x.double())).max() < 0.01  # with no backward pass to come


@pytest.mark.parametrize("shape", [(1, 64), (7, 5), (384, 384), (5000, 1153)])
def test_compiled_rounding_is_within_half_a_step_for_any_shape(compiler, shape):
    codes, largest, levels = round_compiled(x := normal(*shape).to(compiler.dtype))
    assert levels == LEVELS[x.dtype]
    assert (x.double() / largest * levels + levels + 1 - codes).abs().max() <= 127 / 253


@pytest.mark.skipif(not in_integers(torch.float32), reason="this CPU compiles nothing")
def test_without_a_compiler_a_long_run_says_so_once_and_trains(tiny_dino, tmp_path):
    script = f"""
from stacks import network, train
from vpet_fast.engine import train as module
from vpet_fast.config import Trial
module.WORTH_FUSING = 0
for _ in range(2):
    losses = train(network({tiny_dino!r}, precision="auto"), [Trial("lora", 1e-2, epochs=9)]).losses[0]
    assert losses[-1] < losses[0] / 2
"""
    env = os.environ | {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("running uncompiled") == 1 and "Traceback" not in done.stderr


@pytest.mark.parametrize("rows", [5, 300])
def test_an_fp32_gradient_is_exact(rows):
    x, weight, bias = normal(rows, 24), normal(40, 24), normal(40)
    ours = with_gradients(pack(weight.float()), x.float(), bias.float())
    expected = with_gradients(lambda x, bias: F.linear(x, weight, bias), x, bias)
    assert_close(ours, expected, check_dtype=False, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("rows", [5, 300])
def test_an_fp32_mlp_is_exact_at_inference(rows):
    x, w1, b1, w2, b2 = (normal(*shape) / 3 for shape in ([rows, 24], [40, 24], [40], [24, 40], [24]))
    first, second = (Linear(w.float(), b.float(), pack(w.float())) for w, b in ((w1, b1), (w2, b2)))
    expected = F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)
    assert_close(frozen_mlp(x.float(), first, F.gelu, second), expected.float())


@pytest.mark.parametrize("score", [0, 60, 85, 400, -60, -95, -400])
@pytest.mark.parametrize("class_only", [False, True])
def test_attention_is_right_where_exponentials_overflow_or_vanish(score, class_only):
    qkv = normal(2, 7, 3, 3, 16)
    qkv[1, :, 0, 2, 0], qkv[1, :, 1, 2, 0] = 10, 0.4 * score  # adds `score` to one head's scores
    qkv = qkv.flatten(2)
    ours = with_gradients(lambda x: attention(x, 3, class_only), qkv.float())
    expected = with_gradients(lambda x: exact_attention(x, 3)[:, : 1 if class_only else None], qkv)
    assert_close(ours, expected, check_dtype=False, atol=5e-4, rtol=1e-3)
    assert_close(attention(qkv.float(), 3, class_only), expected[0], check_dtype=False, atol=5e-4, rtol=1e-3)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 7), st.integers(1, 5), st.integers(2, 40), st.integers(0, 12), st.booleans())
def test_attention_is_right_however_heads_are_grouped(images, heads, tokens, fit, low):
    qkv = normal(images, tokens, 3 * heads * 64).to(torch.bfloat16 if low else torch.float32)
    with mock.patch("vpet_kernels.cpu.attention.CACHED_SCORES", fit * tokens**2 // torch.get_num_threads()):
        ours = [*with_gradients(lambda x: attention(x, heads, False), qkv), attention(qkv, heads, False)]
    out, grad = with_gradients(lambda x: exact_attention(x, heads), qkv.double())
    for actual, expected in zip(ours, (out, grad, out), strict=True):
        assert row_errors(actual, expected).max() < (0.03 if low else 1e-5)


@pytest.mark.parametrize(("dtype", "score"), [(torch.bfloat16, 0), (torch.float16, 0), (torch.float16, -20)])
def test_16_bit_attention_errs_no_more_than_the_plain_formula(dtype, score):
    qkv = (1.5 * normal(3, 37, 3 * 2 * 64)).to(dtype)
    qkv[..., 0], qkv[..., 128] = 8, score

    def plain(qkv):
        q, k, v = qkv.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return ((q @ k.mT / 8).softmax(-1) @ v).transpose(1, 2).flatten(2)

    results = (with_gradients(f, qkv) for f in (lambda x: attention(x, 2, False), plain))
    for ours, theirs, expected in zip(*results, with_gradients(plain, qkv.double()), strict=True):
        assert row_errors(ours, expected).mean() < 1.25 * row_errors(theirs, expected).mean()


@pytest.mark.parametrize("own_weight", [False, True])
@pytest.mark.parametrize("own_bias", [False, True, None])
def test_class_attention_equals_making_every_key_and_value(own_weight, own_bias):
    x, weight = normal(2, 3, 5, 12), normal(*[2][:own_weight], 36, 12, seed=1) / 3
    biases = [] if own_bias is None else [normal(*[2][:own_bias], 36, seed=2)]

    def whole(x, weight, bias=None):
        qkv = x @ weight.view(-1, 1, 36, 12).mT + (0 if bias is None else bias.view(-1, 1, 1, 36))
        return exact_attention(qkv.flatten(0, 1), 4)[:, :1].unflatten(0, (2, 3))

    ours = with_gradients(lambda x, *layer: class_attention(x, Linear(*layer), 4), x, weight, *biases)
    assert_close(ours, with_gradients(whole, x, weight, *biases))


def test_many_scores_are_made_again_instead_of_kept(monkeypatch):
    qkv, kept = normal(3, 50, 3 * 2 * 4), []
    monkeypatch.setattr("vpet_kernels.cpu.attention.KEPT_SCORES", 3 * 2 * 50**2 - 1)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        attention(qkv.clone().requires_grad_(), 2, False)
    assert sum(kept) <= qkv.numel()
    ours = with_gradients(lambda x: attention(x, 2, False), qkv)
    assert_close(ours, with_gradients(lambda x: exact_attention(x, 2), qkv))

"""Tests of the Triton kernels, which `test_kernels.py` runs on a GPU or else under Triton's interpreter."""

import pytest
import torch

from vpet_kernels import checks, dispatch
from vpet_kernels.checks import SMALL, TRAINING_OPS
from vpet_kernels.noise import Mask
from vpet_kernels.triton import lowrank

DEVICE = torch.device("cpu" if dispatch.INTERPRETED else "cuda")
NATIVE_BF16 = not dispatch.INTERPRETED and torch.cuda.is_bf16_supported(including_emulation=False)
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * NATIVE_BF16  # the interpreter's bf16 is wrong
SHARED = {"weight", "bias", "col_scale"}

training_ops = pytest.mark.parametrize("name", TRAINING_OPS)


def example(name, dtype=torch.float16, **size):
    return checks.example(name, DEVICE, dtype, SMALL._replace(**size))


def run(name, arguments):
    return checks.evaluate(checks.implementations(name)[0], arguments)


def assert_right(name, arguments):
    result = checks.compare(name, arguments)
    assert result.path == "triton" and result.ok, result


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Fresh tensors start as NaN, so that an element which no kernel writes is noticed."""
    torch.use_deterministic_algorithms(dispatch.INTERPRETED)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in checks.OPS for dtype in (DTYPES if name in TRAINING_OPS else DTYPES[:1])],
    ids=str,
)
def test_equals_float64(name, dtype):
    result = checks.check(name, DEVICE, dtype)
    assert result.path == "triton" and result.ok, result


@training_ops
@pytest.mark.parametrize(
    ("trials", "rows", "width", "rank"),
    [
        (3, 1, 1, 1),
        (2, 261, 8, 4),  # two parts to each parameter's gradient
        (2, 33, 131, 17),  # two blocks of columns
        (1, 32, 47, 16),  # LoRA's bias takes the last column of the widened row
        (1, 7, 64, 64),
        (1, 3, 9, 65),  # past MAX_RANK
    ],
)
def test_shapes(name, trials, rows, width, rank):
    assert_right(name, example(name, trials=trials, rows=rows, width=width, rank=rank))


def test_lora_with_many_outputs():
    arguments = example("lora", trials=1, rows=5, width=3)
    for key, repeats in {"weight": (229, 1), "bias": (229,), "b": (1, 229, 1)}.items():
        arguments[key] = arguments[key].repeat(repeats)
    assert_right("lora", arguments)


@training_ops
def test_without_options_or_a_gradient_for_x(name, monkeypatch):
    arguments = example(name)
    arguments |= dict.fromkeys(arguments.keys() & {"bias", "mask", "row_scale", "col_scale"})
    arguments["x"].requires_grad_(False)
    backward, given = lowrank.backward, []
    monkeypatch.setattr(
        lowrank, "backward", lambda *args, **kw: given.append(args[5]) or backward(*args, **kw)
    )
    assert_right(name, arguments)
    assert given == [None]


@training_ops
@pytest.mark.parametrize("layout", ["slice of a buffer", "transposed"])
def test_strided_inputs(name, layout):
    def strided(x):
        if layout == "transposed":
            return x.transpose(0, -1).contiguous().transpose(0, -1)
        return torch.nn.functional.pad(x.flatten(1), (3, 2), value=torch.nan)[:, 3:-2].view(x.shape)

    arguments = example(name, rows=9)
    assert_right(name, arguments | {key: strided(x) for key, x in checks.differentiable(arguments).items()})


@training_ops
def test_a_trial_ignores_its_neighbours(name):
    def middle(x):
        return Mask(x.rows[1:2], x.cols[1:2], x.p) if isinstance(x, Mask) else x[1:2]

    arguments = example(name, trials=3, rows=35)
    alone = run(name, {key: x if key in SHARED else middle(x) for key, x in arguments.items()})
    healthy = run(name, arguments)
    for x in checks.differentiable(arguments).values():
        x.detach()[::2] = torch.nan
    for key, x in run(name, arguments).items():
        assert torch.equal(x[1], healthy[key][1]), key
        if name == "lora" and key in ("output", "d x"):  # the library may order its sums by the stack's depth
            torch.testing.assert_close(x[1:2], alone[key], rtol=2e-3, atol=4e-3)
        else:
            assert torch.equal(x[1:2], alone[key]), key


def test_a_tiny_layer_scale_survives_float16():
    arguments = example("adapter")
    arguments["col_scale"] *= 1e-4
    arguments["up"].detach().mul_(1e-3)
    upstream = torch.full_like(arguments["base"], 2**14)  # as under loss scaling
    ours, reference = checks.implementations("adapter")
    exact = {key: x.double() if torch.is_tensor(x) else x for key, x in arguments.items()}
    expected = checks.evaluate(reference, exact, upstream.double())["d down"]
    found = checks.evaluate(ours, arguments, upstream)["d down"]
    assert (found - expected).norm() < 2e-3 * expected.norm()


def test_a_diverged_adapter_gives_nan():
    arguments = example("adapter", trials=1, rows=3) | {"mask": None}
    arguments["down"].detach().fill_(torch.nan)
    assert run("adapter", arguments)["output"].isnan().all()


@training_ops
def test_operators_are_registered_properly(name):
    *tensors, mask = example(name, rows=3, width=5).values()
    torch.library.opcheck(getattr(torch.ops.vpet, name), (*tensors, *mask))


@training_ops
@pytest.mark.parametrize("needs_dx", [True, False])
def test_compiles_whole(name, needs_dx):
    arguments = example(name, rows=3, width=5)
    arguments["x"].requires_grad_(needs_dx)
    backend = "aot_eager" if dispatch.INTERPRETED else "inductor"
    compiled = torch.compile(checks.implementations(name)[0], fullgraph=True, backend=backend)
    torch.testing.assert_close(checks.evaluate(compiled, arguments), run(name, arguments), rtol=0, atol=0)


if not dispatch.INTERPRETED:

    @training_ops
    def test_replays_in_a_cuda_graph(name):
        op, arguments = checks.implementations(name)[0], example(name)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            upstream = torch.randn_like(run(name, arguments)["output"])
        with torch.cuda.graph(graph, stream=stream):
            replayed = checks.evaluate(op, arguments, upstream)
        arguments["x"].detach().neg_()
        graph.replay()
        torch.testing.assert_close(replayed, checks.evaluate(op, arguments, upstream))

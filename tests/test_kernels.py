import importlib
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vpet_fast.devices import Runtime
from vpet_fast.diagnostics.selftest import tiny_backbone
from vpet_fast.encoders.vit import FusedViT, run_block
from vpet_fast.tuners import TUNERS
from vpet_kernels import checks, dispatch, lora

CPU = torch.device("cpu")
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most that one program may have

needs_triton = pytest.mark.skipif(not dispatch.HAS_TRITON, reason="Triton is not installed")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", checks.TRAINING_OPS)
def test_reference_equals_float64(name, dtype):
    result = checks.check(name, CPU, dtype)
    assert result.path == "reference" and result.ok, result


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.001), (torch.bfloat16, 1.05), (torch.float32, torch.nan)]
)
def test_check_finds_a_wrong_gradient(monkeypatch, dtype, factor):
    def wrong(a, **rest):
        a = a.clone()
        a.register_hook(lambda grad: grad * factor)
        return lora.reference(a=a, **rest)

    monkeypatch.setattr(lora, "lora", wrong)
    result = checks.check("lora", CPU, dtype)
    assert not result.ok and result.tensor == "d a"


@needs_triton
def test_kernels_run():
    """In a process of its own, since Triton settles on its interpreter when it is imported."""
    native = dispatch.use_triton(torch.device("cuda")) and torch.cuda.is_available()
    cases = Path(__file__).with_name("kernel_cases.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-n0", cases],
        env=os.environ | {"TRITON_INTERPRET": "0" if native else "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def jitted_functions():
    import triton

    import vpet_kernels.triton as package

    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        yield from (
            x
            for x in vars(importlib.import_module(module.name)).values()
            if isinstance(x, triton.JITFunction)
        )


def compile_and_inspect(capability, names, dtype, size):
    from kernel_compiler import compiling, resources

    examples = {name: checks.example(name, CPU, dtype, size) for name in names}
    with compiling(capability) as kernels:
        for name, arguments in examples.items():
            checks.evaluate(checks.implementations(name)[0], arguments)
    for kernel in kernels:
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name
        assert resources(kernel)["STACK"] <= 8, f"{kernel.name} spills more than two registers"
        assert "tf32" not in kernel.asm["ptx"], kernel.name
        assert "atomic_rmw fadd" not in kernel.asm["ttir"], f"{kernel.name} is not deterministic"
    return kernels


@needs_triton
@pytest.mark.parametrize(("capability", "width", "rank"), [(80, 384, 4), (89, 1024, 64), (90, 768, 16)])
def test_every_kernel_compiles(capability, width, rank):
    size = checks.REALISTIC._replace(trials=1, rows=2 * 197, width=width, rank=rank)
    launched = {kernel.src.fn for kernel in compile_and_inspect(capability, checks.OPS, torch.bfloat16, size)}
    functions = set(jitted_functions())
    called = {f for f in functions for caller in functions - {f} if f.__name__ in caller.fn.__code__.co_names}
    assert launched == functions - called


@needs_triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_dtypes_compile(dtype):
    size = checks.REALISTIC._replace(trials=1, rows=32)
    assert compile_and_inspect(89, checks.TRAINING_OPS, dtype, size)


@needs_triton
def test_inductors_code_for_a_training_block_compiles_for_sm_90(monkeypatch):
    from kernel_inductor import build, recording_backend

    monkeypatch.setattr(dispatch, "INTERPRETED", True)  # so that the block calls our kernels, as on a GPU
    encoder, tuner = FusedViT(tiny_backbone(), Runtime(torch.device("meta"), "bf16")), TUNERS["lora"]
    params = {
        name.removeprefix("blocks.1."): p.expand(2, *p.shape).contiguous().to("meta").requires_grad_()
        for name, p in tuner.init(encoder.backbone, 4, None).items()
        if name.startswith("blocks.1.")
    }
    keys, rates = torch.empty(3, 2, dtype=torch.int64, device="meta"), torch.empty(3, 2, device="meta")
    x = torch.empty(2, 8, 17, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    graphs = []
    compiled = torch.compile(run_block, backend=recording_backend(graphs), fullgraph=True, dynamic=False)
    compiled(x, encoder._block(1, params, keys, rates), tuner).sum().backward()
    for graph, ours in zip(graphs, ("vpet.lora.default", "vpet.lora_backward.default"), strict=True):
        code, kernels = build(*graph)
        assert ours in code and len(kernels) > 3
        assert all(".target sm_90" in kernel.asm["ptx"] and kernel.asm["cubin"] for kernel in kernels)

"""What this machine runs, and whether it runs it right."""

from typing import Any

import torch

from vpet_fast.devices import Runtime, faiss_index
from vpet_fast.devices.versions import versions
from vpet_kernels import checks, dispatch


def diagnose() -> dict[str, Any]:
    names = [f"cuda:{i}" for i in range(torch.cuda.device_count())] or ["cpu"]
    devices = [_examine(Runtime.on(name)) for name in names]
    ok = all(kernel["ok"] for device in devices for kernel in device["kernels"])
    return {"ok": ok, "versions": versions(), "devices": devices}


def _examine(runtime: Runtime) -> dict[str, Any]:
    # Triton's interpreter gets bf16 wrong.
    dtype = torch.float32 if dispatch.INTERPRETED else runtime.dtype
    with runtime.active():
        results = [checks.check(name, runtime.device, dtype) for name in checks.OPS]
    fuses = runtime.rounds and dispatch.HAS_COMPILER
    return {
        "device": str(runtime.device),
        "description": runtime.description,
        "paths": {
            "kernels": "Triton" if dispatch.use_triton(runtime.device) else "PyTorch reference",
            "torch.compile": "on, for jobs long enough to repay it" if runtime.compiled or fuses else "off",
            "CUDA graphs": "on" if runtime.gpu else "off",
            "FAISS k-means": faiss_index.location(runtime.device),
        },
        "kernels": [result._asdict() | {"ok": result.ok} for result in results],
    }

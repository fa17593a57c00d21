"""The self-test's own process, which compares each fast path with plain PyTorch.

`python -m vpet_fast.diagnostics.selftest REQUEST` appends one JSON line for plain PyTorch and then one for
each path. It stops at the first failure, after which the device's state cannot be trusted.
"""

import contextlib
import faulthandler
import json
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from torch import Tensor

from vpet_fast.config import Trial
from vpet_fast.devices import Runtime, faiss_index, memory, neighbours
from vpet_fast.devices.selection import first_line
from vpet_fast.diagnostics.verdicts import Check, Verdict
from vpet_fast.encoders import Backbone, FusedViT, ViTArchitecture
from vpet_fast.engine import InferenceModel, Trainer, TrainingData, infer, train
from vpet_fast.tuners import TUNERS
from vpet_fast.validators import kmeans
from vpet_kernels import checks, dispatch
from vpet_kernels.cpu import checks as cpu_checks

ARCH = ViTArchitecture(
    image_size=32, width=128, depth=3, mean=(0.5,) * 3, std=(0.25,) * 3,
    patch=8, heads=2, hidden=256, registers=0, activation="gelu", eps=1e-6,
)  # fmt: skip
STEPS, CLASSES = 5, 4  # two steps warm up, one is captured, and two more replay it on other batches
# The relative distance from plain PyTorch that rounding may explain after those steps.
LIMITS = {"fp32": 0.01, "fp16": 0.04, "fp32-int8": 0.1, "bf16": 0.1}


def tiny_backbone() -> Backbone:
    """A three-block ViT with seeded weights. Building it by hand saves importing timm."""
    rng, d = torch.Generator().manual_seed(0), ARCH.width
    layers = {"attn.qkv": (3 * d, d), "attn.proj": (d, d), "mlp.fc1": (ARCH.hidden, d)}
    layers["mlp.fc2"] = d, ARCH.hidden
    shapes: dict[str, tuple[int, ...]] = {"patch_embed.proj": (d, 3, ARCH.patch, ARCH.patch), "norm": (d,)}
    for i in range(ARCH.depth):
        shapes |= {f"blocks.{i}.{name}": s for name, s in (layers | {"norm1": (d,), "norm2": (d,)}).items()}
    state = {"cls_token": torch.randn(1, 1, d, generator=rng)}
    state["pos_embed"] = torch.randn(1, ARCH.tokens, d, generator=rng)
    for name, shape in shapes.items():
        weight = torch.randn(shape, generator=rng)
        state[f"{name}.weight"] = weight / weight[0].numel() ** 0.5 if weight.ndim > 1 else 1 + weight / 10
        state[f"{name}.bias"] = torch.randn(shape[0], generator=rng) / 10
    return Backbone(ARCH, state)


def _pixels(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(0, 256, (24, 3, ARCH.image_size, ARCH.image_size), np.uint8)


def train_tiny(runtime: Runtime) -> dict[str, Tensor]:
    """Trains a stack of LoRA and one of AdaptFormer as long jobs would be. Returns what is compared."""
    rng, encoder, results = np.random.default_rng(0), FusedViT(tiny_backbone(), runtime), {}
    pixels = _pixels(rng)
    data = TrainingData(pixels, np.arange(len(pixels)) % CLASSES, CLASSES)
    for peft in ("lora", "adaptformer"):
        trial = Trial(peft, 1e-4, rank=8, drop_path=0.2, augment="mild", batch=8, epochs=STEPS)
        with mock.patch.multiple(train, WORTH_COMPILING=0, WORTH_FUSING=0, LONG_RUN=0):
            trainer = Trainer(encoder, [trial, replace(trial, rank=4, seed=1)], data)
        for t in range(2):
            # Trainables that start at zero would hide most gradients, and a large loss scale skips steps.
            start = {
                n: a for n, a in trainer.save(t, resumable=True).items() if n.startswith(("param/", "loss_"))
            }
            moved = {n: a + rng.normal(0, 0.1, a.shape) for n, a in start.items() if n.startswith("param/")}
            trainer.load(t, moved | ({"loss_scale": np.array(128.0)} if "loss_scale" in start else {}))
        list(trainer.run())
        states = [trainer.save(t, resumable=True) for t in range(2)]
        averages = [
            a.ravel() for state in states for n, a in state.items() if n.startswith("exp_avg/blocks.")
        ]
        params = {n.removeprefix("param/"): torch.tensor(a) for n, a in states[0].items() if "param/" in n}
        model = InferenceModel(encoder, trainer.tuner, params)
        model.batch = 16
        with mock.patch.object(infer, "WORTH_COMPILING", 0):
            [(_, logits)] = model.stream(pixels)
        results[f"{peft} losses"] = trainer.losses.cpu()
        results[f"{peft} gradients"] = torch.from_numpy(np.concatenate(averages))
        results[f"{peft} logits"] = torch.tensor(logits)
    return results


def _operations(path: str, runtime: Runtime) -> Iterator[checks.Result]:
    """Compares the path's single operations with float64, or its forward pass with the one in floats."""
    if path == "triton":
        yield from (checks.check(name, runtime.device, runtime.dtype) for name in checks.OPS)
    elif path == "onednn":
        yield from cpu_checks.product(torch.float32, rounds=False)  # what `predict` runs
        yield from cpu_checks.product(runtime.dtype, rounds=True) if runtime.rounds else ()
    elif path == "cpu-attention":
        yield from cpu_checks.attention(runtime.dtype)
    elif path == "cpu-int8" and runtime.quantizes:
        encoder = FusedViT(tiny_backbone(), runtime)
        pixels = torch.from_numpy(_pixels(np.random.default_rng(0)))
        ours, exact = (
            InferenceModel(encoder, TUNERS["linear"], {}, int8)(pixels)[0] for int8 in (True, False)
        )
        yield checks.Result("int8 ViT", path, "features", ((ours - exact).norm() / exact.norm()).item(), 0.05)
    elif path == "cpu-compile" and runtime.fuses:
        yield from cpu_checks.compiled_mlp(runtime.dtype)


def _faiss(device: torch.device) -> Iterator[Check]:
    """The share of FAISS's answers that differ from PyTorch's, on points in 16 clear clusters."""
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(16, 64, generator=rng).repeat(100, 1) + 0.3 * torch.randn(1600, 64, generator=rng)
    x = torch.nn.functional.normalize(x)

    def answers() -> tuple[Tensor, Tensor]:
        return kmeans.cluster(x[None].to(device), 16, 0), neighbours.neighbours(x.numpy(), 10, device)

    with dispatch.without(["faiss"]):
        labels, nearest = answers()
    clustered, exact = answers()
    with mock.patch.object(neighbours, "EXACT_SEARCH", 0):
        approximate = neighbours.neighbours(x.numpy(), 10, device)
    yield Check("k-means", (clustered != labels).float().mean().item(), 0.01)
    for name, found, limit in (
        ("exact neighbours", exact, 0.01),
        ("approximate neighbours", approximate, 0.2),
    ):
        yield Check(name, (found[..., None] != nearest[:, None]).all(2).float().mean().item(), limit)


def _compare(path: str, runtime: Runtime, expected: dict[str, Tensor]) -> Verdict:
    if path == "faiss":
        found = list(_faiss(runtime.device)) if faiss_index.usable(runtime.device) else []
    else:
        found = [Check(f"{r.name} {r.tensor}", r.error, r.limit) for r in _operations(path, runtime)]
        for name, values in train_tiny(runtime).items():
            distance = (values - expected[name]).norm() / expected[name].norm()
            found.append(Check(name, distance.nan_to_num(torch.inf).item(), LIMITS[runtime.precision]))
    if path not in dispatch.used():
        return Verdict("unavailable", f"the installed libraries do not run it here in {runtime.precision}")
    if wrong := [check for check in found if not check.ok]:
        name, error, limit = wrong[0]
        return Verdict("failed", f"wrong numbers ({name}: off by {error:.2g}, limit {limit:.2g})", found)
    return Verdict("passed", checks=found)


def main(request: dict[str, Any]) -> None:
    """Tests `request["paths"]` in turn, each on top of those that have passed."""
    plain, passed = Runtime.on(request["device"], request["precision"], "plain"), tuple(request["passed"])
    expected: dict[str, Tensor] = {}
    for path in ("plain", *request["paths"]):
        faulthandler.dump_traceback_later(request["seconds"], exit=True)  # works even if native code hangs
        runtime = plain if path == "plain" else replace(plain, allowed=(*passed, path))
        try:
            with runtime.active():
                if path == "plain":
                    expected, verdict = train_tiny(runtime), Verdict("passed")
                else:
                    verdict = _compare(path, runtime, expected)
                runtime.synchronize()
        except Exception as error:
            verdict = Verdict("untested" if memory.ran_out(error) else "failed", first_line(error))
        with Path(request["out"]).open("a") as file:
            print(json.dumps([path, verdict]), file=file)
        if verdict.state in ("failed", "untested"):
            break
        passed += (path,) if verdict.state == "passed" and path != "plain" else ()


def _die_with_parent() -> None:
    """A worker that is killed must not leave its self-test on the GPU."""
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(os.getppid()).wait()
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, daemon=True).start()
    main(json.loads(sys.argv[1]))

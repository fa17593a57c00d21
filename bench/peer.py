"""The peer: timm and peft in whichever set-up is the fastest on this machine."""

import contextlib
import copy
import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.timing import Contender, take_turns
from vpet_fast.devices import Runtime
from vpet_fast.devices.graphs import GraphRunner

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class Setup(NamedTuple):
    """The choices among which the peer's fastest is searched."""

    weights: str = "bf16"  # or "autocast", or "fp32"
    attention: str = "default"  # or one of _BACKENDS, or "unfused"
    compile: str = "no"  # or "blocks", or "model"
    graphs: bool = False
    batch: int = 0  # searched for inference only


FP32 = Setup("fp32")


class Peer:
    """A model under one set-up."""

    def __init__(self, model: Any, setup: Setup, runtime: Runtime) -> None:
        self.setup, self.runtime = setup, runtime
        self.low = torch.float16 if runtime.precision == "fp16" else torch.bfloat16
        self.dtype = self.low if setup.weights == "bf16" else torch.float32
        self.model = copy.deepcopy(model).to(runtime.device, self.dtype)
        self.graphed = GraphRunner(runtime if setup.graphs else runtime.without("graphs"))
        for module in self.model.modules():
            if hasattr(module, "fused_attn"):
                module.fused_attn = setup.attention != "unfused"
        parts = {"no": [], "model": [self.model], "blocks": getattr(self.model, "blocks", [self.model])}
        for part in parts[setup.compile]:
            part.compile(dynamic=False)

    def optimizer(self, lr: float, weight_decay: float) -> torch.optim.Optimizer:
        params = [p for p in self.model.parameters() if p.requires_grad]
        groups = [{"params": [p for p in params if p.ndim > 1], "weight_decay": weight_decay}]
        groups.append({"params": [p for p in params if p.ndim <= 1], "weight_decay": 0})
        return torch.optim.AdamW(groups, lr, fused=True, capturable=self.setup.graphs)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.runtime.device.type, self.low, enabled=self.setup.weights == "autocast")

    def run(self, function: Callable[..., None], *inputs: Tensor) -> None:
        backend = _BACKENDS.get(self.setup.attention)
        with self.runtime.stepping(), sdpa_kernel(backend) if backend else contextlib.nullcontext():
            self.graphed(function, *inputs)


def precisions(runtime: Runtime) -> list[str]:
    """The precisions worth trying. Without bf16 instructions, bf16 takes nine times as long as fp32."""
    return ["fp32"] if runtime.dtype == torch.float32 else ["bf16", "autocast"]


def fastest(
    make: Callable[[Setup], Contender], runtime: Runtime, search: str, batches: Sequence[int] = (0,)
) -> Contender:
    """`search` is "greedy", one axis at a time; "eager", the same without compiling; or "full", every mix."""
    axes: dict[str, Sequence[Any]] = {
        "attention": [*_BACKENDS, "unfused"] if runtime.gpu else ["unfused", "default"],
        "weights": precisions(runtime),
        "batch": batches,
        "compile": {"eager": ["no"], "greedy": ["no", "blocks"], "full": ["no", "blocks", "model"]}[search],
        # Graphs come first, so that launch overhead does not hide the differences between kernels.
        "graphs": [True, False] if runtime.gpu else [False],
    }
    tried: dict[Setup, float | str] = {}
    best, chosen = None, Setup(**{axis: values[0] for axis, values in axes.items()})

    def attempt(setup: Setup) -> None:
        nonlocal best, chosen
        if setup in tried:
            return
        try:
            with torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
                contender = make(setup).warm(runtime)
            # Against the best so far, by turns: the machine's speed drifts by more than set-ups differ.
            rivals = [contender, *([best] if best else [])]
            rates = [max(each) for each in take_turns(rivals, runtime, 3, 0.1)]
        except RuntimeError as error:  # such as a back end without a kernel for these shapes
            tried[setup] = f"failed: {str(error).strip().splitlines()[0][:80]}"
            return
        tried[setup] = rates[0]
        if rates[0] >= rates[-1]:
            best, chosen = contender, setup
        del contender, rivals
        gc.collect()

    if search == "full":
        for values in itertools.product(*axes.values()):
            attempt(Setup(**dict(zip(axes, values, strict=True))))
    for axis, options in axes.items():
        for setup in [chosen._replace(**{axis: option}) for option in options]:
            attempt(setup)
    assert best is not None, tried
    best.details["setup"] = chosen._asdict()
    best.details["tried"] = {
        " ".join(map(str, s)): r if isinstance(r, str) else round(r, 1) for s, r in tried.items()
    }
    return best

"""Fused optimisers over stacked trainables: each trial has its own learning rate, moments and loss scale."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vpet_fast.config import Trial
from vpet_fast.devices.runtime import Runtime
from vpet_fast.tuners import Weights


def schedule(steps: int, warmup: float, anneal: bool | None = None) -> Tensor:
    """The learning rate's factor at each step: a linear warm-up, then cos(7/16 pi progress).

    That ends at a fifth of the peak. With `anneal`, half a period of the cosine takes it to 0 instead.
    """
    step, rise = torch.arange(steps, dtype=torch.float64), int(warmup * steps)
    decay = torch.cos(7 / 16 * math.pi * (step - rise) / max(1, steps - rise))
    if anneal:
        decay = (1 + torch.cos(math.pi * (step - rise) / max(1, steps - rise))) / 2
    return torch.where(step < rise, (step + 1) / (rise + 1), decay).float()


class StackOptimizer:
    """AdamW or SGD for a stack: one fused optimiser for each trial's slice of the trainables."""

    def __init__(self, params: Weights, trials: Sequence[Trial], kind: str, runtime: Runtime) -> None:
        device = runtime.device
        self.params = params
        self.peak = torch.tensor([trial.lr for trial in trials], device=device)
        self.factors = schedule(trials[0].steps, trials[0].warmup, trials[0].anneal).to(device)
        self.lr = self.peak.clone()  # each optimiser reads its own element
        self.rows = [{name: p.detach()[t] for name, p in params.items()} for t in range(len(trials))]
        self.optimizers: list[torch.optim.Optimizer] = []
        self.scalers = [
            torch.amp.GradScaler(device.type, enabled=runtime.precision == "fp16") for _ in trials
        ]
        for trial, lr, row in zip(trials, self.lr, self.rows, strict=True):
            groups = [
                {"params": [p for p in row.values() if p.ndim > 1], "weight_decay": trial.weight_decay},
                {"params": [p for p in row.values() if p.ndim <= 1], "weight_decay": 0.0},
            ]
            optimizer: torch.optim.Optimizer
            if kind == "sgd":
                optimizer = torch.optim.SGD(groups, lr, momentum=0.9, nesterov=True, fused=True)
            else:
                optimizer = torch.optim.AdamW(groups, lr, fused=True, capturable=runtime.gpu)
                # `capturable` is for the graph; its warning about the warm-up calls is noise.
                optimizer._warned_capturable_if_run_uncaptured = True
            # Made now rather than in the first step, so that a checkpoint has somewhere to go.
            for p in row.values():
                moments = ("momentum_buffer",) if kind == "sgd" else ("exp_avg", "exp_avg_sq")
                optimizer.state[p] = {name: torch.zeros_like(p) for name in moments} | {
                    "step": p.new_zeros(())
                }
            self.optimizers.append(optimizer)
        for scaler in self.scalers:
            scaler.scale(self.peak)  # makes the scale now, for the same reason

    def step(self, losses: Tensor, step: Tensor) -> None:
        """One update from [T] losses, at the rate of step number `step` ([1], on the device)."""
        torch.mul(self.peak, self.factors[step], out=self.lr)
        if self.scalers[0].is_enabled():
            losses = torch.stack(
                [scaler.scale(loss) for scaler, loss in zip(self.scalers, losses, strict=True)]
            )
        grads = torch.autograd.grad(losses.sum(), list(self.params.values()), materialize_grads=True)
        grads = tuple(grad.contiguous() for grad in grads)
        for t, (optimizer, scaler) in enumerate(zip(self.optimizers, self.scalers, strict=True)):
            for p, grad in zip(self.rows[t].values(), grads, strict=True):
                p.grad = grad[t]
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    def memory(self, t: int) -> Weights:
        """Trial t's live state, by name."""
        state, scaler = self.optimizers[t].state, self.scalers[t]
        memory = {
            f"{slot}/{name}": value for name, p in self.rows[t].items() for slot, value in state[p].items()
        }
        if scaler.is_enabled() and scaler._scale is not None and scaler._growth_tracker is not None:
            memory |= {"loss_scale": scaler._scale, "loss_scale_age": scaler._growth_tracker}
        return memory

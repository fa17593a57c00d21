"""Seeded example inputs for every operation, and a check of the path in use against float64."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vpet_kernels.dispatch import use_triton
from vpet_kernels.noise import Mask, draw_mask

Arguments = dict[str, Any]


class Size(NamedTuple):
    """The dimensions of an example."""

    trials: int
    rows: int  # tokens, or validation images
    width: int
    rank: int
    classes: int


SMALL = Size(trials=2, rows=45, width=37, rank=5, classes=7)
REALISTIC = Size(trials=2, rows=32 * 197, width=768, rank=16, classes=397)


class _Draw:
    """Random inputs. They are drawn on the CPU, so that every device sees the same ones."""

    def __init__(self, size: Size, device: torch.device, dtype: torch.dtype) -> None:
        self.size, self.device, self.dtype = size, device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, fan_in: int = 1) -> Tensor:
        return (torch.randn(shape, generator=self.generator) / fan_in**0.5).to(self.device, self.dtype)

    def trainable(self, *shape: int, fan_in: int = 1) -> Tensor:
        return self.normal(self.size.trials, *shape, fan_in=fan_in).requires_grad_()

    def mask(self, cols: int) -> Mask:
        return draw_mask(torch.arange(self.size.trials, device=self.device), self.size.rows, cols, 0.1)

    def labels(self, classes: int) -> Tensor:
        """[T, rows], in groups of very uneven sizes."""
        skewed = torch.rand(self.size.trials, self.size.rows, generator=self.generator) ** 3
        return (skewed * classes).long().to(self.device)


def _lora(draw: _Draw) -> Arguments:
    _, rows, width, rank, _ = draw.size
    return {
        "x": draw.trainable(rows, width),
        "weight": draw.normal(3 * width, width, fan_in=width),
        "bias": draw.normal(3 * width),
        "a": draw.trainable(rank, width, fan_in=width),
        "b": draw.trainable(3 * width, rank, fan_in=rank),
        "mask": draw.mask(width),
    }


def _adapter(draw: _Draw) -> Arguments:
    trials, rows, width, rank, _ = draw.size
    x = draw.normal(trials, rows, width)
    down = draw.trainable(rank, width, fan_in=width)
    bias = draw.trainable(rank)
    # At the ReLU's kink a rounding error switches a whole gradient on or off: draw such rows again.
    while (near := ((x.float() @ down.float().mT + bias[:, None]).abs() < 0.02).any(-1)).any():
        x[near] = draw.normal(int(near.sum()), width)
    return {
        "x": x.requires_grad_(),
        "base": draw.trainable(rows, width),
        "down": down,
        "down_bias": bias,
        "up": draw.trainable(width, rank, fan_in=rank),
        "up_bias": draw.trainable(width),
        "row_scale": draw.normal(trials, rows).float(),
        "col_scale": draw.normal(width),
        "mask": draw.mask(rank),
    }


def _contingency(draw: _Draw) -> Arguments:
    rows, cols = draw.size.classes, draw.size.classes + 1
    return {"first": draw.labels(rows), "second": draw.labels(cols), "rows": rows, "cols": cols}


def _expected_mi(draw: _Draw) -> Arguments:
    table = implementations("contingency")[1](**_contingency(draw))
    return {"row_sums": table.sum(2), "col_sums": table.sum(1), "total": draw.size.rows}


def _dispersion(draw: _Draw) -> Arguments:
    trials, rows, width, _, classes = draw.size
    return {"points": draw.normal(trials, rows, width).float(), "labels": draw.labels(classes), "k": classes}


OPS = {build.__name__[1:]: build for build in (_lora, _adapter, _contingency, _expected_mi, _dispersion)}
TRAINING_OPS = ("lora", "adapter")  # these follow the compute dtype and have gradients; the rest do neither


def implementations(name: str) -> tuple[Callable, Callable]:
    """The operation as the library calls it, and its reference."""
    module = importlib.import_module(f"vpet_kernels.{name}")
    return getattr(module, name), module.reference


def example(name: str, device: torch.device, dtype: torch.dtype, size: Size) -> Arguments:
    """Seeded arguments for the operation `name`."""
    return OPS[name](_Draw(size, device, dtype))


def differentiable(arguments: Arguments) -> dict[str, Tensor]:
    """The arguments that get a gradient."""
    return {key: x for key, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad}


def evaluate(op: Callable, arguments: Arguments, upstream: Tensor | None = None) -> dict[str, Tensor]:
    """The outputs of `op` by name, and any gradients. The `upstream` gradient defaults to a seeded one."""
    out = op(**arguments)
    if isinstance(out, tuple):
        return {f"output {index}": x for index, x in enumerate(out)}
    if not (inputs := differentiable(arguments)):
        return {"output": out}
    if upstream is None:  # exact in every dtype, and the same for each trial
        steps = torch.randint(-64, 65, out.shape[1:], generator=torch.Generator().manual_seed(1))
        upstream = (steps / 64).to(out).expand_as(out)
    gradients = torch.autograd.grad(out, list(inputs.values()), upstream)
    return {"output": out.detach()} | {f"d {key}": x for key, x in zip(inputs, gradients, strict=True)}


class Result(NamedTuple):
    """The output or gradient that came closest to its limit, or went furthest past it."""

    name: str
    path: str  # the fast path that ran, or "reference"
    tensor: str
    error: float  # the largest difference from float64, over the largest magnitude
    limit: float

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


def _double(x: Any) -> Any:
    floating = isinstance(x, Tensor) and x.is_floating_point()
    return x.detach().double().requires_grad_(x.requires_grad) if floating else x


def relative_error(x: Tensor, exact: Tensor) -> float:
    """The largest difference over the largest magnitude. NaN counts as infinite."""
    error = (x.double() - exact).abs().max() / exact.abs().max().double().clamp(min=1e-30)
    return float(error.nan_to_num(nan=torch.inf))


def _limit(reference: Tensor, exact: Tensor) -> float:
    if reference.element_size() > 2:
        return 2e-5 if reference.dtype == torch.float32 else 1e-9  # TF32 would be ten times over
    # Twice the reference's error, but a lucky reference must leave room to round, and a bad one must fail.
    eps = torch.finfo(reference.dtype).eps
    return min(max(2 * relative_error(reference, exact), eps), 4 * eps)


def compare(name: str, arguments: Arguments) -> Result:
    """Runs the operation on `arguments` and sets it against its reference in float64."""
    op, reference = implementations(name)
    ours, plain = evaluate(op, arguments), evaluate(reference, arguments)
    exact = evaluate(reference, {key: _double(x) for key, x in arguments.items()})
    results = [
        Result(
            name,
            "triton" if use_triton(x.device) else "reference",
            key,
            relative_error(ours[key], x),
            _limit(plain[key], x),
        )
        for key, x in exact.items()
    ]
    return max(results, key=lambda result: result.error / result.limit)


def check(name: str, device: torch.device | str, dtype: torch.dtype) -> Result:
    """`compare` on the example that suits `device`: a realistic one on a GPU, else a small one."""
    device = torch.device(device)
    return compare(name, example(name, device, dtype, REALISTIC if device.type == "cuda" else SMALL))

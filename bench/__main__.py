"""`python -m bench`. Each result goes to standard error and to --out as soon as it is measured."""

import functools
import importlib.util
import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import torch

from bench import accuracy, correctness, gpu
from bench.correctness import Results
from bench.timing import Contender, race
from bench.workloads import ENDLESS, Bench
from vpet_fast import VPetError
from vpet_fast.cache import default_cache
from vpet_fast.config import Trial
from vpet_fast.devices import Runtime, faiss_index, heap
from vpet_fast.devices.versions import versions
from vpet_fast.diagnostics.guard import prove
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.tuners import TUNERS

_BOTH = ("lora", "adaptformer")
_SHARED = [
    click.option("--backbone", help="[default: clip on a GPU, dinov2-s on a CPU]"),
    click.option("--image-size", default=224, show_default=True),
    click.option("--classes", default=47, show_default=True),
    click.option("--device"),
    click.option(
        "--search",
        type=click.Choice(["eager", "greedy", "full"]),
        default="greedy",
        show_default=True,
        help="How widely to look for the peer's best set-up.",
    ),
    click.option("--rounds", default=5, show_default=True),
    click.option("--memory", type=float, metavar="GIB", help="Use no more of the GPU's memory than this."),
    click.option(
        "--out", type=click.Path(path_type=Path), help="Append each result to this JSON Lines file."
    ),
    click.option("--json", "as_json", is_flag=True, help="Print all results as one JSON object."),
]
peft_option = click.option(
    "--peft", multiple=True, default=_BOTH, type=click.Choice(list(TUNERS)), show_default=True
)


@click.group()
def main() -> None:
    """Time vpet-fast against the best plain PyTorch set-up. Most commands need no real weights."""


def command(function: Callable[..., Results]) -> Callable[..., Results]:
    """Registers a generator of named results. The first one's figures also head the JSON."""

    @functools.wraps(function)
    def run(
        backbone: str | None,
        device: str | None,
        memory: float | None,
        out: Path | None,
        as_json: bool,
        **given: Any,
    ) -> None:
        try:
            runtime = Runtime.on(device)
            if not runtime.gpu:
                heap.keep_freed_memory()
            elif function is not self_test:
                prove(runtime, None)  # so that the paths which are timed are those that a sweep would use
            shared = {name: given.pop(name) for name in ("image_size", "classes", "search", "rounds")}
            bench = Bench(backbone or ("clip" if runtime.gpu else "dinov2-s"), runtime=runtime, **shared)
            if memory and runtime.gpu:
                total = torch.cuda.mem_get_info(runtime.device)[1]
                torch.cuda.set_per_process_memory_fraction(min(1.0, memory * 2**30 / total), runtime.device)
            machine: dict[str, Any] = {
                "device": runtime.description,
                "backbone": bench.backbone,
                "versions": versions(),
            }
            results, start = {}, time.perf_counter()
            with runtime.active():
                for name, result in function(bench, **given):
                    results[name] = result
                    figures = (f"{key} {value}" for key, value in result.items() if key != "details")
                    click.echo(f"{name}: {', '.join(figures)}", err=as_json)
                    if out:
                        with out.open("a") as file:
                            print(json.dumps({"name": name} | result | machine), file=file)
        except VPetError as error:
            raise click.ClickException(str(error)) from error
        if as_json:
            machine |= {
                "product_tflops": round(runtime.product_rate() / 1e12, 2),
                "seconds": round(time.perf_counter() - start),
            }
            click.echo(json.dumps(next(iter(results.values())) | machine | {"results": results}, indent=1))

    main.command(function.__name__.replace("_", "-"))(
        functools.reduce(lambda f, option: option(f), reversed(_SHARED), run)
    )
    return function


@command
@peft_option
@click.option("--batch", multiple=True, default=(16, 32), show_default=True)
def train(bench: Bench, peft: tuple[str, ...] = _BOTH, batch: tuple[int, ...] = (16, 32)) -> Results:
    """The teacher grid, in images a second."""
    for name in peft:
        for size in batch:
            yield f"train {name} batch {size}", bench.teachers(name, size)


@command
@peft_option
@click.option("--batch", default=32, show_default=True)
@click.option("--rank", type=int)
def student(bench: Bench, peft: tuple[str, ...] = _BOTH, batch: int = 32, rank: int | None = None) -> Results:
    """One student, in images a second."""
    for name in peft:
        yield (
            f"student {name}",
            bench.train([Trial(name, 1e-3, rank, batch=batch, epochs=ENDLESS)], fp32=True),
        )


@command
@peft_option
@click.option(
    "--engines/--no-engines", default=None, help="OpenVINO and ONNX Runtime.  [default: if installed]"
)
@click.option("--photos", type=click.Path(path_type=Path), help="Use these images, and pretrained weights.")
def infer(
    bench: Bench, peft: tuple[str, ...] = _BOTH, engines: bool | None = None, photos: Path | None = None
) -> Results:
    """Pseudo-labelling and `embed`, in images a second. A CPU runs merged LoRA in integers."""
    if engines is None:
        engines = all(map(importlib.util.find_spec, ("openvino", "nncf", "onnxruntime")))
    for name in peft:
        yield (
            f"infer {name}",
            replace(bench, pretrained=bool(photos)).infer(
                name, not engines or bench.runtime.gpu, engines=engines, photos=photos
            ),
        )


@command
@click.option("--only", multiple=True, help="A PEFT or SSL method.  [default: all but LoRA and AdaptFormer]")
@click.option("--batch", default=32, show_default=True)
def methods(bench: Bench, only: tuple[str, ...], batch: int) -> Results:
    """The other PEFT methods, and the SSL methods with LoRA, in images a second."""
    for name in only or [name for name in (*TUNERS, *OBJECTIVES) if name not in (*_BOTH, "supervised")]:
        peft, objective = (name, "supervised") if name in TUNERS else ("lora", name)
        trials = [
            Trial(peft, lr, objective=objective, batch=batch, epochs=ENDLESS) for lr in (1e-4, 1e-5, 1e-6)
        ]
        probe = TUNERS[peft].kind == "probe"
        yield f"method {name}", bench.probe(peft, batch) if probe else bench.train(trials)


@command
@click.option("--only", default="", help="Only the cases whose names hold this text.")
def shapes(bench: Bench, only: str) -> Results:
    """Training and inference on shapes that nothing was tuned to, in images a second."""

    def train(peft: str = "lora", rank: int | None = None, batch: int = 8, **changes: Any) -> dict[str, Any]:
        return replace(bench, **changes).train([Trial(peft, 1e-3, rank, batch=batch, epochs=ENDLESS)])

    def infer(count: int, **changes: Any) -> dict[str, Any]:
        return replace(bench, **changes).infer("lora", fp32=False, count=count)

    cases: dict[str, Callable[[], dict[str, Any]]] = {
        "train rank 1": lambda: train(rank=1),
        "train rank 256": lambda: train(rank=256),
        "train adaptformer rank 256": lambda: train("adaptformer", 256),
        "train batch 1": lambda: train(batch=1),
        "train batch 100, 112 px": lambda: train(batch=100, image_size=112),
        "train 2 classes": lambda: train(classes=2),
        "train 1,000 classes": lambda: train(classes=1000),
        "train 28 px": lambda: train(image_size=28),
        "train adaptformer 28 px": lambda: train("adaptformer", image_size=28),
        "train 518 px, batch 2": lambda: train(image_size=518, batch=2),
        "train clip, batch 4": lambda: train(backbone="clip", batch=4),
        "train dinov2-l, batch 2": lambda: train(backbone="dinov2-l", batch=2),
        "infer 1 image": lambda: infer(1),
        "infer 28 px": lambda: infer(256, image_size=28),
        "infer 518 px": lambda: infer(2, image_size=518),
        "infer clip": lambda: infer(8, backbone="clip"),
        "infer dinov2-l": lambda: infer(4, backbone="dinov2-l"),
    }
    return ((name, case()) for name, case in cases.items() if only in name)


@command
@click.option("--images", default=200, show_default=True)
@click.option("--pretrained", is_flag=True, help="Real weights, and so the int8 export too.")
def commands(bench: Bench, images: int, pretrained: bool) -> Results:
    """Every command as a whole process, beside a plain script or its imports alone."""
    from bench.commands import measure

    return measure(replace(bench, pretrained=pretrained).weights, bench.image_size, images, bench.rounds)


@command
def kernels(bench: Bench) -> Results:
    """Each kernel against its compiled reference, in GB a second. On a CPU, ours is the eager reference."""
    from bench.kernels import contenders
    from vpet_kernels.checks import OPS

    runtime = bench.runtime
    source = torch.zeros(2**28, dtype=torch.uint8, device=runtime.device)
    copy = Contender(functools.partial(source.clone().copy_, source), 2 * source.nbytes / 1e9)
    for name in OPS:
        ours, peer, moved = contenders(name, runtime.device, runtime.dtype, bench.encoder.arch.width)
        sides = {"ours": Contender(ours, moved / 1e9), "peer": Contender(peer, moved / 1e9)}
        if name not in ("lora", "expected_mi"):  # the others are bound by memory
            sides["copy"] = copy
        yield f"kernel {name}", race(sides, runtime, bench.rounds)


@command
@click.option("--shape", nargs=3, default=(17401, 768, 397), metavar="ROWS WIDTH CLASSES", show_default=True)
def validators(bench: Bench, shape: tuple[int, int, int]) -> Results:
    """The seven validators, in trials a second."""
    from bench.validators import contenders

    device, trials = bench.runtime.device, 24 if bench.runtime.gpu else 3
    # scikit-learn takes one trial after another, so one of them gives its rate.
    sides = {
        "ours": Contender(contenders(trials, device, *shape)["ours"], trials, warm_up=1),
        "peer": Contender(contenders(1, device, *shape)["peer"], warm_up=0),
    }
    yield (
        "validators",
        race(sides, bench.runtime, min(2, bench.rounds)) | {"faiss": faiss_index.usable(device)},
    )


@command
def self_test(bench: Bench) -> Results:
    """Each fast path against plain PyTorch, as `vpet-fast doctor` runs it."""
    return correctness.self_test(bench.runtime)


@command
@click.option("--max-pool", type=int)
def engines(bench: Bench, max_pool: int | None) -> Results:
    """Accuracy on the digits with the fast paths and without, with pretrained weights."""
    return correctness.engines(bench.runtime, bench.backbone, bench.image_size, max_pool)


@command
def tests(bench: Bench) -> Results:
    """The tests that use a GPU."""
    return correctness.tests(bench.runtime)


@command
@click.option("--dataset", default="dtd", show_default=True)
@click.option("--shots", type=int)
@click.option("--preset", default="paper", show_default=True)
@click.option("--run/--no-run", "real", default=None, help="Run ours.  [default: for dtd on a GPU]")
@click.option("--project/--no-project", default=True, help="Project both sides from timed stages.")
def sweep(
    bench: Bench, dataset: str, shots: int | None, preset: str, real: bool | None, project: bool
) -> Results:
    """A whole sweep, in seconds. The peer's side is always projected from timed stages."""
    from bench.sweep import measure

    real = bench.runtime.gpu and dataset == "dtd" if real is None else real
    return measure(
        bench, dataset, shots, preset, click.get_current_context().params["backbone"], real, project
    )


@command
@click.option("--steps", default=200, show_default=True)
@click.option("--lr", default=1e-4, show_default=True)
def fidelity(bench: Bench, steps: int, lr: float) -> Results:
    """The loss's mean distance from fp32's, with pretrained weights."""
    from bench.fidelity import measure

    yield "fidelity", measure(bench.backbone, bench.image_size, bench.runtime, steps, lr)


@main.command("gpu")
@click.option("--out", default="gpu.md", type=click.Path(path_type=Path, dir_okay=False), show_default=True)
@click.option("--minutes", default=8.0, show_default=True, help="The time limit for all parts together.")
@click.option("--only", multiple=True, type=click.Choice(list(gpu.PARTS)), help="[default: every part]")
@click.option("--device")
@click.option("--search", type=click.Choice(["eager", "greedy", "full"]), default="eager", show_default=True)
@click.option("--quick", is_flag=True, help="A tiny model, only to show that the parts run. For a CPU.")
def gpu_(
    out: Path, minutes: float, only: tuple[str, ...], device: str | None, search: str, quick: bool
) -> None:
    """Check and time a card, each part in its own process, and write one Markdown table."""
    options = ["--search", search, *(["--device", device] if device else [])]
    try:
        out.write_text("")
    except OSError as error:
        raise click.ClickException(f"cannot write {out}: {error.strerror}") from error
    rows = gpu.measure(only or list(gpu.PARTS), options, minutes, quick, out)
    click.echo(out.read_text(encoding="utf-8"))
    if failed := dict.fromkeys(row.part for row in rows if not row.ok):
        raise click.ClickException(f"{', '.join(failed)} failed or did not finish: see {out}")


@main.command("accuracy")
@click.option("--data", multiple=True, required=True, metavar="DIR[:SHOTS]", help="Or digits, or counting.")
@click.option("--recipe", multiple=True, type=click.Choice(list(accuracy.RECIPES)), default=["small"])
@click.option("--case", multiple=True, type=click.Choice([*accuracy.CASES, "polluted"]), default=["plain"])
@click.option("--seeds", default=3, show_default=True)
@click.option("--split", type=click.Choice(["test", "validation"]), default="test", help="To tabulate.")
@click.option(
    "--outliers", default="counting", show_default=True, metavar="DIR", help="What pollutes a pool."
)
@click.option("--cache", type=click.Path(path_type=Path), default=default_cache)
@click.option("--json", "as_json", is_flag=True)
def accuracy_(as_json: bool, split: str, **options: Any) -> None:
    """The presets' accuracy on class folders, beside their teachers and a plain script."""
    try:
        rows = []
        for row in accuracy.measure(**options):
            rows.append(row)
            click.echo(json.dumps(row), err=True)
    except VPetError as error:
        raise click.ClickException(str(error)) from error
    click.echo(json.dumps(rows, indent=1) if as_json else accuracy.tables(rows, split))


if __name__ == "__main__":
    main()

"""A whole sweep of a benchmark set's size: projected from timed stages, or run from a cold start."""

import io
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

import vpet_fast
from bench import validators
from bench.reading import photo
from bench.timing import Contender
from bench.workloads import SHORT_RUN, Bench
from vpet_fast import config, recipes
from vpet_fast.data import Dataset, open_dataset
from vpet_fast.data.decode import cores
from vpet_fast.diagnostics import verdicts
from vpet_fast.engine import infer, train
from vpet_fast.jobs import Features, Job, Outputs, Scores, Train
from vpet_fast.recipes import create_builder
from vpet_fast.recipes.builder import JobBuilder
from vpet_fast.recipes.stages import stages

PHOTO = 500, 375  # the size of a generated file


def _jobs(builder: JobBuilder) -> list[Job]:
    found: dict[str, Job] = {}
    waiting = [job for stage in stages(builder, lambda job: None) for job in stage.jobs]
    while waiting:
        if found.setdefault((job := waiting.pop()).digest, job) is job:
            waiting += job.needs
    return list(found.values())


def project(bench: Bench, data: Dataset, settings: config.Settings) -> dict[str, Any]:
    """Seconds for the same jobs' backbone work and validators, with compiling, once pixels are cached."""
    builder = create_builder(data, settings, bench.runtime.precision, weights=False)
    grids: dict[object, list[Train]] = {}
    inferred: Counter[tuple[str, str]] = Counter()
    scored = 0
    for job in _jobs(builder):
        if isinstance(job, Train) and job.flops:
            grids.setdefault(job.group, []).append(job)
        elif isinstance(job, Outputs) and job.flops:
            inferred[job.model.backbone.name, job.model.trial.peft] += job.inputs.count
        elif isinstance(job, Features):
            inferred[job.backbone.name, "lora"] += job.count  # merged LoRA is the plain backbone
        scored += isinstance(job, Scores)

    benches = {name: replace(bench, backbone=name, classes=len(data.classes)) for name in builder.backbones}
    seconds: dict[str, dict[str, float]] = {"ours": {}, "peer": {}}

    def add(stage: str, images: int, rates: dict[str, Any]) -> None:
        for side, spent in seconds.items():
            spent[stage] = (
                spent.get(stage, 0) + images / rates[side] + rates["details"][side]["compile_seconds"]
            )

    for jobs in grids.values():
        trials = sorted(
            (replace(job.trial, max_steps=max(job.trial.steps, SHORT_RUN)) for job in jobs),
            key=lambda t: (t.lr, t.rank, t.drop_path),
        )
        images = jobs[0].trial.steps * jobs[0].trial.batch * len(jobs[0].trial.augment.split("+")) * len(jobs)
        # The longer trial must not make ours compile where the real job would not.
        stretch = trials[0].steps / jobs[0].trial.steps
        limits = {name: stretch * getattr(train, name) for name in ("WORTH_COMPILING", "WORTH_FUSING")}
        with mock.patch.multiple(train, **limits):
            add("training", images, benches[jobs[0].backbone.name].train(trials))
    for (name, peft), images in inferred.items():
        compiled = images * builder.backbones[name].arch.flops >= infer.WORTH_COMPILING
        add("inference", images, benches[name].infer(peft, fp32=False, compiled=compiled))
    width = builder.backbones[builder.student[0]].arch.width
    sides = validators.contenders(1, bench.runtime.device, len(data.validation), width, len(data.classes))
    for side, call in sides.items():
        seconds[side]["validators"] = (
            scored * Contender(call, warm_up=side == "ours").warm(bench.runtime).seconds
        )
    totals = {side: round(sum(spent.values())) for side, spent in seconds.items()}
    return {f"{side}_projected_seconds": total for side, total in totals.items()} | {
        "projected_over_peer": round(totals["peer"] / totals["ours"], 2),
        "projected_stages": {
            side: {k: round(v) for k, v in spent.items()} for side, spent in seconds.items()
        },
    }


def _write_photos(paths: Sequence[Path], seed: int) -> None:
    """Different JPEG files, each a crop of one generated photograph."""
    scene, rng = Image.open(io.BytesIO(photo(1500, 1125, "jpeg", seed))), np.random.default_rng(seed)
    for path, place in zip(paths, rng.choice(1000 * 750, len(paths), replace=False), strict=True):
        top, left = divmod(int(place), 1000)
        path.parent.mkdir(parents=True, exist_ok=True)
        scene.crop((left, top, left + PHOTO[0], top + PHOTO[1])).save(path, quality=90)


def write_dataset(root: Path, data: Dataset) -> None:
    """Class folders with as many images in each split as `data` has."""
    paths = [
        root / split / str(row % len(data.classes)) / f"{row}.jpg"
        for split, images in (("train", data.pool), ("val", data.validation), ("test", data.test))
        for row in range(len(images or ()))
    ]
    parts = [paths[start : start + 500] for start in range(0, len(paths), 500)]
    with ProcessPoolExecutor(cores()) as workers:
        list(workers.map(_write_photos, parts, range(len(parts))))


def run(bench: Bench, data: Dataset, settings: config.Settings) -> dict[str, Any]:
    """Runs a whole sweep on generated files and random weights. Our cache and the compilers' start empty."""
    backbones = [name if "@" in name else f"{name}@random" for name in settings.backbones]
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(images := Path(folder, "images"), data)
        cold = {name: str(Path(folder, name)) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        with mock.patch.dict(os.environ, cold):
            verdicts.remember(bench.runtime, Path(folder), verdicts.recall(bench.runtime, None))  # not timed
            start = time.perf_counter()
            results = vpet_fast.sweep(
                images, shots=data.shots, preset=settings.preset, backbones=backbones,
                image_size=settings.image_size, devices=str(bench.runtime.device), cache=folder,
                out=Path(folder, "run"), progress=False,
            )  # fmt: skip
            result = {"ours_seconds": round(time.perf_counter() - start), "stages": results["stage_seconds"]}
    return result | ({"peak_mib": torch.cuda.max_memory_reserved() >> 20} if bench.runtime.gpu else {})


def measure(
    bench: Bench, dataset: str, shots: int | None, preset: str, names: str | None, real: bool, projected: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields our own run if `real`, and then the projection if `projected`, which takes minutes more."""
    settings = recipes.resolve(preset=preset, backbones=names, image_size=bench.image_size)
    with tempfile.TemporaryDirectory() as folder:
        data = open_dataset(dataset, download=False, shots=shots, cache_dir=Path(folder))
    result: dict[str, Any] = {
        "dataset": dataset,
        "shots": data.shots,
        "preset": preset,
        "backbones": settings.backbones,
    }
    if real:
        yield "sweep", result | (ours := run(bench, data, settings))
        torch._dynamo.reset()
    if not projected:
        return
    result |= project(bench, data, settings)
    if real:
        result["over_projected_peer"] = round(result["peer_projected_seconds"] / ours["ours_seconds"], 2)
    yield "projected sweep", result

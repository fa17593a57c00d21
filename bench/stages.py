"""The share of each stage of a cold sweep that goes to anything but its real work."""

import contextlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import vpet_fast
from bench.reading import write_classes
from vpet_fast import validators
from vpet_fast.data import Images
from vpet_fast.engine import InferenceModel, Trainer
from vpet_fast.labeling import propagation
from vpet_fast.launch.scheduler import Scheduler

_WORK = [
    (Trainer, "_step"),
    (InferenceModel, "__call__"),
    (validators, "score"),
    (propagation, "embed"),
    (propagation, "smooth"),
]


def measure(images: int, classes: int, **settings: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Real work is decoding, training steps, forward passes, validators and smoothing. On a CPU only."""
    work: dict[str, float] = defaultdict(float)
    stage, launch, read = [""], Scheduler._launch, Images.read

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            work[stage[-1]] += time.perf_counter() - start
            return result

        return call

    def titled(scheduler: Scheduler, title: str, waves: Any) -> None:
        stage.append(title)
        launch(scheduler, title, waves)

    def decoded(images: Images, size: int) -> Iterator[Any]:
        pixels, fetch = read(images, size), timed(next)
        return (fetch(pixels) for _ in range(len(images)))

    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as patches:
        folder = Path(name)
        write_classes(folder / "photos", classes, images)
        changes = [(owner, key, timed(getattr(owner, key))) for owner, key in _WORK]
        for change in (*changes, (Scheduler, "_launch", titled), (Images, "read", decoded)):
            patches.enter_context(mock.patch.object(*change))
        places: dict[str, Any] = {"cache": folder / "cache", "out": folder / "run", "devices": "cpu"}
        result = vpet_fast.sweep(folder / "photos", shots=1, progress=False, **places, **settings)
    stages = result["stage_seconds"]
    for title, seconds in stages.items():
        yield (
            title,
            {"seconds": seconds, "other_percent": round(100 - 100 * work[title] / max(seconds, 0.01))},
        )
    yield "Between stages", {"seconds": round(result["seconds"] - sum(stages.values()), 2)}

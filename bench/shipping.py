"""Small models and the estimator: `python -m bench.shipping --help`."""

import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow.parquet as pq
from PIL import Image

import vpet_fast
from vpet_fast.data import open_dataset
from vpet_fast.export import export, int8
from vpet_fast.export.int8.graph import open_session

STUDENT = "mobilenetv4_conv_small.e2400_r224_in1k:full"
FOLDER = click.Path(path_type=Path)
shots_option = click.option("--shots", default=2, show_default=True)
preset_option = click.option("--preset", default="small", show_default=True)


@click.group()
def main() -> None:
    """Each command prints lines of JSON."""


@main.command()
@click.argument("dataset")
@shots_option
@preset_option
@click.option("--student", "students", multiple=True, default=["default", STUDENT], show_default=True)
@click.option("--student-size", type=int)
@click.option("--test-images", default=2000, show_default=True, help="The most that the exports label.")
@click.option("--cache", type=FOLDER, required=True)
@click.option("--out", type=FOLDER, required=True, help="Gets a run folder for each student.")
def accuracy(
    dataset: str,
    shots: int,
    students: tuple[str, ...],
    student_size: int | None,
    test_images: int,
    cache: Path,
    out: Path,
    preset: str,
) -> None:
    """Each student's test accuracy, and that of its ONNX exports, which never saw a test image."""
    data = open_dataset(dataset, shots=shots, cache_dir=cache)
    assert data.test is not None and data.test_labels is not None
    rows = np.random.default_rng(0).permutation(len(data.test))[:test_images]
    for student in students:
        folder = out / student.partition(":")[0]
        chosen: dict[str, Any] = (
            {} if student == "default" else {"student": student, "student_size": student_size}
        )
        results = vpet_fast.sweep(
            dataset, shots=shots, preset=preset, cache=cache, out=folder, progress=False, **chosen
        )
        exported = export(folder, ["onnx", "onnx-int8"], force=True)
        assert exported.int8
        pixels = np.stack(list(data.test.take(rows).read(vpet_fast.load(folder).image_size)))  # type: ignore[arg-type]
        labels = {name: int8.labels(open_session(path), pixels) for name, path in exported.written.items()}
        row = {
            "data": data.name,
            "student": student,
            "accuracy": results["accuracy"]["v-pet"],
            "images": len(rows),
        }
        row |= {name: 100 * (found == data.test_labels[rows]).mean() for name, found in labels.items()}
        row["test agreement"] = 100 * (labels["onnx"] == labels["onnx-int8"]).mean()
        click.echo(json.dumps(row | {"report": exported.int8._asdict()}))


@main.command()
@click.argument("models", nargs=-1, type=FOLDER, required=True)
def latency(models: tuple[Path, ...]) -> None:
    """The time that each ONNX file takes for one image on one core, and its speed-up over the first."""
    shapes = [open_session(path).get_inputs()[0].shape[1:] for path in models]
    inputs = [np.random.default_rng(0).integers(0, 256, (1, *shape), np.uint8) for shape in shapes]
    times = int8.latencies(models, inputs, rounds=20)
    for path, taken in zip(models, times, strict=True):
        click.echo(
            json.dumps(
                {
                    "model": str(path),
                    "MB": path.stat().st_size / 1e6,
                    "ms": taken,
                    "speed-up": times[0] / taken,
                }
            )
        )


@main.command()
@click.argument("dataset")
@shots_option
@preset_option
@click.option("--images", default=600, show_default=True, help="The size of the pool.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--form", "forms", multiple=True, default=["paths", "arrays"], show_default=True)
def estimator(
    dataset: str, shots: int, preset: str, images: int, rounds: int, forms: tuple[str, ...]
) -> None:
    """`fit` against a sweep of the same images in a folder. They take turns, each with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        data = open_dataset(dataset, shots=shots, max_pool=images, cache_dir=root / "cache")
        y: list[str | None] = [None] * len(data.pool)
        for row, label in zip(data.labeled_rows, data.labels, strict=True):
            y[row] = data.classes[label]
        paths = []
        for row, (name, label) in enumerate(zip(data.pool.names, y, strict=True)):
            paths.append(
                root / "images" / (f"labeled/{label}" if label else "unlabeled") / f"{row}{Path(name).suffix}"
            )
            paths[-1].parent.mkdir(parents=True, exist_ok=True)
            paths[-1].write_bytes(Path(name).read_bytes())
        given = {"paths": paths, "arrays": [np.asarray(Image.open(path).convert("RGB")) for path in paths]}

        def sweep(cache: Path, **options: Any) -> list[str]:
            vpet_fast.sweep(
                root / "images", preset=preset, cache=cache, out=cache / "run", progress=False, **options
            )
            table = pq.read_table(cache / "run/pseudo_labels.parquet").to_pydict()
            guessed = dict(zip(table["path"], table["label"], strict=True))
            return [label or guessed.get(str(path), "") for path, label in zip(paths, y, strict=True)]

        def fit(form: str, cache: Path) -> list[str]:
            model = vpet_fast.VPETClassifier(preset=preset, cache=cache, progress=False)
            return model.fit(given[form], y).transduction_.tolist()

        sweep(root / "warm-up", max_pool=40, teachers={"epochs": 1})  # imports, and loads the backbones
        contenders: dict[str, Any] = {"sweep": sweep} | {form: partial(fit, form) for form in forms}
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        labels = {}
        for turn in range(rounds):
            for name, contender in contenders.items():
                start = time.perf_counter()
                labels[name] = np.array(contender(root / f"{name}{turn}"))
                seconds[name].append(time.perf_counter() - start)
        for name, taken in seconds.items():
            ratio = statistics.median(taken) / statistics.median(seconds["sweep"])
            same = 100 * (labels[name] == labels["sweep"]).mean()
            click.echo(
                json.dumps({"input": name, "seconds": taken, "over sweep": ratio, "same labels": same})
            )


if __name__ == "__main__":
    main()

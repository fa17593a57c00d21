"""Each command as a whole process, beside a plain script that does the same or the floor under it."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import ENVIRONMENT, SOURCES
from bench.reading import write_classes
from vpet_fast.cache import Cache

ENTRIES = 10_000
_TIMM = """
import timm, torch
model = timm.create_model("local-dir:run/export/timm", pretrained=True).eval()
config = timm.data.resolve_model_data_config(model)
"""
_PREDICT = f"""{_TIMM}
import csv, glob, PIL.Image
transform, paths = timm.data.create_transform(**config), glob.glob("{{0}}")
with open("plain.csv", "w") as file, torch.inference_mode():
    for some in (paths[i : i + {{1}}] for i in range(0, len(paths), {{1}})):
        pixels = torch.stack([transform(PIL.Image.open(path).convert("RGB")) for path in some])
        csv.writer(file).writerows(zip(some, *(x.tolist() for x in model(pixels).softmax(1).max(1))))
"""
_EVALUATE = f"""{_PREDICT.format("photos/*/*", 16)}
from sklearn.metrics import classification_report
rows = list(csv.reader(open("plain.csv")))
print(classification_report([row[0].split("/")[1] for row in rows], [row[2] for row in rows]))
"""
_EMBED = f"""{_TIMM}
import glob, numpy, PIL.Image
transform, paths = timm.data.create_transform(**config), glob.glob("photos/*/*")
dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
model.to(dtype).reset_classifier(0)
for block in model.blocks:
    block.attn.fused_attn = False
with torch.inference_mode():
    batches = (paths[start : start + 16] for start in range(0, len(paths), 16))
    images = ([transform(PIL.Image.open(path).convert("RGB")) for path in some] for some in batches)
    features = torch.cat([model(torch.stack(some).to(dtype)) for some in images]).float().numpy()
numpy.savez("plain.npz", features=features)
"""
_SUGGEST = f"""{_EMBED}
from sklearn.cluster import KMeans
print(KMeans(20).fit_transform(features).argmin(0))
"""
_SINGLY = """
import glob, vpet_fast
list(map(vpet_fast.load("run").predict, glob.glob("photos/*/[1-4]?.*")))
"""
_ONNX = f"""{_TIMM}
pixels = torch.zeros(2, *config["input_size"])
torch.onnx.export(model, (pixels,), "plain.onnx", dynamic_shapes=[{{0: "batch"}}])
"""
_INT8 = f"""{_ONNX}
import onnx, onnxruntime.quantization
model = onnx.load("plain.onnx")
del model.graph.value_info[:]
onnxruntime.quantization.quantize_dynamic(model, "plain-int8.onnx")
"""
_COPY = "import safetensors.torch as s; s.save_file(s.load_file('run/model.safetensors'), 'plain')"
_DECODE = """
import concurrent.futures, glob, PIL.Image
with concurrent.futures.ThreadPoolExecutor() as threads:
    list(threads.map(lambda path: PIL.Image.open(path).load(), glob.glob("photos/*/*")))
"""
_TABLE = """
import pyarrow.csv, pyarrow.parquet
pyarrow.csv.write_csv(pyarrow.parquet.ParquetFile("run/pseudo_labels.parquet").read(), "plain.csv")
"""
_LIST = "import pathlib; [path.stat() for path in pathlib.Path('cache').glob('entries/**/*.h5')]"
_IMPORT = "import timm"


def measure(backbone: str, image_size: int, images: int, rounds: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """The fastest of `rounds` runs, in seconds."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        variables = {"PYTHONPATH": os.pathsep.join(SOURCES), "VPET_CACHE": str(folder / "cache")}

        def seconds(*arguments: str) -> float:
            start = time.perf_counter()
            done = subprocess.run(
                [sys.executable, *arguments], cwd=folder, env=ENVIRONMENT | variables, capture_output=True
            )
            assert done.returncode == 0, done.stderr.decode()
            return round(time.perf_counter() - start, 2)

        def case(title: str, command: str, plain: str, script: bool = False) -> tuple[str, dict[str, Any]]:
            commands = (command.replace("NEW", uuid.uuid4().hex) for _ in range(rounds))  # for a cold cache
            ours = (("-c", each) if script else ("-m", "vpet_cli", *each.split()) for each in commands)
            turns = zip(*((seconds(*arguments), seconds("-c", plain)) for arguments in ours), strict=True)
            return title, dict(zip(("ours_seconds", "plain_seconds"), map(min, turns), strict=True))

        write_classes(folder / "photos", 2, images)
        data = f"--dataset photos --shots 1 --preset fast --backbones {backbone} --image-size {image_size}"
        seconds("-m", "vpet_cli", *f"sweep {data} --out run".split())
        yield case("--help", "--help", "import click")
        yield case("inspect", "inspect photos", _DECODE)
        yield case("sweep --dry-run", "sweep --dataset sun397 --dry-run", _IMPORT)
        yield case("benchmark --dry-run", "benchmark --dry-run", _IMPORT)
        yield case("sweep, cached", f"sweep {data} --out run", _IMPORT)
        _fill(Cache(folder / "cache"))
        yield case(f"sweep, cached among {ENTRIES:,} entries", f"sweep {data} --out run", _IMPORT)
        yield case("benchmark, cached", f"benchmark {data} --table 3 --method v-pet", _IMPORT)
        yield case("analyze, cached", f"analyze entropy {data}", f"{_IMPORT}, matplotlib.figure")
        for command in ("cache ls", "cache du", "cache prune"):
            yield case(command, command, _LIST)
        yield case("pseudo-labels", "pseudo-labels run --force", _TABLE)
        yield case("export timm", "export run --format timm --force", _COPY)
        yield case("export onnx", "export run --format onnx --force", _ONNX)
        if "@random" not in backbone:  # whose int8 model would disagree, and be refused
            yield case("export onnx-int8", "export run --format onnx-int8 --force", _INT8)
        yield case(f"evaluate, {images:,} images", "evaluate run photos", _EVALUATE)
        size = f"--image-size {image_size}"
        embed = f"embed photos --backbone {backbone} {size} --out ours.npz --force"
        yield case(f"embed, {images:,} images", f"{embed} --cache NEW", _EMBED)
        yield case("embed, cached", embed, _IMPORT)
        shutil.copytree(folder / "photos", folder / "flat/unlabeled")
        suggest = f"suggest flat --count 20 --backbones {backbone} {size} --out NEW.csv"
        yield case(f"suggest, {images:,} images", f"{suggest} --cache NEW", _SUGGEST)
        for title, ours, plain in (
            ("predict, 1 image", "photos/0/0.jpeg", "photos/0/0.jpeg"),
            (f"predict, {images:,} images", "photos", "photos/*/*"),
        ):
            yield case(title, f"predict run {ours} --out ours.csv --force", _PREDICT.format(plain, 16))
        yield case(
            "vpet_fast.load, then 40 images singly", _SINGLY, _PREDICT.format("photos/*/[1-4]?.*", 1), True
        )


def _fill(cache: Cache) -> None:
    """Fills the cache up to ENTRIES with copies of its smallest entry."""
    entries = cache.listing()
    smallest = min((entry for entry in entries if "/" not in entry.key), key=lambda entry: entry.bytes)
    content = cache.path(smallest.kind, smallest.key).read_bytes()
    for number in range(ENTRIES - len(entries)):
        cache.path(smallest.kind, f"{number:032x}").write_bytes(content)

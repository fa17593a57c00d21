import http.server
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from conftest import write_classes
from vpet_cli.main import main

ROOT = Path(__file__).parents[1]


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def python(code, *arguments, **variables):
    path = os.pathsep.join(str(ROOT / part) for part in ("", "kernels", "cli"))
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path} | variables
    )


@pytest.fixture
def quick(tmp_path, monkeypatch, tiny_dino):
    """The arguments of a sweep of the digits that takes a second."""
    monkeypatch.chdir(tmp_path)
    Path("short.toml").write_text("[teachers]\nepochs = 2\nlr = 1e-2\n[students]\nepochs = 1\n")
    options = {
        "dataset": "digits",
        "preset": "small",
        "backbones": tiny_dino,
        "image-size": 16,
        "max-pool": 64,
    }
    return ["sweep", "--config", "short.toml", *(f"--{name}={value}" for name, value in options.items())]


def test_plan_then_progress_then_table(quick):
    planned = invoke(*quick, "--dry-run")
    assert "jobs to compute" in planned.stdout and not Path("runs").exists()
    assert json.loads(invoke("cache", "ls", "--json").stdout) == []

    ran = invoke(*quick, "--out", "run")
    assert ran.stderr.index("jobs to compute") < ran.stderr.index("%|")
    results = json.loads(Path("run/results.json").read_text())
    assert f"{results['accuracy']['v-pet']:.1f}" in ran.stdout and "%|" not in ran.stdout
    # A pass is planned, but not computed, if an earlier one turns out to hold all of its images.
    assert 0 <= int(re.search(r"(\d+) jobs to compute", planned.stdout)[1]) - results["jobs"]["computed"] <= 2
    assert not any(trial["settings"]["flip"] for trial in results["trials"])

    again = json.loads(invoke(*quick, "--out", "run", "--json").stdout)
    assert again["accuracy"] == results["accuracy"] and again["jobs"]["computed"] == 0
    assert (
        json.loads(invoke("cache", "du", "--json").stdout)["total"]["entries"] == results["jobs"]["computed"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dataset", "digit"], "digits"),
        (["--dataset", "no/such/folder"], "no/such/folder"),
        (["--preset", "smal"], "did you mean 'small'"),
        (["--method", "vpet"], "did you mean 'v-pet'"),
        (["--peft", "lora,adaptformr"], "did you mean 'adaptformer'"),
        (["--backbones", "dinov2s"], "did you mean 'dinov2-s'"),
        (["--ensemble", "mean"], "unknown ensemble rule"),
        (["--student", "clip"], "BACKBONE:PEFT"),
        (["--shots", 500], "too few for 500 shots"),
        (["--dataset", "few", "--shots", 1], "validation images"),
        (["--image-size", 5000], "image_size"),
        (["--devices", "cuda:99"], "cuda:99"),
        (["--config", "missing.toml"], "missing.toml"),
    ],
)
def test_a_mistake_is_one_line_before_any_training(quick, arguments, message):
    write_classes(Path("few"), count=2)
    result = invoke(*quick, *arguments)
    assert result.exit_code == 1 and not result.stdout
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert json.loads(invoke("cache", "ls", "--json").stdout) == []


@pytest.mark.parametrize("listening", [False, True])
def test_an_unreachable_hub_is_one_line(tmp_path, listening):
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)  # answers 501
    if listening:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    else:
        server.server_close()
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    result = python(
        "from vpet_cli.main import main; main()", "sweep", "--dataset=digits", "--preset=small", **hub
    )
    if listening:
        server.shutdown()
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    assert "cannot load backbone 'dinov2-s'" in result.stderr and "@FILE.safetensors" in result.stderr


def test_help_imports_no_heavy_library():
    code = "import sys, vpet_cli.main; print(sorted({'torch', 'numpy', 'PIL', 'h5py'} & sys.modules.keys()))"
    assert python(code).stdout == "[]\n"


def test_it_runs_without_triton(quick):
    code = "import sys; sys.modules['triton'] = None; from vpet_cli.main import main; main()"
    result = python(code, *quick, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    assert "Test accuracy" in result.stdout

"""The self-test, and sweeps that end with plain PyTorch's result whichever fast path breaks."""

import json
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.numpy import load_file

import simulated_gpu
import vpet_fast
from stacks import DATA, network, random_params
from vpet_cli.main import main
from vpet_fast.devices import Runtime, heap, paths, runtime, selection
from vpet_fast.diagnostics import guard, selftest, verdicts
from vpet_fast.diagnostics.verdicts import Verdict
from vpet_fast.engine import InferenceModel
from vpet_fast.errors import VPetError
from vpet_fast.tuners import TUNERS
from vpet_kernels import dispatch

pytestmark = pytest.mark.skipif(not dispatch.HAS_TRITON, reason="Triton is not installed")
PASSED = dict.fromkeys(paths.GPU, Verdict("passed"))


def forget():
    """Leaves this process knowing as little as a new one."""
    paths.switched_off.clear()
    paths.compile_test.clear()
    for cached in (Runtime.on, guard.prove, selection.say_once, runtime._compile):
        cached.cache_clear()
    torch._dynamo.reset()


@pytest.fixture(autouse=True)
def _fresh():
    forget()
    yield
    forget()


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Installs a simulated GPU with these faults, and with the verdicts of an earlier self-test."""

    def install(*faults, known=PASSED):
        simulated_gpu.install(monkeypatch, *faults)
        monkeypatch.setattr("vpet_fast.engine.train.WORTH_COMPILING", 0)
        monkeypatch.setattr(verdicts, "COMMAND", [sys.executable, simulated_gpu.__file__, ",".join(faults)])
        verdicts.remember(Runtime.on("cpu", "fp32"), tmp_path / "cache", known)
        return Runtime.on("cpu", "fp32")

    return install


@pytest.fixture(scope="module")
def sweep(class_folders, tiny_dino):
    short = {"epochs": 4, "batch": 8, "budget": 0}

    def run(folder, **changes):
        return vpet_fast.sweep(
            class_folders, shots=2, backbones=[tiny_dino], image_size=16, precision="fp32", devices="cpu",
            teachers=short, students=short | {"epochs": 1}, cache=folder / "cache", progress=False,
            **{"out": folder / "run"} | changes,
        )  # fmt: skip

    return run


@pytest.fixture(scope="module")
def plain(sweep, tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("plain"), engine="plain")


def assert_same_result(ours, plain):
    np.testing.assert_equal(*(load_file(f"{run['out']}/model.safetensors") for run in (ours, plain)))
    assert ours["accuracy"] == plain["accuracy"]
    assert [trial["scores"] for trial in ours["trials"]] == [trial["scores"] for trial in plain["trials"]]


def lines_about(path, caplog):
    return [line for line in caplog.messages if f"going on without {path}:" in line]


@pytest.mark.parametrize(
    ("fault", "path"),
    [
        ("launch", "triton"),
        ("compile", "compile"),
        ("backward", "compile"),
        ("capture", "graphs"),
        ("faiss", "faiss"),
    ],
)
def test_a_path_that_raises_in_a_sweep_is_dropped_with_one_line(
    gpu, sweep, plain, tmp_path, caplog, fault, path
):
    gpu(f"{fault} raises")
    result = sweep(tmp_path)
    assert_same_result(result, plain)
    [line] = lines_about(path, caplog)
    assert "\n" not in line and result["paths"] == sorted({"triton", "compile", "graphs"} - {path})


def test_the_self_test_drops_what_is_wrong_hangs_or_crashes_and_remembers(
    gpu, sweep, plain, tmp_path, caplog, monkeypatch
):
    gpu("kernel is wrong", "compile hangs", "capture aborts", known={})
    result = sweep(tmp_path)
    assert_same_result(result, plain)
    assert result["paths"] == []
    for path, cause in (("triton", "wrong numbers (lora"), ("compile", "hung"), ("graphs", "crashed (Abort")):
        [line] = lines_about(path, caplog)
        assert cause in line

    forget()
    monkeypatch.setattr(verdicts, "self_test", mock.Mock(side_effect=AssertionError))
    guard.prove(device := Runtime.on("cpu", "fp32"), tmp_path / "cache")
    assert not device.compiles and not any(map(device.uses, paths.GPU))
    monkeypatch.setattr(verdicts, "versions", lambda: {"torch": "another"})
    assert verdicts.recall(device, tmp_path / "cache") == {}


def test_compiling_is_tested_only_once_a_job_wants_it(gpu, sweep, tmp_path, monkeypatch):
    def self_test(runtime, names, passed):
        tested.append((names, passed))
        return dict.fromkeys(names, Verdict("passed"))

    tested = []
    gpu(known={})
    monkeypatch.setattr(verdicts, "self_test", self_test)
    with mock.patch("vpet_fast.engine.train.WORTH_COMPILING", 1e15):
        assert sweep(tmp_path)["paths"] == ["graphs", "triton"]
    assert tested == [(["triton", "graphs"], [])]
    assert "compile" in sweep(tmp_path, seed=1, out=tmp_path / "long")["paths"]
    assert tested[1:] == [(["compile"], ["triton", "graphs"])]


def self_test_here(tmp_path, monkeypatch, *names):
    monkeypatch.setattr(selftest, "faulthandler", mock.Mock())
    request = {"device": "cpu", "precision": "auto", "passed": [], "seconds": 0, "out": tmp_path / "out"}
    selftest.main(request | {"paths": names})
    return {
        path: Verdict.from_json(v) for path, v in map(json.loads, request["out"].read_text().splitlines())
    }


def test_the_self_test_passes_sound_paths_and_finds_a_stale_graph(gpu, tmp_path, monkeypatch):
    gpu("graph ignores its inputs", "faiss is sound")
    found = self_test_here(tmp_path, monkeypatch, "triton", "compile", "faiss", "graphs")
    assert [verdict.state for verdict in found.values()] == [*4 * ["passed"], "failed"]
    assert "wrong numbers" in found["graphs"].reason


@pytest.mark.parametrize(
    ("path", "function"), [("onednn", "packed.Packed.backward"), ("cpu-attention", "attention._multiply")]
)
def test_the_self_test_runs_the_cpus_own_code(tmp_path, monkeypatch, path, function):
    if path in Runtime.on("cpu").obstacles:
        pytest.skip("this PyTorch has no oneDNN")
    wrong = {
        "onednn": lambda layer, grad: 1.1 * grad @ layer.weight,
        "cpu-attention": lambda a, b, out: out.zero_(),
    }
    monkeypatch.setattr(f"vpet_kernels.cpu.{function}", wrong[path])
    assert self_test_here(tmp_path, monkeypatch, path)[path].reason.startswith("wrong numbers")


def test_a_self_test_that_cannot_decide_is_not_remembered(gpu, tmp_path, monkeypatch, caplog):
    device = gpu(known={"triton": Verdict("passed")})
    monkeypatch.setattr(verdicts, "COMMAND", [sys.executable, "-c", "raise SystemExit('the device is busy')"])
    guard.prove(device, tmp_path / "cache")
    assert not device.compiles
    assert (
        list(filter(device.uses, paths.GPU))
        == list(verdicts.recall(device, tmp_path / "cache"))
        == ["triton"]
    )
    assert "the device is busy" in lines_about("graphs", caplog)[0]


@pytest.mark.parametrize("content", ["", "[]", '{"verdicts": {"triton": 1}}'])
def test_a_damaged_verdict_counts_as_none(gpu, tmp_path, content):
    device = gpu()
    [file] = (tmp_path / "cache" / "self-test").iterdir()
    file.write_text(content)
    assert verdicts.recall(device, tmp_path / "cache") == {}


def test_an_error_that_kills_the_device_spares_the_next_run(gpu, tmp_path, monkeypatch):
    def work():
        dispatch.used().add("graphs")
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    device = gpu()
    monkeypatch.setattr(Runtime, "synchronize", mock.Mock(side_effect=RuntimeError))
    with pytest.raises(VPetError, match=r"illegal memory access.* does without graphs$"):
        guard.guarded(device, work, tmp_path / "cache")
    states = {path: verdict.state for path, verdict in verdicts.recall(device, tmp_path / "cache").items()}
    assert states == dict.fromkeys(paths.GPU, "passed") | {"graphs": "failed"}


def test_a_users_own_error_surfaces_and_costs_no_path(gpu, tmp_path):
    device = gpu()
    with pytest.raises(ZeroDivisionError):
        guard.guarded(device, lambda: device.compile(lambda: 1 / 0)(), tmp_path / "cache")
    assert device.uses("compile")


def test_plain_has_its_own_entries_and_cached_ones_keep_their_paths(sweep, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "self_test", mock.Mock(side_effect=AssertionError))  # never on a CPU
    fast = sweep(tmp_path)
    assert fast["paths"] == sorted(filter(Runtime.on("cpu").uses, ["cpu-attention", "faiss", "onednn"]))
    monkeypatch.setitem(sys.modules, "faiss", None)
    monkeypatch.setattr("vpet_kernels.cpu.packed._product", mock.Mock(side_effect=AssertionError))
    second = sweep(tmp_path, engine="plain", out=tmp_path / "second")
    assert second["jobs"]["cached"] == len(list(tmp_path.glob("cache/entries/pixels/*/*")))
    assert second["paths"] == plain["paths"] == []
    again = sweep(tmp_path)
    assert (again["jobs"]["computed"], again["paths"]) == (0, fast["paths"])


def test_a_loaded_model_falls_back_and_leaves_malloc_to_the_command(
    plain, class_folders, tmp_path, monkeypatch
):
    monkeypatch.setattr(heap, "_mallopt", mallopt := mock.Mock())
    expected = vpet_fast.load(plain["out"], "cpu", engine="plain").predict(class_folders)
    monkeypatch.setattr("vpet_kernels.cpu.packed._product", mock.Mock(side_effect=RuntimeError))
    monkeypatch.setattr("vpet_kernels.cpu.attention._softmax", mock.Mock(side_effect=RuntimeError))
    assert vpet_fast.load(plain["out"], "cpu").predict(class_folders) == expected
    assert not mallopt.called
    command = [
        "predict",
        plain["out"],
        str(class_folders),
        "--out",
        str(tmp_path / "a.csv"),
        "--engine",
        "plain",
    ]
    assert CliRunner().invoke(main, command).exit_code == 0 and mallopt.called


def test_loading_on_a_gpu_tests_only_what_prediction_uses(gpu, plain, monkeypatch):
    gpu()
    monkeypatch.setattr(verdicts, "self_test", test := mock.Mock(return_value={"triton": Verdict("passed")}))
    vpet_fast.load(plain["out"], "cpu")
    assert test.call_args.args[1] == ["triton"]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_inference_halves_a_batch_that_does_not_fit(tiny_dino, monkeypatch, error):
    def tight(self, inputs, compiled):
        if len(inputs) > fits:
            raise error
        return call(self, inputs, compiled)

    net, call = network(tiny_dino), InferenceModel.__call__
    model = InferenceModel(net, TUNERS["lora"], random_params(net, "lora"))
    [(_, expected)] = model.stream(DATA.unlabeled)
    monkeypatch.setattr(InferenceModel, "__call__", tight)
    model.batch, fits = 16, 5
    [(_, logits)] = model.stream(DATA.unlabeled)
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    assert model.batch == 4
    fits = 0
    with pytest.raises(VPetError, match="one image does not fit"):
        list(model.stream(DATA.unlabeled))


def test_doctor_runs_every_path_and_fails_with_one(monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # which would take longer than all the rest
    result = CliRunner().invoke(main, ["doctor", "--device", "cpu", "--json"])
    found = json.loads(result.stdout)["devices"][0]["paths"]
    assert result.exit_code == 0 and found["cpu-compile"]["state"] == "unavailable"
    assert all(found[path]["checks"] for path in filter(Runtime.on("cpu").uses, paths.CPU))

    wrong = Verdict("failed", "wrong numbers", [verdicts.Check("product", 1, 0.1)])
    monkeypatch.setattr(verdicts, "self_test", lambda runtime, names: dict.fromkeys(names, wrong))
    result = CliRunner().invoke(main, ["doctor", "--device", "cpu"])
    assert (
        result.exit_code == 1
        and "cpu-attention: failed: wrong" in result.stdout
        and "FAILED" in result.stdout
    )

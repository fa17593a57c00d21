"""Machines on which a GPU, Triton or FAISS cannot work, as PyTorch would describe them."""

import sys
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from stacks import DATA, network
from vpet_fast.config import Trial
from vpet_fast.devices import Runtime, faiss_index, paths, selection
from vpet_fast.devices.neighbours import neighbours
from vpet_fast.engine import InferenceModel, Trainer, infer, loader
from vpet_fast.errors import VPetError
from vpet_fast.tuners import TUNERS
from vpet_fast.validators import kmeans
from vpet_kernels import dispatch

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def cards(monkeypatch):
    def install(*capabilities, builds="sm_75 sm_80 sm_86 sm_90 sm_100"):
        selection.say_once.cache_clear()
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index])
        monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)

    return install


def test_a_card_that_pytorch_has_no_code_for_is_left_out_with_its_reason(cards, caplog):
    cards((7, 0), (8, 9), (12, 0))
    assert selection.default_devices() == ["cuda:1"] and selection.parse_device() == torch.device("cuda:1")
    assert len(caplog.messages) == 2 and "no code for this card (sm_70)" in caplog.messages[0]
    with pytest.raises(VPetError, match=r"cannot use cuda:2: .*sm_120"):
        selection.parse_device("cuda:2")
    cards((7, 0), (12, 0), builds="sm_90a compute_90")
    assert selection.default_devices() == ["cuda:1"]


def test_an_old_driver_is_named(cards, monkeypatch, caplog):
    cards((9, 0))
    cause = "The NVIDIA driver on your system is too old (found version 12020)"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError(f"{cause}. Please update")))
    assert selection.parse_device("cpu") == CPU and not caplog.messages
    assert selection.parse_device() == CPU and cause in caplog.messages[0]
    with pytest.raises(VPetError, match="too old"):
        selection.parse_device("cuda")


@pytest.mark.parametrize(
    ("capability", "missing", "reason"),
    [((7, 5), None, "8.0"), ((9, 0), "compiler", "C compiler"), ((9, 0), "headers", "Python.h")],
)
def test_triton_and_compiling_are_off_where_they_cannot_work(
    cards, monkeypatch, tmp_path, capability, missing, reason
):
    cards(capability)
    monkeypatch.setattr(dispatch, "HAS_TRITON", True)
    monkeypatch.setenv("CC", str(tmp_path / "absent") if missing == "compiler" else sys.executable)
    monkeypatch.setattr(dispatch.sysconfig, "get_paths", lambda scheme: {"include": tmp_path})
    runtime = Runtime(GPU, "fp16", paths.GPU)
    assert not runtime.uses("triton") and runtime.uses("graphs")
    assert reason in runtime.obstacles["triton"] and reason in runtime.obstacles["compile"]


def test_without_triton_pytorchs_own_triton_operators_are_off_too(monkeypatch):
    def overridden():
        dump = torch._C._dispatch_dump("aten::bmm").splitlines()
        return any(line.startswith("CUDA:") and "_native" in line for line in dump)

    if not overridden():
        pytest.skip("this PyTorch sends no operator to Triton")
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    with Runtime(GPU, "bf16").active():
        with Runtime(GPU, "bf16").active():
            assert not overridden()
        assert not overridden()
    assert overridden()


@pytest.mark.parametrize("count", [3, 500])
def test_macos_gets_faisss_answers_without_importing_it(monkeypatch, count):
    points = np.random.default_rng(0).normal(size=(count, 8)).astype(np.float16)
    stack = torch.from_numpy(points)[None]
    expected = neighbours(points, 5, CPU), kmeans.cluster(stack, 3, 0)
    monkeypatch.setattr(faiss_index, "sys", mock.Mock(platform="darwin"))
    monkeypatch.setitem(sys.modules, "faiss", None)
    monkeypatch.setattr("vpet_fast.devices.neighbours._SCORES", 7 * count)
    assert neighbours(points, 5, CPU).equal(expected[0])
    labels = kmeans.cluster(stack, 3, 0)
    assert (labels == labels.T).equal(expected[1] == expected[1].T)


def test_a_pool_is_uploaded_only_if_training_reads_more_than_all_of_it(tiny_dino, monkeypatch):
    made = mock.Mock()
    monkeypatch.setattr("vpet_fast.engine.train.BatchLoader", made)
    net = network(tiny_dino)
    for epochs, expected in ((1, False), (2, False), (3, True)):  # of 6 images each, from 12
        Trainer(net, [Trial("lora", 1e-3, batch=6, epochs=epochs)], DATA._replace(unlabeled=None))
        arrays, runtime, reads = made.call_args.args
        assert loader.worth_uploading(arrays, reads, runtime) == expected


def test_inference_compiles_once_a_model_shape_has_done_enough_work(tiny_dino, monkeypatch):
    net = network(tiny_dino)
    net.runtime = replace(net.runtime, allowed=("compile",))
    monkeypatch.setattr(infer, "_flops_so_far", Counter())
    enough, model = int(infer.WORTH_COMPILING / net.arch.flops), InferenceModel(net, TUNERS["linear"], {})
    counts = enough // 2, enough // 3, enough // 3, model.batch - 1
    assert [model._worth_compiling(count) for count in counts] == [False, False, True, False]

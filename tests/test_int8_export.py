"""The int8 export, and the images that a run keeps for it."""

import dataclasses
import io
import json
import shutil
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image

import vpet_fast
from conftest import tinted
from finished_runs import command, sweep
from vpet_fast import VPetError
from vpet_fast.export import export, int8, to_onnx
from vpet_fast.export.int8 import convolutions, matmuls
from vpet_fast.export.int8.graph import Graph
from vpet_fast.runs import kept_images
from vpet_fast.runs.model_file import read_model

TRUTH = np.arange(60) % 3


@pytest.fixture(scope="module")
def runs(tiny_dino, other, class_folders, tmp_path_factory):
    root = tmp_path_factory.mktemp("int8")
    options = {"preset": "instant", "shots": 3, "precision": "fp32", "cache": root / "cache"}
    return {
        "vit": sweep(class_folders, root / "vit", backbones=tiny_dino, image_size=16, **options),
        "convnet": sweep(
            class_folders, root / "convnet", backbones=other("resnet"), image_size=32, **options
        ),
    }


@pytest.fixture(scope="module", autouse=True)
def traced_once(tmp_path_factory):
    """Tracing a model takes most of an export's time."""
    root, write = tmp_path_factory.mktemp("traced"), to_onnx.write

    def remembered(stored, path):
        if not (root / stored.checksum).exists():
            write(stored, root / stored.checksum)
        shutil.copy(root / stored.checksum, path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(to_onnx, "write", remembered)
        yield


def run_onnx(model, pixels, output="logits"):
    return onnxruntime.InferenceSession(model).run([output], {"pixels": pixels})[0]


@pytest.mark.parametrize(("kind", "operator"), [("vit", "MatMulInteger"), ("convnet", "DequantizeLinear")])
def test_it_is_written_from_the_run_alone_and_agrees_on_new_images(runs, kind, operator, tmp_path):
    folder = shutil.copytree(runs[kind].folder, tmp_path / "run")
    exported = export(folder, ["onnx", "onnx-int8"])
    (written, _), report = exported, exported.int8
    small, large = onnx.load(written["onnx-int8"]), onnx.load(written["onnx"])
    onnx.checker.check_model(small, full_check=True)
    assert operator in {node.op_type for node in small.graph.node}
    assert {node.domain for node in small.graph.node} == {""}
    for weight in map(onnx.numpy_helper.to_array, small.graph.initializer):
        if weight.dtype == np.int8 and weight.ndim > 1:  # no CPU's 16-bit sums of two products overflow
            inputs = np.moveaxis(weight.astype(int), int(weight.ndim == 4), 0)
            assert 255 * np.abs(inputs[1:] + inputs[:-1]).max() < 2**15
    assert [each.name for each in small.graph.output] == [each.name for each in large.graph.output]
    assert {p.key: p.value for p in small.metadata_props} == {p.key: p.value for p in large.metadata_props}
    assert (report.bytes, report.float_bytes) == tuple(
        written[f].stat().st_size for f in ("onnx-int8", "onnx")
    )
    assert (report.checked, report.calibrated) == (30, 15) and report.bytes < report.float_bytes
    assert sorted(path.name for path in (folder / "export").iterdir()) == [
        "model.int8.onnx",
        "model.onnx",
        "preprocess",
    ]

    size = vpet_fast.load(folder).image_size
    images = [Image.fromarray(each.transpose(1, 2, 0)).resize((size, size)) for each in tinted(TRUTH, seed=9)]
    pixels = np.stack(images).transpose(0, 3, 1, 2)
    ours, theirs = (run_onnx(written[name], pixels) for name in ("onnx-int8", "onnx"))
    assert 0 < np.median(np.abs(ours - theirs)) < 0.05 * theirs.std()
    assert (ours.argmax(1) == theirs.argmax(1)).mean() >= 0.95
    np.testing.assert_allclose(run_onnx(written["onnx-int8"], pixels[:1]), ours[:1], atol=1e-3 * theirs.std())


def test_the_command_reports_on_the_users_images(runs, class_folders, tmp_path):
    images = shutil.copytree(class_folders, tmp_path / "images")
    shutil.copy(images / "ant/0.png", images / "copy.png")
    (images / "broken.png").write_text("not an image")
    model = shutil.copy(runs["vit"].folder / "model.safetensors", tmp_path)
    arguments = ("export", model, "--format", "onnx-int8", "--out", tmp_path / "small.onnx")
    assert "has kept none" in command(*arguments).stderr
    assert "found 20 in the images given" in command(*arguments, "--images", images / "bee").stderr
    assert "only the format onnx-int8 uses images" in command("export", model, "--images", images).stderr
    text = command(*arguments, "--images", images).stdout
    assert "% of 40 images get the same label" in text and "Size, MB" in text and "Latency" in text
    assert json.loads(
        onnxruntime.InferenceSession(tmp_path / "small.onnx").get_modelmeta().custom_metadata_map["classes"]
    ) == ["ant", "bee", "cat"]


def test_a_model_that_disagrees_is_retried_with_more_floats_or_refused(runs, tmp_path, monkeypatch):
    quantize, made = matmuls.quantize, []

    def spoiled(*arguments):
        made.append(layer := quantize(*arguments))
        return layer._replace(scales=-100 * layer.scales) if len(made) in bad else layer

    monkeypatch.setattr(matmuls, "quantize", spoiled)
    bad = [1]
    report = export(runs["vit"].folder, ["onnx-int8"], tmp_path / "retried").int8
    assert report.layers < len(made) and report.agreement >= 97
    bad = range(1000)
    with pytest.raises(VPetError, match=r"no int8 model was written: .* of 30 images .* the limit is 3%"):
        export(runs["vit"].folder, ["safetensors", "onnx-int8"], tmp_path / "refused")
    assert not list((tmp_path / "refused").iterdir())


@pytest.mark.parametrize(("changed", "allowed"), [(6, True), (7, False)])
def test_the_limit_is_three_percent_of_images_that_calibrated_nothing(
    runs, tmp_path, monkeypatch, changed, allowed
):
    seen, calibrate = [], matmuls.calibrate

    def labels(session, pixels):
        seen.append(pixels)
        return np.arange(len(pixels)) < changed * (len(seen) > 1)

    def recorded(graph, layers, pixels):
        calibrated.update(each.tobytes() for each in pixels)
        return calibrate(graph, layers, pixels)

    calibrated, images = set(), tinted(np.arange(300) % 3)
    monkeypatch.setattr(int8, "labels", labels)
    monkeypatch.setattr(matmuls, "calibrate", recorded)
    if allowed:
        assert export(runs["vit"].folder, ["onnx-int8"], tmp_path, images=images).int8.agreement == 97
    else:
        with pytest.raises(VPetError, match="7 of 200"):
            export(runs["vit"].folder, ["onnx-int8"], tmp_path, images=images)
    assert len(calibrated) == 100 and not calibrated & {each.tobytes() for each in seen[0]}


@pytest.mark.parametrize("seed", range(4))
def test_rounding_together_is_gptq_and_beats_rounding_alone(seed):
    rng = np.random.default_rng(seed)
    width = rng.integers(33, 90)
    x = rng.normal(size=(400, 6)) @ rng.normal(size=(6, width)) + 0.1 * rng.normal(size=(400, width))
    weight = rng.normal(0, 15, (width, 20)).astype(np.float32)
    ours = matmuls.round_together(weight, torch.tensor(x.T @ x).float())
    # Optimal brain quantisation, in float64: each rounding error is undone by the rows that are still free.
    moments, expected = (
        x.T @ x / np.mean(np.diag(x.T @ x)) + matmuls.DAMPING * np.eye(width),
        weight.astype(float),
    )
    for i in range(width):
        inverse = np.linalg.inv(moments[i:, i:])
        expected[i:] -= np.outer(
            inverse[0] / inverse[0, 0], expected[i] - np.rint(expected[i]).clip(-127, 127)
        )
    assert (ours == np.rint(expected)).mean() > 0.95
    assert (x @ (ours - weight)).std() < 0.7 * (x @ (np.rint(weight) - weight)).std()


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_equalising_keeps_the_results_and_evens_the_channels(groups):
    rng = np.random.default_rng(groups)
    uneven = np.geomspace(1, 30, 8)[:, None, None, None]
    weights = {
        "w1": rng.normal(size=(8, 3, 3, 3)) * uneven,
        "b1": rng.normal(size=8),
        "w2": rng.normal(size=(8, 8 // groups, 1, 1)),
        "w3": rng.normal(size=(4, 8, 1, 1)),
    }
    nodes = [
        helper.make_node("Conv", ["pixels", "w1", "b1"], ["first"]),
        helper.make_node("Relu", ["first"], ["x"]),
        helper.make_node("Conv", ["x", "w2"], ["branch"], group=groups),
        helper.make_node("Add", ["x", "branch"], ["sum"]),
        helper.make_node("Conv", ["sum", "w3"], ["logits"]),
    ]
    inputs, outputs = ([helper.make_tensor_value_info(name, 1, None)] for name in ("pixels", "logits"))
    constants = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()]
    before = helper.make_model(
        helper.make_graph(nodes, "net", inputs, outputs, constants),
        opset_imports=[helper.make_opsetid("", 18)],
        ir_version=10,
    )
    graph, pixels = Graph(before), rng.normal(size=(4, 3, 9, 9)).astype(np.float32)
    convolutions.equalize(graph, pixels)
    ours, theirs = (run_onnx(model.SerializeToString(), pixels) for model in (graph.model(), before))
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * theirs.std())
    now, then = (
        np.abs(next(g.activations(["sum"], pixels))["sum"]).max((0, 2, 3)) for g in (graph, Graph(before))
    )
    assert np.log(now).std() < np.log(then).std()


def test_a_run_keeps_its_unlabelled_images_without_names_and_never_a_test_image(runs):
    run = runs["vit"]
    data = run.outcome.builder.data
    with zipfile.ZipFile(run.folder / kept_images.NAME) as archive:
        assert archive.namelist() == [f"{number:03}.jpg" for number in range(45)]
        kept = np.array([Image.open(io.BytesIO(archive.read(name))) for name in archive.namelist()], float)
    names = [*data.validation.names, *data.pool.names, *data.test.names]
    distances = np.abs(kept[:, None] - np.array([Image.open(name) for name in names])).mean((2, 3, 4))
    assert sorted(distances.argmin(1)) == list(range(45)) and distances.min(1).max() < 6
    assert set(distances.argmin(1)[:9]) == set(range(9))  # the held-out images come first


def test_images_are_not_kept_on_request_and_foreign_ones_are_refused(runs, tmp_path):
    results = runs["vit"].results
    options = results["repeat"] | results["settings"] | {"cache": runs["vit"].folder.parent / "cache"}
    vpet_fast.sweep(**options, out=tmp_path, keep_images=False, progress=False)
    kept = tmp_path / kept_images.NAME
    assert not kept.exists()
    shutil.copy(runs["convnet"].folder / kept.name, kept)
    with pytest.raises(VPetError, match="from another run"):
        export(tmp_path, ["onnx-int8"])
    kept.write_bytes(cut := kept.read_bytes()[:-200])
    with pytest.raises(VPetError, match=r"sample_images\.zip: .* damaged"):
        export(tmp_path, ["onnx-int8"])
    with pytest.raises(VPetError, match="move that file away"):
        vpet_fast.sweep(**options, out=tmp_path, progress=False)
    assert kept.read_bytes() == cut


def test_a_model_too_large_for_one_file_is_refused_at_once(runs):
    model = read_model(runs["vit"].folder)
    huge = dataclasses.replace(model, params={"head.weight": torch.empty(10**9, device="meta")})
    assert "over 2 GB" in int8.obstacle(huge) and int8.obstacle(model) is None

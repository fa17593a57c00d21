"""The benchmark's peer must do the same work as the engine, and a part that dies must lose nothing."""

import sys
from types import SimpleNamespace

import pytest

from bench import accuracy, gpu, plain
from stacks import PIXELS, network, normalised
from vpet_fast.tuners import TUNERS


@pytest.mark.parametrize("name", TUNERS)
def test_the_peer_trains_as_many_parameters(tiny_dino, name):
    net, tuner = network(tiny_dino), TUNERS[name]
    ours = tuner.init(net.backbone, 4, None) | tuner.init_head(net.arch.width, 3, None)
    peer = plain.tuned(tiny_dino, net.backbone, name, 4, 3)
    peer(normalised(PIXELS, net.arch)).sum().backward()
    assert sum(p.numel() for p in peer.parameters() if p.grad is not None) == sum(
        p.numel() for p in ours.values()
    )


def test_a_part_that_crashes_keeps_its_results_and_the_next_one_runs(tmp_path, monkeypatch):
    python = tmp_path / "python"  # stands in for `python -m bench COMMAND ... --out FILE`
    python.write_text(
        f"#!{sys.executable}\nimport json, sys\n"
        "print(json.dumps({'name': sys.argv[3], 'ours': 1, 'device': 'A|B'}), file=open(sys.argv[-1], 'w'))\n"
        "sys.exit('no | good' if sys.argv[3] == 'train' else 0)"
    )
    python.chmod(0o700)
    monkeypatch.setattr(gpu, "sys", SimpleNamespace(executable=python, stderr=sys.stderr))
    rows = gpu.measure(["train", "infer"], [], 8, False, out := tmp_path / "gpu.md")
    assert [(row.measure, row.ok) for row in rows] == [
        ("train", True),
        ("", False),
        ("infer", True),
        ("", True),
    ]
    assert "| train |  | **failed with status 1 (no / good)" in out.read_text()

    python.write_text(f"#!{sys.executable}\nimport time\ntime.sleep(60)")
    [row] = gpu.measure(["infer"], [], 0, False, out)
    assert row.result.startswith("stopped at its time limit")


def test_every_accuracy_case_runs_and_the_probe_is_the_script(tiny_dino, tmp_path, monkeypatch):
    tiny = {"preset": "instant", "backbones": tiny_dino, "image_size": 16, "precision": "fp32"}
    monkeypatch.setitem(accuracy.RECIPES, "tiny", tiny)
    rows = list(accuracy.measure(["digits:2"], ["tiny"], list(accuracy.CASES), 1, "", tmp_path))
    assert [row["teacher test"] for row in rows] == pytest.approx(
        [row["script test"] for row in rows], abs=1.5
    )
    assert accuracy.tables(rows, "test").count("`tiny`, result") == len(accuracy.CASES)

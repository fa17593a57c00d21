"""Against a real Slurm of one node, which slurm_cluster.sh starts."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
from click.testing import CliRunner

import vpet_fast
from errands import Errand, ended, until
from fault_drill import contents
from vpet_cli.main import main
from vpet_fast.cache import Cache
from vpet_fast.errors import VPetError
from vpet_fast.launch import open_launcher
from vpet_fast.launch.slurm import parse_options


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("submitit")
    if os.geteuid() or not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("needs root and Slurm")
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        ports = [str(each.getsockname()[1]) for each in (one, two)]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        command = ["bash", Path(__file__).with_name("slurm_cluster.sh"), folder, *ports]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
            assert script.stdout.readline() == "ready\n"
            patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
            yield psutil.Process(script.pid)


@pytest.fixture
def launcher(cluster, tmp_path):
    with contextlib.closing(open_launcher(Cache(tmp_path / "a cache"), "cpu", "jobs=2 time=30")) as opened:
        yield opened


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_options_reach_sbatch_and_displace_their_defaults():
    options = parse_options("partition=a,b --gpus=h100:1 mem_per_cpu=4G comment='two words' exclusive", True)
    assert {"partition": "a,b", "gpus": "h100:1", "comment": "two words"}.items() <= options.items()
    assert options["exclusive"] is options["requeue"] is True and not {"gres", "mem"} & options.keys()
    assert "gres" in parse_options("gres-flags=enforce-binding", True) and "gres" not in parse_options(
        "", False
    )


@pytest.mark.parametrize(
    "text", ["-p gpu", "time=", "comment='a", "comment='a\nb'", "jobs=0", "jobs", "nodes=2"]
)
def test_bad_options(text):
    with pytest.raises(VPetError, match="Slurm option"):
        parse_options(text, True)


def test_a_plan_for_gpu_nodes_needs_neither_a_gpu_nor_slurm(class_folders, tiny_dino, monkeypatch):
    monkeypatch.setenv("PATH", "")
    words = [
        "sweep",
        "--dataset",
        class_folders,
        "--shots",
        "3",
        "--backbones",
        tiny_dino,
        "--image-size",
        "16",
    ]
    done = CliRunner().invoke(main, [*map(str, words), "--preset", "paper", "--slurm", "--dry-run", "--json"])
    plan = json.loads(done.stdout)
    assert (plan["settings"]["precision"], plan["device"]) == ("bf16", "Slurm GPU nodes, bf16")


def test_missing_tools_give_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with contextlib.closing(open_launcher(Cache(tmp_path), slurm="")) as opened:
        with pytest.raises(VPetError, match=r"submit host|needs submitit"):
            opened.context.read(Errand("unused"))
        monkeypatch.setitem(sys.modules, "submitit", None)
        with pytest.raises(VPetError, match="needs submitit"):
            opened.context.read(Errand("unused"))


def test_a_refused_job_gives_sbatchs_reason(cluster, tmp_path):
    opened = open_launcher(Cache(tmp_path), "cpu", "partition=absent")
    with contextlib.closing(opened), pytest.raises(VPetError, match=r"^sbatch refused.*nvalid partition.*$"):
        opened.context.read(Errand("unused"))


def test_a_sweep_gives_the_bits_of_a_local_one(cluster, tmp_path, class_folders, tiny_settings):
    """Each wave of jobs costs a start of Python, so the cluster gets only the training."""
    cache, threads = Cache(tmp_path / "cache"), torch.get_num_threads()
    arguments = tiny_settings | {"shots": 3, "cache": cache.root, "devices": "cpu", "method": "labeled-only"}
    local = vpet_fast.sweep(class_folders, out=tmp_path / "local", **arguments)
    expected, removed = contents(cache), cache.prune(("trained",))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", str(threads))
        remote = vpet_fast.sweep(class_folders, out=tmp_path / "remote", slurm="jobs=2", **arguments)
    assert remote["jobs"]["computed"] == len(removed) and remote["trials"] == local["trials"]
    assert contents(cache) == expected and not list((cache.root / "slurm").iterdir())


def test_a_preempted_job_is_requeued_and_a_dead_one_resubmitted(launcher, cluster, tmp_path):
    before, preempted = Errand(str(tmp_path / "before")), Errand(str(tmp_path / "preempted"), "wait finish")
    fatal, addresses = Errand(str(tmp_path / "fatal"), "die finish"), []

    def preempt(key, share):
        if key == preempted.digest and not addresses:
            for process in (p for p in cluster.children(recursive=True) if p.name().startswith("slurm")):
                addresses.extend(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")
            slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")

    launcher.run([[before, preempted], [fatal]], preempt)
    assert [len(job.attempts()) for job in (before, preempted, fatal)] == [1, 2, 2]
    assert launcher.context.peek(preempted).meta == {"HF_HUB_OFFLINE": "1", "SLURM_RESTART_COUNT": "1"}
    assert launcher.context.computed == {job.digest for job in (before, preempted, fatal)}
    assert set(addresses) == {"127.0.0.1"}


def test_a_job_requeues_itself_at_its_time_limit_and_an_error_arrives_as_its_line(launcher, tmp_path):
    def warn(key, share):
        if len(job.attempts()) == 1:  # as Slurm does shortly before the limit
            slurm("scancel", "--signal=USR2", *(queued.job_id for queued in launcher._queued))

    job = Errand(str(tmp_path / "job"), "wait refuse")
    with pytest.raises(VPetError, match=r"^a\.png: no good$"):
        launcher.run([[job]], warn)
    (log,) = tmp_path.glob("a cache/slurm/*/*_log.out")  # of one Slurm job
    assert "Requeued" in log.read_text() and not list(log.parent.glob("*.pkl"))


def test_an_interrupt_cancels_the_jobs(launcher, tmp_path):
    def interrupt(key, share):
        assert slurm("squeue", "--noheader", "--format=%j,%l") == ["vpet-fast,30:00"] * 2
        raise KeyboardInterrupt

    jobs = [Errand(str(tmp_path / name), "wait") for name in "ab"]
    with pytest.raises(KeyboardInterrupt):
        launcher.run([[job] for job in jobs], interrupt)
    until(lambda: not slurm("squeue", "--noheader"), 30)
    assert all(ended(pid) for job in jobs for pid in job.attempts())

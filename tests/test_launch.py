import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from multiprocessing import forkserver

import pytest
import torch

from errands import Errand, ended, until
from fault_drill import FORKS, contents
from vpet_fast.cache import Cache
from vpet_fast.devices import Runtime, selection
from vpet_fast.errors import VPetError
from vpet_fast.launch import open_launcher, remote, workers
from vpet_fast.tuners import TUNERS


def silent(key, share):
    pass


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    """Its workers are forked, to save their imports. The tests with a script of their own spawn them."""
    monkeypatch.setattr(workers, "_SPAWN", FORKS)
    forkserver.ensure_running()  # now, or it would inherit a worker's deafness to Ctrl-C
    with contextlib.closing(open_launcher(Cache(tmp_path / "cache"), "cpu, cpu")) as opened:
        yield opened
    assert not multiprocessing.active_children() and not list(tmp_path.glob("cache/entries/*/.*"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.fixture
def errand(tmp_path):
    return lambda name, *rest: Errand(str(tmp_path / name), *rest)


def test_workers_start_with_the_work_live_long_and_report(launcher, errand):
    assert launcher.product_rate() > 0 and not multiprocessing.active_children()
    jobs, heard = [errand(str(i)) for i in range(7)], []
    launcher.run([jobs[:1]], lambda *news: heard.append(news))
    assert len(multiprocessing.active_children()) == 1
    launcher.run([jobs[:2], jobs[2:4], *([job] for job in jobs[4:])], lambda *news: heard.append(news))
    assert sorted(heard) == sorted((job.digest, share) for job in jobs for share in (0.5, 1.0))
    assert launcher.context.computed == {job.digest for job in jobs}
    pids = {pid for job in jobs for pid in job.attempts()}
    assert len(pids) == 2 and pids == {child.pid for child in multiprocessing.active_children()}


def test_a_dead_workers_task_is_retried_from_its_last_finished_job(launcher, errand):
    before, fatal, other = errand("before"), errand("fatal", "die die finish"), errand("other")
    launcher.run([[before, fatal], [other]], silent)
    assert [len(job.attempts()) for job in (before, fatal, other)] == [1, 3, 1]
    assert launcher.context.computed == {job.digest for job in (before, fatal, other)}


def test_retries_are_bounded(launcher, errand):
    fatal = errand("fatal", "die " * 9)
    with pytest.raises(VPetError, match=r"worker on cpu died \(Killed.* 'outputs' job, 3 times"):
        launcher.run([[fatal]], silent)
    assert len(fatal.attempts()) == remote.ATTEMPTS


@pytest.mark.parametrize("noticed", [False, True])
def test_a_worker_that_dies_idle_is_replaced(launcher, errand, noticed):
    launcher.run([[first := errand("first")]], silent)
    os.kill(pid := first.attempts()[0], signal.SIGKILL)
    until(lambda: not noticed or (ended(pid) and launcher._slots[0].executor._broken))
    launcher.run([[second := errand("second", "finish", "more than a pipe holds" * 50_000)]], silent)
    assert launcher.context.peek(second)


def test_a_workers_error_arrives_as_its_line_and_stops_the_others(launcher, errand):
    with pytest.raises(VPetError, match=r"^a\.png: no good$"):
        launcher.run([[errand("slow", "wait")], [errand("bad", "refuse")]], silent)
    assert not multiprocessing.active_children()


def test_a_missing_entry_is_remade_by_a_worker(launcher, errand):
    assert launcher.context.read(job := errand("job"))
    assert job.attempts() == [child.pid for child in multiprocessing.active_children()]


def test_a_tuner_that_cannot_travel_gives_one_line(launcher, errand, monkeypatch):
    monkeypatch.setitem(TUNERS, "locked", threading.Lock())
    with pytest.raises(VPetError, match="cannot be sent to workers"):
        launcher.run([[errand("job")]], silent)


def test_a_module_that_sweeps_when_a_worker_imports_it_gives_one_line(
    launcher, errand, tmp_path, monkeypatch
):
    (tmp_path / "unguarded.py").write_text(
        "import os, vpet_fast\nclass Mine(vpet_fast.tuners.Tuner): pass\n"
        f"if os.getpid() != {os.getpid()}: vpet_fast.sweep('digits', cache={str(tmp_path)!r})"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(TUNERS, "mine", __import__("unguarded").Mine())
    with pytest.raises(VPetError, match="__main__"):
        launcher.run([[errand("job")]], silent)


@pytest.mark.parametrize(
    ("devices", "cause"), [("cpu,", "empty name"), ("cpu,cuda:99", "no device 'cuda:99'")]
)
def test_bad_devices(tmp_path, devices, cause):
    with pytest.raises(VPetError, match=cause):
        open_launcher(Cache(tmp_path), devices)


def test_every_gpu_is_used_by_default_at_the_precision_of_the_oldest(tmp_path, monkeypatch):
    monkeypatch.setattr(Runtime, "on", Runtime.on.__wrapped__)  # without its memory
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda device: [(9, 0), (8, 9), (7, 5)][device.index]
    )
    with contextlib.closing(open_launcher(Cache(tmp_path))) as opened:
        assert [slot.device for slot in opened._slots] == ["cuda:0", "cuda:1", "cuda:2"]
        assert (opened.slots, opened.runtime.precision) == (3, "fp16")
    assert type(open_launcher(Cache(tmp_path), "cuda:1")) is not workers.WorkerPool
    with pytest.raises(VPetError, match="mix GPUs and the CPU"):
        open_launcher(Cache(tmp_path), "cuda:0,cpu")


def _parent(root, jobs):
    os.setsid()
    os.dup2(os.open(root / "stderr", os.O_WRONLY | os.O_CREAT), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    workers._SPAWN = multiprocessing.get_context("fork")  # of a process that has only done imports
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(open_launcher(Cache(root), "cpu,cpu")) as opened,
    ):
        opened.run([[job] for job in jobs], silent)


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.kill, signal.SIGKILL, -9), (os.kill, signal.SIGTERM, 143), (os.killpg, signal.SIGINT, 0)],
)
def test_no_worker_outlives_its_parent(tmp_path, errand, send, number, status):
    jobs = [errand(name, "wait") for name in "ab"]
    (parent := FORKS.Process(target=_parent, args=(tmp_path, jobs))).start()
    until(lambda: len(list(tmp_path.glob("entries/*/.*"))) == 2)
    send(parent.pid, number)
    until(lambda: parent.exitcode is not None and all(ended(job.attempts()[0]) for job in jobs), 20)
    assert parent.exitcode == status and (tmp_path / "stderr").read_text() == ""
    assert number == signal.SIGKILL or not list(tmp_path.glob("entries/*/.*"))


SCRIPT = """
import torch, vpet_fast
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.objectives import FixMatch
from vpet_fast.tuners import TUNERS
from vpet_fast.tuners import AdaptFormer

SCALE = 0.5

class Halved(FixMatch):
    def loss(self, step):
        return SCALE * super().loss(step)

class Mine(AdaptFormer):
    pass

OBJECTIVES["halved"], TUNERS["mine"] = Halved(), Mine()
torch.set_num_threads(2)
for name, devices in (("one", "cpu"), ("two", "cpu,cpu")):
    for method in ("pet", "halved"):
        results = vpet_fast.sweep(cache=name, out=name + method, devices=devices, method=method, **{})
        print(results["jobs"], results["accuracy"])
"""


def test_an_unguarded_script_with_its_own_methods_gives_the_same_bits_on_two_workers(
    tmp_path, class_folders, tiny_settings
):
    grid = {"epochs": 1, "batch": 7, "lr": 1e-2, "rank": [4, 16], "drop_path": 0.1, "augment": "strong"}
    settings = {"dataset": str(class_folders), "shots": 3, "peft": "mine,lora", "progress": False}
    (tmp_path / "script.py").write_text(SCRIPT.format(tiny_settings | settings | {"teachers": grid}))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_WAIT_POLICY": "PASSIVE"}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.splitlines()
    assert len(lines) == 4 and lines[:2] == lines[2:]
    assert contents(Cache(tmp_path / "one")) == contents(Cache(tmp_path / "two")) != {}


def test_workers_start_without_signal_masks_and_their_warnings_arrive_once(
    launcher, errand, monkeypatch, caplog
):
    monkeypatch.delattr(signal, "pthread_sigmask")  # as on Windows
    selection.say_once.cache_clear()
    launcher.run([[errand(name, "warn")] for name in "ab"], silent)
    assert caplog.messages == ["going on without it"]

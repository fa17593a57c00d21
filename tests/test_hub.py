"""Downloads, from a loopback mock of the hub."""

import dataclasses
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download, hf_api

from mock_hub import MockHub, write_sun397
from test_sources import assert_labels_match_pixels, tar_copy
from vpet_fast.data import BENCHMARK, Unreadable, open_dataset
from vpet_fast.errors import VPetError

SUN = "dpdl-benchmark/sun397"


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repos")
    rows = {"train": 175, "validation": 24, "test": 50}
    return {
        SUN: write_sun397(folder / "sun", rows, 5, shard_rows=90, size=8),
        "me/set": tar_copy(folder / "set"),
    }


@pytest.fixture
def hub(repos, tmp_path, monkeypatch):
    small = dataclasses.replace(BENCHMARK["sun397"], classes=5, train=160, validation=40, test=50, pooled=199)
    monkeypatch.setitem(BENCHMARK, "sun397", small)
    with MockHub(repos) as server:
        # The client reads its address and folders from the environment once, on import.
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(
            file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False
        )  # before 1.0
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.fixture
def load(tmp_path_factory):
    """Opens a data set with an empty index of ours each time."""
    return lambda name, **options: open_dataset(name, cache_dir=tmp_path_factory.mktemp("index"), **options)


def test_sun397_is_announced_downloaded_once_and_then_opens_offline(hub, load, caplog, tmp_path):
    data = load("sun397")
    assert (len(data.labeled), len(data.pool), len(data.validation), len(data.test)) == (15, 159, 40, 50)
    assert "This copy has 199 images for pool and validation; the paper had 200." in data.notes
    assert "at 7e6af6a249" in data.source and str(tmp_path) not in data.source
    assert not any(isinstance(pixels, Unreadable) for pixels in data.pool.read(8))
    size = sum(file.stat().st_size for file in hub.repos[SUN].rglob("*.*"))
    assert load("sun397").pool.digest == data.pool.digest
    assert caplog.text.count(f"Downloading {size / 1000:.3g}kB of {SUN}") == 1
    assert len(hub.downloads) == 5

    constants.HF_HUB_OFFLINE = True
    offline = load("sun397")
    assert (offline.pool.digest, offline.notes) == (data.pool.digest, data.notes)


@pytest.mark.parametrize("name", ["sun397", f"hf:{SUN}"])
@pytest.mark.parametrize("absent", ["", "train-00001", "validation", "test", "train"])
def test_a_cache_that_another_program_filled_is_used_only_if_whole(hub, load, tmp_path, name, absent):
    snapshot = tmp_path / "hub/datasets--dpdl-benchmark--sun397/snapshots" / ("b" * 40)
    shutil.copytree(hub.repos[SUN], snapshot)
    constants.HF_HUB_OFFLINE = True
    if not absent:
        assert len(load(name, shots=1).test) == 50
        return
    for file in snapshot.glob(f"data/{absent}*"):
        file.unlink()
    with pytest.raises(VPetError, match=r"cannot get .*offline.* lacks"):
        load(name, shots=1)


def test_a_broken_download_is_never_used_and_goes_on_where_it_stopped(hub, load):
    hub.failing = {"train/10.tar"}
    with pytest.raises(VPetError, match=r"cannot get me/set .*410.*--data-dir"):
        load("hf:me/set", shots=1)
    with pytest.raises(VPetError, match="dry run does not download"):
        load("hf:me/set", shots=1, download=False)
    hub.failing = set()
    data = load("hf:me/set", shots=1)
    assert len(hub.downloads) == len(set(hub.downloads)) == 4
    assert_labels_match_pixels(data)
    if hasattr(huggingface_hub, "get_cached_repo_tree"):  # Nothing else shows that these tar files are all.
        constants.HF_HUB_OFFLINE = True
        offline = load("hf:me/set", shots=1)
        assert offline.pool.digest == data.pool.digest and "last download" in offline.notes[0]


def test_a_download_that_does_not_fit_is_not_started(hub, load, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(VPetError, match=r"needs [\d.]+kB more .* 1\.00kB free"):
        load("sun397")
    assert not hub.downloads


def test_a_pinned_revision_that_is_gone_is_replaced_with_a_note(hub, load):
    hub.revisions[SUN] = "c" * 40
    data = load("sun397")
    assert "at cccccccccc" in data.source and "pinned revision 7e6af6a249" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [("hf:me/set", "gated.*hf auth login"), ("hf:me/typo", "no such repository"), ("hf:a b", "OWNER/NAME")],
)
def test_an_error_keeps_its_cause(hub, load, name, message):
    hub.gated = {"me/set"}
    with pytest.raises(VPetError, match=message) as caught:
        load(name, shots=1)
    assert caught.value.__cause__ and "\n" not in str(caught.value)

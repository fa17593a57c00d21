"""A short seeded version of the drill in fault_drill.py, which raises `Fault` at any wrong outcome."""

import pytest

import fault_drill


@pytest.fixture(scope="module")
def drill(tmp_path_factory):
    return fault_drill.Drill(tmp_path_factory.mktemp("faults"), "v-pet", seed=0)


def test_kills(drill):
    tally = drill.kills(4)
    assert tally["restarts that found finished work"] > 0 and tally["sweeps finished after kills"] > 0


def test_damaged_entries(drill):
    assert drill.damage(5)["rebuilt"] > 0


def test_a_full_disk(drill):
    if not drill.full_disk()["full disks"]:
        pytest.skip("mounting a small disk needs root")


def test_sweeps_at_once(drill):
    assert drill.at_once(2)["entries that several sweeps wrote"] > 0


def test_prunes_beside_a_sweep(drill):
    assert drill.pruned()["entries made again"] > 0


def test_the_drill_notices_one_wrong_entry(drill, monkeypatch):
    name = drill.unbroken.written()[-1]
    monkeypatch.setitem(drill.contents, name, ("{}", {}))
    with pytest.raises(fault_drill.Fault, match="wrong entries"):
        drill.check(drill.unbroken)

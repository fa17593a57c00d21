"""Inputs larger than memory: they stream from the cache, and no job holds all of them."""

import tracemalloc

import numpy as np
import pytest

from conftest import DEVICES
from vpet_fast.cache import Cache
from vpet_fast.devices import Runtime
from vpet_fast.engine import loader


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("share", [0, 0.25])
def test_a_mapped_entry_feeds_the_rows_asked_for(tmp_path, monkeypatch, device, share):
    monkeypatch.setattr(loader, "RESIDENT_SHARE", share)
    rng, cache = np.random.default_rng(0), Cache(tmp_path)
    arrays = {"pixels": rng.integers(0, 256, (50, 3, 41, 41), np.uint8), "labels": np.arange(50) % 7}
    with cache.write("pixels", "key") as entry:
        for name, array in arrays.items():
            entry.add(name, array)
    mapped = list(cache.read("pixels", "key", "").arrays.values())
    assert all(map(loader.mapping_of, mapped)) and not any(map(loader.mapping_of, arrays.values()))
    source, order = (
        loader.BatchLoader(mapped, Runtime.on(device), random_reads=450),
        [rng.permutation(50).reshape(2, 25) for _ in range(9)],
    )
    for rows, batch in zip(order, [source(rows) for rows in order], strict=True):
        for tensor, array in zip(batch, [np.arange(50), *arrays.values()], strict=True):
            np.testing.assert_array_equal(tensor.cpu(), array[rows])


def test_an_entry_is_written_and_verified_in_pieces(tmp_path):
    cache, piece = Cache(tmp_path), np.ones((1, 2**20), np.uint8)
    tracemalloc.start()
    try:
        with cache.write("pixels", "key") as entry:
            entry.reserve("inputs", (40, 2**20), np.uint8)
            for _ in range(40):
                entry.append("inputs", piece)
        assert cache.read("pixels", "key", "").arrays["inputs"].shape == (40, 2**20)
        assert tracemalloc.get_traced_memory()[1] < 4 * piece.nbytes
    finally:
        tracemalloc.stop()

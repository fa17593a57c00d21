"""Picking and guessing, against plain float64 and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

from vpet_fast.labeling import guessing, picking, similarity
from vpet_fast.labeling.guessing import guess
from vpet_fast.labeling.picking import Picker
from vpet_fast.labeling.similarity import Points

NONE = np.empty(0, int)


def clusters(sizes, seed=0, noise=0.5, width=24):
    """Unit rows around one direction a cluster, in random order, and each row's cluster."""
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    points = rng.normal(size=(len(sizes), width))[truth] + rng.normal(0, noise, (len(truth), width))
    return torch.tensor(points / np.linalg.norm(points, axis=1, keepdims=True)).float(), truth


@pytest.mark.parametrize("seed", range(5))
def test_each_pick_raises_the_coverage_most(seed):
    rng = np.random.default_rng(seed)
    points, _ = clusters(rng.integers(1, 100, 6), seed)
    taken, barred = rng.permutation(len(points))[:seed], rng.random(len(points)) < 0.3
    kernel = rbf_kernel(points.double(), gamma=0.5)
    weights = np.maximum(kernel**4 - np.exp(-4), 0).sum(1) ** -picking.RARITY
    have = list(taken)
    for pick in Picker(points).pick(25, taken, barred):
        coverage = np.maximum(kernel, kernel[have].max(0, initial=0)) @ weights
        coverage[barred] = coverage[have] = 0
        assert coverage[pick] == pytest.approx(coverage.max(), rel=1e-5)
        have.append(pick)
    assert len(have) == seed + 25


def test_small_clusters_are_picked_before_a_large_one_is_divided(monkeypatch):
    pools = [clusters([400, 400, 4, 4, 4], seed, noise=0.6) for seed in range(5)]

    def found():
        return sum(len(set(truth[Picker(x).pick(8, NONE, truth < 0)])) - 2 for x, truth in pools)

    weighted = found()
    monkeypatch.setattr(picking, "RARITY", 0.0)
    assert weighted >= max(13, found() + 3)


@pytest.mark.parametrize("count", [1, 30, 500])
def test_a_large_pool_is_picked_a_sample_at_a_time(monkeypatch, count):
    monkeypatch.setattr(picking, "SAMPLE", 32)
    monkeypatch.setattr(picking, "PICKS", 4)
    points, _ = clusters([50, 50, 50])
    barred, taken = np.arange(150) % 5 == 0, np.array([1, 149])
    picks = Picker(points).pick(count, taken, barred)
    assert len(set(picks)) == len(picks) == min(count, 118)
    assert not barred[picks].any() and not set(picks) & set(taken)
    assert max(picks) < picking.images_needed(2 + count)


def test_images_beyond_the_sample_join_their_cluster(monkeypatch):
    monkeypatch.setattr(similarity, "SAMPLE", 64)
    monkeypatch.setattr(similarity, "COMPONENTS", 6)
    features, truth = clusters([100, 100, 100], noise=0.3)
    points = Points.of([features.half().numpy()])
    labelled = np.unique(truth, return_index=True)[1]
    plain, smooth = (
        (guess(each, labelled, np.arange(3)).classes[64:, 0] == truth[64:]).mean() for each in points
    )
    assert smooth > max(plain, 0.8)
    assert points.likeness(np.array([70, 200])).argsort()[-2:].tolist() in ([70, 200], [200, 70])


@pytest.mark.parametrize("count", [1, 2, 9, 40])
def test_tiny_and_identical_pools_can_be_picked(count):
    for features in (np.ones((count, 8), np.float16), clusters([count])[0].half().numpy()):
        picks = Picker(Points.of([features]).smooth).pick(50, NONE, np.zeros(count, bool))
        assert sorted(picks) == list(range(count))


def test_guesses_and_doubts_are_kernel_ridge_regression_and_its_leave_one_out():
    points, truth = clusters([40, 30, 20, 10], noise=1.2)
    x, rows = points.double().numpy(), np.arange(0, 100, 3)
    targets = np.eye(4)[truth[rows]]
    model = KernelRidge(alpha=guessing.RIDGE, kernel="rbf", gamma=0.5)
    found = guess(points, rows, 10 * truth[rows])
    scores = model.fit(x[rows], targets).predict(x)
    assert (found.classes == 10 * np.argsort(-scores)[:, :3]).all()
    assert found.margin == pytest.approx(np.diff(np.sort(scores))[:, -1], abs=2e-3)
    for at, row in enumerate(rows):
        (left_out,) = model.fit(x[np.delete(rows, at)], np.delete(targets, at, 0)).predict(x[[row]])
        others = left_out - 9 * targets[at]
        assert found.rival[at] == 10 * others.argmax()
        assert found.doubt[at] == pytest.approx(others.max() - left_out[truth[row]], abs=2e-3)


def test_many_labels_still_find_a_rare_class_and_a_wrong_label(monkeypatch):
    monkeypatch.setattr(guessing, "CENTRES", 12)
    monkeypatch.setattr(guessing, "SAMPLE", 64)
    points, truth = clusters([200, 200, 8])
    labels = truth[:300].copy()
    labels[wrong := np.flatnonzero(labels == 0)[-1]] = 1
    found = guess(points, np.arange(300), labels)
    assert (found.classes[:, 0] == truth).all()
    assert np.flatnonzero(found.doubt > 0).tolist() == [wrong] and found.rival[wrong] == 0

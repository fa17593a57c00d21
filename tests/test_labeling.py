"""The graph, the heads and the refinement of labels, against scikit-learn and closed forms."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from conftest import DEVICES
from vpet_fast.devices.neighbours import neighbours
from vpet_fast.labeling import blocks, heads
from vpet_fast.labeling.blocks import Top, reader
from vpet_fast.labeling.graph import Graph, embed
from vpet_fast.labeling.refinement import Refiner
from vpet_fast.recipes.fast import REFINEMENT

CPU = torch.device("cpu")


def blobs(sizes, width=24, seed=0, distance=2.0):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    centres = distance * rng.normal(size=(len(sizes), width))
    return normalize(centres[labels] + rng.normal(size=(len(labels), width))).astype(np.float32), labels


def refined(points, truth, shots=2, shares=(), device=CPU):
    """The probabilities of a logistic regression on a few labels, before and after the refinement."""
    classes = truth.max() + 1
    shots = np.broadcast_to(shots, classes)
    rows = np.concatenate([np.flatnonzero(truth == c)[:n] for c, n in enumerate(shots)])
    votes = (
        LogisticRegression(alpha=1 / 30)
        .fit(points[rows], truth[rows])
        .predict_proba(points)
        .astype(np.float32)
    )
    top = Refiner([points], rows, truth[rows], classes, shares, REFINEMENT, device).refine(votes)
    return votes, top.dense(slice(None), slice(0, classes)).cpu().numpy()


def test_the_embedding_is_scikit_learns_whitened_pca():
    features = [blobs([20] * 4, width, seed=width)[0].astype(np.float16) for width in (24, 16)]
    ours = embed(features, 10, CPU).double().numpy()
    theirs = np.hstack(
        [normalize(PCA(10, whiten=True).fit_transform(normalize(x.astype(float)))) for x in features]
    )
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T / 2, atol=3e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_spreading_equals_the_closed_form(device):
    points = blobs([50] * 5)[0]
    start = np.random.default_rng(1).dirichlet(np.ones(5), 250).astype(np.float32)
    graph = Graph(torch.tensor(points, device=device), 8, 3.0)
    ours = graph.spread(torch.tensor(start, device=device), 0.8, 60).cpu()

    links = kneighbors_graph(points, 8, metric="cosine").toarray() * (points @ points.T) ** 3
    links += links.T
    links /= np.sqrt(np.outer(links.sum(1), links.sum(1)))
    np.testing.assert_allclose(ours, 0.2 * np.linalg.solve(np.eye(250) - 0.8 * links, start), atol=2e-3)


def test_cohesion_is_one_for_the_clusters_and_zero_for_chance():
    points, labels = blobs([300, 100, 20])
    graph, shuffled = Graph(torch.tensor(points), 8, 3.0), np.random.default_rng(0).permutation(labels)
    assert graph.cohesion(torch.tensor(labels), 3) == pytest.approx(1)
    assert graph.cohesion(torch.tensor(shuffled), 3) == pytest.approx(0, abs=0.05)


def test_the_inverted_index_finds_nearly_the_same_neighbours(monkeypatch):
    points = blobs([125] * 20)[0].astype(np.float16)
    exact = neighbours(points, 10, CPU)
    monkeypatch.setattr("vpet_fast.devices.neighbours.EXACT_SEARCH", 1000)
    found = neighbours(points, 10, CPU)
    assert (found[:, :, None] == exact[:, None]).any(-1).float().mean() > 0.9
    assert (found != torch.arange(2500)[:, None]).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_top_classes_are_the_same_in_any_blocks(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    count, classes, k = rng.integers(2, 40, 3).tolist()
    scores = torch.tensor(rng.normal(size=(count, classes)))
    monkeypatch.setattr(blocks, "ROWS", 7)
    monkeypatch.setattr(blocks, "VALUES", 3 * count)
    expected = np.where(scores.numpy() >= np.sort(scores)[:, -min(k, classes), None], scores, 0)
    by_classes = Top.by_classes(lambda columns: scores[:, columns], count, classes, k)
    for top in (Top.by_rows(scores.__getitem__, count, k), by_classes):
        np.testing.assert_array_equal(top.dense(slice(None), slice(0, classes)), expected)


def test_the_discriminant_is_scikit_learns():
    points, labels = blobs([200, 60, 30], 8, distance=0.5)
    members = reader(np.eye(3)[labels], CPU)
    weight, bias, sizes, _ = heads.discriminant(reader(points, CPU), members, len(points), 1e-6)
    ours = softmax(points @ weight.T.numpy() + (bias + sizes.log()).numpy(), 1)
    theirs = LinearDiscriminantAnalysis(solver="lsqr").fit(points.astype(float), labels).predict_proba(points)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_the_probe_is_scikit_learns_logistic_regression():
    points, labels = blobs([9, 4, 1, 6], distance=0.5)
    weight, bias = heads.fit_to_labels(5 * points + 1, labels, 4, 2.0, CPU)
    theirs = LogisticRegression(alpha=2, tol=1e-8, max_iter=1000).fit(5 * points.astype(float) + 1, labels)
    others = 5 * blobs([30], seed=1)[0] + 1
    np.testing.assert_allclose(
        softmax(others @ weight.T.numpy() + bias.numpy(), 1), theirs.predict_proba(others), atol=2e-3
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("sizes", "shots"),
    [([100] * 10, 2), ([170, 9], 2), (np.geomspace(170, 4, 10).astype(int), 2), ([100] * 10, [1, 20] * 5)],
    ids=["even", "19:1", "40:1", "uneven-labels"],
)
def test_the_refinement_beats_its_teacher_on_digits_whatever_their_mix(sizes, shots, device):
    digits, truth, gains = load_digits(), np.repeat(np.arange(len(sizes)), sizes), []
    for rng in map(np.random.default_rng, range(24)):
        classes = [rng.permutation(digits.data[digits.target == digit]) for digit in rng.permutation(10)]
        points = normalize(np.vstack([images[:size] for images, size in zip(classes, sizes, strict=False)]))
        before, after = (p.argmax(1) for p in refined(points, truth, shots, device=torch.device(device, 0)))
        gains.append([f(truth, after) - f(truth, before) for f in (accuracy_score, balanced_accuracy_score)])
    assert (np.mean(gains, 0) > 0).all()


def test_small_blocks_give_the_same_labels(monkeypatch):
    points, truth = blobs([30] * 13, distance=0.8)
    whole = refined(points, truth)[1]
    monkeypatch.setattr(blocks, "ROWS", 64)
    monkeypatch.setattr(blocks, "VALUES", 4 * len(points))
    np.testing.assert_allclose(refined(points, truth)[1], whole, atol=0.02)


def test_a_given_share_is_kept_by_the_labels_and_by_the_head():
    points, truth = blobs([420, 90, 90], distance=0.15)
    free, told = (refined(points, truth, shares=shares)[1] for shares in ((), ((0, 0.7),)))
    assert abs(free[:, 0].mean() - 0.7) > 0.1 and told[:, 0].mean() == pytest.approx(0.7, abs=0.02)
    weight, bias = heads.fit_to_pool(points, told, 0.05, ((0, 0.7),), CPU)
    guesses = (points @ weight.T.numpy() + bias.numpy()).argmax(1)
    assert (guesses == 0).mean() == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize("count", [2, 3, 50])
def test_a_tiny_pool_of_identical_images_gives_probabilities(count):
    features, rows = np.ones((count, 8), np.float16), np.arange(2)
    top = Refiner([features], rows, rows, 2, (), REFINEMENT, CPU).refine(np.full((count, 2), 0.5, np.float32))
    targets = top.dense(slice(None), slice(0, 2)).numpy()
    np.testing.assert_allclose(targets.sum(1), 1, atol=1e-6)
    np.testing.assert_array_equal(targets[:2], np.eye(2))
    assert all(part.isfinite().all() for part in heads.fit_to_pool(features, targets, 1.0, (), CPU))

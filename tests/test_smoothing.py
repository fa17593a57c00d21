import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from conftest import DEVICES
from vpet_fast.labeling import propagation
from vpet_fast.recipes.fast import PROPAGATION

CPU = torch.device("cpu")


def blobs(count, classes, width=24, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    return normalize(2 * rng.normal(size=(classes, width))[labels] + rng.normal(size=(count, width))), labels


def test_the_embedding_is_scikit_learns_whitened_pca():
    features = [blobs(80, 4, width, seed=width)[0].astype(np.float16) for width in (24, 16)]
    ours = propagation.embed(features, 4, CPU).astype(float)
    theirs = np.hstack(
        [normalize(PCA(10, whiten=True).fit_transform(normalize(x.astype(float)))) for x in features]
    )
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T / 2, atol=3e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("classes", "values"), [(3, 2**26), (13, 2**26), (13, 4 * 260)])
def test_propagation_equals_the_closed_form(monkeypatch, classes, values, device):
    monkeypatch.setattr(propagation, "_VALUES", values)
    points, labels = blobs(260, classes)
    targets = np.random.default_rng(1).dirichlet(np.ones(classes), 260).astype(np.float32)
    rows = np.arange(3, 3 + classes)
    shares, chosen = propagation.smooth(
        targets, points, rows, labels[rows], 0.5, PROPAGATION, torch.device(device, 0)
    )
    ours = torch.zeros(260, classes).scatter_(1, chosen, shares).numpy()

    graph = kneighbors_graph(points, 10, metric="cosine").toarray()
    graph += graph.T
    graph /= np.sqrt(np.outer(graph.sum(1), graph.sum(1)))
    known = targets.astype(float)
    known[rows] = np.eye(classes)[labels[rows]]
    expected = np.linalg.solve(np.eye(260) - 0.8 * graph, known)
    expected = (expected / np.sqrt(expected.sum(0))) ** 3
    expected[rows] = known[rows]
    expected[expected < np.sort(expected)[:, -min(10, classes), None]] = 0
    assert np.mean(np.abs(ours - normalize(expected, "l1")) < 1e-3) > 0.999  # near-ties at the cut aside


def test_the_inverted_index_finds_nearly_the_same_neighbours(monkeypatch):
    points = blobs(2500, 20)[0].astype(np.float16)
    exact = propagation.neighbours(points, 10, CPU)
    monkeypatch.setattr("vpet_fast.devices.neighbours.EXACT_SEARCH", 1000)
    found = propagation.neighbours(points, 10, CPU)
    assert (found[:, :, None] == exact[:, None]).any(-1).float().mean() > 0.9
    assert (found != torch.arange(2500)[:, None]).all()


@pytest.mark.parametrize("count", [2, 3, 50])
def test_a_tiny_pool_of_identical_images_gives_probabilities(count):
    points = propagation.embed([np.ones((count, 8), np.float16)], 2, CPU)
    shares, chosen = propagation.smooth(
        np.full((count, 2), 0.5, np.float32), points, np.arange(2), np.arange(2), 0.5, PROPAGATION, CPU
    )
    np.testing.assert_allclose(shares.sum(1), 1, atol=1e-6)
    assert chosen[:2, 0].tolist() == [0, 1] and (shares[:2, 0] == 1).all()

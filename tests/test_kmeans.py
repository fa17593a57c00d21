import numpy as np
import pytest
import torch
from sklearn import datasets, metrics
from sklearn.cluster import KMeans

from bench.validators import synthetic
from vpet_fast.devices import Runtime, faiss_index
from vpet_fast.errors import VPetError
from vpet_fast.validators import kmeans

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["auto", "plain"])
def engine(request):
    """Lloyd's iterations are FAISS's under the first and PyTorch's under the second."""
    with Runtime.on(DEVICE, engine=request.param).active():
        yield


def cluster(x, k, seed=0):
    return kmeans.cluster(torch.as_tensor(x, device=DEVICE)[None], k, seed)[0].cpu().numpy()


def inertia(x, labels):
    return sum(((x[labels == c] - x[labels == c].mean(0)) ** 2).sum() for c in np.unique(labels))


def features(rows, width, classes, seed=0):
    return torch.nn.functional.normalize(synthetic(rows, width, classes, seed)[0])


@pytest.mark.parametrize(
    ("make", "k"),
    [
        (lambda: datasets.load_digits().data, 10),
        (lambda: features(1880, 128, 47).numpy(), 47),
        (lambda: features(1500, 64, 200).numpy(), 200),
        (lambda: features(3000, 16, 3).numpy(), 3),  # more than FAISS's 256 points a cluster
    ],
)
@pytest.mark.parametrize("rough_work", [0, kmeans._ROUGH_WORK])
def test_inertia_is_within_one_percent_of_scikit_learn(make, k, engine, rough_work, monkeypatch):
    monkeypatch.setattr(kmeans, "_ROUGH_WORK", rough_work)
    x = make()
    ours = np.mean([inertia(x, cluster(x, k, seed)) for seed in range(5)])
    theirs = np.mean([KMeans(k, n_init=1, random_state=seed).fit(x).inertia_ for seed in range(5)])
    assert ours <= 1.01 * theirs


@pytest.mark.parametrize("offset", [0, 1e5])
def test_finds_every_tight_cluster_however_small(offset, engine):
    sizes = [1000, 300] + [20] * 30 + [2] * 68
    centres = np.random.default_rng(0).normal(size=(100, 32))
    x, truth = datasets.make_blobs(sizes, centers=centres, cluster_std=0.01, random_state=0)
    assert metrics.adjusted_rand_score(truth, cluster(x + offset, 100)) == 1


def test_labels_depend_on_the_seed_and_not_on_the_stack(engine):
    x = torch.stack([features(501, 33, 40, seed) for seed in range(3)]).to(DEVICE)
    before, labels = x.clone(), kmeans.cluster(x, 40, 1)
    assert x.equal(before)
    assert labels.equal(torch.cat([kmeans.cluster(trial[None], 40, 1) for trial in x]))
    assert not labels.equal(kmeans.cluster(x, 40, 2))


@pytest.mark.parametrize(("distinct", "rows", "k"), [(1, 1, 1), (1, 50, 5), (3, 30, 8), (6, 6, 6), (3, 6, 6)])
def test_few_distinct_points_stay_apart_in_silence(distinct, rows, k, capfd, engine):
    truth = np.arange(rows) % distinct
    labels = cluster(features(distinct, 8, 2)[truth], k)
    assert metrics.adjusted_rand_score(truth, labels) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("x", "k", "message"),
    [
        (torch.ones(5, 2), 2, "shape"),
        (torch.ones(1, 5, 2), 6, "6 clusters of 5 rows"),
        (torch.full((1, 5, 2), torch.nan), 2, "finite"),
    ],
)
def test_refusals(x, k, message):
    with pytest.raises(VPetError, match=message):
        kmeans.cluster(x, k, 0)


@pytest.mark.parametrize(
    ("device", "gpus", "capability", "expected"),
    [
        ("cuda", 1, (7, 0), True),
        ("cuda:1", 2, (9, 0), True),
        ("cuda", 1, (6, 1), False),
        ("cuda", 1, (10, 0), False),
        ("cuda", 0, (9, 0), False),
        ("cpu", 0, (6, 1), True),
    ],
)
def test_faiss_is_used_only_where_it_has_code(device, gpus, capability, expected, monkeypatch):
    monkeypatch.setattr("faiss.get_num_gpus", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert faiss_index.usable(torch.device(device)) == expected


@pytest.mark.parametrize("shape", [(2, 700, 400), (2, 301, 33), (1, 40, 1), (1, 2, 5)])
def test_byte_and_float_products_choose_the_same_centres(shape):
    grid, norms = kmeans._quantise(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    k, key = min(shape[1], 30), torch.tensor(0)
    assert kmeans._seed(grid.to(torch.int8), norms, k, key).equal(kmeans._seed(grid.float(), norms, k, key))

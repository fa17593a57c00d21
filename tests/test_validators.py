import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics, preprocessing
from sklearn.cluster import KMeans

from bench.validators import contenders, synthetic
from vpet_fast import validators
from vpet_fast.errors import VPetError
from vpet_fast.validators import NAMES, kmeans, mean_rank, score

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore:The number of unique classes")


def stack(trials=2, rows=300, width=24, classes=7):
    """Features, logits, and clusters that follow the predictions more often than not."""
    made = [synthetic(rows, width, classes, seed) for seed in range(trials)]
    features, logits = (torch.stack(parts) for parts in zip(*made, strict=True))
    blur = 3 * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    return features.to(DEVICE), logits.to(DEVICE), (logits + blur).argmax(2).to(DEVICE)


def oracle(features, logits, clusters):
    features, logits, clusters = (x.cpu().numpy() for x in (features.double(), logits.double(), clusters))
    z, predictions = preprocessing.normalize(features), logits.argmax(1)
    s = np.linalg.svd(z, compute_uv=False)
    p = s / s.sum() + 1e-7
    scores = {
        "rankme": np.exp(-(p * np.log(p)).sum()),
        "ami": metrics.adjusted_mutual_info_score(predictions, clusters),
        "ari": metrics.adjusted_rand_score(predictions, clusters),
        "v_measure": metrics.v_measure_score(predictions, clusters),
        "fmi": metrics.fowlkes_mallows_score(predictions, clusters),
        "bnm": np.linalg.norm(special.softmax(logits, 1), "nuc") / len(z),
    }
    if 1 < len(set(clusters)) < len(z):
        scores["chi"] = metrics.calinski_harabasz_score(z, clusters)
    return scores


def assert_agrees(features, logits, clusters, but=None):
    ours = score(features, logits, clusters)
    assert tuple(ours) == NAMES
    assert all(x.isfinite().all() and x.device == features.device for x in ours.values())
    for t, trial in enumerate(zip(features, logits, clusters, strict=True)):
        for name, value in oracle(*trial).items():
            assert name == but or ours[name][t].item() == pytest.approx(value, rel=1e-5, abs=1e-6), name
    return ours


@pytest.mark.parametrize("shape", [(3, 1001, 131, 47), (2, 20, 64, 5), (1, 9, 3, 30), (2, 1, 1, 1)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_equals_scikit_learn(shape, dtype):
    features, logits, clusters = stack(*shape)
    features, logits = features.to(dtype), logits.to(dtype)
    before = features.clone(), logits.clone()
    assert_agrees(features, logits, clusters)
    assert features.equal(before[0]) and logits.equal(before[1])


@pytest.mark.parametrize("predictions", ["mixed", "one", "alone"])
@pytest.mark.parametrize("groups", ["mixed", "one", "alone", "same", "odd ids"])
def test_limiting_partitions(predictions, groups):
    features, logits, clusters = stack(1, 40, 8, 40)
    alone = torch.arange(40, device=DEVICE)[None]
    wanted = {"mixed": logits.argmax(2) % 5, "one": 0 * alone + 3, "alone": alone}[predictions]
    logits = logits + 100 * torch.nn.functional.one_hot(wanted, 40)
    options = {"mixed": clusters % 6, "one": 0 * alone, "alone": alone, "same": 39 - wanted}
    clusters = options.get(groups, (clusters - 20) * 10**12)
    # Between two partitions into single points AMI is 0 / 0, and scikit-learn's is rounding error.
    undefined = predictions == "alone" and groups in ("alone", "same")
    ours = assert_agrees(features, logits, clusters, but="ami" if undefined else None)
    assert not undefined or ours["ami"] == 1


@pytest.mark.parametrize("spread", [1e-2, 1e-4, 1e-6, 1e-7])
def test_nearly_collapsed_features_and_logits(spread):
    features, logits, clusters = stack(1, 600, 384)
    assert_agrees(features[:, :1] + spread * features, logits[:, :1] + spread * logits, clusters)


def test_rank_deficient_features():
    features, logits, clusters = stack(1, 600, 384)
    features[:, 5] = 0
    assert_agrees(features[..., :3] @ features[0, 10:13], logits, clusters)
    assert_agrees(features[..., :2].repeat(1, 1, 192), logits, clusters)


def test_collapsed_features_score_below_sound_ones():
    features, logits, clusters = stack(3)
    features[1], features[2] = features[0, 0], 0
    assert_agrees(features[1:2], logits[1:2], clusters[1:2], but="chi")  # CHI is 0 / 0
    scores = score(features, logits)
    for name in ("rankme", "ami", "chi"):
        assert (scores[name][1:] < scores[name][0]).all()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-3, 3)), min_size=6, max_size=50))
def test_any_two_labellings(pairs):
    predictions, clusters = torch.tensor(pairs, device=DEVICE).T[:, None]
    assert_agrees(stack(1, len(pairs), 5)[0], torch.nn.functional.one_hot(predictions, 5).float(), clusters)


def test_default_clusters_are_k_means_of_the_normalised_features():
    features, logits, _ = stack()
    lengths = torch.linspace(0.1, 10, features.shape[1], device=DEVICE)[:, None]
    clusters = kmeans.cluster(torch.nn.functional.normalize(features, dim=2), logits.shape[2], seed=3)
    torch.testing.assert_close(score(features * lengths, logits, seed=3), score(features, logits, clusters))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_trial_ignores_its_neighbours(poison, monkeypatch):
    features, logits, _ = stack(5)
    features[0, 17, 3] = logits[3, 299, 6] = poison
    together = score(features, logits)
    assert all(x.isnan().tolist() == [True, False, False, True, False] for x in together.values())
    for t in range(5):
        alone = score(features[t : t + 1], logits[t : t + 1])
        for name in NAMES:
            torch.testing.assert_close(alone[name][0], together[name][t], rtol=0, atol=0, equal_nan=True)
    monkeypatch.setattr(validators.scores, "_GROUP_VALUES", 2 * features[0].numel())
    backwards = {name: x.flip(0) for name, x in score(features.flip(0), logits.flip(0)).items()}
    torch.testing.assert_close(backwards, together, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(9, 4), (1, 9, 3)], "features must"),
        ([(1, 0, 4), (1, 0, 3)], "features must"),
        ([(1, 9, 4), (9, 3)], "logits must"),
        ([(1, 9, 4), (1, 8, 3)], "but logits have"),
        ([(1, 9, 4), (1, 9, 3), (9,)], "clusters must"),
        ([(1, 2, 4), (1, 2, 3)], "3 clusters of 2 rows"),
    ],
)
def test_wrong_shapes(shapes, message):
    with pytest.raises(VPetError, match=message):
        score(*(torch.ones(shape) for shape in shapes))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=1, max_size=12), st.sampled_from([1, 2]))
def test_mean_rank_equals_scipy(trials, power):
    table = np.array(trials).T
    expected = (stats.rankdata(-table, "min", axis=1) ** power).mean(0)
    assert mean_rank(dict(zip("abc", table.tolist(), strict=True)), power) == pytest.approx(expected)


def test_a_diverged_trial_ranks_strictly_last():
    ranks = mean_rank({"a": [9, 1, 2, np.nan], "b": [np.inf, 1, 2, np.nan]})
    assert ranks.tolist() == [4, 2, 1, 4]
    assert mean_rank({"a": [np.nan, np.nan]}).tolist() == [2, 2]


@pytest.mark.parametrize("scores", [{}, {"a": [1, 2], "b": [1]}, {"a": 1}])
def test_mean_rank_refuses_ragged_scores(scores):
    with pytest.raises(VPetError, match="one score a trial"):
        mean_rank(scores)


def test_the_benchmark_contenders_do_the_same_job(monkeypatch):
    def as_the_peer(points, k, seed):
        labels = [KMeans(k, n_init=1, random_state=0).fit_predict(x) for x in points.cpu().numpy()]
        return torch.tensor(np.stack(labels), device=DEVICE).long()

    monkeypatch.setattr(kmeans, "cluster", as_the_peer)
    run = contenders(2, torch.device(DEVICE), rows=400, width=32, classes=10)
    ours, peer = run["ours"](), run["peer"]()
    for name in NAMES:
        assert ours[name] == pytest.approx([trial[name] for trial in peer], rel=1e-4)


@pytest.mark.parametrize(
    ("last", "reserves", "expected"),
    [([9, 9, 1.5], 0, 2), ([9, 9, 1.5], 1, 1), ([9, 9, 9], 1, 2), ([9, 9, 2], 1, 1), ([9, 9, np.nan], 1, 1)],
)
def test_a_reserve_is_selected_only_if_every_validator_prefers_it(last, reserves, expected):
    scores = {name: [1, 2, score] for name, score in zip("abc", last, strict=True)}
    assert validators.select(scores, reserves=reserves) == expected

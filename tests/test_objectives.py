"""Each objective against its definition, worked through one image at a time in float64."""

import math
import statistics

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax

from vpet_fast.config import Trial
from vpet_fast.objectives import OBJECTIVES, Batch, Sizes, Step

C, D, B, POOL, EPOCH = 3, 4, 6, 8, 4


def nll(logits, label):
    return -log_softmax(logits)[label]


class FixMatch:
    def weights(self, probabilities, rows):
        return [max(p) >= 0.95 for p in probabilities]

    def state(self):
        return {}

    def loss(self, x, step):
        probabilities = softmax(x["weak"], 1)
        weights = self.weights(probabilities, x["rows"])
        labeled = sum(nll(z, y) for z, y in zip(x["labeled"], x["labels"], strict=True))
        return (
            labeled + sum(weights[i] * nll(x["strong"][i], probabilities[i].argmax()) for i in range(B))
        ) / B


class FlexMatch(FixMatch):
    def __init__(self):
        self.memory = [C] * POOL

    def weights(self, probabilities, rows):
        counts = [self.memory.count(c) for c in range(C + 1)]
        progress = [counts[p.argmax()] / max(counts) for p in probabilities]
        for row, p in zip(rows, probabilities, strict=True):
            if max(p) >= 0.95:
                self.memory[row] = p.argmax()
        return [max(p) >= 0.95 * b / (2 - b) for p, b in zip(probabilities, progress, strict=True)]

    def state(self):
        return {"labels": self.memory, "counts": [self.memory.count(c) for c in range(C + 1)]}


class SoftMatch(FixMatch):
    def __init__(self):
        # Not the starting values, at which every weight is 1.
        self.marginal, self.mean, self.variance = np.array([0.6, 0.3, 0.1]), 0.9, 0.05

    def weights(self, probabilities, rows):
        self.marginal = 0.999 * self.marginal + 0.001 * probabilities.mean(0)
        aligned = [p * (1 / C) / self.marginal for p in probabilities]
        tops = [max(p) / sum(p) for p in aligned]
        self.mean = 0.999 * self.mean + 0.001 * statistics.mean(tops)
        self.variance = 0.999 * self.variance + 0.001 * statistics.variance(tops)
        return [math.exp(-(min(p - self.mean, 0) ** 2) / (2 * self.variance / 4)) for p in tops]

    def state(self):
        return {"marginal": self.marginal, "mean": [self.mean], "variance": [self.variance]}


class FineSSL:
    def __init__(self, heads):
        self.heads, self.counts = heads, [0] * C

    def state(self):
        return {"counts": self.counts}

    def loss(self, x, step):
        probabilities = softmax(x["weak"], 1)
        self.counts = [0] * C if step % EPOCH == 0 else self.counts
        for p in probabilities:
            self.counts[p.argmax()] += max(p) >= 0.7
        b = [count / max(*self.counts, 1) for count in self.counts]

        def with_margin(logits, y):
            margin = 8 * (max(b) - min(b)) * (1 - b[y]) / (1 + b[y])
            return nll([z + margin * (c != y) for c, z in enumerate(logits)], y)

        def second(view, i):
            return x["second.weight"] @ x[f"{view} features"][i] + x["second.bias"]

        total = 0
        for i, p in enumerate(probabilities):
            y, sure = p.argmax(), max(p) >= 0.7
            weight = max(p) * sure if self.heads == 1 else max(softmax(second("weak", i)))
            total += with_margin(x["labeled"][i], x["labels"][i]) + 3 * weight * with_margin(
                x["strong"][i], y
            )
            if self.heads == 2:
                total += nll(second("labeled", i), x["labels"][i])
                total += sure * sum(
                    (0.5 * (c == y) + 0.5 / C) * nll(second("strong", i), c) for c in range(C)
                )
        return total / B


DEFINITIONS = {
    "fixmatch": FixMatch,
    "flexmatch": FlexMatch,
    "softmatch": SoftMatch,
    "finessl": lambda: FineSSL(2),
    "finessl-one-head": lambda: FineSSL(1),
}
VIEWS = ("labeled", "weak", "strong")


def draw(rng):
    x = {view: rng.normal(0, 3, (B, C)) for view in VIEWS}
    x |= {f"{view} features": rng.normal(0, 1, (B, D)) for view in VIEWS}
    x |= {"second.weight": rng.normal(0, 1, (C, D)), "second.bias": rng.normal(0, 1, C)}
    return x | {"labels": rng.integers(0, C, B), "rows": rng.integers(0, POOL, B)}  # rows repeat


def stack(rows):
    tensors = {name: torch.tensor(np.array([row[name] for row in rows])) for name in rows[0]}
    return {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}


@pytest.mark.parametrize("name", [name for name in OBJECTIVES if name != "supervised"])
def test_loss_and_state_follow_the_definition(name):
    objective, definitions, rng = (
        OBJECTIVES[name],
        [DEFINITIONS[name]() for _ in range(2)],
        np.random.default_rng(0),
    )
    fresh = objective.init_state(Sizes(C, D, POOL))
    state = {
        key: value.to(fresh[key].dtype) for key, value in stack([d.state() for d in definitions]).items()
    }
    if name == "softmatch":
        assert [fresh[key].tolist() for key in state] == [
            [pytest.approx(1 / C)] * C,
            [pytest.approx(1 / C)],
            [1],
        ]
    else:
        assert all(torch.equal(fresh[key], state[key][0]) for key in fresh)
    for step in range(3 * EPOCH):
        drawn = [draw(rng) for _ in definitions]
        x = stack(drawn)
        views = {
            v: Batch(x[v], x[f"{v} features"], x["rows"], x["labels"] if v == "labeled" else None)
            for v in VIEWS
        }
        loss = objective.loss(Step(views, state, x, torch.tensor(step % EPOCH == 0)))
        for t, definition in enumerate(definitions):
            assert loss[t].item() == pytest.approx(definition.loss(drawn[t], step), rel=1e-5)
            for key, value in definition.state().items():
                np.testing.assert_allclose(state[key][t], value, rtol=1e-5)


def test_the_second_head_sends_no_gradient_into_the_backbone():
    x = {
        name: v.requires_grad_(v.is_floating_point())
        for name, v in stack([draw(np.random.default_rng(1))]).items()
    }
    views = {v: Batch(x[v], x[f"{v} features"], x["rows"], x["labels"]) for v in VIEWS}
    OBJECTIVES["finessl"].loss(
        Step(views, {"counts": torch.zeros(1, C)}, x, torch.tensor(True))
    ).sum().backward()
    assert x["second.weight"].grad.any() and all(x[f"{view} features"].grad is None for view in VIEWS)


def test_soft_targets_and_two_views_add_up():
    rng, objective = np.random.default_rng(2), OBJECTIVES["supervised"]
    wanted = objective.views(Trial("lora", 1e-3, augment="weak+strong"))
    assert [view.augment for view in wanted.values()] == ["weak", "strong"]
    logits, targets = rng.normal(0, 2, (2, 1, B, C)), softmax(rng.normal(0, 2, (1, B, C)), -1)
    views = {
        name: Batch(torch.tensor(z), None, None, torch.tensor(targets))
        for name, z in zip(wanted, logits, strict=True)
    }
    expected = -(targets * log_softmax(logits, -1)).sum() / B
    assert objective.loss(Step(views, {}, {}, None)).item() == pytest.approx(expected)

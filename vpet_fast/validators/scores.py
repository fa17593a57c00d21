"""The seven label-free scores that select among trials."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vpet_fast.errors import VPetError
from vpet_fast.validators import kmeans
from vpet_kernels.contingency import contingency
from vpet_kernels.dispersion import dispersion
from vpet_kernels.expected_mi import expected_mi

NAMES = ("rankme", "ami", "ari", "v_measure", "fmi", "chi", "bnm")

_GROUP_VALUES = 2**28  # trials are scored in groups of at most this many features or logits: 1 GiB in float32
_PANEL = 192  # columns of a Gram matrix a product
_FLOAT64 = torch.finfo(torch.float64)


@torch.no_grad()
def score(
    features: Tensor, logits: Tensor, clusters: Tensor | None = None, seed: int = 0
) -> dict[str, Tensor]:
    """Scores T trials without labels. Returns a [T] float32 tensor for each of `NAMES`; higher is better.

    A trial with a feature or logit that is not finite scores NaN. The arithmetic is float64, and rounding its
    result lets scores that are equal on paper tie.

    Args:
        features: [T, N, D] features of the validation images.
        logits: [T, N, C] logits of the same images.
        clusters: [T, N] cluster ids; by default those of k-means on the L2-normalised features, with k = C.
        seed: the seed of that k-means.
    """
    _check(features, logits, clusters)
    trials, rows, width = features.shape
    scores = {name: features.new_full((trials,), torch.nan, dtype=torch.float32) for name in NAMES}
    sound = [t for t in range(trials) if _finite(features[t]) and _finite(logits[t])]
    size = max(1, _GROUP_VALUES // (rows * max(width, logits.shape[2])))
    for start in range(0, len(sound), size):
        group = sound[start : start + size]
        with torch.cuda.device_of(features):  # Triton launches on the current device
            for name, values in _score_group(features, logits, clusters, group, seed).items():
                scores[name][group] = values.float()
    return scores


def _check(features: Tensor, logits: Tensor, clusters: Tensor | None) -> None:
    for name, x, last in (("features", features, "width"), ("logits", logits, "classes")):
        if x.ndim != 3 or 0 in x.shape:
            raise VPetError(f"{name} must have the shape [trials, rows, {last}], not {list(x.shape)}")
    points = list(features.shape[:2])
    if list(logits.shape[:2]) != points:
        raise VPetError(f"features have {points} trials and rows, but logits have {list(logits.shape[:2])}")
    if clusters is not None and list(clusters.shape) != points:
        raise VPetError(f"clusters must have the shape [trials, rows] = {points}, not {list(clusters.shape)}")
    if logits.device != features.device:
        raise VPetError(f"features are on {features.device}, but logits are on {logits.device}")


def _finite(x: Tensor) -> bool:
    return bool(torch.stack(x.aminmax()).isfinite().all())  # NaN propagates to both extremes


def _score_group(
    features: Tensor, logits: Tensor, clusters: Tensor | None, group: list[int], seed: int
) -> dict[str, Tensor]:
    _, rows, classes = logits.shape
    points = features.new_empty((len(group), *features.shape[1:]), dtype=torch.float32)
    rankme, bnm = points.new_empty((2, len(group)), dtype=torch.float64)
    z = rankme.new_empty(features.shape[1:])
    for i, trial in enumerate(group):
        F.normalize(z.copy_(features[trial]), dim=1, eps=_FLOAT64.tiny, out=z)
        spectrum = F.normalize(_singular_values(z), p=1, dim=0)
        rankme[i] = torch.special.entr(spectrum + 1e-7).sum().exp()
        bnm[i] = _singular_values(logits[trial].softmax(1, dtype=torch.float64)).sum() / rows
        # k-means and CHI ignore a shift, and after it float32 resolves even nearly collapsed features.
        points[i] = z.sub_(z.mean(0))

    if clusters is None:
        labels = kmeans.cluster(points, classes, seed)
    else:
        labels = torch.stack([clusters[t].unique(return_inverse=True)[1] for t in group]).to(points.device)
    k = int(labels.max()) + 1
    table = contingency(torch.stack([logits[t].argmax(1) for t in group]), labels, classes, k)

    between, within = dispersion(points, labels, k)
    used = table.any(1).sum(1)
    chi = (between * (rows - used) / (within * (used - 1))).where(within > 0, 1)
    chi = chi.where(used > 1, 0)  # undefined for one cluster, which separates nothing
    return {"rankme": rankme, "bnm": bnm, "chi": chi, **_agreement(table, rows)}


def _singular_values(x: Tensor) -> Tensor:
    """[N, D] float64 -> [min(N, D)], their errors adding up to a few millionths of their sum at most."""
    x = x.mT if len(x) < x.shape[1] else x
    gram = x.new_zeros(x.shape[1], x.shape[1])
    for i in range(0, len(gram), _PANEL):  # the lower triangle is all that eigvalsh reads
        gram[i:, i : i + _PANEL] = x[:, i:].mT @ x[:, i : i + _PANEL]
    squares = torch.linalg.eigvalsh(gram).clamp_(min=0)
    values = squares.sqrt()
    # Each square is off by a few roundings of the largest, which the root magnifies near zero. Only a
    # collapsed matrix has enough such values to matter, and it pays for a factorisation.
    doubt = (squares + 8 * _FLOAT64.eps * squares[-1]).sqrt() - values
    return values if doubt.sum() <= 2e-6 * values.sum() else torch.linalg.svdvals(torch.linalg.qr(x, "r").R)


def _agreement(table: Tensor, n: int) -> dict[str, Tensor]:
    """[T, C, K] counts of n points -> AMI, ARI, V-Measure and FMI, with scikit-learn's limiting cases."""
    counts = table.sum(2), table.sum(1), table.flatten(1)  # by prediction, by cluster, by both
    h_rows, h_cols, h_cells = (torch.special.entr(c.double() / n).sum(1) for c in counts)
    pairs = n * (n - 1)  # ordered; below, those that share a prediction, a cluster, and both
    rows, cols, both = ((c * (c - 1)).sum(1).double() for c in counts)

    same = (rows == both) & (cols == both)  # one partition under two names
    unsplit = (rows == pairs) | (cols == pairs)
    mi = (h_rows + h_cols - h_cells).clamp(min=0).masked_fill(unsplit, 0)
    entropy = (h_rows + h_cols) / 2
    chance_mi = expected_mi(counts[0], counts[1], n).masked_fill(unsplit, 0)
    ari = (both * pairs - rows * cols) / ((rows + cols) / 2 * pairs - rows * cols)
    return {
        "ami": ((mi - chance_mi) / (entropy - chance_mi)).masked_fill(same, 1),
        "ari": ari.masked_fill(same, 1),
        "v_measure": (mi / entropy).masked_fill(same, 1),
        "fmi": (both / (rows * cols).sqrt()).where(both > 0, 0),
    }

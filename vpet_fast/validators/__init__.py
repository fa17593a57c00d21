"""The seven label-free scores that select among trials, and their mean rank."""

from vpet_fast.validators.ranking import mean_rank, ranks, select
from vpet_fast.validators.scores import NAMES, score

__all__ = ["NAMES", "mean_rank", "ranks", "score", "select"]

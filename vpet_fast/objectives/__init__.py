"""Losses by name. To add an SSL method, subclass `Objective` and put an instance in `OBJECTIVES`."""

from vpet_fast.objectives.base import Batch, Consistency, Objective, Sizes, Step, View, cross_entropy
from vpet_fast.objectives.finessl import FineSSL, OneHeadFineSSL
from vpet_fast.objectives.fixmatch import FixMatch
from vpet_fast.objectives.flexmatch import FlexMatch
from vpet_fast.objectives.softmatch import SoftMatch
from vpet_fast.objectives.supervised import Supervised

__all__ = ["OBJECTIVES", "Batch", "Consistency", "Objective", "Sizes", "Step", "View", "cross_entropy"]

OBJECTIVES: dict[str, Objective] = {
    "supervised": Supervised(),
    "fixmatch": FixMatch(),
    "flexmatch": FlexMatch(),
    "softmatch": SoftMatch(),
    "finessl": FineSSL(),
    "finessl-one-head": OneHeadFineSSL(),
}

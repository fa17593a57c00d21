"""The units of work. Each makes one cache entry, keyed by all that determines it."""

from vpet_fast.jobs.base import Job
from vpet_fast.jobs.context import JobContext
from vpet_fast.jobs.ensembling import PseudoLabels, RefinedLabels
from vpet_fast.jobs.evaluation import Outputs, Scores
from vpet_fast.jobs.heads import FitHead
from vpet_fast.jobs.inputs import Features, Inputs, Pixels, Subset
from vpet_fast.jobs.training import Labels, Train

__all__ = [
    "Features",
    "FitHead",
    "Inputs",
    "Job",
    "JobContext",
    "Labels",
    "Outputs",
    "Pixels",
    "PseudoLabels",
    "RefinedLabels",
    "Scores",
    "Subset",
    "Train",
]

"""The units of work. Each makes one cache entry, keyed by all that determines it."""

from vpet_fast.jobs.base import Job
from vpet_fast.jobs.context import JobContext
from vpet_fast.jobs.ensembling import PseudoLabels, RefinedLabels
from vpet_fast.jobs.evaluation import HeadOutputs, ModelOutputs, Outputs, Scores
from vpet_fast.jobs.heads import FitHead
from vpet_fast.jobs.passes import Features, Pass
from vpet_fast.jobs.pixels import Pixels
from vpet_fast.jobs.training import Labels, Train

__all__ = [
    "Features",
    "FitHead",
    "HeadOutputs",
    "Job",
    "JobContext",
    "Labels",
    "ModelOutputs",
    "Outputs",
    "Pass",
    "Pixels",
    "PseudoLabels",
    "RefinedLabels",
    "Scores",
    "Train",
]

"""Training and inference for stacks of trials."""

from vpet_fast.engine.infer import InferenceModel
from vpet_fast.engine.stacks import Stack, stack, stack_depth
from vpet_fast.engine.train import Trainer, TrainingData, stack_key

__all__ = [
    "InferenceModel",
    "Stack",
    "Trainer",
    "TrainingData",
    "stack",
    "stack_depth",
    "stack_key",
]

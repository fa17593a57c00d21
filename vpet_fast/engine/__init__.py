"""Training and inference for stacks of trials."""

from vpet_fast.engine.infer import Model
from vpet_fast.engine.network import Network
from vpet_fast.engine.runtime import Runtime
from vpet_fast.engine.train import Data, Trainer, stack_depth, stack_key

__all__ = ["Data", "Model", "Network", "Runtime", "Trainer", "stack_depth", "stack_key"]

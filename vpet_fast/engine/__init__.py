"""Training and inference for stacks of trials."""

from vpet_fast.engine.infer import Model
from vpet_fast.engine.network import Network
from vpet_fast.engine.runtime import Runtime
from vpet_fast.engine.stacks import Stack, stack, stack_depth
from vpet_fast.engine.train import Data, Trainer, stack_key

__all__ = ["Data", "Model", "Network", "Runtime", "Stack", "Trainer", "stack", "stack_depth", "stack_key"]

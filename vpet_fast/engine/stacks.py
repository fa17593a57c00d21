"""How many trials train together, and how: at once on a GPU, by turns on a CPU."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from vpet_fast.config import Trial
from vpet_fast.encoders import Encoder
from vpet_fast.engine.train import PrefixCache, Trainer, TrainingData, initial
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.tuners import TUNERS

# Limits on the trials that take turns on a CPU.
WAITING_BYTES = 2**28  # for their trainables and optimiser states
ROUND_FLOPS = 3e13  # for one step of them all, since progress reports and checkpoints wait for it


def _at_once(encoder: Encoder, trial: Trial) -> bool:
    """True if such trials are batched. One trial keeps a CPU busy, unless it probes cached features."""
    return encoder.runtime.gpu or (TUNERS[trial.peft].kind, trial.objective) == ("probe", "supervised")


def stack_depth(encoder: Encoder, trial: Trial, count: int, classes: int) -> int:
    """How many of `count` trials like this one to train together, in stacks of one size if possible."""
    runtime, arch, tuner = encoder.runtime, encoder.arch, TUNERS[trial.peft]
    if count == 1 or (tuner.kind == "probe" and _at_once(encoder, trial)):
        return count
    trainables = sum(p.numel() for p in initial(encoder, trial, classes).values())
    views = OBJECTIVES[trial.objective].views(trial).values()
    if runtime.gpu:
        saved = trial.batch * sum(view.grad for view in views) * arch.saved_values * runtime.dtype.itemsize
        # Weights that train need their inputs kept too, and each trainable has a gradient and two moments.
        saved += saved // 2 * (tuner.kind == "full") + 20 * trainables
        fits = int(0.7 * runtime.free_memory() / saved)
    else:
        flops = 2 * arch.flops * trial.batch * len(views)
        fits = int(min(WAITING_BYTES / (12 * trainables), ROUND_FLOPS / flops))
    return math.ceil(count / math.ceil(count / max(1, fits)))


class RoundRobinTrainer:
    """Steps its trials in turn. That takes one trial's memory, and each gets the result it would alone.

    They share their views of the step's images, and the forward pass up to the first trainable.
    """

    def __init__(self, encoder: Encoder, trials: Sequence[Trial], data: TrainingData) -> None:
        self.prefixes: PrefixCache = {}
        self.trainers = [Trainer(encoder, [trial], data, self.prefixes) for trial in trials]
        self.done = 0

    def run(self) -> Iterator[int]:
        for trainer in self.trainers:
            trainer.done = self.done
        for _ in zip(*(trainer.run() for trainer in self.trainers), strict=True):
            self.prefixes.clear()
            self.done += 1
            yield self.done

    def save(self, t: int, resumable: bool = False) -> dict[str, np.ndarray]:
        return self.trainers[t].save(0, resumable)

    def load(self, t: int, arrays: dict[str, np.ndarray]) -> None:
        self.trainers[t].load(0, arrays)


Stack = Trainer | RoundRobinTrainer


def stack(encoder: Encoder, trials: Sequence[Trial], data: TrainingData) -> Stack:
    """A batched trainer on a GPU, or a round-robin one on a CPU. The trials must share a `stack_key`."""
    return (Trainer if _at_once(encoder, trials[0]) else RoundRobinTrainer)(encoder, trials, data)

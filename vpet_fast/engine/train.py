"""The one training loop: T trials at once over one frozen backbone."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vpet_fast.config import Trial
from vpet_fast.data.augment import augment
from vpet_fast.devices.graphs import GraphRunner
from vpet_fast.encoders import Encoder, FrozenPrefix
from vpet_fast.engine.loader import BatchLoader, shuffled
from vpet_fast.engine.optimizer import StackOptimizer
from vpet_fast.objectives import OBJECTIVES, Batch, Sizes, Step
from vpet_fast.tuners import TUNERS, Weights
from vpet_kernels import noise

# Compiling takes tens of seconds, so short runs do without, and rely on the CUDA graph alone.
WORTH_COMPILING = 1e15  # FLOPs of a stack's training
WORTH_FUSING = 1e14  # the same on a CPU, where compiling takes 10 s the first time
LONG_RUN = 2000  # from this many steps on, the augmentation is compiled too
KEY_STEPS = 256  # the random keys of this many steps are drawn at once

# The views that this step has already made, by name, seed and augmentation.
PrefixCache = dict[tuple[str, int, str], FrozenPrefix]


class TrainingData(NamedTuple):
    """What a stack trains on. Inputs are uint8 [N, 3, S, S] pixels, or for a probe [N, D] features."""

    labeled: np.ndarray
    targets: np.ndarray  # [N] labels or [N, C] probabilities
    classes: int
    unlabeled: np.ndarray | None = None


def stack_key(trial: Trial) -> tuple[object, ...]:
    """A value that is equal for trials that can share a stack."""
    views = tuple((view.source, view.grad) for view in OBJECTIVES[trial.objective].views(trial).values())
    return replace(trial, lr=0.0, rank=None, drop_path=0.0, augment="", seed=0), views


def initial(encoder: Encoder, trial: Trial, classes: int) -> Weights:
    """The trainables of the trial's tuner and head."""
    tuner, rng = TUNERS[trial.peft], torch.Generator().manual_seed(trial.seed)
    start = tuner.init(encoder.backbone, trial.rank or tuner.rank or 0, rng)
    return start | tuner.init_head(encoder.arch.width, classes, rng)


def _stack(rows: Sequence[Weights], device: torch.device) -> Weights:
    """Each trial's tensors along a new first axis, padded with zeros to the largest rank."""
    stacked = {}
    for name, first in rows[0].items():
        shape = [max(sizes) for sizes in zip(*(row[name].shape for row in rows), strict=True)]
        stacked[name] = first.new_zeros([len(rows), *shape])
        for t, row in enumerate(rows):
            _corner(stacked[name][t], row[name].shape).copy_(row[name])
    return {name: value.to(device) for name, value in stacked.items()}


def _corner(padded: Tensor, shape: Sequence[int]) -> Tensor:
    return padded[tuple(slice(size) for size in shape)]


class Trainer:
    """Trains a stack of trials at once, with a leading axis T on every trainable and activation.

    Every random draw depends on a trial's seed and the step, never on its place in the stack. Trials of one
    seed therefore see the same images, and each distinct view is augmented once.
    """

    def __init__(
        self, encoder: Encoder, trials: Sequence[Trial], data: TrainingData, shared: PrefixCache | None = None
    ) -> None:
        """Trainers that keep in step can reuse each other's views in `shared`, if it is cleared each step."""
        assert len({stack_key(trial) for trial in trials}) == 1
        self.encoder, self.runtime, self.trials = encoder, encoder.runtime, trials
        self.tuner, self.objective = TUNERS[trials[0].peft], OBJECTIVES[trials[0].objective]
        device, arch = self.runtime.device, encoder.arch
        pool, memory = 0 if data.unlabeled is None else len(data.unlabeled), trials[0].memory
        sizes = Sizes(data.classes, arch.width, pool, memory and memory * trials[0].batch)

        starts = [
            initial(encoder, trial, data.classes) | self.objective.init_params(sizes) for trial in trials
        ]
        self.shapes = [{name: p.shape for name, p in start.items()} for start in starts]
        self.params = {name: p.requires_grad_() for name, p in _stack(starts, device).items()}
        self.state = _stack([self.objective.init_state(sizes) for _ in trials], device)
        self.optimizer = StackOptimizer(self.params, trials, self.objective.optimizer, self.runtime)
        self.losses = torch.zeros(len(trials), trials[0].steps, device=device)
        self.done = 0
        self.step = torch.zeros(1, dtype=torch.int64, device=device)  # `done`, on the device

        self.views = [self.objective.views(trial) for trial in trials]
        self.seeds = sorted({trial.seed for trial in trials})
        self.trial_seeds = torch.tensor([trial.seed for trial in trials], device=device)
        self.seed_of = torch.tensor([self.seeds.index(trial.seed) for trial in trials], device=device)
        rates = torch.outer(torch.linspace(0, 1, arch.depth), torch.tensor([t.drop_path for t in trials]))
        self.drop_path = rates.to(device) if rates.any() else None
        steps = trials[0].steps
        reads = steps * trials[0].batch * len(self.seeds)
        self.loaders = {"labeled": BatchLoader([data.labeled, data.targets], self.runtime, reads)}
        if data.unlabeled is not None:
            self.loaders["unlabeled"] = BatchLoader([data.unlabeled], self.runtime, reads)
        flops = 2 * arch.flops * len(trials) * trials[0].batch * steps
        self.compiled = flops >= WORTH_COMPILING and self.runtime.compiles
        if flops >= WORTH_FUSING and self.tuner.kind == "peft" and self.runtime.fuses:
            self.encoder = encoder.with_compiled_backward()
        self.augment: Callable[..., Tensor] = (
            self.runtime.compile(augment) if self.compiled and steps >= LONG_RUN else augment
        )
        self.graphed, self.shared = GraphRunner(self.runtime), shared

    def run(self) -> Iterator[int]:
        """Trains to the end, giving the count of finished steps after each."""
        trial = self.trials[0]
        orders = [
            [shuffled(len(loader.arrays[0]), trial.batch, (seed, source), self.done) for seed in self.seeds]
            for source, loader in enumerate(self.loaders.values())
        ]
        self.step.fill_(self.done)
        keys = (row for first in itertools.count(self.done, KEY_STEPS) for row in self._keys(first))
        while self.done < trial.steps:
            inputs = [next(keys)]
            for loader, order in zip(self.loaders.values(), orders, strict=True):
                inputs += loader(np.stack([next(rows) for rows in order]))
            with torch.enable_grad(), self.runtime.stepping():
                self.graphed(self._step, *inputs)
            self.done += 1
            yield self.done

    def _keys(self, first: int) -> Tensor:
        """[KEY_STEPS, views + depth + 1, T]: each step's keys for its views, the blocks and the head."""
        steps = torch.arange(first, first + KEY_STEPS, device=self.runtime.device)
        keys = noise.bits(noise.fold(self.trial_seeds, steps[:, None]), self.encoder.arch.depth + 2)
        return torch.cat([noise.bits(keys[..., 0], len(self.views[0])), keys[..., 1:]], -1).mT.contiguous()

    def _inputs(self, images: dict[str, Tensor], keys: dict[str, Tensor], seen: PrefixCache) -> FrozenPrefix:
        """Augments views' [seeds, B, ...] inputs, and returns their [T, views x B, ...] frozen prefix."""
        parts = []
        for t, (trial, views) in enumerate(zip(self.trials, self.views, strict=True)):
            for name in images:
                if (which := (name, trial.seed, views[name].augment)) not in seen:
                    x = images[name][self.seeds.index(trial.seed)]
                    if x.dtype == torch.uint8:
                        x = self.augment(x, keys[name][t], views[name].augment, trial.flip)
                        seen[which] = self.encoder.frozen_prefix(
                            x[None], self.tuner, self.params, self.compiled
                        )
                    else:
                        seen[which] = (x[None],)
                parts.append(seen[which])
        return tuple(
            torch.cat(each, 1)[0].unflatten(0, (len(self.trials), -1)) for each in zip(*parts, strict=True)
        )

    def _step(
        self,
        keys: Tensor,
        rows: Tensor,
        images: Tensor,
        targets: Tensor,
        *unlabeled: Tensor,
    ) -> None:
        encoder, views, batch = self.encoder, self.views[0], self.trials[0].batch
        sources = {"labeled": (rows, images), "unlabeled": unlabeled}
        image_keys = dict(zip(views, keys[: len(views)], strict=True))
        batches = {}
        for grad in (False, True):  # all views of a kind go through the backbone together
            names = [name for name, view in views.items() if view.grad == grad]
            if not names:
                continue
            pixels = {name: sources[views[name].source][1] for name in names}
            x = self._inputs(pixels, image_keys, {} if self.shared is None else self.shared)
            dropout, drop_path = (keys[len(views) :], self.drop_path) if grad else (None, None)
            with torch.set_grad_enabled(grad):
                if x[0].ndim == 3:  # a probe's cached features
                    features = x[0].float()
                else:
                    features = encoder.features(x, self.tuner, self.params, dropout, drop_path, self.compiled)
                logits = encoder.logits(features, self.tuner, self.params, dropout)
            for name, *outputs in zip(names, logits.split(batch, 1), features.split(batch, 1), strict=True):
                source = views[name].source
                known = targets[self.seed_of] if source == "labeled" else None
                batches[name] = Batch(outputs[0], outputs[1], sources[source][0][self.seed_of], known)
        new_epoch = self.step[0] % self.trials[0].epoch_steps == 0
        losses = self.objective.loss(Step(batches, self.state, self.params, new_epoch, self.trials[0].memory))
        self.optimizer.step(losses, self.step)
        self.losses.index_copy_(1, self.step, losses.detach()[:, None])
        self.step += 1

    def _memory(self, t: int) -> Weights:
        """All of trial t's live tensors, without the padding."""
        memory = {f"param/{name}": p for name, p in self.optimizer.rows[t].items()} | self.optimizer.memory(t)
        for name, value in memory.items():
            if value.ndim:
                memory[name] = _corner(value, self.shapes[t][name.partition("/")[2]])
        return (
            memory
            | {f"state/{name}": value[t] for name, value in self.state.items()}
            | {"loss": self.losses[t]}
        )

    def save(self, t: int, resumable: bool = False) -> dict[str, np.ndarray]:
        """Trial t's "param/NAME" and "loss"; if `resumable`, also all that training needs to go on."""
        wanted = self._memory(t).items()
        return {
            n: v.cpu().numpy().copy() for n, v in wanted if resumable or n == "loss" or n.startswith("param/")
        }

    def load(self, t: int, arrays: dict[str, np.ndarray]) -> None:
        """Restores any of the arrays that `save` returned into trial t."""
        memory = self._memory(t)
        for name, array in arrays.items():
            memory[name].copy_(torch.tensor(array))

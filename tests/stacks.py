"""Helpers for tests of the engine."""

import numpy as np
import torch

from conftest import tinted
from vpet_fast import encoders
from vpet_fast.devices import Runtime
from vpet_fast.encoders import create_encoder
from vpet_fast.engine import InferenceModel, Trainer, TrainingData
from vpet_fast.tuners import TUNERS

LABELS = np.arange(12) % 3
DATA = TrainingData(tinted(LABELS), LABELS, 3, tinted(np.arange(20) % 3, seed=1))
PIXELS = torch.from_numpy(tinted(range(5), seed=2))


def network(name, device="cpu", precision="fp32", size=16):
    return create_encoder(encoders.load(name, size), Runtime.on(device, precision))


def normalised(pixels, arch):
    return (pixels / 255 - torch.tensor(arch.mean)[:, None, None]) / torch.tensor(arch.std)[:, None, None]


def train(net, trials, data=DATA):
    if trials[0].objective == "supervised":
        data = data._replace(unlabeled=None)
    trainer = Trainer(net, trials, data)
    for _ in trainer.run():
        pass
    return trainer


def model(trainer, t=0):
    saved = trainer.save(t)
    params = {n.removeprefix("param/"): torch.tensor(a) for n, a in saved.items() if n.startswith("param/")}
    return InferenceModel(trainer.encoder, trainer.tuner, params)


def random_params(net, peft, rank=3, seed=0):
    """One trial's trainables, moved away from their start so that every one of them matters."""
    rng, tuner = torch.Generator().manual_seed(seed), TUNERS[peft]
    params = tuner.init(net.backbone, rank, rng) | tuner.init_head(net.arch.width, 3, rng)
    return {name: p + 0.1 * torch.randn(p.shape, generator=rng) for name, p in params.items()}


def stacked(*trials):
    return {name: torch.stack([trial[name] for trial in trials]).requires_grad_() for name in trials[0]}

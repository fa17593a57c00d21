"""How closely each fast path's loss follows fp32, with pretrained weights on the digits."""

import itertools
import math
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from bench import plain
from bench.peer import FP32, Peer, Setup, precisions
from vpet_fast import encoders
from vpet_fast.config import Trial
from vpet_fast.data import open_dataset
from vpet_fast.devices import Runtime
from vpet_fast.encoders import create_encoder
from vpet_fast.engine import Trainer, TrainingData, train
from vpet_fast.engine.loader import shuffled
from vpet_fast.engine.optimizer import schedule
from vpet_fast.tuners import Block


def measure(name: str, image_size: int, runtime: Runtime, steps: int, lr: float) -> dict[str, Any]:
    """The mean distance from the fp32 loss. All start alike, see the same batches and drop nothing."""
    backbone = encoders.load(name, image_size)
    with tempfile.TemporaryDirectory() as folder:
        digits = open_dataset("digits", shots=60, cache_dir=Path(folder))
    pixels = np.stack(list(digits.labeled.read(backbone.arch.image_size)))  # type: ignore[arg-type]
    trial = Trial("lora", lr, rank=4, augment="none", batch=16, epochs=steps)
    encoder, data = create_encoder(backbone, runtime), TrainingData(pixels, digits.labels, 10)
    with mock.patch.multiple(train, WORTH_COMPILING=0, WORTH_FUSING=0):  # the path of a long run
        trainer = Trainer(encoder, [trial], data)
    with mock.patch.multiple(train, WORTH_COMPILING=math.inf, WORTH_FUSING=math.inf):
        ours = {"ours": trainer, "ours_uncompiled": Trainer(encoder, [trial], data)}
    with mock.patch.object(plain, "DROPOUT", 0.0):
        model = plain.tuned(name, backbone, "lora", 4, 10)
    for i, block in enumerate(model.blocks):
        block.attn.qkv.lora_A["default"].weight.data.copy_(trainer.params[f"blocks.{i}.lora.a"][0].detach())
    with mock.patch.object(Block, "mask", lambda *_: None):
        for each in ours.values():
            list(each.run())

    mean, std = torch.tensor([backbone.arch.mean, backbone.arch.std])[..., None, None]

    def peer_losses(setup: Setup) -> torch.Tensor:
        peer, losses = Peer(model, setup, runtime), []
        optimizer = peer.optimizer(lr, trial.weight_decay)
        batches = itertools.islice(shuffled(len(pixels), trial.batch, (trial.seed, 0)), steps)
        for factor, rows in zip(schedule(steps, trial.warmup).tolist(), batches, strict=True):
            for group in optimizer.param_groups:
                group["lr"] = lr * factor
            with peer.autocast():
                logits = peer.model(
                    ((torch.from_numpy(pixels[rows]) / 255 - mean) / std).to(runtime.device, peer.dtype)
                )
            loss = torch.nn.functional.cross_entropy(
                logits.float(), torch.from_numpy(digits.labels[rows]).to(runtime.device)
            )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return torch.tensor(losses)

    attention = "default" if runtime.gpu else "unfused"
    exact = peer_losses(FP32._replace(attention=attention))
    curves = {key: each.losses[0].cpu() for key, each in ours.items()}
    curves |= {f"peer_{w}": peer_losses(Setup(w, attention)) for w in precisions(runtime) if w != "fp32"}
    gaps = {key: round((curve - exact).abs().mean().item(), 5) for key, curve in curves.items()}
    ends = {key: round(curve[-20:].mean().item(), 4) for key, curve in (curves | {"fp32": exact}).items()}
    return gaps | {"steps": steps, "lr": lr, "loss_of_last_20_steps": ends}

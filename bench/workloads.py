"""Training and inference on random weights and generated images: ours, the peer, and fp32."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from bench import plain, runtimes
from bench.peer import FP32, Peer, Setup, fastest
from bench.timing import Contender, race
from vpet_fast import encoders
from vpet_fast.config import Trial
from vpet_fast.data import find_images, load_image
from vpet_fast.devices import Runtime
from vpet_fast.encoders import Encoder, create_encoder
from vpet_fast.engine import InferenceModel, TrainingData, infer, stack, stack_depth
from vpet_fast.engine.train import LONG_RUN
from vpet_fast.jobs.training import image_passes
from vpet_fast.objectives import OBJECTIVES, Batch, Sizes, Step
from vpet_fast.recipes import PRESETS
from vpet_fast.tuners import TUNERS

IMAGES = 256
ENDLESS = 100_000  # steps
SHORT_RUN = LONG_RUN - 1  # like a real teacher, whose augmentation is not compiled


@dataclass
class Bench:
    """The backbone, device and effort of one benchmark run, and the workloads that it can time."""

    backbone: str
    image_size: int
    classes: int
    runtime: Runtime
    search: str
    rounds: int
    pretrained: bool = False

    @property
    def weights(self) -> str:
        return self.backbone if self.pretrained or "@" in self.backbone else f"{self.backbone}@random"

    @cached_property
    def encoder(self) -> Encoder:
        return create_encoder(encoders.load(self.weights, self.image_size), self.runtime)

    def pixels(self, count: int) -> np.ndarray:
        size = self.encoder.arch.image_size
        some = np.random.default_rng(0).integers(0, 256, (min(count, IMAGES), 3, size, size), np.uint8)
        return some[np.arange(count) % len(some)]

    def plain(self, trial: Trial) -> Any:
        rank = trial.rank or TUNERS[trial.peft].rank or 0
        return plain.tuned(
            self.backbone, self.encoder.backbone, trial.peft, rank, self.classes, trial.drop_path
        )

    def teachers(self, peft: str, batch: int, fp32: bool = True) -> dict[str, Any]:
        """The paper's grid. The peer is timed on its cheapest point: rank 4 and no drop path."""
        grid, base = PRESETS["paper"].teachers, Trial(peft, 1e-3, batch=batch, epochs=SHORT_RUN)
        points = itertools.product(grid.lr, grid.rank, grid.drop_path, grid.augment)
        trials = [replace(base, lr=lr, rank=r, drop_path=p, augment=a) for lr, r, p, a in points]
        return self.train(trials, fp32)

    def train(self, trials: list[Trial], fp32: bool = False) -> dict[str, Any]:
        """Images a second. Ours runs the first stack of the trials."""
        first, rng = trials[0], np.random.default_rng(0)
        inputs = self.pixels(IMAGES)
        data = TrainingData(
            inputs,
            rng.integers(0, self.classes, IMAGES),
            self.classes,
            None if first.objective == "supervised" else inputs,
        )
        images = first.batch * len(OBJECTIVES[first.objective].views(first))

        model = self.plain(first)
        others = {
            "peer": fastest(
                lambda s: self._peer_step(model, first, s, data, images), self.runtime, self.search
            )
        }
        if fp32:
            others["fp32"] = self._peer_step(model, first, FP32, data, images).warm(self.runtime)

        depth = stack_depth(self.encoder, max(trials, key=lambda t: t.rank or 0), len(trials), self.classes)

        def steps() -> Iterator[int]:  # set up in the first call, so that compiling there is counted
            yield from stack(self.encoder, trials[:depth], data).run()

        ours = Contender(steps().__next__, images * depth, details={"stack": depth})
        flops = self.encoder.arch.flops * image_passes(first) * first.batch / images
        return race({"ours": ours} | others, self.runtime, self.rounds, flops, memory=fp32)

    def _peer_step(
        self, model: Any, trial: Trial, setup: Setup, data: TrainingData, images: int
    ) -> Contender:
        """One trial, on batches that are already augmented, normalised and on the device."""
        peer = Peer(model, setup, self.runtime)
        objective = OBJECTIVES[trial.objective]
        device = self.runtime.device
        sizes, views = Sizes(self.classes, self.encoder.arch.width, IMAGES), objective.views(trial)
        state = {name: value[None].to(device) for name, value in objective.init_state(sizes).items()}
        extra = {
            name: p[None].to(device).requires_grad_() for name, p in objective.init_params(sizes).items()
        }
        optimizer = peer.optimizer(trial.lr, trial.weight_decay)
        if extra:
            optimizer.add_param_group({"params": list(extra.values())})
        trained = [name for name, view in views.items() if view.grad]
        x = torch.randn(len(trained) * trial.batch, *data.labeled.shape[1:], device=device, dtype=peer.dtype)
        labels = torch.from_numpy(np.resize(data.targets, trial.batch)).to(device)
        rows = torch.arange(trial.batch, device=device)[None] % IMAGES
        new_epoch = torch.tensor(False, device=device)

        def outputs(x: Tensor) -> list[Batch]:
            with peer.autocast():
                features = peer.model.forward_head(peer.model.forward_features(x), pre_logits=True)
                logits = peer.model.head(features)
            parts = (both.float()[None].split(trial.batch, 1) for both in (logits, features))
            return [Batch(z, f, rows, labels[None]) for z, f in zip(*parts, strict=True)]

        def step(x: Tensor) -> None:
            if trial.objective == "supervised":
                with peer.autocast():
                    loss = torch.nn.functional.cross_entropy(peer.model(x), labels)
            else:  # the weak view without a graph here too; the losses themselves cost next to nothing
                with torch.no_grad():
                    peer.model.eval()
                    batches = {"weak": outputs(x[: trial.batch])[0]}
                    peer.model.train()
                batches |= zip(trained, outputs(x), strict=True)
                loss = objective.loss(Step(batches, state, extra, new_epoch)).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return Contender(lambda: peer.run(step, x), images)

    def probe(self, peft: str, batch: int) -> dict[str, Any]:
        """Labelled images a second through a whole probe: features once, then three rates of 50 epochs."""
        runtime, grid, tuner = self.runtime, PRESETS["paper"].teachers, TUNERS[peft]
        pixels, labels = self.pixels(4 * batch), np.arange(4 * batch) % self.classes
        trials = [
            Trial(peft, lr, augment="none", batch=batch, epochs=grid.epochs, epoch_steps=4)
            for lr in grid.probe_lr
        ]
        depth, model = stack_depth(self.encoder, trials[0], len(trials), self.classes), self.plain(trials[0])

        def ours() -> None:
            features = np.concatenate(
                [part for part, _ in InferenceModel(self.encoder, tuner, {}).stream(pixels)]
            )
            for start in range(0, len(trials), depth):
                list(
                    stack(
                        self.encoder,
                        trials[start : start + depth],
                        TrainingData(features, labels, self.classes),
                    ).run()
                )

        def make(setup: Setup) -> Contender:
            peer = Peer(model, setup._replace(graphs=False), runtime)
            x = torch.randn(pixels.shape, device=runtime.device, dtype=peer.dtype)
            targets = torch.from_numpy(labels).to(runtime.device)

            def whole() -> None:
                with torch.no_grad(), peer.autocast():
                    features = torch.cat([peer.model.forward_features(part)[:, 0] for part in x.split(batch)])
                for trial in trials:
                    optimizer = peer.optimizer(trial.lr, trial.weight_decay)
                    for rows in torch.randint(len(x), (trial.steps, batch), device=runtime.device):
                        with peer.autocast():
                            loss = torch.nn.functional.cross_entropy(
                                peer.model.head(features[rows]), targets[rows]
                            )
                        loss.backward()
                        optimizer.step()
                        optimizer.zero_grad()

            return Contender(lambda: peer.run(whole), len(x))

        sides = {"ours": Contender(ours, len(pixels)), "peer": fastest(make, runtime, self.search)}
        return race(sides, runtime, self.rounds)

    def infer(
        self,
        peft: str,
        fp32: bool = True,
        count: int | None = None,
        compiled: bool = True,
        engines: bool = False,
        photos: Path | None = None,
    ) -> dict[str, Any]:
        """Images a second. Ours reads uint8 from the host and returns features and logits to it.

        With `engines`, a CPU also races OpenVINO and ONNX Runtime. `photos` is a folder of images.
        """
        gpu, tuner, rng = self.runtime.gpu, TUNERS[peft], torch.Generator().manual_seed(0)
        model = self.plain(Trial(peft, 0)).eval()
        for name, layer in list(model.named_modules()):
            if hasattr(layer, "merge"):
                layer.merge()
                model.set_submodule(name, layer.get_base_layer())
        enough = 8192 if gpu else min(1024, 16 * math.ceil(4e10 / self.encoder.arch.flops))
        pixels = self.pixels(count or enough)
        if photos:
            paths = list(find_images([photos]))
            chosen = [paths[row] for row in np.random.default_rng(0).integers(len(paths), size=len(pixels))]
            pixels = np.stack([load_image(path, pixels.shape[-1]) for path in chosen])

        def peer_batch(setup: Setup) -> Contender:
            peer = Peer(model, setup, self.runtime)
            x = torch.randn(setup.batch, *pixels.shape[1:], device=self.runtime.device, dtype=peer.dtype)

            def forward(x: Tensor) -> None:
                with torch.inference_mode(), peer.autocast():
                    peer.model(x)

            return Contender(lambda: peer.run(forward, x), setup.batch)

        batches = (count,) if count else (256, 128, 512) if gpu else (8, 4, 16, 32)
        others = {"peer": fastest(peer_batch, self.runtime, self.search, batches)}
        if fp32:
            others["fp32"] = peer_batch(FP32._replace(batch=batches[0]))
        params = tuner.init(self.encoder.backbone, tuner.rank or 0, rng)
        params |= tuner.init_head(self.encoder.arch.width, self.classes, rng)

        def stream(compiled: bool, int8: bool = True) -> Contender:
            ours = InferenceModel(self.encoder, tuner, params, int8)

            def call() -> np.ndarray:
                with mock.patch.object(infer, "WORTH_COMPILING", 0 if compiled else math.inf):
                    return np.concatenate([features for features, _ in ours.stream(pixels)])

            return Contender(call, len(pixels), warm_up=1)

        if fp32 and compiled and self.runtime.uses("compile"):
            others["ours_uncompiled"] = stream(False)
        contenders = {"ours": stream(compiled)} | others
        if engines and not gpu:
            arch = self.encoder.arch
            mean, std = np.array([arch.mean, arch.std], np.float32)[..., None, None]
            x = (pixels / np.float32(255) - mean) / std
            rivals = runtimes.contenders(model, x, self.runtime) | {"ours_floats": stream(False, int8=False)}
            exact = torch.tensor(rivals["onnxruntime"].call())
            for name in ("openvino", "openvino_int8", "onnxruntime_int8", "ours_floats", "ours"):
                side = (contenders | rivals)[name]
                side.details["cosine"] = round(
                    torch.cosine_similarity(torch.tensor(side.call()), exact).mean().item(), 4
                )
            contenders |= rivals
        return race(
            contenders, self.runtime, self.rounds, self.encoder.arch.flops, memory=fp32 and not engines
        )

"""Features and logits of one trained model, a batch at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vpet_fast.devices import memory, threads
from vpet_fast.encoders import Backbone, Encoder, IntegerViT
from vpet_fast.engine.loader import BatchLoader
from vpet_fast.tuners import Tuner, Weights

GPU_TOKENS = 2**16  # in a batch, which is enough to keep a GPU busy
CPU_VALUES = 3 * 2**20  # in the hidden layer of one core's batch, which then stays in cache
# Compiling takes tens of seconds and can save a third at best, so it waits for this many FLOPs of one model
# shape. They are counted over the life of the process, as the compiled code serves every later model.
WORTH_COMPILING = 2e16
FEATURE_BATCH = 4096
_PLAIN = Tuner()
_flops_so_far: Counter[object] = Counter()


class InferenceModel:
    """One trial's trainables on an encoder. They are folded into its weights where the tuner allows."""

    def __init__(self, encoder: Encoder, tuner: Tuner, params: Weights, int8: bool = False) -> None:
        """With `int8`, the backbone runs in integers if the device, the backbone and the tuner allow it."""
        merged = tuner.merge(encoder.backbone, params)
        self.tuner, self.runtime = tuner, encoder.runtime
        self.encoder, self.hooks = encoder, tuner if merged is None else _PLAIN
        if int8 and merged is not None and encoder.arch.fused and self.runtime.quantizes:
            self.encoder = IntegerViT(
                Backbone(encoder.arch, encoder.backbone.state | merged), self.runtime, _PLAIN
            )
        elif merged is not None:
            self.encoder = encoder.replaced(merged)
        # timm's modules take trainables by swapping their own weights, which threads cannot share.
        self.side_by_side = not self.runtime.gpu and (encoder.arch.fused or merged is not None)
        needed = {name: p for name, p in params.items() if merged is None or name.startswith("head.")}
        self.params = {name: p[None].to(self.runtime.device) for name, p in needed.items()}
        arch = encoder.arch
        if self.runtime.gpu:
            batch = GPU_TOKENS / (arch.tokens if arch.fused else (arch.image_size // 16) ** 2)
        else:
            batch = CPU_VALUES / arch.peak_values
        self.batch = 2 ** max(0, round(math.log2(batch)))  # which divides a segment of the cache

    @torch.no_grad()
    def __call__(self, inputs: Tensor, compiled: bool = False) -> tuple[Tensor, Tensor | None]:
        """uint8 [B, 3, S, S] pixels or [B, D] frozen features -> features, and logits if there is a head."""
        x = inputs[None].to(self.runtime.device)
        if x.dtype == torch.uint8:
            x = self.encoder.features(x, self.hooks, self.params, compiled=compiled)
        x = x.float()
        return x[0], self.encoder.logits(x, self.tuner, self.params)[0] if self.params else None

    def stream(self, inputs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """The same for any number of inputs, in pieces and on the host. A batch too large is halved."""
        loader, pixels = BatchLoader([inputs], self.runtime), inputs.dtype == np.uint8
        batch = self.batch if pixels else FEATURE_BATCH
        compiled = pixels and self._worth_compiling(len(inputs))
        piece = batch * 128  # reading a result waits for the GPU, or for the slowest core, so do it rarely
        for first in range(0, len(inputs), piece):
            attempt = partial(self._piece, loader, first, min(first + piece, len(inputs)), compiled)
            outputs, batch = memory.halving(attempt, batch, "one image", "free some, or lower the image size")
            self.batch = batch if pixels else self.batch
            yield outputs

    def _worth_compiling(self, images: int) -> bool:
        arch = self.encoder.arch
        if not (self.runtime.uses("compile") and arch.fused and images >= self.batch):
            return False
        _flops_so_far[arch, type(self.hooks)] += images * arch.flops
        return _flops_so_far[arch, type(self.hooks)] >= WORTH_COMPILING and self.runtime.compiles

    def _piece(
        self, loader: BatchLoader, first: int, stop: int, compiled: bool, batch: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        def run(start: int) -> tuple[Tensor, Tensor | None]:
            # Compiled code has one shape, so its last batch repeats the last row.
            rows = np.arange(start, start + batch if compiled else min(start + batch, stop))
            return self(loader(rows.clip(max=stop - 1))[1], compiled)

        starts = range(first, stop, batch)
        outputs = threads.side_by_side(run, starts) if self.side_by_side else map(run, starts)
        features, logits = (
            None if parts[0] is None else torch.cat(parts)[: stop - first].cpu().numpy()
            for parts in zip(*outputs, strict=True)
        )
        assert features is not None
        return features, logits

"""Features and logits of one trained model, a batch at a time."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vpet_fast.devices import memory
from vpet_fast.encoders import Encoder
from vpet_fast.engine.loader import BatchLoader
from vpet_fast.tuners import Tuner, Weights

GPU_TOKENS = 2**16  # in a batch, which is enough to keep a GPU busy
CPU_BYTES = 24 * 2**20  # of a batch's hidden layer: few enough to stay in cache, and in malloc's heap
# Compiling takes tens of seconds and can save a third at best, so it waits for this many FLOPs of one model
# shape. They are counted over the life of the process, as the compiled code serves every later model.
WORTH_COMPILING = 2e16
FEATURE_BATCH = 4096
_PLAIN = Tuner()
_flops_so_far: Counter[object] = Counter()


class InferenceModel:
    """One trial's trainables on an encoder. They are folded into its weights where the tuner allows."""

    def __init__(self, encoder: Encoder, tuner: Tuner, params: Weights) -> None:
        merged = tuner.merge(encoder.backbone, params)
        self.tuner, self.runtime = tuner, encoder.runtime
        self.encoder, self.hooks = (encoder, tuner) if merged is None else (encoder.replaced(merged), _PLAIN)
        needed = {name: p for name, p in params.items() if merged is None or name.startswith("head.")}
        self.params = {name: p[None].to(self.runtime.device) for name, p in needed.items()}
        arch = encoder.arch
        if self.runtime.gpu:
            self.batch = max(1, GPU_TOKENS // (arch.tokens if arch.fused else (arch.image_size // 16) ** 2))
        else:
            self.batch = max(1, CPU_BYTES // (arch.peak_values * self.runtime.dtype.itemsize))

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
        piece = batch * 32  # reading a result waits for the GPU, so do it rarely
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
        return _flops_so_far[arch, type(self.hooks)] >= WORTH_COMPILING

    def _piece(
        self, loader: BatchLoader, first: int, stop: int, compiled: bool, batch: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        outputs = []
        for start in range(first, stop, batch):
            # Compiled code has one shape, so its last batch repeats the last row.
            rows = np.arange(start, start + batch if compiled else min(start + batch, stop))
            outputs.append(self(loader(rows.clip(max=stop - 1))[1], compiled))
        features, logits = (
            None if parts[0] is None else torch.cat(parts)[: stop - first].cpu().numpy()
            for parts in zip(*outputs, strict=True)
        )
        assert features is not None
        return features, logits

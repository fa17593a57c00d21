"""Features and logits of one trained model, a batch at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vpet_fast.encoders import Encoder
from vpet_fast.engine.loader import BatchLoader
from vpet_fast.tuners import Tuner, Weights

GPU_TOKENS = 2**16  # in a batch: enough to fill it
CPU_BYTES = 24 * 2**20  # of a batch's hidden layer: few enough to stay in cache, and in malloc's heap
WORTH_COMPILING = 4096  # images
FEATURE_BATCH = 4096


class InferenceModel:
    """One trial's trainables on a encoder; folded into its weights where the tuner allows."""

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
        """The same for any number of inputs, in pieces and on the host."""
        count, loader = len(inputs), BatchLoader([inputs], self.runtime, reused=False)
        batch = self.batch if inputs.dtype == np.uint8 else FEATURE_BATCH
        compiled = self.runtime.compiled and count >= WORTH_COMPILING
        piece = batch * 32  # reading a result waits for the GPU, so do it rarely
        for first in range(0, count, piece):
            outputs = []
            for start in range(first, min(first + piece, count), batch):
                # Compiled code has one shape: its last batch repeats the last row.
                rows = np.arange(start, start + batch if compiled else min(start + batch, count))
                outputs.append(self(loader(rows.clip(max=count - 1))[1], compiled))
            features, logits = (
                None if parts[0] is None else torch.cat(parts)[: count - first].cpu().numpy()
                for parts in zip(*outputs, strict=True)
            )
            assert features is not None
            yield features, logits


_PLAIN = Tuner()

"""`load`: a trained model that labels images."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from vpet_fast.config import PRECISIONS, choose
from vpet_fast.data import Unreadable, read_images
from vpet_fast.data.decode import ImageSource, parse_value_range
from vpet_fast.data.given import each_image, is_one
from vpet_fast.devices import Runtime
from vpet_fast.diagnostics.guard import guarded
from vpet_fast.encoders import create_encoder
from vpet_fast.engine import InferenceModel
from vpet_fast.errors import VPetError
from vpet_fast.runs import evaluation
from vpet_fast.runs.model_file import StoredModel, read_model

_BATCHES = 8  # decoded at a time


class Prediction(NamedTuple):
    """The model's answer for one image."""

    path: str | None  # None for an image that was given in memory
    label: str
    confidence: float  # the label's probability
    top: dict[str, float]  # the `top_k` most probable classes, in order
    unfamiliar: bool | None = None  # true if it is unlike the training images; None from a model of format 1


def load(
    source: str | os.PathLike[str],
    device: str | None = None,
    precision: str = "fp32",
    engine: str = "auto",
    value_range: str | Sequence[float] | None = None,
) -> "Classifier":
    """Loads a trained model.

    Args:
        source: a run folder, or an exported safetensors file.
        device: such as "cpu" or "cuda:1". The default is the first usable GPU, or else the CPU.
        precision: in fp32 it agrees with the exports on any device; "auto" takes the device's fastest.
        engine: "auto", or "plain" for no fast path.
        value_range: the sample values, as (low, high), that become black and white in images of more than
            8 bits. The default is the range of the training images.
    """
    runtime = Runtime.on(device, choose("precision", precision, PRECISIONS), engine)
    stored = read_model(source)
    stored = replace(stored, value_range=parse_value_range(value_range) or stored.value_range)
    # Prediction needs none of these, so a GPU's self-test can leave them out.
    return Classifier(stored, runtime.without("compile", "graphs", "faiss"))


class Classifier:
    """A trained model.

    Attributes:
        classes: its labels.
        image_size: the side that images are resized to.
        calibration: what its confidence was fitted to: "test-labels", "agreement" or "none".
    """

    def __init__(self, stored: StoredModel, runtime: Runtime) -> None:
        self.classes, self.image_size = stored.classes, stored.backbone.arch.image_size
        self.calibration, self._seen, self._width = (
            stored.calibration,
            stored.seen,
            stored.backbone.arch.width,
        )
        self._familiar = stored.familiar and stored.familiar._replace(centres=stored.familiar.centres.float())
        self._read = partial(
            read_images, size=self.image_size, value_range=stored.value_range, strict=stored.strict
        )
        self._model = guarded(
            runtime,
            lambda: InferenceModel(create_encoder(stored.backbone, runtime), stored.tuner, stored.params),
        )

    def predict(self, images: ImageSource | Iterable[ImageSource], top_k: int = 1) -> Any:
        """A `Prediction` for one image, and a list of them for a folder or several images.

        An unreadable image raises `VPetError`, whereas `stream` goes on past it.

        Args:
            images: a path, a file's bytes, a PIL image or an array [H, W] or [H, W, C]; a folder; or an
                iterable of any of these.
            top_k: how many classes to list in each prediction's `top`.
        """
        predictions = []
        for result in self.stream(images, top_k):
            if isinstance(result, Unreadable):
                raise VPetError(f"cannot read {result}")
            predictions.append(result)
        return predictions[0] if is_one(images) else predictions

    def stream(
        self, images: ImageSource | Iterable[ImageSource], top_k: int = 1
    ) -> Iterator[Prediction | Unreadable]:
        """Yields a result for each image, in order and in constant memory. The arguments are `predict`'s."""
        return self._stream(each_image(images), top_k)

    def evaluate(
        self,
        data: str | os.PathLike[str],
        *,
        path_column: str | None = None,
        label_column: str | None = None,
        progress: bool = False,
    ) -> dict[str, Any]:
        """Scores the model on labelled images, and returns what `vpet-fast evaluate --json` prints.

        Args:
            data: a folder or a label table. If it has a test split, only that is scored.
            path_column: the column of a label table that names the images, if its header is unusual.
            label_column: the column that holds the labels, likewise.
            progress: whether to show a progress bar.
        """
        splits = evaluation.read(data, path_column, label_column)
        scores = evaluation.score(splits, self.classes, self._stream, self._seen, progress)
        return scores | {"calibration": self.calibration}

    def _stream(self, images: Iterable[ImageSource], top_k: int = 1) -> Iterator[Prediction | Unreadable]:
        if top_k < 1:
            raise VPetError(f"top_k must be 1 or more, not {top_k}")
        sources, to_read = itertools.tee(images)
        decoded = zip(map(_path, sources), self._read(to_read), strict=True)
        while chunk := list(itertools.islice(decoded, _BATCHES * self._model.batch)):
            answers = self._answers([item for item in chunk if not isinstance(item[1], Unreadable)], top_k)
            for _, pixels in chunk:
                yield pixels if isinstance(pixels, Unreadable) else next(answers)

    def outputs(self, images: ImageSource | Iterable[ImageSource]) -> tuple[np.ndarray, np.ndarray]:
        """The float32 features [N, D] and the probabilities [N, C], in the order of `classes`.

        Args:
            images: as for `predict`. An unreadable one raises `VPetError`.
        """
        features, probabilities = [np.empty((0, self._width), "f4")], [np.empty((0, len(self.classes)), "f4")]
        decoded = self._read(each_image(images))
        while chunk := list(itertools.islice(decoded, _BATCHES * self._model.batch)):
            if bad := [pixels for pixels in chunk if isinstance(pixels, Unreadable)]:
                raise VPetError(f"cannot read {bad[0]}")
            found, logits = self._forward(chunk)
            features.append(found.numpy())
            probabilities.append(logits.softmax(1).numpy())
        return np.concatenate(features), np.concatenate(probabilities)

    def _forward(self, pixels: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        pieces = guarded(self._model.runtime, lambda: list(self._model.stream(np.stack(pixels))))
        features, logits = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*pieces, strict=True))
        return features, logits

    def _answers(self, images: list[tuple[str | None, Any]], top_k: int) -> Iterator[Prediction]:
        features, logits = self._forward([pixels for _, pixels in images])
        marks = self._familiar.marks(features).bool().tolist() if self._familiar else [None] * len(images)
        order = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]  # ties fall as in argmax
        shares = logits.softmax(1).gather(1, order).tolist()
        for (path, _), labels, values, mark in zip(images, order.tolist(), shares, marks, strict=True):
            top = {self.classes[label]: value for label, value in zip(labels, values, strict=True)}
            yield Prediction(path, self.classes[labels[0]], values[0], top, mark)


def _path(source: object) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None

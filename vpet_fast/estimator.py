"""`VPETClassifier`: the sweep as a scikit-learn estimator."""

import os
import tempfile
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted, column_or_1d

from vpet_fast.api import sweep
from vpet_fast.cache import Cache, default_cache
from vpet_fast.data import Images, Unreadable
from vpet_fast.data.sources.memory import InMemory, image_sources, is_missing, label_text
from vpet_fast.data.sources.roles import role_of
from vpet_fast.data.tables import unescape_bytes
from vpet_fast.errors import VPetError
from vpet_fast.runs import folder as run_folder
from vpet_fast.runs.classifier import Classifier, load
from vpet_fast.runs.files import MODEL, PSEUDO_LABELS, RESULTS
from vpet_fast.runs.model_file import read_header

if TYPE_CHECKING:
    from sklearn.utils import Tags


class InputError(VPetError, ValueError):
    """Bad X or y. scikit-learn expects a ValueError for those."""


@dataclass(eq=False, repr=False, kw_only=True)
class VPETClassifier(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator):
    """A semi-supervised image classifier. `fit` runs `vpet_fast.sweep`, and shares its cache.

    X is a list of paths, files' bytes, PIL images, arrays or tensors, or one array or tensor [N, H, W],
    [N, H, W, C] or [N, C, H, W]. In y, -1, None and NaN mark the unlabelled images.

    The parameters are the keywords of `sweep`, and None leaves one to the preset or the `config` file.
    `settings` holds any other field of `vpet_fast.config.Settings`. Without `out`, no run folder is left
    on disk until `save` is called.

    Attributes:
        classes_: the labels, sorted.
        transduction_: a label for each image that `fit` was given: its own, or else its pseudo-label, or
            else the model's. An unreadable image has -1, or None among labels that are not numbers.
        results_: the content of the run's results.json.
    """

    preset: str | None = None
    method: str | None = None
    backbones: str | Sequence[str] | None = None
    peft: str | Sequence[str] | None = None
    student: str | None = None
    ensemble: str | None = None
    image_size: int | None = None
    student_size: int | None = None
    warm_start: bool | None = None
    class_shares: Mapping[Any, float] | None = None
    seed: int | None = None
    precision: str | None = None
    teachers: Mapping[str, Any] | None = None
    students: Mapping[str, Any] | None = None
    ssl: Mapping[str, Any] | None = None
    settings: Mapping[str, Any] | None = None
    config: str | Path | None = None
    shots: int | None = None
    max_pool: int | None = None
    value_range: str | Sequence[float] | None = None
    keep_images: bool = True
    cache: str | Path | None = None
    out: str | Path | None = None
    devices: str | Sequence[str] | None = None
    slurm: str | None = None
    progress: bool = True

    def fit(self, X: Any, y: Any) -> Self:
        """Trains the classifier. If no image is unlabelled, the default method is labeled-only.

        Args:
            X: the images.
            y: a label for each, with -1, None or NaN where there is none.
        """
        sources = _sources(X)
        known, labels = _labels(y, len(sources))
        classes, given = np.unique(labels, return_inverse=True)
        names = [unicodedata.normalize("NFC", label_text(label)) for label in classes]
        if len(classes) < 2:
            raise InputError(f"y needs at least 2 classes, and has {len(classes)} class; -1 means unlabelled")
        if len(set(names)) < len(names):
            raise InputError("y has two labels that differ only in how their accents are encoded")
        numbers = np.full(len(sources), -1)
        numbers[known] = given
        images = Images.from_sources(sources, Cache(self.cache or default_cache()).root, "X")
        data = InMemory("X", images, [names[number] if number >= 0 else None for number in numbers])

        with tempfile.TemporaryDirectory() as scratch:
            keywords: dict[str, Any] = self._keywords(bool(known.all())) | {"out": self.out or scratch}
            results = sweep(data, **keywords)
            paths = [Path(results["out"], name) for name in run_folder.FILES if name != RESULTS]
            self._files = {path.name: path.read_bytes() for path in paths if path.exists()}
            self._width = read_header(Path(results["out"], MODEL))["architecture"]["width"]
        self.classes_, self.results_ = classes, results if self.out else results | {"out": None}
        self._columns = [results["dataset"]["classes"].index(name) for name in names]
        self._loaded: dict[str | None, Classifier] = {}  # by device
        self.transduction_ = self._transduce(numbers, sources, images.names, names)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """[N]: the label of each of the images `X`."""
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """[N, classes]: the probabilities for each of the images `X`, in the order of `classes_`."""
        return self._classifier().outputs(_sources(X))[1][:, self._columns]

    def transform(self, X: Any) -> np.ndarray:
        """[N, D]: the trained model's features of the images `X`."""
        return self._classifier().outputs(_sources(X))[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, from 0 to 1, on those of the images that have a label.

        Args:
            X: the images.
            y: a label for each, with -1, None or NaN where there is none.
            sample_weight: a weight for each.
        """
        sources = _sources(X)
        known, labels = _labels(y, len(sources))
        if not known.any():
            raise InputError("y has no labels to score against")
        predicted = self.predict([sources[row] for row in np.flatnonzero(known)])
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return float(accuracy_score(labels, predicted, sample_weight=weights))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the run folder, for `vpet_fast.load` and the commands, and returns its path.

        Args:
            folder: where to write it. One that holds another run is refused.
        """
        check_is_fitted(self)
        run_folder.restore(path := Path(folder).expanduser(), self.results_, self._files)
        return path

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the run's files, and nothing that belongs to a device."""
        state = super().__getstate__()
        return state | {"_loaded": {}} if "_loaded" in state else state

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    @property
    def _n_features_out(self) -> int:
        return self._width

    def _keywords(self, all_labeled: bool) -> dict[str, Any]:
        keywords = {name: value for name, value in self.get_params().items() if value is not None}
        keywords = dict(keywords.pop("settings", {})) | keywords
        if isinstance(shares := keywords.get("class_shares"), Mapping):
            keywords["class_shares"] = {label_text(label): share for label, share in shares.items()}
        if all_labeled and self.shots is None:
            keywords.setdefault("method", "labeled-only")
        return _plain(keywords)

    def _classifier(self) -> Classifier:
        """The model on the first of the devices. It is loaded when it is first needed."""
        check_is_fitted(self)
        devices = self.devices.split(",") if isinstance(self.devices, str) else self.devices
        if (device := devices[0] if devices else None) not in self._loaded:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                Path(scratch, MODEL).write_bytes(self._files[MODEL])
                self._loaded[device] = load(Path(scratch, MODEL), device)
        return self._loaded[device]

    def _transduce(
        self, numbers: np.ndarray, sources: list[Any], image_names: Sequence[str], names: list[str]
    ) -> np.ndarray:
        """Fills in the class `numbers` that are -1, and returns their labels."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        number_of = {name: number for number, name in enumerate(names)}
        if PSEUDO_LABELS in self._files:
            table = pq.ParquetFile(pa.BufferReader(self._files[PSEUDO_LABELS])).read(["path", "label"])
            paths, labels = (map(unescape_bytes, column.to_pylist()) for column in table.columns)
            guessed = dict(zip(paths, map(number_of.__getitem__, labels), strict=True))
            numbers = np.where(numbers < 0, [guessed.get(name, -1) for name in image_names], numbers)
        if len(rest := np.flatnonzero(numbers < 0)):
            found = self._classifier().stream([sources[row] for row in rest])
            numbers[rest] = [-1 if isinstance(each, Unreadable) else number_of[each.label] for each in found]
        if numbers.min() >= 0:
            return self.classes_[numbers]
        return np.append(self.classes_, [-1 if self.classes_.dtype.kind in "iuf" else None])[numbers]


def _sources(X: Any) -> list[Any]:
    try:
        sources = image_sources("X", X)
    except VPetError as error:
        raise InputError(*error.args) from None
    if not sources:
        raise InputError("X has no images")
    return sources


def _labels(y: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The [count] mask of the images that have a label, and those labels."""
    if y is None:
        raise InputError("VPETClassifier requires y to be passed, but the target y is None")
    try:
        # As objects, the -1 in a list of names stays a number, and pandas' integers do not become floats.
        values = column_or_1d(np.asarray(y, object), warn=True)
    except ValueError as error:
        raise InputError(f"y must hold one label an image: {error}") from None
    if len(values) != count:
        raise InputError(f"X has {count:,} images, but y has {len(values):,} labels")
    known = np.array([not _is_unlabeled(value) for value in values])
    labels = values[known].tolist()
    if len({isinstance(label, str) for label in labels}) > 1:
        raise InputError("y mixes names and numbers: use one kind, with -1 or None for no label")
    dtype = y.dtype if isinstance(y, np.ndarray) else None
    found = np.array(labels, dtype if dtype != np.dtype(object) else None)
    is_float = found.dtype.kind == "f"
    if found.ndim > 1 or not (
        all(map(float.is_integer, found.tolist())) if is_float else found.dtype.kind in "biuU"
    ):
        kind = "continuous" if is_float else type(labels[0]).__name__
        raise InputError(f"Unknown label type: {kind}. y must hold names or whole numbers")
    return known, found


def _is_unlabeled(value: Any) -> bool:
    if isinstance(value, str):  # NumPy turns the -1 beside names into text
        return value.strip() in ("", "-1") or role_of(value) == "unlabeled"
    return is_missing(value) or label_text(value) == "-1"


def _plain(value: Any) -> Any:
    """`value` with Python's types for NumPy's, which a search over parameters draws."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value

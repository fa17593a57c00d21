"""OpenVINO and ONNX Runtime on a CPU, in floats and in their own int8, each in its fastest set-up.

Both get the timm model with LoRA merged, and inputs that are already normalised.
"""

import contextlib
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from bench.timing import Contender, take_turns
from vpet_fast.devices import Runtime

Features = Callable[[np.ndarray], np.ndarray]  # normalised [N, 3, S, S] -> [N, D]
CALIBRATION = 16  # images


def contenders(model: Any, x: np.ndarray, runtime: Runtime) -> dict[str, Contender]:
    """Each engine's fastest set-up for the images `x`. Calling one returns their features."""
    no_telemetry = mock.patch.dict(os.environ, CI="true", NNCF_CI="1")  # or both report usage to their maker
    with tempfile.TemporaryDirectory() as folder, no_telemetry, _silence():
        path = _export(model, x, Path(folder, "model.onnx"))
        engines = {"openvino": _openvino, "onnxruntime": _onnxruntime}
        return {
            name + "_int8" * int8: _fastest(dict(setups(path, x, int8)), x, runtime)
            for name, setups in engines.items()
            for int8 in (False, True)
        }


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _export(model: Any, x: np.ndarray, path: Path) -> Path:
    class Backbone(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model.forward_head(self.model.forward_features(x), pre_logits=True)

    batch = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        Backbone().eval(), (torch.tensor(x[:2]),), path, input_names=["x"], dynamic_shapes=batch
    )
    return path


def _fastest(setups: dict[str, Features], x: np.ndarray, runtime: Runtime) -> Contender:
    """The set-ups race on a quarter of the images."""
    few = x[: max(16, len(x) // 64 * 16)]
    trials = [Contender(lambda f=f: f(few), len(few)).warm(runtime) for f in setups.values()]  # type: ignore[misc]
    tried = {
        name: round(max(r), 1) for name, r in zip(setups, take_turns(trials, runtime, 2, 0.1), strict=True)
    }
    best = max(tried, key=tried.__getitem__)
    return Contender(lambda f=setups[best]: f(x), len(x), details={"setup": best, "tried": tried})  # type: ignore[misc]


def _openvino(path: Path, x: np.ndarray, int8: bool) -> Iterator[tuple[str, Features]]:
    """It takes bf16 where the CPU has it. Its int8 is NNCF's, calibrated with SmoothQuant."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if int8:
        import nncf

        samples = nncf.Dataset([image[None] for image in x[:: len(x) // CALIBRATION]])
        model = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=CALIBRATION)
    for hint, batch in (("THROUGHPUT", 2), ("THROUGHPUT", 8), ("LATENCY", 8)):
        model.reshape([batch, *x.shape[1:]])
        queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", {"PERFORMANCE_HINT": hint}))

        def run(x: np.ndarray, queue: Any = queue, batch: int = batch) -> np.ndarray:
            found: dict[int, np.ndarray] = {}
            queue.set_callback(lambda request, i: found.update({i: request.get_output_tensor().data.copy()}))
            for start in range(0, len(x), batch):
                queue.start_async(x[start : start + batch], start, share_inputs=True)
            queue.wait_all()
            return np.concatenate([found[start] for start in sorted(found)])

        yield f"{hint.lower()}, batch {batch}", run


def _onnxruntime(path: Path, x: np.ndarray, int8: bool) -> Iterator[tuple[str, Features]]:
    """Its int8 is dynamic, as its documentation advises for transformers."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    if int8:
        model, path = onnx.load(path), path.with_stem("int8")
        # The quantiser transposes weights, and would trip over their old shapes.
        del model.graph.value_info[:]
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True)
    cores = torch.get_num_threads()
    for streams, batch in ((cores, 2), (1, 8)):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cores // streams
        # Its threads rest after a run, for the other contenders' sake.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session, threads = onnxruntime.InferenceSession(path, options), ThreadPoolExecutor(streams)

        def run(
            x: np.ndarray, session: Any = session, threads: Any = threads, batch: int = batch
        ) -> np.ndarray:
            parts = np.split(x, len(x) // batch)
            return np.concatenate(list(threads.map(lambda part: session.run(None, {"x": part})[0], parts)))

        yield f"{streams} at once, batch {batch}", run

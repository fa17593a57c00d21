"""Run by test_export.py in a fresh process: JSON [export folders, image paths] in, their logits out."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from peft import PeftModel
from PIL import Image


def through_timm(folder, images, adapter=None):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    classes = model.pretrained_cfg["label_names"]
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    with torch.no_grad():
        return classes, model.eval()(torch.stack([transform(image) for image in images])).tolist()


def through_onnx(file, images):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    size = json.loads(metadata["preprocessing"])["image_size"]
    pixels = np.stack([image.resize((size, size), Image.BICUBIC) for image in images]).transpose(0, 3, 1, 2)
    batches = [
        session.run(["logits", "probabilities"], {"pixels": part}) for part in (pixels[:1], pixels[1:])
    ]
    assert [output.name for output in session.get_outputs()] == ["logits", "probabilities", "unfamiliar"]
    logits, probabilities = map(np.concatenate, zip(*batches, strict=True))
    np.testing.assert_allclose(probabilities, torch.tensor(logits).softmax(1), atol=1e-6)
    return json.loads(metadata["classes"]), logits.tolist()


READERS = {
    "model.onnx": through_onnx,
    "timm": through_timm,
    "peft": lambda folder, images: through_timm(folder / "base", images, folder),
}

if __name__ == "__main__":
    exports, paths = json.load(sys.stdin)
    images = [Image.open(path).convert("RGB") for path in paths]
    found = {path: READERS[Path(path).name](Path(path), images) for path in exports}
    assert not [name for name in sys.modules if name.startswith("vpet_")]
    print(json.dumps(found))

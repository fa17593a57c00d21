"""A timm model filled with random weights, those of a local file, or the published ones."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vpet_fast import hub
from vpet_fast.encoders.sources import ModelSource
from vpet_fast.errors import VPetError, exists


def random(source: ModelSource, image_size: int) -> Any:
    """Seeded weights. BatchNorm gets the statistics of random images, or a deep model's features vanish."""
    torch.default_generator.manual_seed(0)
    model = source.build().eval()
    if norms := [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]:
        for norm in norms:
            norm.train().momentum = 1.0
        with torch.no_grad():
            model(torch.randn(16, 3, image_size, image_size) + torch.randn(16, 3, 1, 1))
    return model


def from_file(source: ModelSource, path: Path) -> Any:
    """The weights of a user's safetensors file."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if not exists(path) or not path.is_file():
        raise VPetError(f"{path}: no such weights file")
    try:
        return _fill(source.build(), load_file(path), path)
    except SafetensorError as error:
        raise VPetError(f"{path}: not a safetensors file; a pickle is never loaded ({error})") from error


def published(source: ModelSource) -> Any:
    """The weights that the source names, downloaded if they are not on disk."""
    from timm.models import load_state_dict

    if source.folder:
        return from_file(source, source.folder / "model.safetensors")
    if not source.repository and not (source.registered and source.registered.has_weights):
        raise VPetError(f"backbone {source.name!r} names no weights: add .TAG or @FILE.safetensors")
    path = hub.model_file(source.repository, source.files) if source.repository else None
    if source.registered:  # timm knows how to convert each of its own checkpoints
        overlay = {"file": str(path), "custom_load": path.suffix == ".npz"} if path else None
        return source.build(pretrained=True, pretrained_cfg=source.registered, pretrained_cfg_overlay=overlay)
    assert path
    return _fill(source.build(), load_state_dict(str(path), weights_only=True), source.repository)


def _fill(model: Any, state: dict[str, Tensor], origin: object) -> Any:
    """Loads timm's names, or any that timm can convert. Only a head may be left over, and nothing missing."""
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", lambda state, model: state)
    trunk = {name.removeprefix("visual.trunk."): w for name, w in state.items() if "visual.trunk." in name}
    state = {name: w.float() if w.is_floating_point() else w for name, w in (trunk or state).items()}
    classifier = model.pretrained_cfg.get("classifier") or ()
    heads = ("head", *([classifier] if isinstance(classifier, str) else classifier))
    try:
        state, own = convert(state, model), model.state_dict()
        model.load_state_dict({n: w for n, w in state.items() if n in own or not n.startswith(heads)})
    except (RuntimeError, ValueError, KeyError) as error:
        cause = " ".join(str(error).split())[:240]
        raise VPetError(f"{origin}: these weights do not fit the architecture ({cause})") from error
    return model

"""What a backbone's name means. Aliases, timm, open_clip, the hub and folders all end as a timm model."""

import functools
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vpet_fast import hub
from vpet_fast.config import choose
from vpet_fast.errors import VPetError

ALIASES = {
    "clip": "vit_base_patch16_clip_quickgelu_224.openai",
    "dinov2": "vit_base_patch14_reg4_dinov2.lvd142m",
    "openclip": "vit_base_patch16_clip_224.laion2b",
    "in21k": "vit_base_patch16_224.augreg_in21k",
    "clip-l": "vit_large_patch14_clip_quickgelu_224.openai",
    "dinov2-l": "vit_large_patch14_reg4_dinov2.lvd142m",
    "dinov2-s": "vit_small_patch14_reg4_dinov2.lvd142m",
    "in21k-s": "vit_small_patch16_224.augreg_in21k",
    "dinov3": "vit_base_patch16_dinov3.lvd1689m",
    "dinov3-s": "vit_small_patch16_dinov3.lvd1689m",
    "dinov3-l": "vit_large_patch16_dinov3.lvd1689m",
    "siglip2": "vit_base_patch16_siglip_224.v2_webli",
    "siglip2-l": "vit_large_patch16_siglip_256.v2_webli",
}
# Checkpoints of the transformers library whose weights timm publishes too.
_TWINS = {
    r"facebook/dinov2-(small|base|large|giant)": "vit_{}_patch14_dinov2.lvd142m",
    r"facebook/dinov2-with-registers-(small|base|large|giant)": "vit_{}_patch14_reg4_dinov2.lvd142m",
    r"facebook/dinov3-vits16-pretrain-lvd1689m": "dinov3-s",
    r"facebook/dinov3-vitb16-pretrain-lvd1689m": "dinov3",
    r"facebook/dinov3-vitl16-pretrain-lvd1689m": "dinov3-l",
    r"facebook/dinov3-convnext-(tiny|small|base|large)-pretrain-lvd1689m": "convnext_{}.dinov3_lvd1689m",
    r"openai/clip-vit-(base|large)-patch(14|16|32)": "vit_{}_patch{}_clip_224.openai",
    r"google/siglip-(base|large|so400m)-patch(14|16)-(\d+)": "vit_{}_patch{}_siglip_{}.webli",
    r"google/siglip2-(base|large|so400m)-patch(14|16|32)-(\d+)": "vit_{}_patch{}_siglip_{}.v2_webli",
}
_TIMM_FILES = ("model.safetensors", "pytorch_model.bin")
_OPEN_CLIP_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


@dataclass(frozen=True)
class ModelSource:
    """How timm builds a model without its head, and where its weights are."""

    model: str  # the name of timm's architecture
    arguments: dict[str, Any] = field(default_factory=dict)  # for its constructor; JSON values only
    name: str = ""  # as the user gave it
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    fixed_size: int | None = None  # the only image size that its weights fit, unless it is a ViT
    pretrained_size: int = 224
    registered: Any = None  # timm's own description of these weights
    repository: str | None = None
    files: tuple[str, ...] = _TIMM_FILES  # of the repository, in order of preference
    folder: Path | None = None

    def build(self, **options: Any) -> Any:
        """The model, with random weights unless `options` for `timm.create_model` ask for others."""
        import timm

        # The names and arguments may come from a user's file, which must not make timm load another file.
        if not re.fullmatch(r"\w+", self.model):
            raise ValueError(f"{self.model!r} is not the name of a timm architecture")
        arguments: dict[str, Any] = {
            n: v for n, v in self.arguments.items() if not n.startswith(("pretrained", "checkpoint_"))
        }
        arguments["num_classes"] = 0
        return timm.create_model(self.model, **arguments | options)


def find(name: str) -> ModelSource:
    """The source that `name` stands for. It downloads configurations, but no weights."""
    if name.startswith("open_clip:"):
        source = _open_clip(name.removeprefix("open_clip:"))
    elif name.startswith("local-dir:"):
        folder = Path(name.removeprefix("local-dir:"))
        source = replace(_from_config(folder / "config.json", str(folder)), folder=folder)
    elif "/" in name:
        source = _repository(name.removeprefix("hf-hub:").removeprefix("hf_hub:"))
    else:
        source = _registered(ALIASES.get(name, name))
        if name.startswith("dinov3"):  # its authors use the class token, where timm averages the patches
            source = replace(source, arguments={"global_pool": "token"})
    return replace(source, name=name)


def downloaded() -> list[str]:
    """The aliases and timm names whose weights are on disk."""
    aliases = {_registered(model).repository: alias for alias, model in ALIASES.items()}
    repositories = hub.cached_models((*_TIMM_FILES, *_OPEN_CLIP_FILES))
    names = (aliases.get(repository, repository.removeprefix("timm/")) for repository in repositories)
    return sorted(name for name in names if "/" not in name)


@functools.cache
def _quick_gelu_repositories() -> set[str]:
    """timm gives these weights the right activation only if the architecture's name says quickgelu."""
    import timm

    configs: dict[str, Any] = {
        name: timm.get_pretrained_cfg(name) for name in timm.list_models("*clip*", pretrained=True)
    }
    return {c.hf_hub_id for name, c in configs.items() if "quickgelu" in f"{name} {c.notes}".lower()}


def _with_its_activation(source: ModelSource, repository: str | None) -> ModelSource:
    quick = "clip" in source.model and repository in _quick_gelu_repositories()
    return replace(source, arguments={"act_layer": "quick_gelu"} | source.arguments) if quick else source


def _preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    fixed_size = config["input_size"][-1] if config["fixed_input_size"] else None
    sizes = {"fixed_size": fixed_size, "pretrained_size": config["input_size"][-1]}
    return {"mean": tuple(config["mean"]), "std": tuple(config["std"])} | sizes


def _registered(name: str) -> ModelSource:
    """One of timm's own models, as ARCHITECTURE or ARCHITECTURE.TAG."""
    import timm

    model, _, tag = name.partition(".")
    if not timm.is_model(model):
        choose("backbone", name, [*ALIASES, *(timm.list_models() if re.search(r"[_.]|net", name) else ())])
    if tag:
        choose("backbone", name, timm.list_models(f"{model}.*", pretrained=True))
    config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    file = config.hf_hub_filename
    files = _OPEN_CLIP_FILES if file == _OPEN_CLIP_FILES[1] else (file,) if file else _TIMM_FILES
    source = ModelSource(
        model, registered=config, repository=config.hf_hub_id, files=files, **_preprocessing(vars(config))
    )
    return _with_its_activation(source, config.hf_hub_id)


def _repository(repository: str) -> ModelSource:
    """A repository on the hub, in timm's format or open_clip's, or a known one of transformers."""
    for pattern, twin in _TWINS.items():
        if match := re.fullmatch(pattern, repository):
            return find(twin.format(*match.groups()))
    if Path(repository).is_dir():
        raise VPetError(f"backbone {repository!r} is a folder: give it as local-dir:{repository}")
    path = hub.model_file(repository, ("config.json", "open_clip_config.json"))
    if path.name != "config.json":
        return _open_clip(f"hf-hub:{repository}")
    source = replace(
        _from_config(path, repository), repository=repository, files=_TIMM_FILES + _OPEN_CLIP_FILES
    )
    return _with_its_activation(source, repository)


def _from_config(path: Path, origin: str) -> ModelSource:
    """The model of the config.json that timm writes."""
    import timm

    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise VPetError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if "architecture" not in stored:
        raise VPetError(f"backbone {origin!r} is not in timm's format{_twin_advice(stored)}")
    model, config = stored["architecture"], stored.get("pretrained_cfg", stored)
    defaults = vars(timm.models.PretrainedCfg())
    source = ModelSource(model, stored.get("model_args") or {}, **_preprocessing(defaults | config))
    if source.fixed_size and isinstance(size := source.arguments.get("img_size"), int):
        source = replace(source, fixed_size=size)
    return _with_its_activation(source, f"timm/{model}.{config.get('tag')}")


def _twin_advice(config: dict[str, Any]) -> str:
    """For a checkpoint of transformers, the timm models of its family."""
    import timm

    if not isinstance(family := config.get("model_type"), str):
        return ": its config.json names no architecture"
    stem = re.sub(r"\d+$", "", family) if family.startswith("siglip") else family.partition("_")[0]
    names = timm.list_models(f"{stem}[_0-9]*", pretrained=True) or timm.list_models(
        f"*{stem}*", pretrained=True
    )
    size = {192: "tiny", 384: "small", 768: "base", 1024: "large"}.get(config.get("hidden_size", 0), "")
    alike = [name for name in names if f"{size}_patch{config.get('patch_size')}" in name]
    alike = alike or [name for name in names if name.startswith(f"{stem}50.")] or names
    advice = f", such as {', '.join(alike[:3])}" if alike else ""
    return f": it is a {family} checkpoint of transformers. Give the name of its timm twin{advice}"


def _open_clip(name: str) -> ModelSource:
    """The vision tower of MODEL.TAG, MODEL (for a local file) or hf-hub:OWNER/NAME."""
    import open_clip

    if name.startswith("hf-hub:"):
        repository = name.removeprefix("hf-hub:")
        stored = json.loads(hub.model_file(repository, ("open_clip_config.json",)).read_bytes())
        config, weights = stored["model_cfg"], stored.get("preprocess_cfg", {}) | {"hf_hub": f"{repository}/"}
    else:
        model, _, tag = name.partition(".")
        config = open_clip.get_model_config(choose("open_clip model", model, open_clip.list_models()))
        tags = open_clip.list_pretrained_tags_by_model(model)
        weights = open_clip.get_pretrained_cfg(model, choose(f"tag of {model}", tag, tags)) if tag else {}
    vision = config["vision_cfg"]
    plain = {"image_size", "patch_size", "layers", "width", "head_width", "mlp_ratio", "patch_dropout"}
    if "timm_model_name" in vision:
        pool = vision.get("timm_pool")
        model = vision["timm_model_name"]
        arguments = {"global_pool": pool} if pool in ("avg", "map", "token") else {}
    elif extra := ", ".join(sorted(vision.keys() - plain) if vision.get("patch_size") else ["no patches"]):
        raise VPetError(
            f"backbone 'open_clip:{name}' is not a plain ViT or a timm model: its tower has {extra}"
        )
    else:
        model = "vit_base_patch16_clip_224"
        arguments = {
            "patch_size": vision["patch_size"],
            "embed_dim": vision["width"],
            "depth": vision["layers"],
            "num_heads": vision["width"] // vision.get("head_width", 64),
            "mlp_ratio": vision.get("mlp_ratio", 4.0),
            "act_layer": "quick_gelu" if config.get("quick_gelu") or weights.get("quick_gelu") else "gelu",
        }
    repository, _, file = weights.get("hf_hub", "").rpartition("/")
    return ModelSource(
        model,
        arguments,
        mean=tuple(weights.get("mean") or open_clip.OPENAI_DATASET_MEAN),
        std=tuple(weights.get("std") or open_clip.OPENAI_DATASET_STD),
        repository=repository or None,
        files=(file,) if file else _OPEN_CLIP_FILES,
    )

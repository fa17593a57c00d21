"""The recipes. Each is one file with its values and its steps, which `stages` runs in order."""

from pathlib import Path
from typing import Any

from vpet_fast.config import Settings, choose, override, read_toml
from vpet_fast.data import Dataset
from vpet_fast.encoders import BackboneRef
from vpet_fast.errors import VPetError
from vpet_fast.recipes import fast, instant, paper
from vpet_fast.recipes.builder import JobBuilder

__all__ = ["PRESETS", "JobBuilder", "create_builder", "resolve"]

PRESETS = {s.preset: s for s in (fast.FAST, fast.SMALL, instant.INSTANT, paper.PAPER, paper.RELEASED)}


def resolve(config: str | Path | None = None, default: str = "fast", **options: Any) -> Settings:
    """The preset's settings, changed by the TOML file `config` and then by the options that are not None."""
    options = {name: value for name, value in options.items() if value is not None}
    named = options.pop("preset", None)
    settings = PRESETS[choose("preset", named or default, PRESETS)]
    if config is not None:
        try:
            values = read_toml(config)
            preset = choose("preset", str(values.pop("preset", default)), PRESETS)
            settings = override(PRESETS[named or preset], values)
        except VPetError as error:
            raise VPetError(f"{config}: {error}") from error
    return override(settings, options)


def create_builder(
    data: Dataset,
    settings: Settings,
    precision: str,
    weights: bool = True,
    known: dict[str, BackboneRef] | None = None,
) -> JobBuilder:
    """The recipe that has every step these settings ask for. The arguments are those of `JobBuilder`."""
    recipe = fast.FastRecipe if fast.is_needed(settings) else paper.PaperRecipe
    return recipe(data, settings, precision, weights, known)

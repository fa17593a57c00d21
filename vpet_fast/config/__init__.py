"""Frozen settings, and how they are read from options and TOML files."""

from vpet_fast.config.settings import (
    PRECISIONS,
    PRESETS,
    Grid,
    Settings,
    Trial,
    choose,
    digest,
    resolve,
    set_fields,
)

__all__ = [
    "PRECISIONS",
    "PRESETS",
    "Grid",
    "Settings",
    "Trial",
    "choose",
    "digest",
    "resolve",
    "set_fields",
]

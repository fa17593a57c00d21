"""Frozen settings, how options and TOML files change them, and their digests."""

from vpet_fast.config.keys import digest, set_fields
from vpet_fast.config.parsing import override, read_toml
from vpet_fast.config.settings import ENGINES, PRECISIONS, Grid, Settings, Trial, choose

__all__ = [
    "ENGINES",
    "PRECISIONS",
    "Grid",
    "Settings",
    "Trial",
    "choose",
    "digest",
    "override",
    "read_toml",
    "set_fields",
]

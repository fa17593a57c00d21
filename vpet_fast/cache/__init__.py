"""The cache: its keys, its folder, and the HDF5 file of an entry."""

from vpet_fast.cache.store import KINDS, Cache, default_cache

__all__ = ["KINDS", "Cache", "default_cache"]

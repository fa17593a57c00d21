"""Devices, precisions, and the fast paths that each can use."""

from vpet_fast.devices.runtime import Runtime

__all__ = ["Runtime"]

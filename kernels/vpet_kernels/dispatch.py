"""Decides between an operation's Triton kernel and its PyTorch reference."""

import importlib.util
import os
import shutil

import torch

# Triton builds its launcher with the system's C compiler, so it is of no use without one.
HAS_TRITON = importlib.util.find_spec("triton") is not None
HAS_COMPILER = any(shutil.which(name) for name in (os.environ.get("CC", "cc"), "gcc", "clang"))
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def use_triton(device: torch.device) -> bool:
    """Whether tensors on `device` go to Triton: on a GPU, or anywhere under its interpreter."""
    return HAS_TRITON and (INTERPRETED or (device.type == "cuda" and HAS_COMPILER))


def may_branch(x: torch.Tensor) -> bool:
    """Whether code may depend on the values of `x`. That would stall a GPU, and break a graph or a trace."""
    return x.is_cpu and not torch.compiler.is_compiling()

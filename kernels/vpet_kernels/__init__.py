"""Fused operations: each has a PyTorch reference, which is the CPU path, and a Triton version for GPUs."""

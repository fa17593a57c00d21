"""Fused operations. Each has a PyTorch reference; `triton/` and `cpu/` hold the fast versions."""

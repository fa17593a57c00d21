"""The versions that only a CPU runs: oneDNN products, integer gradients and cache-sized attention."""

"""The Triton version of each operation, as `fused`. Importing one of these modules imports Triton."""

"""Proves each fast path on the device before it is used, and goes on without any that fails."""

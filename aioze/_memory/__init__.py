"""Buffers, their pools, and host arrays."""

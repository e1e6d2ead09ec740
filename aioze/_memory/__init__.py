"""Buffers, their pools, host arrays and staging."""

"""Turns a NumPy function into kernels: `tracer`, `planner` with `generator`, and `schedule`."""

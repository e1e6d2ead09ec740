"""The benchmark behind `aioze bench`.

A *contender* is aioze, or another library (a *peer*) with one of its ways to wait. A *workload* is
a function that gives the `Arena` a *case* to time for each contender, and each case becomes a *row*
of figures. The *floor* is the same work in plain C, or some other baseline.

The workloads in `jobs` are whole jobs, which `scores` judges one by one. Those in `launches`,
`copies` and `overheads` time single commands, and `targets` judges them at the end. `run` runs the
workloads that were asked for, and `report` prints the results.
"""

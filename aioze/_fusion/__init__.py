"""Turns a NumPy function into kernels and their launches, in three stages.

1. `tracer` runs the function on stand-ins, and gets a graph of `nodes`. `stand_ins` and `numbers`
   take the places of NumPy's functions and of Python's numbers meanwhile.
2. `kernel_set` cuts the graph into kernels, which `gpu_kernels` or `cpu_kernels` write in OpenCL C
   from the parts in `writer` and `scalars`.
3. `schedule` lists the launches for given shapes, and `partition` chooses the groups of each.

The first two stages depend only on the dtypes and ranks of the inputs, so a new shape builds
nothing. `cache` keeps the results of all three.
"""

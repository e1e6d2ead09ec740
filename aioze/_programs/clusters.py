"""Launches whose groups form clusters. Level Zero has none, so these are the bridge's own calls."""

import math
import struct
from functools import cache
from typing import Any

from .._discovery.aspects import has
from .._discovery.drivers import bundled_path
from .._errors import UnsupportedError
from .._native._binding import ffi
from .._ze.library import Library, as_number
from .arguments import local_bytes
from .entry import EntryPoint
from .grid import Triple, unpack_grid

_LIMITS = "ze_result_t (*)(ze_kernel_handle_t, uint32_t *, uint32_t, uint32_t *, uint32_t *)"


@cache
def _bridge() -> tuple[Any, int]:
    """Return the bridge's query of cluster limits, and the address of its cluster launch."""
    library = Library(bundled_path("cuda"))
    append = library.function("aiozeCudaAppendClusterLaunch", "void *")
    return library.function("aiozeCudaClusterLimits", _LIMITS), as_number(append)


def cluster_tail(entry: EntryPoint, grid: bytes, cluster: Triple, args: tuple[Any, ...]) -> bytes:
    """Check a launch in clusters, and return what follows the values in its program."""
    hardware = entry.hardware
    if not has(hardware, "clusters"):
        raise UnsupportedError(
            f"{hardware.name} lacks the capability 'clusters'; launch without `cluster`"
        )
    if 0 in cluster:
        raise ValueError(f"a cluster has at least one group in each dimension, not {cluster}")
    if not grid:
        return b""
    group, counts = unpack_grid(grid)
    if any(extent % n for extent, n in zip(counts, cluster, strict=True)):
        raise ValueError(
            f"the cluster {cluster} does not divide the {counts} groups of {group}; "
            "a cluster counts groups, not work-items"
        )
    shared = local_bytes(args)
    # The query runs on the loop, and a free on another thread can stall it. So its answer is kept.
    if (known := entry.grids.get(key := (grid, cluster, shared))) is not None:
        return known
    limits, append = _bridge()
    most, required = ffi.new("uint32_t *"), ffi.new("uint32_t[3]")
    if result := limits(entry.handle, group, shared, most, required):
        raise hardware.api.error("aiozeCudaClusterLimits", result)
    if required[0] and tuple(required) != cluster:
        raise ValueError(f"{entry.name} requires the cluster {tuple(required)}, not {cluster}")
    if math.prod(cluster) > most[0]:
        raise ValueError(
            f"a cluster of {entry.name} takes at most {most[0]} groups of {group}, "
            f"not {math.prod(cluster)}"
        )
    tail = entry.grids[key] = struct.pack("=Q3I4x", append, *cluster)
    return tail

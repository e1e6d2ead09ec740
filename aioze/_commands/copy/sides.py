"""Who can reach each side of a copy or a fill, and what that means for its appends."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._engine.resources import Route
from ..._memory.allocation import Allocation
from ..._memory.buffer import Buffer
from ..._memory.host import as_array, as_source, region_of
from ..._memory.region import BufferBase, Region
from ..._native._binding import lib
from ..runtime import Runtime

SHORT = 64 << 10
"""A copy or fill up to this size may run on the lane of the command that it follows."""
FITS_ANY_LANE = lib.AIOZE_FITS_COMPUTE | lib.AIOZE_FITS_COPY
_MAY_BLOCK = lib.AIOZE_MAY_BLOCK


def side(runtime: Runtime, value: Any, role: str) -> tuple[Region, object]:
    """Check the "source" or the "destination" of a command, and return its region and its owner.

    The owner must be kept alive with the command. It is None where the hold on an allocation is
    enough.
    """
    allocator = runtime.allocator
    if isinstance(value, BufferBase):
        view = value  # The quick way for the usual case. Compiled code gives `view` a C type.
        is_own_and_open = view._allocation.owner is allocator and view._lease.claim is not None
        if is_own_and_open and not (view._readonly or allocator.detached):
            return view._region, None
    if isinstance(value, Buffer):
        region = value._open_region()
        if value._readonly and role == "destination":
            raise ValueError(
                "the destination is a read-only view; pass the buffer that it is a view of"
            )
        if value._allocation.owner is allocator:
            return region, None
        if value._allocation.owner.poller is not runtime.poller:
            raise RuntimeError(
                f"the {role} belongs to a device of another event loop; "
                "copy it to the host on that loop first"
            )
        if value.kind == "device":
            runtime_of(region.allocation).scheduler.check_usable()
            return region, None
        value = value.numpy()
    if role == "destination":
        array = as_array(value, "the destination")
    else:
        array = value if type(value) is np.ndarray else as_source(value, "the source")
    if role == "destination" and not array.flags.writeable:
        raise ValueError(
            f"the destination is read-only, so this {type(value).__name__} cannot be written; "
            "pass a writable array or a bytearray"
        )
    region = region_of(array, allocator.host_index)
    if region.allocation is None or region.allocation.user_memory is not None:
        return region, array
    if region.allocation.owner is allocator:
        return region, None
    return region.touched_by_host(), array


def runtime_of(allocation: Allocation | None) -> Runtime:
    """Return the open device that made an allocation."""
    assert allocation is not None
    runtime: Runtime = allocation.owner.peer.runtime
    return runtime


def is_own(runtime: Runtime, region: Region) -> bool:
    return region.allocation is not None and region.allocation.owner is runtime.allocator


def on_host(runtime: Runtime, region: Region) -> bool:
    """Whether the host does this side of a copy itself."""
    allocation = region.allocation
    return allocation is None or allocation.host_side or allocation.owner is not runtime.allocator


def mover(runtime: Runtime, region: Region) -> Runtime | None:
    """Return the device whose engines must do this side of a command, or None if the host can."""
    allocation = region.allocation
    if allocation is not None and allocation.kind == "device":
        return runtime_of(allocation)
    return None if on_host(runtime, region) else runtime


def route_for(runtime: Runtime, dst: Region, src: Region) -> Route:
    engines = runtime.engines
    if on_host(runtime, src):
        return engines.up
    return engines.down if on_host(runtime, dst) else engines.across


def blocking_flag(region: Region) -> int:
    """Return the flag for an append that names this memory: moving shared memory blocks."""
    return _MAY_BLOCK if region.allocation is not None and region.allocation.migrates else 0

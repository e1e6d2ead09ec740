"""Allocations that other processes can attach."""

from __future__ import annotations

import os
from functools import partial

from .._errors import UnsupportedError
from .._ze import external
from .._ze.context import MemoryKind
from .._ze.descriptors import Descriptor
from .allocation import Lease, allocation_of
from .allocator import Allocator
from .handles import Shareable, SharedAllocation

_KEY_BYTES = 16


def check_sharing(allocator: Allocator) -> None:
    """Raise `UnsupportedError` unless the device's driver can share memory between processes."""
    if not external.shares_memory(allocator.hardware):
        raise UnsupportedError(
            f"{allocator.hardware.name} lacks sharing: its driver has no descriptors for memory"
        )


def make_shareable(allocator: Allocator, lease: Lease, shareable: Shareable) -> None:
    """Let buffers of the lease be shared, and let `attach` find their allocation by its key."""
    allocation = allocator.shareable[shareable.memory.key] = allocation_of(lease)
    allocation.sharing = shareable


async def allocate_shareable(
    allocator: Allocator, kind: MemoryKind, nbytes: int, alignment: int
) -> Lease:
    """Allocate fresh memory, and get the descriptor by which other processes can map it."""
    check_sharing(allocator)
    if kind == "shared":
        raise UnsupportedError(
            "no driver lets processes share memory of the kind 'shared'; use 'device' or 'host'"
        )
    nbytes = max(nbytes, 1)  # An empty buffer needs a descriptor too.
    lease = await allocator.allocate(kind, nbytes, alignment, shareable=True)
    context, hardware = allocator.context, allocator.hardware
    address = allocation_of(lease).block.address
    exported: list[Descriptor] = []

    def export(claim: object) -> None:
        """`claim` is passed only to keep the memory from being freed if the wait is cancelled."""
        exported.append(external.export(context, address))

    try:
        await allocator.on_thread(partial(export, lease.claim))
    except BaseException:
        # The traceback keeps this frame, which must keep neither the memory nor its descriptor.
        lease.claim = None
        exported = []
        raise
    base = context.base_of(address)
    size = address - base + nbytes
    memory = SharedAllocation(os.urandom(_KEY_BYTES), hardware.name, hardware.uuid, kind, size)
    make_shareable(allocator, lease, Shareable(memory, exported.pop(), base))
    return lease

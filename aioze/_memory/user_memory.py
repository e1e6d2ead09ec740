"""Memory that a device uses but did not allocate. No limit counts it, since it was there before.

A *pin* is a host array that `Device.pin` has had the driver lock where it lies. Its allocation
covers the array's bytes and no more, so a neighbour on one of its pages stays pageable. A *loan* is
another library's array, from `Device.from_dlpack`, which the device can reach already. Pins never
overlap, and loans may.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

from .._loop.exiting import finalizer
from .._ze.imports import Import
from .allocation import Allocation, Block, Claim, Lease, Owner
from .pool import Pool
from .threads import MemoryThreads


class _AllocatorParts(Owner, Protocol):
    """What pins and loans need of their allocator."""

    pool: Pool
    threads: MemoryThreads

    async def on_thread(self, function: Callable[[], None]) -> None: ...
    def report(self, error: BaseException) -> None: ...


class _ArrayClaim(Claim):
    """The claim on a pin or a loan. It also holds the user's array, because an array from
    `Buffer.numpy()` needs that memory even after the device has let go of it."""

    __slots__ = ("array",)

    def __init__(self, allocation: Allocation, array: object) -> None:
        super().__init__(allocation)
        self.array = array

    @finalizer
    def __del__(self) -> None:
        # Take the memory out of service now, and not when the loop hears of the drop. The loop may
        # end the pin between the planning of a command and its submission.
        self.allocation.user_memory.in_service = False
        super().__del__()


class _UserMemory:
    """What a device's `Pins` and `Loans` have in common: making and undoing their imports."""

    def __init__(self, allocator: _AllocatorParts) -> None:
        self._allocator = allocator
        self._index = allocator.host_index
        self._activated: weakref.WeakSet[Import] = weakref.WeakSet()

    async def activate(self, allocation: Allocation) -> None:
        """Tell the driver of the memory. From then on commands may hand it its addresses."""
        await self._allocator.on_thread(allocation.user_memory.make)
        allocation.user_memory.in_service = True
        self._activated.add(allocation.user_memory)

    def _undo(self, allocation: Allocation) -> None:
        """Have a thread undo the import, unless the closing of the context is going to."""
        if not self._allocator.pool.frozen:
            allocation.user_memory.unwanted = True
            # If `activate` was cancelled, the allocating thread may still be making the import, and
            # the undoing must come after that.
            threads = self._allocator.threads
            is_active = allocation.user_memory in self._activated
            submit = threads.submit_after_frees if is_active else threads.submit
            submit(allocation.user_memory.undo, self._undone)

    def _undone(self, _: object, error: BaseException | None) -> None:
        if error is not None:
            self._allocator.report(error)


class Pins(_UserMemory):
    """A device's pinned arrays, by address."""

    def __init__(self, allocator: _AllocatorParts) -> None:
        super().__init__(allocator)
        self._leases: dict[int, weakref.ref[Lease]] = {}
        self.claims: dict[int, weakref.ref[Claim]] = {}

    def add(self, array: NDArray[Any]) -> tuple[Lease, Allocation]:
        """Begin to pin a contiguous array. Commands treat it as pageable until `activate` ends."""
        allocator, index = self._allocator, self._index
        low, high = array.ctypes.data, array.ctypes.data + array.nbytes
        for pinning in index.pinning_allocators:
            pinning.collect()  # A pin that has just been freed must not be in the way.
        index.admit_revealed()
        if index.find(low, high) is not None:
            raise ValueError(
                "the array, or a part of it, is pinned already or is a buffer's memory; "
                "buffer_at() finds that buffer"
            )
        allocation = Allocation(allocator, Block("host", array.nbytes, low), array.nbytes)
        allocation.user_memory = Import(
            allocator.context.api, allocator.context.handle, low, high, array
        )
        claim = _ArrayClaim(allocation, array)
        lease = Lease(claim)
        self._leases[low] = weakref.ref(lease)
        self.claims[low] = weakref.ref(claim)
        index.pinning_allocators.add(allocator)
        index.add(allocation)
        return lease, allocation

    def freed_neighbours(self, allocation: Allocation) -> list[Allocation]:
        """The freed pins that share a page with this one, and that commands still hold."""
        return [
            each
            for each in self._index.freed_pins
            if each.user_memory.overlaps(allocation.user_memory)
        ]

    def drop(self, allocation: Allocation) -> None:
        """Take a pin that the user has freed out of the index. Commands may still hold it."""
        del self._leases[allocation.block.address], self.claims[allocation.block.address]
        self._index.removed.append(allocation.block.address)
        self._index.freed_pins.add(allocation)

    def release(self, allocation: Allocation) -> None:
        """Undo a freed pin, once no command holds it."""
        self._index.freed_pins.discard(allocation)
        self._undo(allocation)

    def detach(self) -> None:
        """Close the buffers of all pins. The closing of the context then undoes their imports."""
        self._index.pinning_allocators.discard(self._allocator)
        self._index.removed.extend(self._leases)
        for reference in self._leases.values():
            if (lease := reference()) is not None:
                lease.claim = None


class Loans(_UserMemory):
    """A device's loans. They may overlap, so no host array is ever treated as a view of one."""

    def __init__(self, allocator: _AllocatorParts) -> None:
        super().__init__(allocator)
        self._loans: dict[Import, tuple[Block, weakref.ref[Lease]]] = {}

    def __contains__(self, allocation: Allocation) -> bool:
        return allocation.user_memory in self._loans

    def add(self, allocation: Allocation, keep_alive: object) -> Lease:
        lease = Lease(_ArrayClaim(allocation, keep_alive))
        block = allocation.block
        self._loans[allocation.user_memory] = block, weakref.ref(lease)
        if block.kind != "device":
            self._index.add_loan(block.address, block.address + block.size)
        return lease

    def release(self, allocation: Allocation) -> None:
        """End a freed loan, once no command holds it."""
        self._end(allocation.user_memory)
        self._undo(allocation)

    def _end(self, loan: Import) -> None:
        block, reference = self._loans.pop(loan)
        if block.kind != "device":
            self._index.remove_loan(block.address, block.address + block.size)
        if (lease := reference()) is not None:
            lease.claim = None

    def detach(self) -> None:
        """Close the buffers of all loans. The closing of the context then undoes their imports."""
        for loan in list(self._loans):
            self._end(loan)

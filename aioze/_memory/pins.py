"""Memory of the user's: arrays that are pinned where they lie, and other libraries' loans.

A pin's allocation covers the array's bytes and no more, so a neighbour on one of its pages stays
pageable. No limit counts it, because the memory was there before.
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


class Importer(Owner, Protocol):
    """What pins and loans need of their allocator."""

    pool: Pool
    thread: MemoryThreads

    async def on_thread(self, function: Callable[[], None]) -> None: ...
    def report(self, error: BaseException) -> None: ...


class _ArrayClaim(Claim):
    """An array from `Buffer.numpy()` needs the memory after the pin has ended, too."""

    __slots__ = ("array",)

    def __init__(self, allocation: Allocation, array: object) -> None:
        super().__init__(allocation)
        self.array = array

    @finalizer
    def __del__(self) -> None:
        # At once: the loop may end the pin between the planning of a command and its submission.
        self.allocation.pages.in_service = False
        super().__del__()


class _Imports:
    """One device's."""

    def __init__(self, allocator: Importer) -> None:
        self._allocator = allocator
        self._index = allocator.host_index
        self._made: weakref.WeakSet[Import] = weakref.WeakSet()

    async def make(self, allocation: Allocation) -> None:
        await self._allocator.on_thread(allocation.pages.make)
        allocation.pages.in_service = True
        self._made.add(allocation.pages)

    def _undo(self, allocation: Allocation) -> None:
        if not self._allocator.pool.frozen:
            allocation.pages.unwanted = True
            # If the wait for `make` was cancelled, the undoing must still come after it.
            threads, is_made = self._allocator.thread, allocation.pages in self._made
            submit = threads.submit_after_frees if is_made else threads.submit
            submit(allocation.pages.undo, self._undone)

    def _undone(self, _: object, error: BaseException | None) -> None:
        if error is not None:
            self._allocator.report(error)


class Pins(_Imports):
    def __init__(self, allocator: Importer) -> None:
        super().__init__(allocator)
        self._leases: dict[int, weakref.ref[Lease]] = {}
        self.claims: dict[int, weakref.ref[Claim]] = {}

    def announce(self, array: NDArray[Any]) -> tuple[Lease, Allocation]:
        """Take a contiguous array's bytes. Until `make` ends, commands treat them as pageable."""
        allocator, index = self._allocator, self._index
        low, high = array.ctypes.data, array.ctypes.data + array.nbytes
        for each in index.pinners:
            each.collect()
        index.admit_revealed()
        if index.find(low, high) is not None:
            raise ValueError(
                "the array, or a part of it, is pinned already or is a buffer's memory; "
                "buffer_at() finds that buffer"
            )
        allocation = Allocation(allocator, Block("host", array.nbytes, low), array.nbytes)
        allocation.pages = Import(allocator.context.api, allocator.context.handle, low, high, array)
        claim = _ArrayClaim(allocation, array)
        lease = Lease(claim)
        self._leases[low] = weakref.ref(lease)
        self.claims[low] = weakref.ref(claim)
        index.pinners.add(allocator)
        index.add(allocation)
        return lease, allocation

    def in_the_way(self, allocation: Allocation) -> list[Allocation]:
        """The freed pins on the same pages, which commands still hold."""
        return [each for each in self._index.leaving if each.pages.overlaps(allocation.pages)]

    def drop(self, allocation: Allocation) -> None:
        """The user has let go."""
        del self._leases[allocation.block.address], self.claims[allocation.block.address]
        self._index.removed.append(allocation.block.address)
        self._index.leaving.add(allocation)

    def release(self, allocation: Allocation) -> None:
        """No command holds it any more."""
        self._index.leaving.discard(allocation)
        self._undo(allocation)

    def detach(self) -> None:
        """Closing the context undoes the imports."""
        self._index.pinners.discard(self._allocator)
        self._index.removed.extend(self._leases)
        for reference in self._leases.values():
            if (lease := reference()) is not None:
                lease.claim = None


class Loans(_Imports):
    """A device's loans. They may overlap, so no array is ever taken for a part of one."""

    def __init__(self, allocator: Importer) -> None:
        super().__init__(allocator)
        self._loans: dict[Import, tuple[Block, weakref.ref[Lease]]] = {}

    def __contains__(self, allocation: Allocation) -> bool:
        return allocation.pages in self._loans

    def borrow(self, allocation: Allocation, owner: object) -> Lease:
        lease, block = Lease(_ArrayClaim(allocation, owner)), allocation.block
        self._loans[allocation.pages] = block, weakref.ref(lease)
        if block.kind != "device":
            self._index.add_loan(block.address, block.address + block.size)
        return lease

    def release(self, allocation: Allocation) -> None:
        """No command holds it any more."""
        self._end(allocation.pages)
        self._undo(allocation)

    def _end(self, loan: Import) -> None:
        block, reference = self._loans.pop(loan)
        if block.kind != "device":
            self._index.remove_loan(block.address, block.address + block.size)
        if (lease := reference()) is not None:
            lease.claim = None

    def detach(self) -> None:
        """Closing the context undoes the imports."""
        for loan in list(self._loans):
            self._end(loan)

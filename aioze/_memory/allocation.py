"""What stands behind a buffer, and who keeps it alive.

Buffers share a `Lease`, the lease and every array from `numpy()` hold a `Claim`, and the claim
holds the `Allocation`. When the claim dies the user is done with the memory; when `holds` is zero
the device is too. Nothing else refers to these strongly: a stored failure's traceback can lead back
to the buffer, and only a cycle that the collector can see is ever freed.
"""

from __future__ import annotations

import weakref
from bisect import bisect_left, bisect_right, insort
from collections import deque
from typing import Any, NamedTuple, Protocol

from .._loop.poller import Poller
from .._ze.context import Context, MemoryKind
from .._ze.hardware import Hardware
from .budget import Reservation


class Block(NamedTuple):
    """One allocation of the driver's."""

    kind: MemoryKind
    size: int
    address: int


class Owner(Protocol):
    """What an allocation's users need of the allocator that made it."""

    context: Context
    hardware: Hardware
    poller: Poller
    host_index: HostIndex
    detached: bool
    peer: Any

    def drop(self, allocation: Allocation) -> None: ...
    def release(self, allocation: Allocation) -> None: ...
    def take_back(self, allocation: Allocation) -> None: ...
    def note_export(self, allocation: Allocation) -> None: ...
    def note_spoiled(self, allocation: Allocation) -> None: ...
    def lend(self, lease: Lease) -> Any: ...


class Allocation:
    def __init__(self, owner: Owner, block: Block, nbytes: int) -> None:
        self.owner = owner
        self.block = block
        is_image = isinstance(block.kind, tuple)  # Its block's kind is its format.
        kind: MemoryKind = "device" if is_image else block.kind
        self.kind = kind
        self.nbytes = nbytes
        self.charged = nbytes
        """The bytes that the budget counts: none for memory that another process or API made."""
        self.migrates = kind == "shared" and not owner.hardware.concurrent_shared
        """Whether it moves as a whole, inside the call or the page fault that touches it."""
        self.host_side = kind == "host" or (
            kind == "shared" and not self.migrates and not owner.hardware.discrete
        )
        """Whether the host can touch it as cheaply as its own memory."""
        self.holds = 0
        self.dropped = False
        self.reservation: Reservation | None = None
        self.reserved = 0
        self.pages: Any = None
        """The `Import` behind an array that was pinned, or behind another library's memory."""
        self.sharing: Any = None
        """The `Shareable` of memory that other processes can attach, until it is released."""
        self.root: Any = None
        """How to find its buffer again, with no strong reference."""
        # For the layer above: the commands that touch it, and the bytes that failed ones spoiled.
        self.ledger: Any = None
        self.damage: Any = None


class Claim:
    __slots__ = ("__weakref__", "allocation")

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation

    def __del__(self) -> None:
        self.allocation.owner.drop(self.allocation)


class Lease:
    def __init__(self, claim: Claim | None) -> None:
        self.claim = claim


class AddressIndex:
    """Finds allocations by address."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self._allocations: list[weakref.ref[Allocation]] = []
        self.removed: deque[int] = deque()
        """Addresses that are no longer a buffer's. Any thread may add one."""

    def _forget_removed(self) -> None:
        while self.removed:
            address = self.removed.popleft()
            at = bisect_left(self.starts, address)
            if self.starts[at : at + 1] == [address]:
                del self.starts[at], self._allocations[at]

    def add(self, allocation: Allocation) -> None:
        self._forget_removed()
        at = bisect_left(self.starts, allocation.block.address)
        self.starts.insert(at, allocation.block.address)
        self._allocations.insert(at, weakref.ref(allocation))

    def find(self, low: int, high: int = 0) -> Allocation | None:
        """The allocation around an address or, given `high`, the last that overlaps a range."""
        self._forget_removed()
        at = bisect_right(self.starts, high - 1 if high else low) - 1
        allocation = self._allocations[at]() if at >= 0 else None
        if allocation is not None and low < self.starts[at] + allocation.nbytes:
            return allocation
        return None


class HostIndex(AddressIndex):
    """Finds the buffer, on any device of one loop, that a host array is a view of."""

    def __init__(self) -> None:
        super().__init__()
        self.pinners: set[Any] = set()
        """The open devices that have ever pinned an array."""
        self.leaving: set[Allocation] = set()
        """Pins that were freed, and that commands still hold."""
        self.revealed: deque[weakref.ref[Allocation]] = deque()
        """Device memory of a CPU that an array has come to show. Any thread may add one.

        It is not indexed before that, which spares the look-up to programs that export none.
        """
        self.loans: list[tuple[int, int]] = []
        """The sorted ranges of other libraries' host memory that buffers stand for."""
        self._longest_loan = 0

    def reveal(self, allocation: Allocation) -> None:
        self.revealed.append(weakref.ref(allocation))
        allocation.owner.poller.post(self.admit_revealed)

    def admit_revealed(self) -> None:
        while self.revealed:
            allocation = self.revealed.popleft()()
            if allocation is None or allocation.dropped or allocation.owner.detached:
                continue
            if self.find(allocation.block.address) is None:
                self.add(allocation)

    def conceal(self, address: int) -> None:
        """Forget device memory, if it was ever revealed."""
        self.admit_revealed()
        self.removed.append(address)
        self._forget_removed()

    def add_loan(self, low: int, high: int) -> None:
        self._longest_loan = max(high - low, self._longest_loan if self.loans else 0)
        insort(self.loans, (low, high))

    def remove_loan(self, low: int, high: int) -> None:
        del self.loans[bisect_left(self.loans, (low, high))]

    def reaches_loan(self, low: int, high: int) -> bool:
        first = bisect_left(self.loans, (low - self._longest_loan,))
        return any(end > low for _, end in self.loans[first : bisect_left(self.loans, (high,))])

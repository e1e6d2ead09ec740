"""What stands behind a buffer, and who keeps it alive.

    Buffer, and its views --> Lease --> Claim --> Allocation --> Block
    arrays and exports ------------------^            ^
    pending commands, counted in `holds` -------------'

`free()` empties the lease, which closes the buffer and all of its views at once. When the claim
dies, the user is done with the memory. When `holds` is zero, the device is done too, and the block
goes back to the pool.

The allocator refers to leases and claims only weakly. An allocation's stored failure has a
traceback that can lead back to the buffer, and the collector can free that cycle only if nothing
outside of it holds a part.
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

_ADDRESS_LIMIT = 1 << 64


class Block(NamedTuple):
    """A stretch of memory as the driver allocated it. The pool reuses it for one `Allocation` after
    another. For an image of the driver's, `kind` is the image's format."""

    kind: MemoryKind
    size: int
    address: int


class Owner(Protocol):
    """The `Allocator` that made an allocation, as far as the modules that it imports need it."""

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
    def claim_for_task(self, lease: Lease) -> Any: ...


class Allocation:
    """One use of a block, from when it is handed out until the user and the device are done.

    It holds what all views of a buffer have in common. A pinned array, a loan, a module's variable
    and a command's scratch memory have one too.
    """

    def __init__(self, owner: Owner, block: Block, nbytes: int) -> None:
        self.owner = owner
        self.block = block
        is_image = isinstance(block.kind, tuple)  # The kind of an image's block is its format.
        kind: MemoryKind = "device" if is_image else block.kind
        self.kind = kind
        self.nbytes = nbytes
        """The bytes that were asked for. The block may be larger."""
        self.charged = nbytes
        """The bytes that the budget counts: none for memory that another process or API made. The
        budget never looks at a pin or a loan."""
        self.migrates = kind == "shared" and not owner.hardware.concurrent_shared
        """Whether the memory moves as a whole, inside the call or page fault that touches it."""
        self.host_side = kind == "host" or (
            kind == "shared" and not self.migrates and not owner.hardware.discrete
        )
        """Whether the host can touch the memory as cheaply as its own."""
        self.uses = 0
        """The number of commands, lists being encoded and other libraries' streams that use it."""
        self.dropped = False
        """Whether the loop has heard that the user has let go."""
        self.reservation: Reservation | None = None
        self.reserved = 0
        """The part of `charged` that `reservation` paid for, and gets back."""
        self.user_memory: Any = None
        """For a pin or a loan, the `Import` behind it. None if the device allocated it."""
        self.sharing: Any = None
        """The `Shareable` of memory that other processes can attach, until it is released."""
        self.whole: Any = None
        """For `buffer_at`: weak references to the whole buffer and to its lease, and then that
        buffer's shape, strides and dtype."""
        # For the layer above: the commands that touch it, and the bytes that failed ones spoiled.
        self.ledger: Any = None
        self.damage: Any = None

    def pending_commands(self) -> list[Any]:
        """The commands that a write to all of the memory would wait for. Not for pins or loans."""
        return [] if self.ledger is None else list(self.ledger.conflicts(0, _ADDRESS_LIMIT, True))


class Claim:
    """The user's hold on an allocation. Its finalizer tells the allocator when that has ended."""

    __slots__ = ("__weakref__", "allocation")

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation

    def __del__(self) -> None:
        self.allocation.owner.drop(self.allocation)


class Lease:
    """What a buffer and its views share. Setting `claim` to None closes all of them."""

    def __init__(self, claim: Claim | None) -> None:
        self.claim = claim


def allocation_of(lease: Lease) -> Allocation:
    """The allocation behind a lease that is known to be open."""
    assert lease.claim is not None
    return lease.claim.allocation


class AddressIndex:
    """Finds allocations by address. They do not overlap, and it keeps none of them alive."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self._allocations: list[weakref.ref[Allocation]] = []
        self.removed: deque[int] = deque()
        """The addresses of allocations to forget before the next use. Any thread may add one."""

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
    """Finds the buffer, on any device of one loop, that a host array is a view of.

    It has all host and shared memory, and pinned arrays. A CPU's device memory joins it only when
    an export has *revealed* that memory to the host, which spares the look-up to programs that
    export none. Loans may overlap, so it knows only their ranges.
    """

    def __init__(self) -> None:
        super().__init__()
        self.pinning_allocators: set[Any] = set()
        """The allocators of the open devices that have ever pinned an array."""
        self.freed_pins: set[Allocation] = set()
        """Pins that the user has freed, and that commands still hold."""
        self.revealed: deque[weakref.ref[Allocation]] = deque()
        """Revealed memory that the loop has yet to add to the index. Any thread may append."""
        self.loans: list[tuple[int, int]] = []
        """The sorted ranges of other libraries' host memory that buffers stand for."""
        self._longest_loan = 0

    def reveal(self, allocation: Allocation) -> None:
        """Note that an array may now show a CPU's device memory. Any thread may call this."""
        self.revealed.append(weakref.ref(allocation))
        allocation.owner.poller.post(self.admit_revealed)

    def admit_revealed(self) -> None:
        """Add the revealed allocations that are still in use to the index."""
        while self.revealed:
            allocation = self.revealed.popleft()()
            if allocation is None or allocation.dropped or allocation.owner.detached:
                continue
            if self.find(allocation.block.address) is None:
                self.add(allocation)

    def conceal(self, address: int) -> None:
        """Take a CPU's device memory out of the index, if it was ever revealed."""
        self.admit_revealed()
        self.removed.append(address)
        self._forget_removed()

    def add_loan(self, low: int, high: int) -> None:
        self._longest_loan = max(high - low, self._longest_loan if self.loans else 0)
        insort(self.loans, (low, high))

    def remove_loan(self, low: int, high: int) -> None:
        del self.loans[bisect_left(self.loans, (low, high))]

    def reaches_loan(self, low: int, high: int) -> bool:
        """Whether the range overlaps any loan."""
        first = bisect_left(self.loans, (low - self._longest_loan,))
        last = bisect_left(self.loans, (high,))
        return any(end > low for _, end in self.loans[first:last])

"""Hands out a device's memory, and takes it back once both the user and the device are done."""

from __future__ import annotations

import gc
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any, Protocol, cast

from .._errors import ClosedError, OutOfMemoryError, UnsupportedError
from .._log import logger
from .._loop.adapter import Finished
from .._loop.exiting import delaying_exit
from .._loop.poller import Poller, Sleepers, wake
from .._loop.workers import in_background
from .._native._binding import lib
from .._ze.context import ALIGNMENT, Context, MemoryKind
from .allocation import AddressIndex, Allocation, Block, Claim, HostIndex, Lease
from .borrowing import Borrow
from .budget import Budget, Reservation
from .cycles import Cycles
from .pins import Loans, Pins
from .pool import Pool, block_size
from .threads import MemoryThreads

_SLICE = 64
_reference = weakref.ref


class _Freeable(Protocol):
    def free(self) -> None: ...


def _refuse() -> None:
    raise ClosedError("the device is closed")


def _log(error: BaseException) -> None:
    logger().error("releasing the memory of a closed device failed", exc_info=error)


class Allocator:
    """One device's memory. Only its loop touches it, but for `drop` and `note_export`."""

    def __init__(
        self,
        context: Context,
        poller: Poller,
        limit: int | None,
        check_usable: Callable[[], None],
        report: Callable[[BaseException], None],
        stuck: Callable[[Iterable[Allocation]], int],
    ) -> None:
        """`stuck` counts the bytes that cannot come back while the caller waits."""
        self._stuck, self._report = stuck, report
        self._draining: dict[Allocation, None] = {}
        self._suspect_garbage = self._uncut = False
        self.hardware = context.hardware
        self.poller = poller
        self.host_index = poller.shared(HostIndex)
        self._cycles = poller.shared(Cycles)
        total = self.hardware.total_memory
        self.budget = Budget(total if limit is None else min(limit, total), poller, self._returning)
        self.thread = MemoryThreads(poller)
        self._max_allocation = min(self.hardware.max_allocation, sys.maxsize)
        self._on_cpu = self.hardware.type == lib.ZE_DEVICE_TYPE_CPU
        self.pool = Pool(context, self.thread, self.budget.ceiling, self.report)
        self.context = context
        self.pins = Pins(self)
        self.loans = Loans(self)
        self.peer: Any = None
        """For the layer above: the device, as others see it."""
        self._exported: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._has_exports = False
        self._device_index = AddressIndex()
        self._unindexed: dict[int, weakref.ref[Allocation]] = {}
        """Device memory joins the index at the next search, which most programs never make."""
        self._is_finalizing = sys.is_finalizing  # At exit, the module's names may be gone.
        self._collection_is_posted = False
        self._check_usable = check_usable
        self._dropped: deque[Allocation] = deque()
        self._asking: dict[int, Sleepers] = {}
        self._users: dict[int, tuple[weakref.ref[Lease], weakref.ref[Claim]]] = {}
        self._further_leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._borrows: weakref.WeakSet[Borrow] = weakref.WeakSet()
        self.shareable: weakref.WeakValueDictionary[bytes, Allocation]
        self.shareable = weakref.WeakValueDictionary()
        """What other processes can attach, by the key that all of them know it by."""
        self.semaphores: weakref.WeakSet[_Freeable] = weakref.WeakSet()
        """They end with the device, as its buffers do."""
        self._shown: set[int] = set()
        self.detached = False

    def report(self, error: BaseException) -> None:
        self._report(error)

    def reserve(self, nbytes: int) -> Reservation:
        return Reservation(self.budget, self._refresh, self._collect_garbage, nbytes)

    def _refresh(self) -> None:
        self._check_usable()
        self.collect()

    def note_export(self, allocation: Allocation) -> None:
        """Another library's stream may use the memory after letting go. Any thread may say so."""
        self._has_exports = True
        self._exported.add(allocation)

    def note_spoiled(self, allocation: Allocation) -> None:
        self._suspect_garbage = True
        self._cycles.note_spoiled(allocation)

    def _collect_garbage(self) -> bool:
        """A buffer's failure has a traceback that leads back to the buffer, so dropping the last
        reference to it frees nothing until the collector runs. That beats refusing memory."""
        suspected, self._suspect_garbage = self._suspect_garbage, False
        if suspected or self._uncut:
            went, self._uncut = self._cycles.cut_all(self)
            suspected |= went
        if suspected:
            gc.collect()
            self.collect()
        return suspected

    def take_cached(self, kind: MemoryKind, nbytes: int, alignment: int) -> Lease | None:
        """Allocate without waiting, if a cached block fits and the budget has room. Else None.

        The caller is on the loop. A closed or lost device raises, as it does in `allocate`.
        """
        self._refresh()
        reservation = self.budget.reservation()
        if nbytes > self._room(reservation):
            return None
        block = self._from_pool(kind, nbytes, alignment)
        if block is None:
            return None
        return self._lease(block, nbytes, reservation, self.budget.charge(nbytes, reservation))

    async def allocate(
        self, kind: MemoryKind, nbytes: int, alignment: int = ALIGNMENT, shareable: bool = False
    ) -> Lease:
        """A `shareable` block is always fresh, so it shows no other process an earlier buffer."""
        if kind == "shared" and not self.hardware.has_shared:
            raise UnsupportedError(f"{self.hardware.name} has no shared memory")
        await self.poller.checkpoint()
        if not shareable and (lease := self.take_cached(kind, nbytes, alignment)) is not None:
            return lease
        budget = self.budget
        reservation = budget.reservation()
        await self._wait_for_room(nbytes, reservation)
        reserved = budget.charge(nbytes, reservation)
        block = Block(kind, 0, 0)
        try:
            if nbytes:
                block = await self._obtain(kind, nbytes, alignment, shareable)
        except BaseException:
            budget.refund(nbytes, reservation, reserved)
            raise
        return self._lease(block, nbytes, reservation, reserved)

    async def open(self, kind: MemoryKind, nbytes: int, opening: Callable[[], int]) -> Lease:
        """Take in memory of another process or API, which no limit counts.

        `opening` runs on the memory thread, and returns the address.
        """
        self._refresh()
        block = await self._ask_driver(partial(self.pool.open, kind, nbytes, opening))
        lease = self._lease(cast(Block, block), nbytes, None, 0)
        cast(Claim, lease.claim).allocation.charged = 0
        return lease

    def _room(self, reservation: Reservation | None) -> int:
        return self.budget.free() + (0 if reservation is None else reservation.left)

    def _from_pool(self, kind: MemoryKind, nbytes: int, alignment: int) -> Block | None:
        block = self.pool.take(kind, self._rounded(nbytes), alignment)
        return self.pool.take(kind, nbytes, alignment) if block is None else block

    def _lease(
        self, block: Block, nbytes: int, reservation: Reservation | None, reserved: int
    ) -> Lease:
        """Hand out a block that the budget has been charged for."""
        allocation = Allocation(self, block, nbytes)
        allocation.reservation, allocation.reserved = reservation, reserved
        claim = Claim(allocation)
        lease = Lease(claim)
        if nbytes:
            address = block.address
            self._users[address] = _reference(lease), _reference(claim)
            if allocation.kind == "device":
                self._unindexed[address] = _reference(allocation)
            else:
                self.host_index.add(allocation)
        return lease

    def claim_on(self, allocation: Allocation) -> Claim | None:
        """What buffers and arrays hold it by, unless the last of them has let go."""
        address = allocation.block.address
        if allocation.pages is not None:
            return self.pins.claims[address]()
        return self._users[address][1]()

    def lease_again(self, claim: Claim) -> Lease:
        """One more lease, which ends with the device as the first does."""
        self._further_leases.add(lease := Lease(claim))
        return lease

    def lend(self, lease: Lease) -> Borrow | None:
        """A host task's claim on a buffer, unless that is closed."""
        if (claim := lease.claim) is None or self.detached:
            return None
        self._borrows.add(borrow := Borrow(lease, claim, self._borrow_ended))
        return borrow

    def _borrow_ended(self) -> None:
        # An array may have kept the memory that allocations were waiting for.
        if self.budget.sleepers:
            self.poller.post(self.budget.changed)

    def _returning(self) -> int:
        """The bytes of freed buffers that operations hold, and that the caller can wait for."""
        borrowed = {each.allocation for each in self._borrows if each.outlasts_buffer()}
        held = (each for each in chain(self._draining, borrowed) if each.charged)
        return self.budget.draining + sum(each.charged for each in borrowed) - self._stuck(held)

    def find(self, address: int) -> Allocation | None:
        """This device's allocation around an address."""
        for reference in self._unindexed.values():
            if (allocation := reference()) is not None:
                self._device_index.add(allocation)
        self._unindexed.clear()
        found = self._device_index.find(address) or self.host_index.find(address)
        return found if found is not None and found.owner is self else None

    async def _wait_for_room(self, nbytes: int, reservation: Reservation | None) -> None:
        budget = self.budget
        if (
            budget.ceiling >= nbytes > self.hardware.max_allocation
            and not self.context.hardware.relaxes_limit_for(nbytes)
        ):
            raise UnsupportedError(
                f"cannot allocate {nbytes} bytes: {self.hardware.name} takes at most "
                f"{self.hardware.max_allocation} in one allocation (its max_allocation), and its "
                "driver cannot relax that limit"
            )
        while True:
            self._refresh()
            shortfall = nbytes - self._room(reservation)
            if shortfall <= 0:
                return
            # Live buffers are not waited for: two tasks that each hold one would deadlock.
            if shortfall > self._returning():
                if self._collect_garbage():
                    continue
                raise OutOfMemoryError(
                    f"cannot allocate {nbytes} bytes: of the limit of {budget.ceiling}, live "
                    f"buffers use {budget.in_use - budget.draining} and {budget.promised} "
                    "are reserved"
                )
            await self.poller.suspend(budget.sleepers)

    def _rounded(self, nbytes: int) -> int:
        rounded = block_size(nbytes)
        return rounded if rounded <= self._max_allocation else max(nbytes, self._max_allocation)

    async def _obtain(
        self, kind: MemoryKind, nbytes: int, alignment: int, shareable: bool
    ) -> Block:
        pool, budget = self.pool, self.budget
        rounded = nbytes if shareable else self._rounded(nbytes)
        while True:
            if not shareable and (block := self._from_pool(kind, nbytes, alignment)):
                return block
            # Rounding is a convenience, and must not be what passes a limit.
            others = pool.held - pool.cached
            size = rounded if others + rounded <= budget.ceiling else nbytes
            cached, draining = pool.cached, budget.draining
            try:
                if others + size > self.hardware.total_memory:
                    cached = 0
                    raise OutOfMemoryError(f"cannot allocate {nbytes} bytes: the device is full")
                create = partial(pool.create, kind, size, alignment=alignment, shareable=shareable)
                return cast(Block, await self._ask_driver(create))
            except OutOfMemoryError as error:
                self._refresh()
                self._collect_garbage()
                if self._returning() > 0 and not pool.cached:
                    await self.poller.suspend(budget.sleepers)
                elif not (cached or pool.cached or budget.draining < draining):
                    error.add_note(f"aioze asked for {size} bytes of {kind} memory")
                    raise
            self._refresh()
            pool.trim(pool.cached)

    async def _ask_driver(self, start: Callable[[Finished], None]) -> Block | None:
        """Await a call on the memory thread, unless the device is closed or lost first."""
        sleepers: Sleepers = {}
        answers: list[Block | BaseException | None] = []

        def done(block: Block | None, error: BaseException | None) -> None:
            if id(sleepers) in self._asking:
                answers.append(block or error)
                wake(sleepers)
            elif block is not None:
                self.pool.give(block)

        self._asking[id(sleepers)] = sleepers
        start(done)
        del start  # Compiled, these variables are in a cycle with `done`, and outlast the call.
        try:
            await self.poller.suspend(sleepers)
            self._check_usable()
            answer = answers.pop()
        finally:
            del self._asking[id(sleepers)]
            if answers and isinstance(unwanted := answers.pop(), Block):
                self.pool.give(unwanted)
        if isinstance(answer, BaseException):
            try:
                raise answer
            finally:  # A cycle would keep the callers' frames, and the buffer of a retry.
                del answer
        return answer

    async def on_thread(self, function: Callable[[], None]) -> None:
        """Run a function behind the allocations that were asked for so far."""
        self._refresh()
        await self._ask_driver(partial(self.thread.submit, function))

    async def trim(self) -> int:
        self._refresh()
        cached = self.pool.cached
        self.pool.trim(cached)
        self.pool.forget_history()
        await self.on_thread(lambda: None)  # A pin that was cancelled is undone on that thread.
        await self._ask_driver(partial(self.thread.submit_after_frees, lambda: None))
        return cached

    def take_scratch(self, nbytes: int, finished: Finished, *, is_optional: bool = True) -> None:
        """Call back with device memory for a running command, or with None if there is no room.

        It counts as freed memory that a command still holds, so allocations wait for it.
        """
        pool, budget = self.pool, self.budget
        size = self._rounded(nbytes) if nbytes <= budget.ceiling else nbytes
        room = min(budget.ceiling - pool.held + pool.cached, self.hardware.max_allocation)
        gives_way = is_optional and budget.has_waiters()
        if pool.frozen or gives_way or nbytes > budget.free() or size > room:
            self.poller.soon(partial(finished, None, None))
            return
        budget.charge(nbytes, None)
        budget.draining += nbytes

        def done(block: Block | None, error: BaseException | None) -> None:
            if block is not None:
                finished(Allocation(self, block, nbytes), None)
                return
            budget.draining -= nbytes
            budget.refund(nbytes, None, 0)
            finished(None, None if isinstance(error, OutOfMemoryError) else error)

        if block := pool.take("device", size, ALIGNMENT):
            self.poller.soon(partial(done, block, None))
        else:
            pool.create("device", size, done)

    def take_cached_scratch(self, nbytes: int) -> Allocation | None:
        """The same at once, if a cached block fits and the budget has room. Else None."""
        if self.pool.frozen or nbytes > self.budget.free():
            return None
        if (block := self.pool.take("device", self._rounded(nbytes), ALIGNMENT)) is None:
            return None
        self.budget.charge(nbytes, None)
        self.budget.draining += nbytes
        return Allocation(self, block, nbytes)

    def take_back(self, allocation: Allocation) -> None:
        """End the life of scratch memory, or of a buffer's that has drained."""
        if allocation.block.size:
            self.pool.give(allocation.block)
        self.budget.draining -= allocation.charged
        self.budget.refund(allocation.charged, allocation.reservation, allocation.reserved)

    def interrupt(self) -> None:
        """Wake all that wait for memory, to find that the device is closed or lost."""
        self.budget.wake_all()
        for sleepers in self._asking.values():
            wake(sleepers)

    def drop(self, allocation: Allocation) -> None:
        """The user has let go. This is a finalizer: any thread, at any moment."""
        if self._is_finalizing():
            return
        if not self.detached:
            self._dropped.append(allocation)
            if not self._collection_is_posted:
                self._collection_is_posted = True
                self.poller.post(self._collect_as_posted)
        # Asked again, because `detach` may have run in between.
        if self.detached and allocation.block.address in self._shown and not self.poller.forked:
            self._shown.discard(allocation.block.address)
            self.host_index.removed.append(allocation.block.address)
            in_background(partial(self._free_kept, allocation.block.address))

    def _free_kept(self, address: int) -> None:
        self.context.wait_closed()
        with delaying_exit():
            self.context.free_kept(address)

    def _collect_as_posted(self) -> None:
        """In slices, so that dropping many buffers at once does not hold up the loop."""
        self._collection_is_posted = False
        self._collect_some(_SLICE)
        if self._dropped and not self.detached:
            self._collection_is_posted = True
            self.poller.soon(self._collect_as_posted)

    def collect(self) -> None:
        """Take back the allocations that were dropped."""
        self._collect_some(-1)

    def _collect_some(self, most: int) -> None:
        while most and self._dropped and not self.detached:
            most -= 1
            allocation = self._dropped.popleft()
            allocation.dropped = True
            if self._has_exports and allocation in self._exported:
                self.peer.outlast_default_stream(allocation)
            if allocation.pages is None:
                self.budget.draining += allocation.charged
                self._draining[allocation] = None
            elif allocation not in self.loans:
                self.pins.drop(allocation)
            if not allocation.holds:
                self.release(allocation)

    def release(self, allocation: Allocation) -> None:
        """Take back a dropped allocation that no command holds."""
        block = allocation.block
        allocation.damage = allocation.sharing = None
        if allocation.pages is not None:
            (self.loans if allocation in self.loans else self.pins).release(allocation)
            return
        del self._draining[allocation]
        if self.detached:
            return
        address, host_index = block.address, self.host_index
        if self._users.pop(address, None) is None:
            pass  # It is empty.
        elif allocation.kind != "device":
            host_index.removed.append(address)
        else:
            if self._unindexed.pop(address, None) is None:
                self._device_index.removed.append(address)
            # Only a CPU's device memory is ever revealed.
            if self._on_cpu and (host_index.revealed or host_index.starts):
                host_index.conceal(address)
        self.take_back(allocation)

    def detach(self) -> set[int]:
        """Close every buffer, for good. Return the addresses that arrays still show."""
        self.pool.frozen = True
        self.pins.detach()
        self.loans.detach()
        for semaphore in list(self.semaphores):
            semaphore.free()
        for allocation in list(self.shareable.values()):
            allocation.sharing = None
        for borrow in self._borrows:
            borrow.claim = None
        for further in self._further_leases:
            further.claim = None
        for lease_ref, _ in self._users.values():
            if (lease := lease_ref()) is not None:
                lease.claim = None
        self._shown = {at for at, (_, claim) in self._users.items() if claim() is not None}
        self.detached = True
        self._shown -= {allocation.block.address for allocation in self._dropped.copy()}
        self._dropped.clear()
        # No engine is left for device memory, so an array that shows it is pageable from now on.
        claims = filter(None, (claim() for _, claim in self._users.values()))
        indexed = {c.allocation.block.address for c in claims if c.allocation.kind != "device"}
        self.host_index.removed.extend(self._users.keys() - (self._shown & indexed))
        return self._shown.copy()

    def disown(self) -> None:
        """After the last command, forget the layers above. Arrays lead here, and those layers to
        handlers and failures that may hold an array: a cycle that the collector cannot see."""
        self._stuck, self._check_usable, self._report = lambda _: 0, _refuse, _log
        self.peer = None
        self.context.api.on_lost = lambda error: None
        self._cycles.forget(self)

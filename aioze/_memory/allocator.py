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
from .allocation import AddressIndex, Allocation, Block, Claim, HostIndex, Lease, allocation_of
from .budget import Budget, Reservation
from .cycles import Cycles
from .pool import Pool, block_size
from .task_claims import TaskClaim
from .threads import MemoryThreads
from .user_memory import Loans, Pins

_DROPS_PER_TURN = 64
_ALL = -1
_reference = weakref.ref


class _Freeable(Protocol):
    def free(self) -> None: ...


def _raise_closed() -> None:
    raise ClosedError("the device is closed")


def _log_late_error(error: BaseException) -> None:
    logger().error("releasing the memory of a closed device failed", exc_info=error)


class Allocator:
    """One device's memory. Only its loop touches it, except through `drop` and `note_export`.

    An allocation is *live* until the user's last claim on it dies. It is then *dropped*, and
    *drains* for as long as commands hold it. After that it is *released*: its bytes go back to the
    budget, and its block to the pool.
    """

    def __init__(
        self,
        context: Context,
        poller: Poller,
        limit: int | None,
        check_usable: Callable[[], None],
        report: Callable[[BaseException], None],
        stuck_bytes: Callable[[Iterable[Allocation]], int],
    ) -> None:
        """`stuck_bytes` counts the bytes of some allocations that cannot come back while the
        caller waits, because the commands that hold them wait for the caller's host task."""
        self.context = context
        self.hardware = context.hardware
        self.poller = poller
        self.peer: Any = None
        """The device as other devices and exports see it. The layer above sets it."""
        self.detached = False
        """Whether the closing of the device has closed every buffer."""
        self._check_usable = check_usable
        self._report = report
        self._stuck_bytes = stuck_bytes
        self._max_allocation = min(self.hardware.max_allocation, sys.maxsize)
        self._on_cpu = self.hardware.type == lib.ZE_DEVICE_TYPE_CPU

        total = self.hardware.total_memory
        ceiling = total if limit is None else min(limit, total)
        self.budget = Budget(ceiling, poller, self._returning_bytes)
        self.threads = MemoryThreads(poller)
        self.pool = Pool(context, self.threads, ceiling, self.report)
        self._driver_waits: dict[int, Sleepers] = {}
        """The tasks that await a call on the memory threads, by the id of their sleepers."""

        self.host_index = poller.shared(HostIndex)
        self._device_index = AddressIndex()
        self._unindexed: dict[int, weakref.ref[Allocation]] = {}
        """Device memory that joins the index at the next search, which most programs never make."""

        # What has been handed out. Closing the device ends all of it.
        self._handed_out: dict[int, tuple[weakref.ref[Lease], weakref.ref[Claim]]] = {}
        """The first lease and the claim of each allocation that is not empty, by its address."""
        self._extra_leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._task_claims: weakref.WeakSet[TaskClaim] = weakref.WeakSet()
        self.pins = Pins(self)
        self.loans = Loans(self)
        self.shareable: weakref.WeakValueDictionary[bytes, Allocation]
        self.shareable = weakref.WeakValueDictionary()
        """What other processes can attach, by the key that all of them know it by."""
        self.semaphores: weakref.WeakSet[_Freeable] = weakref.WeakSet()
        self._exported: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._has_exports = False
        self._kept_by_arrays: set[int] = set()
        """Once it is detached, the addresses of the blocks that arrays still keep alive."""

        # What is on its way back.
        self._dropped: deque[Allocation] = deque()
        """What finalizers have dropped, and the loop has yet to collect."""
        self._collection_is_posted = False
        self._draining: dict[Allocation, None] = {}
        self._is_finalizing = sys.is_finalizing  # At exit, the module's names may be gone.
        self._cycles = poller.shared(Cycles)
        self._has_new_failures = False
        """Whether a failure has spoiled an allocation since the collector was last run here."""
        self._has_uncut_cycles = False
        """Whether a traceback was spared the last time, because the user had yet to see it."""

    def report(self, error: BaseException) -> None:
        """Report an error outside any operation. The pool and the pins call this method, and never
        hold the callback itself, so that `disown` can replace it."""
        self._report(error)

    def reserve(self, nbytes: int) -> Reservation:
        return Reservation(self.budget, self._check_and_collect, self._free_failure_cycles, nbytes)

    def _check_and_collect(self) -> None:
        self._check_usable()
        self.collect()

    def note_export(self, allocation: Allocation) -> None:
        """Note that another library's stream may go on using the memory after the library has let
        go of it. Any thread may call this."""
        self._has_exports = True
        self._exported.add(allocation)

    def note_spoiled(self, allocation: Allocation) -> None:
        """Note that the allocation now holds a failure, whose traceback may lead back to it."""
        self._has_new_failures = True
        self._cycles.note_spoiled(allocation)

    def _free_failure_cycles(self) -> bool:
        """Free the buffers that only their own failures keep alive. Return whether it is worth
        looking for room again.

        A failure's traceback leads back to its buffer, so dropping the buffer frees nothing until
        the garbage collector runs. That is slow, but better than refusing an allocation.
        """
        may_free = self._has_new_failures
        self._has_new_failures = False
        if may_free or self._has_uncut_cycles:
            outcome = self._cycles.cut_all(self)
            self._has_uncut_cycles = outcome.spared_any
            may_free |= outcome.cut_any
        if may_free:
            gc.collect()
            self.collect()
        return may_free

    def take_cached(self, kind: MemoryKind, nbytes: int, alignment: int) -> Lease | None:
        """Allocate without waiting, if a cached block fits and the budget has room. Else None.

        The caller is on the loop. A closed or lost device raises, as it does in `allocate`.
        """
        self._check_and_collect()
        reservation = self.budget.reservation()
        if nbytes > self._room(reservation):
            return None
        block = self._from_pool(kind, nbytes, alignment)
        if block is None:
            return None
        return self._new_lease(block, nbytes, reservation, self.budget.charge(nbytes, reservation))

    async def allocate(
        self, kind: MemoryKind, nbytes: int, alignment: int = ALIGNMENT, shareable: bool = False
    ) -> Lease:
        """Wait for room in the budget, and take a block from the cache or from the driver.

        A `shareable` block is always fresh, so that no other process sees an earlier buffer's
        bytes.
        """
        if kind == "shared" and not self.hardware.has_shared:
            raise UnsupportedError(
                f"{self.hardware.name} has no shared memory; use kind='device' or kind='host'"
            )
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
        return self._new_lease(block, nbytes, reservation, reserved)

    async def open(self, kind: MemoryKind, nbytes: int, opening: Callable[[], int]) -> Lease:
        """Map memory of another process or API, which the budget does not count.

        `opening` runs on the allocating thread, and returns the address.
        """
        self._check_and_collect()
        block = await self._await_thread(partial(self.pool.open, kind, nbytes, opening))
        lease = self._new_lease(cast(Block, block), nbytes, None, 0)
        allocation_of(lease).charged = 0
        return lease

    def _room(self, reservation: Reservation | None) -> int:
        """The bytes that a caller inside that reservation may allocate now."""
        return self.budget.free() + (0 if reservation is None else reservation.left)

    def _from_pool(self, kind: MemoryKind, nbytes: int, alignment: int) -> Block | None:
        """A cached block of the rounded size, or else of the exact size."""
        block = self.pool.take(kind, self._rounded(nbytes), alignment)
        return self.pool.take(kind, nbytes, alignment) if block is None else block

    def _new_lease(
        self, block: Block, nbytes: int, reservation: Reservation | None, reserved: int
    ) -> Lease:
        """Hand out a block that the budget has been charged for."""
        allocation = Allocation(self, block, nbytes)
        allocation.reservation, allocation.reserved = reservation, reserved
        claim = Claim(allocation)
        lease = Lease(claim)
        if nbytes:
            address = block.address
            self._handed_out[address] = _reference(lease), _reference(claim)
            if allocation.kind == "device":
                self._unindexed[address] = _reference(allocation)
            else:
                self.host_index.add(allocation)
        return lease

    def claim_on(self, allocation: Allocation) -> Claim | None:
        """The allocation's claim, or None if the last of its buffers and arrays has let go."""
        address = allocation.block.address
        if allocation.user_memory is not None:
            return self.pins.claims[address]()
        return self._handed_out[address][1]()

    def lease_again(self, claim: Claim) -> Lease:
        """A further lease on a claim, for a buffer that is freed separately from the first."""
        self._extra_leases.add(lease := Lease(claim))
        return lease

    def claim_for_task(self, lease: Lease) -> TaskClaim | None:
        """A host task's claim on a buffer, or None if the buffer is closed."""
        if (claim := lease.claim) is None or self.detached:
            return None
        task_claim = TaskClaim(lease, claim, self._task_claim_ended)
        self._task_claims.add(task_claim)
        return task_claim

    def _task_claim_ended(self) -> None:
        # Allocations may be waiting for the task's memory. If an array has kept that memory, it
        # does not come back, and they must wake to find that out.
        if self.budget.sleepers:
            self.poller.post(self.budget.changed)

    def _returning_bytes(self) -> int:
        """The bytes of freed buffers that operations hold, and that the caller can wait for."""
        in_tasks = {each.allocation for each in self._task_claims if each.outlasts_buffer()}
        freed_bytes = self.budget.draining + sum(each.charged for each in in_tasks)
        freed = (each for each in chain(self._draining, in_tasks) if each.charged)
        return freed_bytes - self._stuck_bytes(freed)

    def find(self, address: int) -> Allocation | None:
        """This device's allocation around an address."""
        for reference in self._unindexed.values():
            if (allocation := reference()) is not None:
                self._device_index.add(allocation)
        self._unindexed.clear()
        found = self._device_index.find(address) or self.host_index.find(address)
        return found if found is not None and found.owner is self else None

    async def _wait_for_room(self, nbytes: int, reservation: Reservation | None) -> None:
        """Wait until the budget has room. Raise if the freed buffers cannot make enough."""
        budget = self.budget
        if (
            budget.ceiling >= nbytes > self.hardware.max_allocation
            and not self.hardware.relaxes_limit_for(nbytes)
        ):
            raise UnsupportedError(
                f"cannot allocate {nbytes} bytes: {self.hardware.name} takes at most "
                f"{self.hardware.max_allocation} in one allocation (its max_allocation), and its "
                "driver cannot relax that limit; use several smaller buffers"
            )
        while True:
            self._check_and_collect()
            shortfall = nbytes - self._room(reservation)
            if shortfall <= 0:
                return
            # Live buffers are not waited for: two tasks that each hold one would deadlock.
            if shortfall > self._returning_bytes():
                if self._free_failure_cycles():
                    continue
                raise OutOfMemoryError(
                    f"cannot allocate {nbytes} bytes: of the limit of {budget.ceiling}, live "
                    f"buffers use {budget.in_use - budget.draining} and {budget.promised} "
                    "are reserved; free a buffer first, or wait for room with device.reserve()"
                )
            await self.poller.suspend(budget.sleepers)

    def _rounded(self, nbytes: int) -> int:
        """The size of the pool's block for a request. Rounding never passes `max_allocation`."""
        rounded = block_size(nbytes)
        return rounded if rounded <= self._max_allocation else max(nbytes, self._max_allocation)

    async def _obtain(
        self, kind: MemoryKind, nbytes: int, alignment: int, shareable: bool
    ) -> Block:
        """A block from the cache or the driver. While the driver is full and memory can still come
        back, this empties the cache or waits for draining buffers, and asks again."""
        pool, budget = self.pool, self.budget
        rounded = nbytes if shareable else self._rounded(nbytes)
        while True:
            if not shareable and (block := self._from_pool(kind, nbytes, alignment)):
                return block
            # Rounding is a convenience, so it must not be the reason that a limit is passed.
            in_use = pool.held - pool.cached
            size = rounded if in_use + rounded <= budget.ceiling else nbytes
            had_cache = pool.cached > 0
            draining_before = budget.draining
            try:
                if in_use + size > self.hardware.total_memory:
                    had_cache = False  # Emptying the cache would not have helped.
                    raise OutOfMemoryError(f"cannot allocate {nbytes} bytes: the device is full")
                create = partial(pool.create, kind, size, alignment=alignment, shareable=shareable)
                return cast(Block, await self._await_thread(create))
            except OutOfMemoryError as error:
                self._check_and_collect()
                self._free_failure_cycles()
                if self._returning_bytes() > 0 and not pool.cached:
                    await self.poller.suspend(budget.sleepers)
                elif not (had_cache or pool.cached or budget.draining < draining_before):
                    error.add_note(f"aioze asked for {size} bytes of {kind} memory")
                    raise
            self._check_and_collect()
            pool.trim(pool.cached)

    async def _await_thread(self, start: Callable[[Finished], None]) -> Block | None:
        """Await the call that `start` submits to a memory thread, and return its result.

        It raises if the device is closed or lost first. A block that arrives after the wait has
        ended goes to the pool.
        """
        sleepers: Sleepers = {}
        answers: list[Block | BaseException | None] = []

        def done(block: Block | None, error: BaseException | None) -> None:
            if id(sleepers) in self._driver_waits:
                answers.append(block or error)
                wake(sleepers)
            elif block is not None:
                self.pool.give(block)

        self._driver_waits[id(sleepers)] = sleepers
        start(done)
        del start  # In compiled code the locals form a cycle with `done`, and so outlast this call.
        try:
            await self.poller.suspend(sleepers)
            self._check_usable()
            answer = answers.pop()
        finally:
            del self._driver_waits[id(sleepers)]
            if answers and isinstance(unwanted := answers.pop(), Block):
                self.pool.give(unwanted)
        if isinstance(answer, BaseException):
            try:
                raise answer
            # The error and this frame would form a cycle. That would keep the callers' frames, and
            # with them the buffer that a retry allocates.
            finally:
                del answer
        return answer

    async def on_thread(self, function: Callable[[], None]) -> None:
        """Run a function on the allocating thread, after the allocations asked for so far."""
        self._check_and_collect()
        await self._await_thread(partial(self.threads.submit, function))

    async def trim(self) -> int:
        """Give all cached blocks back to the driver, and return how many bytes they had."""
        self._check_and_collect()
        cached = self.pool.cached
        self.pool.trim(cached)
        self.pool.forget_history()
        # A pin that was cancelled is undone on the allocating thread, so wait for both threads.
        await self.on_thread(lambda: None)
        await self._await_thread(partial(self.threads.submit_after_frees, lambda: None))
        return cached

    def take_scratch(self, nbytes: int, finished: Finished, *, is_optional: bool = True) -> None:
        """Call `finished` with device memory for a running command, or with None for no room.

        Scratch memory counts as draining, so allocations wait for it. Optional scratch memory gives
        way to reservations that wait. `take_back` returns it.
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
        """Scratch memory at once, if a cached block fits and the budget has room. Else None."""
        if self.pool.frozen or nbytes > self.budget.free():
            return None
        if (block := self.pool.take("device", self._rounded(nbytes), ALIGNMENT)) is None:
            return None
        self.budget.charge(nbytes, None)
        self.budget.draining += nbytes
        return Allocation(self, block, nbytes)

    def take_back(self, allocation: Allocation) -> None:
        """Return scratch memory, or a buffer's memory that has drained, to the pool and budget."""
        if allocation.block.size:
            self.pool.give(allocation.block)
        self.budget.draining -= allocation.charged
        self.budget.refund(allocation.charged, allocation.reservation, allocation.reserved)

    def interrupt(self) -> None:
        """Wake every task that waits for memory, so that it finds the device closed or lost."""
        self.budget.wake_all()
        for sleepers in self._driver_waits.values():
            wake(sleepers)

    def drop(self, allocation: Allocation) -> None:
        """Note that the user has let go. A finalizer calls this, on any thread at any moment."""
        if self._is_finalizing():
            return
        if not self.detached:
            self._dropped.append(allocation)
            if not self._collection_is_posted:
                self._collection_is_posted = True
                self.poller.post(self._collect_as_posted)
        # `detached` is read again, because the loop may have called `detach` meanwhile.
        if self.detached and not self.poller.forked:
            address = allocation.block.address
            if address in self._kept_by_arrays:
                self._kept_by_arrays.discard(address)
                self.host_index.removed.append(address)
                in_background(partial(self._free_kept, address))

    def _free_kept(self, address: int) -> None:
        """Free a block that an array has kept past the closing of its device. This blocks."""
        self.context.wait_closed()
        with delaying_exit():
            self.context.free_spared(address)

    def _collect_as_posted(self) -> None:
        """Collect a few allocations in each turn, so that many drops do not hold up the loop."""
        self._collection_is_posted = False
        self._collect_some(_DROPS_PER_TURN)
        if self._dropped and not self.detached:
            self._collection_is_posted = True
            self.poller.soon(self._collect_as_posted)

    def collect(self) -> None:
        """Release the dropped allocations that no command holds, and let the others drain."""
        self._collect_some(_ALL)

    def _collect_some(self, most: int) -> None:
        while most and self._dropped and not self.detached:
            most -= 1
            allocation = self._dropped.popleft()
            allocation.dropped = True
            if self._has_exports and allocation in self._exported:
                self.peer.outlast_default_stream(allocation)
            if allocation.user_memory is None:
                self.budget.draining += allocation.charged
                self._draining[allocation] = None
            elif allocation not in self.loans:
                self.pins.drop(allocation)
            if not allocation.uses:
                self.release(allocation)

    def release(self, allocation: Allocation) -> None:
        """Take back a dropped allocation that no command holds."""
        block = allocation.block
        allocation.damage = allocation.sharing = None
        if allocation.user_memory is not None:
            (self.loans if allocation in self.loans else self.pins).release(allocation)
            return
        del self._draining[allocation]
        if self.detached:
            return
        address, host_index = block.address, self.host_index
        if self._handed_out.pop(address, None) is None:
            pass  # An empty buffer is in no index.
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
        """Close every buffer, for good. Return the addresses of the blocks that arrays keep."""
        self.pool.frozen = True
        self.pins.detach()
        self.loans.detach()
        for semaphore in list(self.semaphores):
            semaphore.free()
        for allocation in list(self.shareable.values()):
            allocation.sharing = None
        for task_claim in self._task_claims:
            task_claim.claim = None
        for lease in self._extra_leases:
            lease.claim = None
        handed_out = self._handed_out
        for lease_ref, _ in handed_out.values():
            if (first := lease_ref()) is not None:
                first.claim = None
        # With every lease emptied, a claim that is still alive is an array's or an export's.
        self._kept_by_arrays = {at for at, (_, claim) in handed_out.items() if claim() is not None}
        self.detached = True
        self._kept_by_arrays -= {allocation.block.address for allocation in self._dropped.copy()}
        self._dropped.clear()
        # No engine is left for device memory, so an array that shows it is pageable from now on.
        claims = filter(None, (claim() for _, claim in handed_out.values()))
        on_host = {c.allocation.block.address for c in claims if c.allocation.kind != "device"}
        self.host_index.removed.extend(handed_out.keys() - (self._kept_by_arrays & on_host))
        return self._kept_by_arrays.copy()

    def disown(self) -> None:
        """Drop every reference to the layers above, once the device's last command has ended.

        An array leads to its allocator, and those layers lead to handlers and failures that may
        hold the array. The garbage collector cannot see through an array, so it could never free
        that cycle.
        """
        self._stuck_bytes = lambda _: 0
        self._check_usable = _raise_closed
        self._report = _log_late_error
        self.peer = None
        self.context.api.on_lost = lambda error: None
        self._cycles.forget(self)

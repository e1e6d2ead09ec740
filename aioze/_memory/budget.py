"""Counts the bytes that buffers use, and the bytes that `reserve` has promised."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from .._errors import OutOfMemoryError
from .._log import logger
from .._loop.poller import Poller, Sleepers, wake

STALL_SECONDS = 2.0
"""How long reservations wait, with none granted, before the budget asks whether one ever can be."""

_innermost: ContextVar[Reservation | None] = ContextVar("aioze reservation", default=None)


class Budget:
    """Accounts for one device's memory limit: `in_use`, `promised` and `free()` add up to
    `ceiling`. Only its loop touches it."""

    def __init__(self, ceiling: int, poller: Poller, returning_bytes: Callable[[], int]) -> None:
        """`returning_bytes` counts the bytes of freed buffers that operations still hold."""
        self.ceiling = ceiling
        self.poller = poller
        self.in_use = 0
        self.draining = 0
        """The part of `in_use` that was freed, but that operations still hold."""
        self.promised = 0
        """What open reservations have not yet spent."""
        self.sleepers: Sleepers = {}
        """The tasks whose allocations wait for draining bytes."""
        self.line: OrderedDict[Reservation, None] = OrderedDict()
        """The waiting reservations that have no parent, in the order in which they are granted."""
        self.parents_with_waiters: dict[Reservation, None] = {}
        """The reservations in whose own lines inner ones wait. Those inner ones are granted first,
        because the budget's line may be waiting for their parents to end."""
        self.granted: set[Reservation] = set()
        """The reservations that are open."""
        self._returning_bytes = returning_bytes
        self._cancel_timer: Callable[[], object] | None = None
        self._has_granted_lately = False
        """Whether a waiting reservation was granted since the stall timer was set."""

    def free(self) -> int:
        return self.ceiling - self.in_use - self.promised

    def has_waiters(self) -> bool:
        return bool(self.line or self.parents_with_waiters)

    def reservation(self) -> Reservation | None:
        """The innermost open reservation around the caller."""
        found = _innermost.get()
        while found is not None and not (found.open and found.budget is self):
            found = found.outer
        return found

    def charge(self, nbytes: int, reservation: Reservation | None) -> int:
        """Count an allocation, and return how much of it the reservation paid for."""
        self.in_use += nbytes
        return 0 if reservation is None else reservation.spend(nbytes)

    def refund(self, nbytes: int, reservation: Reservation | None, reserved: int) -> None:
        """Undo `charge`, which returned `reserved`, and serve whoever waits for the room."""
        self.in_use -= nbytes
        if reservation is not None:
            reservation.repay(reserved)
        if self.sleepers or self.parents_with_waiters or self.line:
            self.changed()

    def changed(self) -> None:
        """Wake the allocations that wait, and grant the reservations that now fit."""
        wake(self.sleepers)
        for parent in list(self.parents_with_waiters):
            if self._grant_in_order(parent.line):
                del self.parents_with_waiters[parent]
        if not self.parents_with_waiters:
            self._grant_in_order(self.line)
        self.watch_for_stall()

    def _grant_in_order(self, line: OrderedDict[Reservation, None]) -> bool:
        """Grant the first reservations of a line, while they fit. Return whether none is left."""
        while line and next(iter(line)).grant():
            line.popitem(last=False)
            self._has_granted_lately = True
        return not line

    def _waiters(self) -> Iterator[Reservation]:
        for parent in self.parents_with_waiters:
            yield from parent.line
        yield from self.line

    def wake_all(self) -> None:
        """Wake every waiter without granting anything, because the device is closed or lost."""
        wake(self.sleepers)
        for reservation in self._waiters():
            wake(reservation.sleepers)

    def watch_for_stall(self) -> None:
        """Keep the stall timer running for as long as reservations wait, and no longer."""
        if self.has_waiters() and self._cancel_timer is None:
            self._has_granted_lately = False
            self._cancel_timer = self.poller.loop.call_later(STALL_SECONDS, self._check_for_stall)
        elif not self.has_waiters() and self._cancel_timer is not None:
            cancel, self._cancel_timer = self._cancel_timer, None
            cancel()

    def _check_for_stall(self) -> None:
        """Warn once if the first waiter can be granted only when a live buffer is freed."""
        self._cancel_timer = None
        first = next(self._waiters(), None)
        if first is not None and not first.has_warned and not self._has_granted_lately:
            returning = self._returning_bytes()
            if first.shortfall() > returning and self._all_holders_wait():
                first.has_warned = True
                logger().warning(
                    f"reserve({first.nbytes}) is waiting, and nothing under way can make room: of "
                    f"the limit of {self.ceiling}, live buffers use {self.in_use - returning} and "
                    f"{self.promised} are reserved around waiting tasks. It waits until a buffer "
                    "is freed"
                )
        self.watch_for_stall()

    def _all_holders_wait(self) -> bool:
        """Whether every open reservation encloses one that waits, and so may never end."""
        may_end = self.granted.copy()
        for waiter in self._waiters():
            if not may_end:
                break
            outer = waiter.outer
            while outer is not None:
                may_end.discard(outer)
                outer = outer.outer
        return not may_end


class Reservation:
    """The context manager behind `Device.reserve`. It is entered once.

    An inner reservation draws first on the one around it, which is then its *parent*. That is
    always so in the same task. In a child task it is so if the inner one is no larger.
    """

    def __init__(
        self,
        budget: Budget,
        check_usable: Callable[[], None],
        reclaim: Callable[[], object],
        nbytes: int,
    ) -> None:
        """`reclaim` frees what the garbage collector can, when the budget is short."""
        self.budget = budget
        self.nbytes = nbytes
        self.sleepers: Sleepers = {}
        self.line: OrderedDict[Reservation, None] = OrderedDict()
        """The waiting reservations whose parent this is."""
        self.outer: Reservation | None = None
        """The reservation around this one. Unlike the parent, it may be another device's."""
        self.used = False
        """Whether it has ever been entered."""
        self.open = False
        """Whether it has been granted, and has not ended."""
        self.has_warned = False
        self.left = 0
        """The promised bytes that it has not spent."""
        self._check_usable = check_usable
        self._reclaim = reclaim
        self._task: object = None
        self._parent: Reservation | None = None
        self._drawn_from_parent = 0

    def spend(self, nbytes: int) -> int:
        """Take up to that many bytes out of the promise, and return how many were taken."""
        spent = min(nbytes, self.left)
        self.left -= spent
        self.budget.promised -= spent
        return spent

    def repay(self, nbytes: int) -> None:
        """Put spent bytes back. Once it has ended, they go to the parent that it drew them from."""
        if self.open:
            self.left += nbytes
            self.budget.promised += nbytes
        elif self._parent is not None:
            returned = min(nbytes, self._drawn_from_parent)
            self._drawn_from_parent -= returned
            self._parent.repay(returned)

    def shortfall(self) -> int:
        """How many more bytes must be free before it can be granted."""
        while self._parent is not None and not self._parent.open:
            self._parent = self._parent._parent
        return self.nbytes - self.budget.free() - (0 if self._parent is None else self._parent.left)

    def grant(self) -> bool:
        """Open the reservation if all of it fits, and return whether it did.

        It never takes a part, because two that each held a part would wait for each other.
        """
        if self.shortfall() > 0:
            return False
        self._drawn_from_parent = 0 if self._parent is None else self._parent.spend(self.nbytes)
        self.open = True
        self.repay(self.nbytes)
        self.budget.granted.add(self)
        wake(self.sleepers)
        return True

    async def __aenter__(self) -> None:
        await self.enter(None)

    async def enter(self, task: object) -> None:
        """Wait until the reservation is granted. `task` stands for the caller, if that is not the
        current task."""
        if self.used:
            raise RuntimeError("a reservation is entered once; call reserve() again")
        self.used = True
        budget = self.budget
        budget.poller.check_loop()
        await budget.poller.checkpoint()
        self._check_usable()
        if self.nbytes > budget.ceiling:
            raise OutOfMemoryError(
                f"cannot reserve {self.nbytes} bytes: the limit is {budget.ceiling}, which is the "
                "device's memory or open_device's memory_limit"
            )
        self._task = budget.poller.loop.current_task() if task is None else task
        # `_innermost` is never reset, because the block may be left from another task. Ended
        # reservations are skipped instead.
        outer = _innermost.get()
        while outer is not None and not outer.open:
            outer = outer.outer
        self.outer = outer
        parent = budget.reservation()
        is_same_task = parent is not None and parent._task is self._task
        if parent is not None and (is_same_task or self.nbytes <= parent.nbytes):
            self._parent = parent
        if self.shortfall() > 0:
            self._reclaim()
        is_first = not budget.has_waiters() if self._parent is None else not self._parent.line
        if not ((is_first or is_same_task) and self.grant()):
            await self._wait(is_same_task)
        _innermost.set(self)

    async def _wait(self, goes_first: bool) -> None:
        budget, parent = self.budget, self._parent
        line = budget.line if parent is None else parent.line
        try:
            line[self] = None
            line.move_to_end(self, last=not goes_first)
            if parent is not None:
                budget.parents_with_waiters[parent] = None
            budget.watch_for_stall()
            await budget.poller.suspend(self.sleepers)
            self._check_usable()
        except BaseException:
            line.pop(self, None)
            self.end()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self.end()

    def end(self) -> None:
        """Give back the bytes that it has not spent. Calling this again does no harm."""
        self.open = False
        self._task = None
        self.budget.granted.discard(self)
        self.repay(self.spend(self.left))
        self.budget.changed()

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
    """One device's bytes: `in_use`, `promised` and `free` add up to the ceiling."""

    def __init__(self, ceiling: int, poller: Poller, returning: Callable[[], int]) -> None:
        """`returning` counts the bytes of freed buffers that operations still hold."""
        self.ceiling = ceiling
        self.poller = poller
        self.in_use = 0
        self.draining = 0
        """The part of `in_use` that was freed, but that operations still hold."""
        self.promised = 0
        """What open reservations have not yet spent."""
        self.sleepers: Sleepers = {}
        """Allocations that wait for draining bytes."""
        self.line: OrderedDict[Reservation, None] = OrderedDict()
        """The waiting reservations that draw on no other."""
        self.lenders: dict[Reservation, None] = {}
        """Those that inner ones wait for. They go first: the line may be waiting for their end."""
        self.granted: set[Reservation] = set()
        self._returning = returning
        self._cancel_timer: Callable[[], object] | None = None
        self._has_moved = False

    def free(self) -> int:
        return self.ceiling - self.in_use - self.promised

    def has_waiters(self) -> bool:
        return bool(self.line or self.lenders)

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
        self.in_use -= nbytes
        if reservation is not None:
            reservation.repay(reserved)
        if self.sleepers or self.lenders or self.line:
            self.changed()

    def changed(self) -> None:
        """Wake the allocations that wait, and grant the reservations that now fit."""
        wake(self.sleepers)
        for lender in list(self.lenders):
            if self._serve(lender.line):
                del self.lenders[lender]
        if not self.lenders:
            self._serve(self.line)
        self.watch_for_stall()

    def _serve(self, line: OrderedDict[Reservation, None]) -> bool:
        """Return whether the line is empty now."""
        while line and next(iter(line)).grant():
            line.popitem(last=False)
            self._has_moved = True
        return not line

    def _waiters(self) -> Iterator[Reservation]:
        for lender in self.lenders:
            yield from lender.line
        yield from self.line

    def wake_all(self) -> None:
        wake(self.sleepers)
        for reservation in self._waiters():
            wake(reservation.sleepers)

    def watch_for_stall(self) -> None:
        """Keep a timer for as long as reservations wait, and no longer."""
        if self.has_waiters() and self._cancel_timer is None:
            self._has_moved = False
            self._cancel_timer = self.poller.loop.call_later(STALL_SECONDS, self._check_for_stall)
        elif not self.has_waiters() and self._cancel_timer is not None:
            cancel, self._cancel_timer = self._cancel_timer, None
            cancel()

    def _check_for_stall(self) -> None:
        self._cancel_timer = None
        first = next(self._waiters(), None)
        if first is not None and not first.has_warned and not self._has_moved:
            returning = self._returning()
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
        """Whether every open reservation is around one that waits, and so may never end."""
        others = self.granted.copy()
        for waiter in self._waiters():
            if not others:
                break
            outer = waiter.outer
            while outer is not None:
                others.discard(outer)
                outer = outer.outer
        return not others


class Reservation:
    """The context manager behind `Device.reserve`.

    An inner one draws first on the one around it: always in the same task, and in a child task if
    it is no larger than that one.
    """

    def __init__(
        self, budget: Budget, check: Callable[[], None], reclaim: Callable[[], object], nbytes: int
    ) -> None:
        self.budget = budget
        self.nbytes = nbytes
        self.sleepers: Sleepers = {}
        self.line: OrderedDict[Reservation, None] = OrderedDict()
        """The inner reservations that wait."""
        self.outer: Reservation | None = None
        self.open = self.used = self.has_warned = False
        self.left = 0
        self._check = check
        self._reclaim = reclaim
        self._owner: object = None
        self._lender: Reservation | None = None
        self._borrowed = 0

    def spend(self, nbytes: int) -> int:
        spent = min(nbytes, self.left)
        self.left -= spent
        self.budget.promised -= spent
        return spent

    def repay(self, nbytes: int) -> None:
        if self.open:
            self.left += nbytes
            self.budget.promised += nbytes
        elif self._lender is not None:
            returned = min(nbytes, self._borrowed)
            self._borrowed -= returned
            self._lender.repay(returned)

    def shortfall(self) -> int:
        """How many more bytes must be free before it can be granted."""
        while self._lender is not None and not self._lender.open:
            self._lender = self._lender._lender
        return self.nbytes - self.budget.free() - (0 if self._lender is None else self._lender.left)

    def grant(self) -> bool:
        """All at once or not at all: two that each held a part would wait for each other."""
        if self.shortfall() > 0:
            return False
        self._borrowed = 0 if self._lender is None else self._lender.spend(self.nbytes)
        self.open = True
        self.repay(self.nbytes)
        self.budget.granted.add(self)
        wake(self.sleepers)
        return True

    async def __aenter__(self) -> None:
        await self.enter(None)

    async def enter(self, owner: object) -> None:
        """`owner` stands for the caller, if that is not the current task."""
        if self.used:
            raise RuntimeError("a reservation is entered once; call reserve() again")
        self.used = True
        budget = self.budget
        budget.poller.check_loop()
        await budget.poller.checkpoint()
        self._check()
        if self.nbytes > budget.ceiling:
            raise OutOfMemoryError(
                f"cannot reserve {self.nbytes} bytes: the limit is {budget.ceiling}"
            )
        self._owner = budget.poller.loop.current_task() if owner is None else owner
        # The variable is never reset, because the block may be left from another task. Ended
        # reservations are skipped instead.
        outer = _innermost.get()
        while outer is not None and not outer.open:
            outer = outer.outer
        self.outer = outer
        lender = budget.reservation()
        is_own = lender is not None and lender._owner is self._owner
        if lender is not None and (is_own or self.nbytes <= lender.nbytes):
            self._lender = lender
        if self.shortfall() > 0:
            self._reclaim()
        is_first = not budget.has_waiters() if self._lender is None else not self._lender.line
        if not ((is_first or is_own) and self.grant()):
            await self._wait(is_own)
        _innermost.set(self)

    async def _wait(self, goes_first: bool) -> None:
        budget, lender = self.budget, self._lender
        line = budget.line if lender is None else lender.line
        try:
            line[self] = None
            line.move_to_end(self, last=not goes_first)
            if lender is not None:
                budget.lenders[lender] = None
            budget.watch_for_stall()
            await budget.poller.suspend(self.sleepers)
            self._check()
        except BaseException:
            line.pop(self, None)
            self.end()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self.end()

    def end(self) -> None:
        """Give back what it has not spent. This may be repeated."""
        self.open, self._owner = False, None
        self.budget.granted.discard(self)
        self.repay(self.spend(self.left))
        self.budget.changed()

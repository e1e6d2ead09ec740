"""Counts the bytes that buffers use, and the bytes that `reserve` has promised."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar

from .._errors import OutOfMemoryError
from .._loop.poller import Poller, Sleepers, wake

_innermost: ContextVar[Reservation | None] = ContextVar("aioze reservation", default=None)


class Budget:
    def __init__(self, ceiling: int) -> None:
        self.ceiling = ceiling
        self.in_use = 0
        self.draining = 0
        """The part of `in_use` that was freed, but that operations still hold."""
        self.promised = 0
        """What open reservations have not yet spent."""
        self.sleepers: Sleepers = {}
        """Allocations that wait for draining bytes."""
        self.line: OrderedDict[Reservation, None] = OrderedDict()

    @property
    def free(self) -> int:
        return self.ceiling - self.in_use - self.promised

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
        self.changed()

    def changed(self) -> None:
        wake(self.sleepers)
        while self.line and next(iter(self.line)).grant():
            self.line.popitem(last=False)

    def wake_all(self) -> None:
        wake(self.sleepers)
        for reservation in self.line:
            wake(reservation.sleepers)


class Reservation:
    """The context manager behind `Device.reserve`."""

    def __init__(
        self,
        budget: Budget,
        poller: Poller,
        check: Callable[[], None],
        reclaim: Callable[[], object],
        nbytes: int,
    ) -> None:
        self.budget = budget
        self.sleepers: Sleepers = {}
        self.outer: Reservation | None = None
        self.open = False
        self.left = 0
        self._poller = poller
        self._check = check
        self._reclaim = reclaim
        self._nbytes = nbytes
        self._used = False
        self._task: object = None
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

    def grant(self) -> bool:
        if self._nbytes - self._borrowed > self.budget.free:
            return False
        self.open = True
        self.budget.promised += self._nbytes - self.left
        self.left = self._nbytes
        wake(self.sleepers)
        return True

    async def __aenter__(self) -> None:
        if self._used:
            raise RuntimeError("a reservation is entered once; call reserve() again")
        self._used = True
        budget = self.budget
        self._poller.check_loop()
        await self._poller.checkpoint()
        self._check()
        if self._nbytes > budget.ceiling:
            raise OutOfMemoryError(
                f"cannot reserve {self._nbytes} bytes: the limit is {budget.ceiling}"
            )
        if self._nbytes > budget.free:
            self._reclaim()
        # A task's inner reservation draws on its outer one first, and goes to the head of the line:
        # those ahead may be waiting for the outer one to end.
        self._task, lender = self._poller.loop.current_task(), budget.reservation()
        self._lender = lender = lender if lender and lender._task is self._task else None
        if lender is not None:
            self.left = self._borrowed = min(self._nbytes, lender.left)
            lender.left -= self.left
        try:
            if (budget.line and lender is None) or not self.grant():
                budget.line[self] = None
                budget.line.move_to_end(self, last=lender is None)
                await self._poller.suspend(self.sleepers)
                self._check()
        except BaseException:
            budget.line.pop(self, None)
            self._end()
            raise
        # The variable is never reset, because the block may be left from another task. Ended
        # reservations are skipped instead.
        outer = _innermost.get()
        while outer is not None and not outer.open:
            outer = outer.outer
        self.outer = outer
        _innermost.set(self)

    async def __aexit__(self, *exception: object) -> None:
        self._end()

    def _end(self) -> None:
        self.open, self._task = False, None
        self.repay(self.spend(self.left))
        self.budget.changed()

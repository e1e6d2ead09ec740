"""Keeps a buffer usable inside a host task that was given it, even after `free()`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import cast

from .._loop.exiting import finalizer
from .allocation import Allocation, Claim, Lease

_of_caller: ContextVar[tuple[weakref.ref[Borrow], ...]] = ContextVar("aioze borrows", default=())


class _OwnersMemory:
    """Stands in for the claim on a pin or a loan. It keeps the owner's array, but not the pin."""

    def __init__(self, claim: Claim) -> None:
        self.allocation = claim.allocation
        self._array = getattr(claim, "array", None)


class Borrow:
    """One host task's claim on one buffer. It lasts for as long as the task holds this object."""

    def __init__(self, lease: Lease, claim: Claim, ended: Callable[[], None]) -> None:
        """`ended` is called by a finalizer."""
        self.allocation = claim.allocation
        self.claim: Claim | None = (
            claim if claim.allocation.pages is None else cast(Claim, _OwnersMemory(claim))
        )
        self._lease = lease
        self._ended = ended

    def outlasts_buffer(self) -> bool:
        """Whether the buffer was freed, so that its memory may come back when the task ends."""
        allocation = self.allocation
        return self._lease.claim is None and allocation.pages is None and allocation.holds > 0

    @finalizer
    def __del__(self) -> None:
        self.claim = None
        self._ended()


def lend_to_caller(borrows: Iterable[Borrow]) -> None:
    """Let the current context use these. A copy of the context does not keep them alive."""
    inherited = (each for each in _of_caller.get() if each() is not None)
    _of_caller.set((*inherited, *map(weakref.ref, borrows)))


def borrowed_claim(allocation: Allocation) -> Claim | None:
    """The claim on the allocation of an unfinished host task that the caller is inside."""
    for reference in _of_caller.get():
        if (borrow := reference()) is not None and borrow.allocation is allocation:
            return borrow.claim
    return None

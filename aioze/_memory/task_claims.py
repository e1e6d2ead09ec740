"""Keeps a buffer usable inside a host task that was given it, even after `free()`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import cast

from .._loop.exiting import finalizer
from .allocation import Allocation, Claim, Lease

_callers_claims: ContextVar[tuple[weakref.ref[TaskClaim], ...]] = ContextVar(
    "aioze task claims", default=()
)


class _ArrayKeeper:
    """Stands in for the claim on a pin or a loan. It keeps the user's array alive, but lets the pin
    or the loan end when its buffer is freed."""

    def __init__(self, claim: Claim) -> None:
        self.allocation = claim.allocation
        self._array = getattr(claim, "array", None)


class TaskClaim:
    """One host task's claim on one buffer, which `free()` does not end.

    It lasts for as long as the task holds this object, or until the device closes.
    """

    def __init__(self, lease: Lease, claim: Claim, ended: Callable[[], None]) -> None:
        """`ended` is called by this object's finalizer, and so on any thread."""
        self.allocation = claim.allocation
        self.claim: Claim | None = (
            claim if claim.allocation.user_memory is None else cast(Claim, _ArrayKeeper(claim))
        )
        self._lease = lease
        self._ended = ended

    def outlasts_buffer(self) -> bool:
        """Whether the buffer was freed, so that its memory may come back when the task ends."""
        allocation = self.allocation
        return self._lease.claim is None and allocation.user_memory is None and allocation.uses > 0

    @finalizer
    def __del__(self) -> None:
        self.claim = None
        self._ended()


def use_task_claims(task_claims: Iterable[TaskClaim]) -> None:
    """Let code in the current context use these claims.

    The context refers to them weakly, so a copy of it that outlives the task keeps nothing alive.
    """
    inherited = (each for each in _callers_claims.get() if each() is not None)
    _callers_claims.set((*inherited, *map(weakref.ref, task_claims)))


def callers_claim(allocation: Allocation) -> Claim | None:
    """The claim on the allocation that an unfinished host task around the caller has, if any."""
    for reference in _callers_claims.get():
        if (task_claim := reference()) is not None and task_claim.allocation is allocation:
            return task_claim.claim
    return None

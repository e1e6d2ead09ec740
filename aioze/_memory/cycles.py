"""Frees memory that only its own failure keeps alive.

A spoiled allocation holds the failure, whose traceback holds frames, which may hold an array over
that allocation. The collector cannot see through an array, so such a cycle must be cut.
"""

from weakref import WeakSet

from .allocation import Allocation

_SWEEP = 256 << 20
"""The bytes that are spoiled between two sweeps."""
_LEAST = _SWEEP // 32
"""What the smallest allocation counts as."""


def _cut(allocation: Allocation) -> tuple[bool, bool]:
    """Drop the tracebacks that the user has been given. Return whether any went, and any stays."""
    damage = allocation.damage or {}
    failures = {each for marks in damage.values() for each in marks.causes()}
    told = [each for each in failures if not each.is_untold()]
    return sum(each.drop_tracebacks() for each in told) > 0, len(told) < len(failures)


class Cycles:
    """One loop's spoiled allocations. They are not kept by device, since an array can outlive its
    device and be spoiled by another."""

    def __init__(self) -> None:
        self._spoiled: WeakSet[Allocation] = WeakSet()
        self._young: WeakSet[Allocation] = WeakSet()
        self._old: WeakSet[Allocation] = WeakSet()
        self._weight = 0

    def note_spoiled(self, allocation: Allocation) -> None:
        """A sweep spares the latest, whose tracebacks may be about to be logged."""
        self._spoiled.add(allocation)
        if (allocation.kind == "device" and allocation.pages is None) or allocation in self._young:
            return
        self._old.discard(allocation)
        self._young.add(allocation)
        self._weight += max(allocation.nbytes, _LEAST)
        if self._weight >= max(_SWEEP, _LEAST * len(self._old)):
            self._old = WeakSet([*(each for each in self._old if _cut(each)[1]), *self._young])
            self._young, self._weight = WeakSet(), 0

    def cut_all(self, owner: object) -> tuple[bool, bool]:
        """Cut the cycles of an allocator that is short of memory. Return whether any traceback
        went, and whether any stays."""
        outcomes = [_cut(each) for each in self._spoiled if each.owner is owner]
        return any(went for went, _ in outcomes), any(stays for _, stays in outcomes)

    def forget(self, owner: object) -> None:
        """Drop the failures of a device that has closed. It may be the last to sweep for the
        devices that closed before it."""
        for allocation in self._spoiled:
            if allocation.owner is owner:
                allocation.damage = None
            elif allocation.owner.detached:
                _cut(allocation)

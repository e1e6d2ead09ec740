"""Frees memory that only its own failure keeps alive.

A spoiled allocation holds the failure, whose traceback holds frames, which may hold an array over
that allocation. The collector cannot see through an array, so such a cycle must be cut.
"""

from typing import NamedTuple
from weakref import WeakSet

from .allocation import Allocation

_BYTES_PER_SWEEP = 256 << 20
"""How many bytes are spoiled between two sweeps."""
_LEAST_WEIGHT = _BYTES_PER_SWEEP // 32
"""A smaller allocation counts as this many bytes, so that many small ones cause a sweep too."""


class CutOutcome(NamedTuple):
    cut_any: bool
    """Whether a traceback was dropped."""
    spared_any: bool
    """Whether a failure kept its traceback, because the user has yet to be given it."""


def _cut(allocation: Allocation) -> CutOutcome:
    """Drop the tracebacks of the allocation's failures that the user has been given."""
    damage = allocation.damage or {}
    failures = {each for marks in damage.values() for each in marks.causes()}
    delivered = [each for each in failures if not each.is_untold()]
    had_tracebacks = [each.drop_tracebacks() for each in delivered]
    return CutOutcome(any(had_tracebacks), len(delivered) < len(failures))


class Cycles:
    """The spoiled allocations of all devices of one loop, whose cycles it cuts now and then.

    A device has none of its own, since an array can outlive its device and be spoiled by another.
    """

    def __init__(self) -> None:
        self._spoiled: WeakSet[Allocation] = WeakSet()
        self._young: WeakSet[Allocation] = WeakSet()
        """Spoiled since the last sweep. The next spares them, as the user may be about to log their
        tracebacks."""
        self._old: WeakSet[Allocation] = WeakSet()
        """Spoiled before the last sweep. The next cuts their cycles."""
        self._young_weight = 0

    def note_spoiled(self, allocation: Allocation) -> None:
        """Remember an allocation that a failure has spoiled, and sweep if that is due."""
        self._spoiled.add(allocation)
        is_own_device_memory = allocation.kind == "device" and allocation.user_memory is None
        if is_own_device_memory or allocation in self._young:
            return
        self._old.discard(allocation)
        self._young.add(allocation)
        self._young_weight += max(allocation.nbytes, _LEAST_WEIGHT)
        if self._young_weight >= max(_BYTES_PER_SWEEP, _LEAST_WEIGHT * len(self._old)):
            self._sweep()

    def _sweep(self) -> None:
        spared = [each for each in self._old if _cut(each).spared_any]
        self._old = WeakSet([*spared, *self._young])
        self._young = WeakSet()
        self._young_weight = 0

    def cut_all(self, owner: object) -> CutOutcome:
        """Cut the cycles of all allocations of an allocator that is short of memory."""
        outcomes = [_cut(each) for each in self._spoiled if each.owner is owner]
        return CutOutcome(
            cut_any=any(each.cut_any for each in outcomes),
            spared_any=any(each.spared_any for each in outcomes),
        )

    def forget(self, owner: object) -> None:
        """Drop the failures of a device that has closed.

        This also cuts the cycles of devices that closed earlier, since no sweep may come after it.
        """
        for allocation in self._spoiled:
            if allocation.owner is owner:
                allocation.damage = None
            elif allocation.owner.detached:
                _cut(allocation)

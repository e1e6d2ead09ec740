"""Recognises an `apply` of a fused function that was planned before, on the same memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._memory.region import BufferBase
from .._order.command import Command
from .apply import FusedLaunch
from .runtime import Runtime

_MOST_KNOWN = 1024
_NUMBERS = bool, int, float, np.generic


class Repeats:
    """One device's cache of planned applications, by all the facts that a plan depends on.

    It takes only those whose operands are numbers and the device's own buffers, and that have outs.
    """

    def __init__(
        self,
        runtime: Runtime,
        plan_anew: Callable[..., Command],
        plan_again: Callable[..., Command],
    ) -> None:
        """`plan_anew` plans any application. `plan_again` makes a command of the noted launches."""
        self._allocator, self._plan_anew, self._plan_again = (
            runtime.allocator,
            plan_anew,
            plan_again,
        )
        self._known: dict[object, tuple[bytes | None, object]] = {}

    def note(self, key: object, program: bytes | None, launches: object) -> None:
        """Remember a plan. `program` is given if it is one launch, and the same each time."""
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        self._known[key] = program, launches

    def plan(
        self, traces: object, inputs: tuple[Any, ...], outs: tuple[Any, ...] | None
    ) -> Command:
        facts = [traces, len(inputs)]
        reads = None if outs is None else self._regions(inputs, facts)
        writes = None if outs is None else self._regions(outs, facts)
        if reads is None or writes is None or self._allocator.detached:
            return self._plan_anew(traces, inputs, outs, None)
        key = tuple(facts)
        known = self._known.get(key)
        if known is None:
            return self._plan_anew(traces, inputs, outs, key)
        program, launches = known
        if program is None:
            return self._plan_again(launches, inputs, reads, writes)
        command: Command = FusedLaunch.__new__(FusedLaunch)
        command._set_up(reads, writes, program, launches)
        return command

    def _regions(self, values: tuple[Any, ...], facts: list[Any]) -> tuple[Any, ...] | None:
        """Return the values' regions, and add to `facts` all about them that a plan depends on.

        Return None if a value is neither a number nor an open, non-empty buffer of this device.
        """
        regions: tuple[Any, ...] = ()
        for value in values:
            if isinstance(value, BufferBase):
                view = value
                region, allocation = view._region, view._allocation
                if allocation.owner is not self._allocator or view._lease.claim is None:
                    return None
                if not region.nbytes:
                    return None
                facts += allocation.block, region.address, region.shape, region.strides
                facts.append(region.dtype)
                regions += view._region_alone()
            elif isinstance(value, _NUMBERS):
                facts.append(type(value))
            else:
                return None
        return regions

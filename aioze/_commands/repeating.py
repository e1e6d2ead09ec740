"""Recognises a call of a fused function that was planned before, on the same device memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._memory.region import View
from .._order.command import Command
from .apply import FusedLaunch
from .runtime import Runtime

_REMEMBERED = 1024
_NUMBERS = bool, int, float, np.generic


class Repeats:
    def __init__(
        self, runtime: Runtime, anew: Callable[..., Command], again: Callable[..., Command]
    ) -> None:
        """`anew` plans any call. `again` makes a command of what was noted for one."""
        self._allocator, self._anew, self._again = runtime.allocator, anew, again
        self._known: dict[object, tuple[bytes | None, object]] = {}

    def note(self, key: object, program: bytes | None, launches: object) -> None:
        """`program` is given if it is one launch, and the same in each such call."""
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        self._known[key] = program, launches

    def plan(
        self, traces: object, inputs: tuple[Any, ...], outs: tuple[Any, ...] | None
    ) -> Command:
        facts = [traces, len(inputs)]
        reads = None if outs is None else self._regions(inputs, facts)
        writes = None if outs is None else self._regions(outs, facts)
        if reads is None or writes is None or self._allocator.detached:
            return self._anew(traces, inputs, outs, None)
        key = tuple(facts)
        known = self._known.get(key)
        if known is None:
            return self._anew(traces, inputs, outs, key)
        if known[0] is None:
            return self._again(known[1], inputs, reads, writes)
        command: Command = FusedLaunch.__new__(FusedLaunch)
        command._set_up(reads, writes, known[0], known[1])
        return command

    def _regions(self, values: tuple[Any, ...], facts: list[Any]) -> tuple[Any, ...] | None:
        """Adds all that a plan depends on to `facts`. None if a value is of another kind."""
        regions: tuple[Any, ...] = ()
        for value in values:
            if isinstance(value, View):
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

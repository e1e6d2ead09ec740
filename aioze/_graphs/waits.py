"""Finds which of a graph's open-ended waits each call is behind.

A wait for a semaphore, a pipe or an outside operation may need another part of the same replay to
go first. A run waits as a whole, so only calls that are behind the same waits may share one.
"""

from __future__ import annotations

from collections import defaultdict

from .._order.hazards import Ledger
from .calls import Call


class Waits:
    """Numbers the open-ended waits of one graph. It must be given the calls in their order."""

    def __init__(self) -> None:
        self.count = 0
        self._ledgers: defaultdict[object, Ledger] = defaultdict(Ledger)

    def place(self, call: Call) -> bool:
        """Set the call's `waits_ahead`, and return whether that has changed."""
        waits_ahead = 0
        if call.is_open_ended:
            waits_ahead = 1 << self.count
            self.count += 1
        if self.count:  # The calls before the first wait can put nothing behind one.
            earlier = [*call.needs, *call.follows]
            for allocation, low, high, writes in call.accesses():
                self._ledgers[allocation].add(call, low, high, writes, earlier)
            for other in earlier:
                waits_ahead |= other.waits_ahead
        has_changed = waits_ahead != call.waits_ahead
        call.waits_ahead = waits_ahead
        return has_changed

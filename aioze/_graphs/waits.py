"""Finds which of a graph's open-ended waits each call is behind.

A semaphore, a pipe or an outside operation may be waiting for another part of the same replay. A
run waits as a whole, so only calls that are behind the same waits may share one.
"""

from __future__ import annotations

from collections import defaultdict

from .._order.hazards import Ledger
from .calls import Call


class Waits:
    """The waits of one graph, which is given the calls in their order. Each wait is one bit of a
    call's `behind`."""

    def __init__(self) -> None:
        self.count = 0
        self._ledgers: defaultdict[object, Ledger] = defaultdict(Ledger)

    def update_behind(self, call: Call) -> bool:
        """Set the call's `behind`, and return whether that has changed."""
        behind = 0
        if call.is_open_ended:
            behind, self.count = 1 << self.count, self.count + 1
        if self.count:  # The calls before the first wait can put nothing behind one.
            earlier = [*call.needs, *call.follows]
            for allocation, low, high, writes in call.accesses():
                self._ledgers[allocation].add(call, low, high, writes, earlier)
            for other in earlier:
                behind |= other.behind
        has_changed, call.behind = behind != call.behind, behind
        return has_changed

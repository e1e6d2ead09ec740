"""Commands that do nothing but wait."""

from __future__ import annotations

from .._order.command import Command, QueueState
from .runtime import Runtime


class Nothing(Command):
    """An empty copy, fill or launch, or the like. It only waits its turn."""

    __slots__ = ("title",)

    def __init__(self, title: str) -> None:
        super().__init__((), (), b"", None)
        self.title, self.is_instant = title, True


class Barrier(Nothing):
    """The later commands of its queue wait for it."""

    __slots__ = ("covers_earlier",)

    def __init__(self, covers_earlier: bool) -> None:
        """Wait for all that is pending on the queue, or else for nothing but `after`."""
        super().__init__("barrier")
        self.is_barrier = self.holds_order = True
        self.covers_earlier = covers_earlier

    def cover(self, queue: QueueState) -> None:
        for other in reversed(queue.pending) if self.covers_earlier else ():
            self.earlier.append(other)
            if isinstance(other, Barrier) and other.covers_earlier and other.queue is queue:
                break


def plan_barrier(runtime: Runtime, covers_earlier: bool) -> Command:
    return Barrier(covers_earlier)

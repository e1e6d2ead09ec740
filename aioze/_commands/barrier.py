"""Commands that do nothing but wait."""

from __future__ import annotations

from .._order.command import Command, QueueState
from .runtime import Runtime


class Nothing(Command):
    """A command with no work, such as an empty copy. It ends when all that it follows has."""

    __slots__ = ("title",)

    def __init__(self, title: str) -> None:
        super().__init__((), (), b"", None)
        self.title, self.prefers_begin = title, True


class Barrier(Nothing):
    """A command with no work, which the later commands of its queue wait for."""

    __slots__ = ("covers_earlier",)

    def __init__(self, covers_earlier: bool) -> None:
        """With `covers_earlier` it waits for all of its queue, and without only for `after`."""
        super().__init__("barrier")
        self.is_barrier = self.outlasts_predecessors = True
        self.covers_earlier = covers_earlier

    def add_barrier_waits(self, queue: QueueState) -> None:
        if not self.covers_earlier:
            return
        for other in reversed(queue.pending):
            self.earlier.append(other)
            if isinstance(other, Barrier) and other.covers_earlier and other.queue is queue:
                break  # That barrier already waits for the rest.


def plan_barrier(runtime: Runtime, covers_earlier: bool) -> Command:
    return Barrier(covers_earlier)

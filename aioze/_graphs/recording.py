"""Sends a queue's commands into a graph, for the task that records it and for its children."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._commands.submitter import Plan, Submitter
from .._order.command import Command, QueueState
from .._order.operation import After, Operation
from .._order.scheduler import CallSite
from .graph import Graph, Node

_recordings: ContextVar[tuple[Recording, ...]] = ContextVar("aioze recordings", default=())
"""The `record()` blocks that the current task is in or has inherited, outermost first."""


class Recording:
    """One `with queue.record()` block. A task that outlives the block finds it ended."""

    def __init__(self, queue: QueueState, graph: Graph, node_type: type[Node]) -> None:
        self.queue = queue
        self.graph: Graph | None = graph
        """None once the block has ended."""
        self.last: Node | None = None
        """The latest node, which the next command of an ordered queue needs."""
        graph._target.node_type, graph._target.is_ordered = node_type, queue.ordered

    @contextmanager
    def binding(self) -> Iterator[None]:
        """Make the recording apply to the current context, for the length of the block.

        No token is kept to reset the variable, since a block may end in another context.
        """
        _recordings.set((*_recordings.get(), self))
        try:
            yield
        finally:
            self.graph = self.last = None
            _recordings.set(tuple(each for each in _recordings.get() if each.graph is not None))

    def record(self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: CallSite) -> Node:
        """Add a command of the queue to the graph. `after` may name both nodes and operations."""
        assert self.graph is not None
        recorder = self.graph._target
        recorder.check()
        nodes: list[Node] = []
        outside: list[Command] = []
        if isinstance(after, Operation | Node):
            raise TypeError("after takes an iterable of operations: write after=[operation]")
        for each in () if after is None else after:
            if isinstance(each, Node):
                nodes.append(each)
            else:
                outside += recorder.scheduler.commands_of([each])
        if self.queue.ordered and self.last is not None:
            nodes.append(self.last)
        needs = recorder.calls_of(nodes)
        self.last = recorder.record(plan, arguments, frame, needs, after is None, outside)
        return self.last


def recording_of(queue: QueueState) -> Recording | None:
    """Return the innermost open recording of the queue that the caller is in, or None."""
    for recording in reversed(_recordings.get()):
        if recording.queue is queue and recording.graph is not None:
            return recording
    return None


class Diverter(Submitter):
    """Stands in front of a queue's submitter for as long as any task records the queue."""

    def __init__(self, live: Submitter) -> None:
        super().__init__(live.runtime, live.queue)
        self.live = live
        self.recordings = 0

    def submit(self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: CallSite) -> Any:
        if (recording := recording_of(self.queue)) is None:
            return self.live.submit(plan, arguments, after, frame)
        return recording.record(plan, arguments, after, frame)

"""`Queue`, and what its options do to a submission."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from .._commands.commands import Commands
from .._commands.submitter import Discarding, Plan, Submitter
from .._errors import Error, OverloadedError, UnsupportedError, name_given
from .._graphs.graph import Graph, Node, not_run
from .._graphs.recording import Diverter, Recording, recording_of
from .._order import failures
from .._order.command import QueueState
from .._order.deadlocks import refuse_deadlock
from .._order.operation import After, Operation, wait_for_all
from .._order.scheduler import CallSite, Scheduler
from .._settings import ErrorHandler, all_of, count, error_handler
from .._ze.lists import PRIORITIES, Priority


async def wait_for_pending(scheduler: Scheduler, queue: QueueState) -> None:
    """Wait for the commands that are pending on the queue now, as `drain` does."""
    scheduler.poller.check_loop()
    commands = [command for command in queue.pending if not command.done]
    refuse_deadlock(commands, "drain()")
    await scheduler.poller.checkpoint()
    await wait_for_all(commands)


class _LimitedSubmitter(Submitter):
    """Wraps a queue's submitter. It refuses commands past `max_pending`, and gives whatever is
    refused to the fallback queue, if there is one."""

    def __init__(self, inner: Submitter, max_pending: int, fallback: Queue | None) -> None:
        super().__init__(inner.runtime, inner.queue)
        self._inner = inner
        self._max_pending = max_pending
        self._fallback = fallback

    def submit(
        self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: CallSite
    ) -> Operation[Any]:
        if after is not None and not isinstance(after, Operation):
            # An iterator could not be read a second time, for the fallback.
            after = all_of(Operation, after, "after takes operations")
        try:
            self.scheduler.admit()
            if self.queue.unfinished >= self._max_pending:
                raise OverloadedError(
                    f"{self._max_pending} operations are pending, which is the queue's "
                    "max_pending; await some of them first"
                )
            return self._inner.submit(plan, arguments, after, frame)
        except Error:
            if self._fallback is None:
                raise
            return self._fallback._target.submit(plan, arguments, after, frame)


class Queue(Commands):
    """A stream of commands, made by `Device.queue`. It needs no closing."""

    __slots__ = ("__weakref__", "_device", "_queue")

    def __init__(
        self,
        device: Commands,
        ordered: bool,
        priority: Priority,
        on_error: ErrorHandler,
        discard: bool,
        max_pending: int | None,
        fallback: Queue | None,
    ) -> None:
        # This keeps the device open: one that nothing refers to closes itself.
        self._device = device
        self._runtime = runtime = device._runtime
        self._scheduler = scheduler = device._scheduler
        self._queue = queue = QueueState(ordered)
        queue.on_error = error_handler(on_error)
        if priority not in tuple(PRIORITIES):
            raise ValueError(f"priority is 'low', 'normal' or 'high', not {priority!r}")
        if priority != "normal":
            scheduler.poller.check_loop()
            if not runtime.context.hardware.priorities:
                raise UnsupportedError(
                    f"{runtime.context.hardware.name} has no priority {priority!r}; use 'normal'"
                )
            queue.route = runtime.engines.computing(priority)
        self._target = (Discarding if discard else Submitter)(runtime, queue)
        if fallback is not None:
            if not isinstance(fallback, Queue):
                raise TypeError(f"fallback is a Queue, not {name_given(fallback)}")
            if fallback._scheduler.poller is not scheduler.poller:
                raise RuntimeError(
                    "fallback is a queue of another event loop; use one of this loop"
                )
        if fallback is not None or max_pending is not None:
            limit = sys.maxsize if max_pending is None else count(max_pending, "max_pending", 1)
            self._target = _LimitedSubmitter(self._target, limit, fallback)

    @property
    def idle(self) -> bool:
        """Whether all of its operations are done."""
        self._scheduler.poller.check_loop()
        self._refuse_recorded("idle")
        return not self._queue.unfinished

    @property
    def last(self) -> Operation[Any] | None:
        """The latest of its operations that is not done, or None."""
        self._scheduler.poller.check_loop()
        if (node := self._last_recorded()) is not None:
            return cast(Operation[Any], node)
        pending = (command for command in reversed(self._queue.pending) if not command.done)
        return next(map(Operation, pending), None)

    @property
    def ordered(self) -> bool:
        """Whether its commands run in the order given."""
        return self._queue.ordered

    async def drain(self) -> None:
        """Wait for the commands that are pending now.

        Then raise the queue's unseen failures, if there are any, in an `ExceptionGroup`.
        Cancelling ends only the wait.
        """
        queue = self._queue
        self._scheduler.poller.check_loop()
        self._refuse_recorded("drain()")
        queue.draining += 1
        try:
            await wait_for_pending(self._scheduler, queue)
            if queue.unseen:
                raise failures.group("commands of the queue failed", queue.unseen)
        finally:
            queue.draining -= 1
            if not queue.draining:
                self._scheduler.failures.report_left_by(queue)

    @contextmanager
    def record(self) -> Iterator[Graph]:
        """Inside the `with` block, its commands go into a new graph, in its order, and do not run.

        That holds for the calling task and for the tasks that it starts. Each command returns a
        `Node`, which later ones may name in `after`. Awaiting one raises `TypeError`, and so do
        `drain` and `idle` once there is one. Entering raises `ClosedError` or `DeviceLostError` for
        the device.

            with queue.record() as graph:
                step(queue, x)
            await graph.replay()
        """
        recording, graph = self._begin_recording(Node)
        try:
            with recording.binding():
                yield graph
        finally:
            self._end_recording()

    def _begin_recording(self, node_type: type[Node]) -> tuple[Recording, Graph]:
        """Put a diverter in front of the queue's submitter, and return a new recording and its
        graph. Several tasks may record one queue at once, and then share the diverter."""
        graph = Graph(self._device)
        graph._target.check()
        if not isinstance(self._target, Diverter):
            self._target = Diverter(self._target)
        self._target.recordings += 1
        return Recording(self._queue, graph, node_type), graph

    def _end_recording(self) -> None:
        diverter = cast(Diverter, self._target)
        diverter.recordings -= 1
        if not diverter.recordings:
            self._target = diverter.live

    def _last_recorded(self) -> Node | None:
        """The latest node that the caller has recorded on this queue, if it is recording."""
        recording = recording_of(self._queue)
        return None if recording is None else recording.last

    def _refuse_recorded(self, call: str) -> None:
        if (node := self._last_recorded()) is not None:
            raise TypeError(f"{call} has no answer while the queue is recorded: {not_run(node)}")

    def __repr__(self) -> str:
        route = self._queue.route
        priority = "" if route is None else f", {route.priority} priority"
        return f"<aioze.Queue {'ordered' if self.ordered else 'unordered'}{priority}>"

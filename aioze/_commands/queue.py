"""`Queue`, and what its options do to a submission."""

from __future__ import annotations

import sys
from typing import Any

from .._errors import Error, OverloadedError, UnsupportedError
from .._ze.lists import PRIORITIES, Priority
from . import failures
from .commands import Commands
from .operation import After, Operation, wait_for_all
from .order import QueueState
from .scheduler import Place, Scheduler
from .settings import ErrorHandler, all_of, count, error_handler
from .submitter import Discarding, Plan, Submitter


async def wait_for_pending(scheduler: Scheduler, queue: QueueState) -> None:
    scheduler.poller.check_loop()
    commands = [command for command in queue.pending if not command.done]
    scheduler.refuse_deadlock(commands, "drain()")
    await scheduler.poller.checkpoint()
    await wait_for_all(commands)


class _Guarded(Submitter):
    """Puts a limit in front of another submitter, and a fallback behind it."""

    def __init__(self, first: Submitter, max_pending: int, fallback: Queue | None) -> None:
        super().__init__(first.scheduler, first.queue)
        self._first = first
        self._max_pending = max_pending
        self._fallback = fallback

    def _is_full(self) -> bool:
        pending, limit = self.queue.pending, self._max_pending  # with withdrawn commands
        return len(pending) >= limit and sum(not each.done for each in pending) >= limit

    def submit(
        self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: Place
    ) -> Operation[Any]:
        if after is not None and not isinstance(after, Operation):
            after = all_of(Operation, after, "after takes operations")  # It may be needed twice.
        try:
            self.scheduler.admit()
            if self._is_full():
                raise OverloadedError(
                    f"{self._max_pending} operations are pending, which is the queue's max_pending"
                )
            return self._first.submit(plan, arguments, after, frame)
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
        self._device = device  # A device that nothing refers to closes itself.
        self._scheduler = scheduler = device._scheduler
        self._queue = queue = QueueState(ordered)
        queue.on_error = error_handler(on_error)
        if priority not in tuple(PRIORITIES):
            raise ValueError(f"priority is 'low', 'normal' or 'high', not {priority!r}")
        if priority != "normal":
            scheduler.poller.check_loop()
            if not scheduler.allocator.hardware.priorities:
                raise UnsupportedError(f"{scheduler.allocator.hardware.name} has no priority")
            queue.lane = scheduler.engines.computing(priority)
        self._target = (Discarding if discard else Submitter)(scheduler, queue)
        if fallback is not None:
            if not isinstance(fallback, Queue):
                raise TypeError(f"fallback is a Queue, not {type(fallback).__name__}")
            if fallback._scheduler.poller is not scheduler.poller:
                raise RuntimeError("fallback is a queue of another event loop")
        if fallback is not None or max_pending is not None:
            limit = sys.maxsize if max_pending is None else count(max_pending, "max_pending", 1)
            self._target = _Guarded(self._target, limit, fallback)

    @property
    def idle(self) -> bool:
        """Whether all of its operations are done."""
        return self.last is None

    @property
    def last(self) -> Operation[Any] | None:
        """The latest of its operations that is not done, or None."""
        self._scheduler.poller.check_loop()
        pending = (command for command in reversed(self._queue.pending) if not command.done)
        return next(map(Operation, pending), None)

    @property
    def ordered(self) -> bool:
        return self._queue.ordered

    async def drain(self) -> None:
        """Wait for the commands that are pending now.

        Then raise the queue's unseen failures, if there are any, in an `ExceptionGroup`.
        """
        queue = self._queue
        self._scheduler.poller.check_loop()
        queue.draining += 1
        try:
            await wait_for_pending(self._scheduler, queue)
            if queue.unseen:
                raise failures.group("commands of the queue failed", queue.unseen)
        finally:
            queue.draining -= 1
            if not queue.draining:
                self._scheduler.failures.report_left_by(queue)

    def __repr__(self) -> str:
        lane = self._queue.lane
        priority = "" if lane is None else f", {lane.route.priority} priority"
        return f"<aioze.Queue {'ordered' if self.ordered else 'unordered'}{priority}>"

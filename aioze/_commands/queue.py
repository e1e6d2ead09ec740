from __future__ import annotations

from . import failures
from .commands import Commands
from .operation import wait_for_all
from .order import QueueState
from .scheduler import Scheduler
from .submitter import Submitter


async def wait_for_pending(scheduler: Scheduler, queue: QueueState) -> None:
    scheduler.poller.check_loop()
    commands = [command for command in queue.pending if not command.done]
    scheduler.refuse_deadlock(commands, "drain()")
    await scheduler.poller.checkpoint()
    await wait_for_all(commands)


class Queue(Commands):
    """A stream of commands, made by `Device.queue`. It needs no closing."""

    __slots__ = ("__weakref__", "_device", "_queue")

    def __init__(self, device: Commands, ordered: bool) -> None:
        self._device = device  # A device that nothing refers to closes itself.
        self._scheduler = device._scheduler
        self._queue = QueueState(ordered)
        self._target = Submitter(self._scheduler, self._queue)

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
        return f"<aioze.Queue {'ordered' if self.ordered else 'unordered'}>"

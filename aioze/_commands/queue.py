from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from sys import _getframe
from typing import Any, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from .._memory.buffer import Buffer
from .._memory.region import Region
from .._programs.module import Kernel
from . import failures
from .command import Barrier
from .copy import plan_copy, plan_memcpy, side
from .fill import plan_fill
from .host_task import HostTask
from .launch import submit_launch
from .operation import After, Operation, wait_for_all
from .order import QueueState
from .scheduler import Scheduler

T = TypeVar("T")
Extent: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


class Commands:
    """The commands of a `Device` and of a `Queue`.

    Each checks its arguments, submits the work at once, and returns an `Operation`. `after` names
    operations that must succeed first.
    """

    __slots__ = ("_queue", "_scheduler")

    _scheduler: Scheduler
    _queue: QueueState

    def memcpy(self, dst: Any, src: Any, *, after: After = None) -> Operation[None]:
        """Do `dst[...] = src`, without broadcasting or casting.

        Each side is a `Buffer`, a NumPy array or an object with the buffer protocol. A host array
        belongs to the operation until that is done.
        """
        scheduler = self._scheduler
        scheduler.admit()
        return scheduler.submit(plan_memcpy(scheduler, dst, src), self._queue, after, _getframe(1))

    def to_host(self, buffer: Buffer, *, after: After = None) -> Operation[NDArray[Any]]:
        """Copy a buffer to a new C-ordered array, which is the operation's result."""
        scheduler = self._scheduler
        scheduler.admit()
        if not isinstance(buffer, Buffer):
            raise TypeError(f"to_host takes a Buffer, not {type(buffer).__name__}")
        src, owner = side(scheduler, buffer, "source")
        array = np.empty(src.shape, src.dtype)
        dst = Region(array.ctypes.data, src.shape, None, src.dtype)
        command = plan_copy(scheduler, "memcpy", dst, src, (), (array, owner))
        command.value = array
        return scheduler.submit(command, self._queue, after, _getframe(1))

    def fill(self, dst: Any, value: Any, *, after: After = None) -> Operation[None]:
        """Set every element of a buffer or a host array to the value."""
        scheduler = self._scheduler
        scheduler.admit()
        return scheduler.submit(plan_fill(scheduler, dst, value), self._queue, after, _getframe(1))

    def launch(
        self,
        kernel: Kernel,
        size: Extent,
        *args: Any,
        group: Extent | None = None,
        after: After = None,
    ) -> Operation[None]:
        """Run exactly `size` work-items, where `size[i]` belongs to `get_global_id(i)`.

        `group` must divide the size; by default aioze picks. The arguments are captured now.
        """
        return submit_launch(
            self._scheduler, self._queue, kernel, size, group, args, after, _getframe(1)
        )

    def barrier(self, after: After = None) -> Operation[None]:
        """End when all earlier commands have ended or, given `after`, when those have.

        Later commands wait for it. A device's barrier covers its queues too.
        """
        scheduler, queue = self._scheduler, self._queue
        scheduler.admit()
        command = Barrier(queue.pending if after is None else None, queue)
        return scheduler.submit(command, queue, after, _getframe(1))

    @overload
    def call(
        self, function: Callable[..., Awaitable[T]], *args: Any, after: After = None
    ) -> Operation[T]: ...
    @overload
    def call(self, function: Callable[..., T], *args: Any, after: After = None) -> Operation[T]: ...
    def call(self, function: Callable[..., Any], *args: Any, after: After = None) -> Operation[Any]:
        """Run `function(*args)` in dependency order. Its result is the operation's.

        A coroutine function runs on the loop, and a plain one in a worker thread. Arguments that
        are buffers or arrays count as read and written, or as read if they are read-only.
        """
        scheduler = self._scheduler
        scheduler.admit()
        return scheduler.submit(
            HostTask(function, args, scheduler.poller), self._queue, after, _getframe(1)
        )

    async def _wait_for_pending(self) -> None:
        scheduler = self._scheduler
        scheduler.poller.check_loop()
        commands = [command for command in self._queue.pending if not command.done]
        scheduler.refuse_deadlock(commands, "drain()")
        await scheduler.poller.checkpoint()
        await wait_for_all(commands)


class Queue(Commands):
    """A stream of commands, made by `Device.queue`. It needs no closing."""

    __slots__ = ("__weakref__", "_device")

    def __init__(self, device: Commands, ordered: bool) -> None:
        self._device = device  # A device that nothing refers to closes itself.
        self._scheduler = device._scheduler
        self._queue = QueueState(ordered)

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
            await self._wait_for_pending()
            if queue.unseen:
                raise failures.group("commands of the queue failed", queue.unseen)
        finally:
            queue.draining -= 1
            if not queue.draining:
                self._scheduler.failures.report_left_by(queue)

    def __repr__(self) -> str:
        return f"<aioze.Queue {'ordered' if self.ordered else 'unordered'}>"

"""What one load or save has under way, and the parts in which it moves a buffer."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from types import FrameType
from typing import Any, Self, TypeVar

from .._commands.runtime import Runtime
from .._commands.submitter import Plan, Submitter
from .._loop import poller as pollers
from .._loop.workers import Workers
from .._memory.buffer import Buffer
from .._order.operation import Operation, wait_for_all

T = TypeVar("T")

SLAB = 1 << 20
"""The bytes that the thread decompresses, checks or converts at a time. Python holds the GIL while
it joins them, so more would delay the loop."""
STRETCH = 64 << 20
"""The bytes of one `read_file` or `write_file`. A cancelled job waits for those that have begun."""
_MOST_PENDING = 16


def _cut(buffer: Buffer, limit: int) -> Iterator[Buffer]:
    """Views of at most `limit` bytes, or of one element, that cover the buffer in C order."""
    if buffer.nbytes <= limit or not buffer.shape:
        yield buffer
        return
    rows = limit // (buffer.nbytes // buffer.shape[0])
    for at in range(0, buffer.shape[0], rows or 1):
        if rows:
            yield buffer[at : at + rows]
        else:  # Even one row is too long.
            yield from _cut(buffer[at], limit)


def slabs(buffer: Buffer) -> Iterator[Buffer]:
    return _cut(buffer, SLAB)


def stretches(buffer: Buffer) -> Iterator[Buffer]:
    return _cut(buffer, STRETCH)


class Job:
    """The thread, the open files and the pending commands of one load or save.

    It is an async context manager. However the block ends, leaving it waits until neither the
    thread nor a command is at work, and closes the files.
    """

    def __init__(self, caller: FrameType) -> None:
        self.cleanup = ExitStack()
        """Closes the job's files, and removes an unfinished one. Only the thread touches it."""
        self._caller = caller
        self._pending: deque[Operation[Any]] = deque()

    async def __aenter__(self) -> Self:
        # The job joins the poller itself, to hear from its thread even after the device has closed.
        self._poller = pollers.join()
        self._thread = Workers(self._poller, "aioze-files", 1)
        self._thread.delays_exit = False
        return self

    async def off_loop(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that blocks in the job's thread."""
        return await self._thread.run(partial(function, *args))

    async def submit(self, runtime: Runtime, plan: Plan, *arguments: Any) -> Operation[Any]:
        """Submit a command to the device, once few enough of the earlier ones are pending."""
        await self.wait_for_commands(min(_MOST_PENDING, runtime.settings.max_pending) - 1)
        submitter = Submitter(runtime, runtime.scheduler.own_queue)
        self._pending.append(submitter.submit(plan, arguments, None, self._caller))
        return self._pending[-1]

    async def wait_for_commands(self, left: int = 0) -> None:
        """Wait until no more than `left` commands are pending, and raise the first failure."""
        while len(self._pending) > left:
            await self._pending[0]
            self._pending.popleft()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is not GeneratorExit:  # A coroutine that is being closed cannot await.
                with nullcontext() if kind is None else self._shield():
                    await self._stop_commands()
                    await self.off_loop(self.cleanup.close)
        finally:
            # If it could not wait above, or was cancelled again, the thread still cleans up.
            self._thread.submit(self.cleanup.close, lambda *_: None)
            self._thread.close()
            self._poller.leave()

    def _shield(self) -> Any:
        """A context in which the awaits of the clean-up are not cancelled.

        A cancel scope of trio or anyio cancels every await inside it. asyncio cancels only one.
        """
        library = sys.modules.get("trio" if self._poller.always_yields else "anyio")
        return nullcontext() if library is None else library.CancelScope(shield=True)

    async def _stop_commands(self) -> None:
        for operation in reversed(self._pending):
            operation.withdraw()
        await wait_for_all([operation._command for operation in self._pending])
        # The job raises its first failure. The others are read, so that they are not reported too.
        while self._pending:
            self._pending.pop().exception()

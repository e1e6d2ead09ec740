"""The thread, the files and the pending commands of one load or save."""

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


def cut(buffer: Buffer, limit: int) -> Iterator[Buffer]:
    """Views of at most `limit` bytes, or of one element, that cover the buffer in C order."""
    if buffer.nbytes <= limit or not buffer.shape:
        yield buffer
        return
    rows = limit // (buffer.nbytes // buffer.shape[0])
    for at in range(0, buffer.shape[0], rows or 1):
        yield from [buffer[at : at + rows]] if rows else cut(buffer[at], limit)


def slabs(buffer: Buffer) -> Iterator[Buffer]:
    return cut(buffer, SLAB)


def stretches(buffer: Buffer) -> Iterator[Buffer]:
    return cut(buffer, STRETCH)


class Job:
    """However it ends, leaving it waits until nothing of it is at work, and closes its files."""

    def __init__(self, caller: FrameType) -> None:
        self.resources = ExitStack()
        """Only the thread uses it."""
        self._caller = caller
        self._pending: deque[Operation[Any]] = deque()

    async def __aenter__(self) -> Self:
        self._poller = pollers.join()  # The thread must be heard even if the device closes.
        self._thread = Workers(self._poller, "aioze-files", 1)
        self._thread.delays_exit = False
        return self

    async def off_loop(self, function: Callable[..., T], *args: Any) -> T:
        return await self._thread.run(partial(function, *args))

    async def submit(self, runtime: Runtime, plan: Plan, *arguments: Any) -> Operation[Any]:
        """Submit a command to the device, once few enough of the earlier ones are pending."""
        await self.settle(min(_MOST_PENDING, runtime.settings.max_pending) - 1)
        submitter = Submitter(runtime, runtime.scheduler.own_queue)
        self._pending.append(submitter.submit(plan, arguments, None, self._caller))
        return self._pending[-1]

    async def settle(self, left: int = 0) -> None:
        """Wait until no more than `left` commands are pending, and raise the first failure."""
        while len(self._pending) > left:
            await self._pending[0]
            self._pending.popleft()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is not GeneratorExit:
                with nullcontext() if kind is None else self._shield():
                    await self._stop_commands()
                    await self.off_loop(self.resources.close)
        finally:
            # Cancelled once more, it cannot wait. The thread still cleans up.
            self._thread.submit(self.resources.close, lambda *_: None)
            self._thread.close()
            self._poller.leave()

    def _shield(self) -> Any:
        """A cancel scope cancels every await inside it, where asyncio alone cancels only one."""
        library = sys.modules.get("trio" if self._poller.always_yields else "anyio")
        return nullcontext() if library is None else library.CancelScope(shield=True)

    async def _stop_commands(self) -> None:
        for operation in reversed(self._pending):
            operation.withdraw()
        await wait_for_all([operation._command for operation in self._pending])
        while self._pending:  # The job raises its first failure, which stands for the rest.
            self._pending.pop().exception()

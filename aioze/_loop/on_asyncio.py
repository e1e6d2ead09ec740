"""The adapter for asyncio and uvloop."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Sized
from contextvars import Context
from functools import partial
from typing import Any

from .adapter import CloseSentinel, Finished, Loop, Wakeup
from .resuming import Resumer


class AsyncioLoop:
    """A `Loop` on asyncio's interface."""

    library = "asyncio"
    always_yields = False
    request_turn: Callable[[], Any]

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.identity: object = loop
        self.current: Callable[[], object] = asyncio._get_running_loop
        self.runnable: Sized = getattr(loop, "_ready", ())
        self.tells_runnable = hasattr(loop, "_ready")
        self._resumer = Resumer(loop, self.runnable)
        # In debug mode the loop times each callback, and should blame a slow step on its own task.
        self.wakeup: Callable[[], Wakeup] = (
            loop.create_future if loop.get_debug() else self._resumer.wakeup
        )
        self.dropped: Callable[[Loop], None] = lambda _: None
        self.interrupted: Callable[[Loop], None] = lambda _: None
        self._loop = loop
        self._tasks: set[asyncio.Task[Any]] = set()  # The loop holds tasks only weakly.

    def start(self, fd: int, readable: Callable[[], None], turn: Callable[[], None]) -> None:
        self._fd = fd
        read = partial(self._resumer.run, readable)
        vars(read)["sentinel"] = CloseSentinel(self)
        self._read = weakref.ref(read)  # Only the loop may keep the sentinel alive.
        self._add_reader()
        self._resumer.on_nesting = self._add_reader
        self.request_turn = partial(self._resumer.run_soon, turn)

    def _add_reader(self) -> None:
        # The callback gets a context of its own, so that it keeps no task's variables alive.
        if (read := self._read()) is not None:
            Context().run(self._loop.add_reader, self._fd, read)

    def stop(self) -> None:
        if not self._loop.is_closed():
            self._loop.remove_reader(self._fd)
        self.request_turn = self._resumer.on_nesting = lambda: None

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], object]:
        if self._loop.is_closed():  # A task that the loop left behind is being destroyed.
            return lambda: None
        return self._loop.call_later(seconds, callback, context=Context()).cancel

    def is_inside_task(self) -> bool:
        return asyncio.current_task() is not None

    def current_task(self) -> object:
        return asyncio.current_task()

    def task_name(self) -> str:
        task = asyncio.current_task()
        return "a callback" if task is None else task.get_name()

    def checkpoint(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    def spawn(
        self, coroutine: Coroutine[Any, Any, Any], context: Context, finished: Finished
    ) -> Callable[[], object]:
        def report(task: asyncio.Task[Any]) -> None:
            self._tasks.remove(task)
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            finished(task.result() if error is None else None, error)

        # With `create_task`, an eager task factory would run user code inside the scheduler.
        task = asyncio.Task(coroutine, loop=self._loop, context=context)
        self._tasks.add(task)
        task.add_done_callback(report, context=Context())
        return task.cancel

    def protect(self, kind: type) -> None:
        pass  # asyncio.run turns Ctrl-C into a cancellation, and nothing can defer a second one.

    def is_cancellation(self, error: BaseException) -> bool:
        return isinstance(error, asyncio.CancelledError)

    def is_ending_task(self, error: BaseException) -> bool:
        task = asyncio.current_task()  # A cancellation may be that of a task which it awaited.
        return not self.is_cancellation(error) or (task is not None and task.cancelling() > 0)

    def is_running(self) -> bool:
        return self._loop.is_running()

    def is_closed(self) -> bool:
        return self._loop.is_closed()

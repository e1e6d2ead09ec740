"""Resumes asyncio's tasks together, at the end of the poller's turn if that woke them.

A `Future` would go through `call_soon`, which costs each task a handle and a turn of the loop.

Under nest_asyncio a task may run the loop again, which could not enter the callback that the task
is inside. So once that is imported, each task is resumed by a callback of its own.
"""

from __future__ import annotations

from asyncio import AbstractEventLoop, CancelledError
from collections import deque
from collections.abc import Callable, Sized
from contextvars import Context
from sys import modules
from time import perf_counter
from typing import Any

_LONG_TURN = 500e-6  # seconds


class Resumer:
    """Keeps one loop's woken tasks, and runs them after the poller's next piece of work."""

    def __init__(self, loop: AbstractEventLoop, runnable: Sized) -> None:
        self.loop = loop
        self._runnable = runnable
        self._woken: deque[Sleep] = deque()
        self._running = self._scheduled = self._nests = False
        self._ran_at = 0.0
        self.on_nesting: Callable[[], None] = lambda: None
        """Called once, when the loop turns out to nest, to replace the reader's callback."""

    def _may_nest(self) -> bool:
        """Whether nest_asyncio is in use. If so, give each woken task a callback of its own.

        Its patch can come at any time, even from the task that `run` has just resumed.
        """
        if not self._nests and ("nest_asyncio" in modules or hasattr(self.loop, "_nest_patched")):
            self._nests = True
            self.on_nesting()
        while self._nests and self._woken:
            sleep = self._woken.popleft()
            self.loop.call_soon(sleep.callback, sleep, context=sleep.context)
        return self._nests

    def wakeup(self) -> Sleep:
        self._may_nest()
        return Sleep(self)

    def wake(self, sleep: Sleep) -> None:
        self._woken.append(sleep)
        if not self._may_nest():
            self._schedule()

    def run_soon(self, work: Callable[[], None]) -> None:
        # A fresh context keeps no task's variables alive, and no running callback is inside it.
        self.loop.call_soon(self.run, work, context=Context())

    def _schedule(self) -> None:
        """See to it that `run` is called, if a task is awake and no call is coming."""
        if not (self._running or self._scheduled) and self._woken:
            self._scheduled = True
            try:
                self.run_soon(self._unschedule)
            except (KeyboardInterrupt, SystemExit):
                # The call may not have been made. A second does no harm, and a lost one hangs.
                self.run_soon(self._unschedule)
                raise

    def _unschedule(self) -> None:
        self._scheduled = False

    def run(self, work: Callable[[], None]) -> None:
        """Do the work, and then run the tasks that are awake by then. The loop calls this."""
        self._running = True
        try:
            work()
            # A lone woken task waits for the next turn while other callbacks are ready, since
            # running it now would double their wait. But where turns are long, the task would lose
            # much by that, and the others lose little if it runs now.
            waits = len(self._woken) == 1 and work != self._unschedule and len(self._runnable) > 0
            waits = waits and perf_counter() - self._ran_at < _LONG_TURN
            for _ in range(0 if waits else len(self._woken)):
                if self._may_nest():
                    break
                sleep = self._woken.popleft()
                sleep.context.run(sleep.callback, sleep)
        finally:  # A task passes KeyboardInterrupt and SystemExit on to the loop.
            self._running = False
            self._ran_at = perf_counter()
            self._schedule()


class Sleep:
    """The part of a future that the one task which awaits it needs. It is its own iterator."""

    context: Context
    callback: Callable[[Sleep], object]

    def __init__(self, resumer: Resumer) -> None:
        self._asyncio_future_blocking = False
        self._resumer = resumer
        self._done = False
        self._cancellation: tuple[object, ...] | None = None

    def __await__(self) -> Any:
        return self

    def __iter__(self) -> Sleep:
        return self

    def __next__(self) -> Sleep:
        if self._done:
            raise StopIteration
        self._asyncio_future_blocking = True
        return self

    def get_loop(self) -> AbstractEventLoop:
        return self._resumer.loop

    def add_done_callback(self, callback: Callable[[Sleep], object], *, context: Context) -> None:
        self.callback, self.context = callback, context

    def done(self) -> bool:
        return self._done

    def result(self) -> None:
        if self._cancellation is not None:
            raise CancelledError(*self._cancellation)

    def set_result(self, result: None, /) -> None:
        self._done = True
        self._resumer.wake(self)

    def cancel(self, msg: object = None) -> bool:
        if self._done:
            return False
        self._cancellation = () if msg is None else (msg,)
        self.set_result(None)
        return True

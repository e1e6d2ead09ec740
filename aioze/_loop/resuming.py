"""Resumes asyncio's tasks together, at the end of the poller's turn if that woke them.

A `Future` would go through `call_soon`, which costs each task a handle and a turn of the loop.
"""

from __future__ import annotations

from asyncio import AbstractEventLoop, CancelledError
from collections import deque
from collections.abc import Callable, Sized
from contextvars import Context
from typing import Any


class Resumer:
    def __init__(self, loop: AbstractEventLoop, runnable: Sized) -> None:
        self.loop = loop
        self._runnable = runnable
        self._context = Context()
        self._woken: deque[Sleep] = deque()
        self._running = self._scheduled = False

    def wakeup(self) -> Sleep:
        return Sleep(self)

    def wake(self, sleep: Sleep) -> None:
        self._woken.append(sleep)
        self._schedule()

    def _schedule(self) -> None:
        if not (self._running or self._scheduled) and self._woken:
            self._scheduled = True
            try:
                self.loop.call_soon(self.run, self._unschedule, context=self._context)
            except (KeyboardInterrupt, SystemExit):  # Twice does no harm, and never is a hang.
                self.loop.call_soon(self.run, self._unschedule, context=self._context)
                raise

    def _unschedule(self) -> None:
        self._scheduled = False

    def run(self, step: Callable[[], None]) -> None:
        """A callback for the loop: take the step, then run the tasks that are awake by then."""
        self._running = True
        try:
            step()
            # One task alone gains little here, and would double the wait of the loop's others.
            waits = len(self._woken) == 1 and step != self._unschedule and len(self._runnable) > 0
            for _ in range(0 if waits else len(self._woken)):
                sleep = self._woken.popleft()
                sleep.context.run(sleep.callback, sleep)
        finally:  # A task passes KeyboardInterrupt and SystemExit on to the loop.
            self._running = False
            self._schedule()


class Sleep:
    """As much of a future as the one task that awaits it needs. It is its own iterator."""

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

"""Makes one call on the loop's thread for a caller who waits, and may be interrupted anywhere."""

from __future__ import annotations

import asyncio
import math
import sys
import threading
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import lru_cache, partial
from time import monotonic
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeAlias, cast

from .._commands.host_task import HostTask
from .._commands.submitter import Discarded
from .._order.deadlocks import enclosing_tasks
from .._order.operation import Unsubmitted
from ._thread import loop_thread, on_loop_thread

Finish: TypeAlias = Callable[[Any], Awaitable[Any]]
"""Given what a call returned, it gives what to await."""

# A signal that went to another thread, or `_thread.interrupt_main`, does not end a wait for a lock.
_GLANCE = 0.05


async def as_it_is(value: Any) -> Any:
    return value


def when_done(value: Any) -> Awaitable[Any]:
    if isinstance(value, Unsubmitted):  # Its queue is being recorded.
        return as_it_is(value)
    awaitable: Awaitable[Any] = as_it_is(None) if isinstance(value, Discarded) else value
    return awaitable


async def _stand_in(function: Callable[[], Any], finish: Finish) -> Any:
    return await finish(function())


@lru_cache(maxsize=1024)
def _code_at(file: str, name: str, line: int) -> CodeType:
    """Failure notes and warnings name the frame that made a call. This one passes for the user's.

    The body of `_stand_in` must stay on the one line after its first.
    """
    code = _stand_in.__code__
    return code.replace(co_filename=file, co_name=name, co_qualname=name, co_firstlineno=line - 1)


def _stand_in_for(frame: FrameType) -> Callable[[Callable[[], Any], Finish], Awaitable[Any]]:
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    code = _code_at(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno or 1)
    return FunctionType(code, frame.f_globals)


class Call:
    """`start` and `wait` are for the caller, and the private methods run on the loop."""

    def __init__(self, function: Callable[[], Any], finish: Finish) -> None:
        """`function` runs in a copy of the caller's context."""
        self._work = [partial(_stand_in_for(sys._getframe(1)), function, finish)]
        self._context = copy_context()
        self._name = threading.current_thread().name
        self._thread = loop_thread()
        self._task: asyncio.Task[None] | None = None
        self._values: list[Any] = []
        self._errors: list[BaseException] = []
        self._report: Callable[[BaseException], None] | None = None
        self._abandoned = False
        # Unlike an event or a future, a bare lock has no state that an interruption can spoil.
        self._ended = threading.Lock()
        self._ended.acquire()

    def start(self) -> None:
        self._thread.post(self._begin)

    def wait(self, timeout: float = math.inf) -> bool:
        """Return whether it has ended. If not, the time is up or the interpreter is exiting."""
        deadline = monotonic() + timeout
        while not self._thread.parked.is_set() and (left := deadline - monotonic()) > 0:
            if self._ended.acquire(timeout=min(left, _GLANCE)):
                return True
        return False

    def abandon(self, report: Callable[[BaseException], None] | None) -> None:
        """Cancel the await. A failure that it has already taken goes to `report`."""
        self._abandoned = True
        self._thread.post(partial(self._cancel, report))

    def result(self) -> Any:
        if self._errors:
            raise self._errors.pop()
        return self._values.pop()

    def _begin(self) -> None:
        self._task = asyncio.Task(
            self._run(), loop=self._thread.loop, name=self._name, context=self._context
        )
        self._thread.tasks.add(self._task)

    async def _run(self) -> None:
        # When the caller wakes, this thread must hold none of the arguments.
        try:
            if not self._abandoned:
                self._values.append(await self._work.pop()())
        except BaseException as error:
            trace = error.__traceback__
            for _ in range(2):  # this frame, and the stand-in
                trace = trace and trace.tb_next
            self._errors.append(error.with_traceback(trace))
            del trace
        self._leave()
        self._ended.release()

    def _leave(self) -> None:
        if self._task is not None:
            self._thread.tasks.discard(self._task)
            self._task = None
        if self._report is not None and self._errors:
            error = self._errors.pop()
            if not isinstance(error, asyncio.CancelledError):
                self._report(error)

    def _cancel(self, report: Callable[[BaseException], None] | None) -> None:
        self._report = report or (lambda _: None)
        if self._task is None:
            self._leave()
        elif not self._work:  # Or else it has yet to begin, and will see that it was abandoned.
            self._task.cancel()
        self._values.clear()


def may_wait() -> bool:
    """Not on the loop, nor in a function of `native`, which holds up the device's launches."""
    return not on_loop_thread() and threading.current_thread().name != "aioze-driver"


def _make(call: Call, report: Callable[[BaseException], None] | None) -> Any:
    try:
        call.start()
        ended = call.wait()
    except BaseException:
        call.abandon(report)
        raise
    if ended:
        return call.result()
    if threading.current_thread() is threading.main_thread():
        raise RuntimeError(
            "the interpreter is exiting; register this atexit function after opening the device"
        )
    raise SystemExit  # A daemon thread ends quietly.


def wait_for(
    function: Callable[[], Any], report: Callable[[BaseException], None] | None = None
) -> Any:
    """Call it on the loop, await what it returns, and give the result."""
    if not may_wait():
        raise RuntimeError(
            "a blocking call would wait for the code that it is called from: a coroutine host "
            "task, on_error, or a function given to native; make it from a plain host task instead"
        )
    if not (tasks := enclosing_tasks()):
        return _make(Call(function, when_done), report)
    # Host tasks that wait must not use up the threads of those that they wait for.
    with cast(HostTask, tasks[-1]).threads.spare_thread():
        return _make(Call(function, when_done), report)


def on_loop(function: Callable[[], Any]) -> Any:
    """Call it on the loop, and give what it returns."""
    return function() if on_loop_thread() else _make(Call(function, as_it_is), None)

"""Runs a function on the loop's thread for a caller who waits, and may be interrupted anywhere."""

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
from .._loop.workers import holds_up_a_device
from .._order.deadlocks import enclosing_tasks
from .._order.operation import Unsubmitted
from ._thread import loop_thread, on_loop_thread

Finish: TypeAlias = Callable[[Any], Awaitable[Any]]
"""Turns what a function returned into the awaitable whose result its caller gets."""
Reporter: TypeAlias = Callable[[BaseException], None] | None
"""Takes a failure that an interrupted caller never got. With None, that failure is dropped."""

_SIGNAL_CHECK_SECONDS = 0.05
"""The longest that a caller waits for a lock at a stretch. A signal that went to another thread, or
`_thread.interrupt_main`, does not end such a wait, and is noticed only between two of them."""


async def _as_it_is(value: Any) -> Any:
    return value


def when_done(value: Awaitable[Any]) -> Awaitable[Any]:
    """Return the awaitable, or a substitute for the kinds of operation that cannot be awaited."""
    if isinstance(value, Unsubmitted):  # Its queue is being recorded, so the caller gets the node.
        return _as_it_is(value)
    return _as_it_is(None) if isinstance(value, Discarded) else value


# `_code_at` counts on the body of this function being the one line after its first.
async def _stand_in(function: Callable[[], Any], finish: Finish) -> Any:
    return await finish(function())


@lru_cache(maxsize=1024)
def _code_at(file: str, name: str, line: int) -> CodeType:
    """Return the code of `_stand_in`, relabelled so that its body seems to be at this line."""
    code = _stand_in.__code__
    return code.replace(co_filename=file, co_name=name, co_qualname=name, co_firstlineno=line - 1)


def _stand_in_for(frame: FrameType) -> Callable[[Callable[[], Any], Finish], Awaitable[Any]]:
    """Return a copy of `_stand_in` whose frame passes for the nearest one outside this package.

    Failure notes and warnings name the frame that submitted a command. That should be the user's
    frame, but the command is submitted on the loop's thread, whose stack does not have it.
    """
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    code = _code_at(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno or 1)
    return FunctionType(code, frame.f_globals)


class LoopRequest:
    """A caller's request that the loop await `finish(function())`, in a copy of its context.

    The public methods are for the caller's thread, and the private ones run on the loop. The work
    and its outcome are popped from their lists, so that the request keeps neither alive.
    """

    def __init__(self, function: Callable[[], Any], finish: Finish) -> None:
        self._unstarted_work = [partial(_stand_in_for(sys._getframe(1)), function, finish)]
        self._context = copy_context()
        self._caller_name = threading.current_thread().name
        self._thread = loop_thread()
        self._task: asyncio.Task[None] | None = None
        self._values: list[Any] = []
        self._errors: list[BaseException] = []
        self._report: Reporter = None
        self._abandoned = False
        # Unlike an event or a future, a bare lock has no state that an interruption can spoil.
        self._held_until_end = threading.Lock()
        self._held_until_end.acquire()

    def start(self) -> None:
        self._thread.post(self._create_task)

    def wait(self, timeout: float = math.inf) -> bool:
        """Return true once the work has ended, or false at the timeout or at Python's exit."""
        deadline = monotonic() + timeout
        while not self._thread.parked.is_set() and (left := deadline - monotonic()) > 0:
            if self._held_until_end.acquire(timeout=min(left, _SIGNAL_CHECK_SECONDS)):
                return True
        return False

    def abandon(self, report: Reporter) -> None:
        """Cancel the loop's await. If that await raises a failure first, `report` gets it."""
        self._abandoned = True
        self._thread.post(partial(self._cancel, report))

    def result(self) -> Any:
        if self._errors:
            raise self._errors.pop()
        return self._values.pop()

    def _create_task(self) -> None:
        self._task = asyncio.Task(
            self._run(), loop=self._thread.loop, name=self._caller_name, context=self._context
        )
        self._thread.tasks.add(self._task)

    async def _run(self) -> None:
        # When the caller wakes, this thread must hold none of the arguments.
        try:
            if not self._abandoned:
                self._values.append(await self._unstarted_work.pop()())
        except BaseException as error:
            trace = error.__traceback__
            for _ in range(2):  # Leave this frame and the stand-in's out of the traceback.
                trace = trace and trace.tb_next
            self._errors.append(error.with_traceback(trace))
            del trace
        if self._task is not None:
            self._thread.tasks.discard(self._task)
            self._task = None
        self._report_abandoned_failure()
        self._held_until_end.release()

    def _report_abandoned_failure(self) -> None:
        if self._report is not None and self._errors:
            error = self._errors.pop()
            if not isinstance(error, asyncio.CancelledError):
                self._report(error)

    def _cancel(self, report: Reporter) -> None:
        self._report = report or (lambda _: None)
        if self._task is None:
            self._report_abandoned_failure()
        elif not self._unstarted_work:  # A task that has yet to begin sees `_abandoned` instead.
            self._task.cancel()
        self._values.clear()


def may_wait() -> bool:
    """Return whether this thread can wait for a device without holding that device up.

    The loop's thread cannot. Nor can a driver thread, where the user's code runs only as a function
    given to `native`: the device launches nothing until that function returns.
    """
    return not on_loop_thread() and not holds_up_a_device()


def _carry_out(request: LoopRequest, report: Reporter) -> Any:
    """Start the request, and return its result. An interruption abandons the request."""
    try:
        request.start()
        ended = request.wait()
    except BaseException:
        request.abandon(report)
        raise
    if ended:
        return request.result()
    if threading.current_thread() is threading.main_thread():
        raise RuntimeError(
            "the interpreter is exiting; register this atexit function after opening the device"
        )
    raise SystemExit  # This ends a daemon thread quietly.


def wait_for(function: Callable[[], Any], report: Reporter = None) -> Any:
    """Call the function on the loop, await there what it returns, and return that result."""
    if not may_wait():
        raise RuntimeError(
            "a blocking call would wait for the code that it is called from: a coroutine host "
            "task, on_error, or a function given to native; make it from a plain host task instead"
        )
    if not (tasks := enclosing_tasks()):
        return _carry_out(LoopRequest(function, when_done), report)
    # Host tasks that wait must not use up the threads of those that they wait for.
    with cast(HostTask, tasks[-1]).threads.spare_thread():
        return _carry_out(LoopRequest(function, when_done), report)


def on_loop(function: Callable[[], Any]) -> Any:
    """Call the function on the loop, and return what it returns, without awaiting that."""
    return function() if on_loop_thread() else _carry_out(LoopRequest(function, _as_it_is), None)

"""Host tasks: Python functions that take their place in the order of commands."""

from __future__ import annotations

import contextvars
import ctypes
import inspect
from _ctypes import CFuncPtr
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import numpy as np

from .._errors import Error, WithdrawnError
from .._loop.poller import Poller
from .._loop.share import Share
from .._loop.workers import Workers
from .._memory.allocation import HostIndex
from .._memory.borrowing import Borrow, lend_to_caller
from .._memory.buffer import Buffer
from .._memory.host import as_bytes, region_of
from .._memory.region import Region
from .._order.command import RUNNING, WAITING, Command
from .._order.deadlocks import enter_task
from .runtime import Runtime

# These have the buffer protocol, but their own bytes are only an address.
_HANDLES = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p, ctypes._Pointer, CFuncPtr


def footprint(value: object, poller: Poller) -> tuple[Region, bool, object]:
    """A buffer's or an array's region, whether it is writable, and what keeps it in place."""
    if isinstance(value, Buffer):
        if value._allocation.owner.poller is not poller:
            value._open_region()
            raise RuntimeError("the buffer belongs to a device of another event loop")
        return value._open_region().touched_by_host(), not value._readonly, None
    array = as_bytes(value, "an argument")
    if array.dtype.hasobject:  # A host task may take one; only its addresses matter here.
        layout = array.ctypes.data, array.shape, array.strides, np.dtype(f"V{array.itemsize}")
        return Region(*layout), array.flags.writeable, array
    region = region_of(array, poller.shared(HostIndex))
    return region.touched_by_host(), array.flags.writeable, array


def _is_memory(value: Any) -> bool:
    if isinstance(value, Buffer | np.ndarray):
        return True
    if isinstance(value, (bytes, np.generic, *_HANDLES)):  # No command writes these.
        return False
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def is_async(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


async def _call_async(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Make the call inside the task, so that wrong arguments fail the task and not the loop."""
    return await function(*args)


class _Turn:
    """A call that waits for a thread. Of that thread and the loop, only one can take it."""

    def __init__(self, call: Callable[[], Any], poller: Poller) -> None:
        self._calls = [call]
        self._loop = poller.loop
        self.is_recalled = False

    def run(self) -> Any:
        try:
            call = self._calls.pop()
        except IndexError:
            return None
        return None if self._loop.is_closed() else call()

    def recall(self) -> bool:
        """Keep the call from starting, and return whether it never will."""
        try:
            self._calls.pop()
            self.is_recalled = True
        except IndexError:
            pass
        return self.is_recalled


class HostTask(Command):
    """A function that runs in a thread or as a task, once the commands before it have ended."""

    __slots__ = ("_cancel", "_cancelled", "_has_borrowed", "_turn", "is_async", "threads", "turns")

    title = "call"

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], runtime: Runtime
    ) -> None:
        if not callable(function):
            advice = "; pass the function, not its call" * inspect.iscoroutine(function)
            raise TypeError(f"{self.title} takes a function, not {type(function).__name__}{advice}")
        reads: list[Region] = []
        writes: list[Region] = []
        pinned = []
        for value in args:
            if _is_memory(value):
                region, writable, owner = footprint(value, runtime.poller)
                pinned.append(owner)
                if region.nbytes:
                    (writes if writable else reads).append(region)
        borrows: list[Borrow] = []
        keep = function, args, contextvars.copy_context(), pinned, borrows
        super().__init__(tuple(reads), tuple(writes), None, keep)
        self.overwrites, self.is_async = False, is_async(function)
        self._cancel: Callable[[], object] | None = None
        self._cancelled = self._has_borrowed = False
        self._turn: _Turn | None = None
        self.threads = runtime.task_threads
        """Those that run its device's plain functions."""
        self.turns: Workers | Share = self.threads
        """What it waits for a thread in."""

    def advance(self) -> None:
        # The first call is the submission. A task that was only planned must borrow nothing.
        if not self._has_borrowed and not self.done:
            self._has_borrowed = True
            _, args, _, _, borrows = self.keep_alive
            borrows += filter(None, (each._borrow() for each in args if isinstance(each, Buffer)))
        super().advance()

    def begin(self) -> None:
        function, args, context, _, borrows = self.keep_alive
        context.run(enter_task, self)
        if borrows:
            context.run(lend_to_caller, borrows)
        self.scheduler.domain.host_tasks += 1
        if self.is_async:
            self._spawn(_call_async(function, args))
            return
        call: Callable[[], Any] = partial(context.run, self.work(function, args))
        if self.turns.is_full():
            self._turn = _Turn(call, self.scheduler.poller)
            call = self._turn.run
        self.turns.submit(call, self._returned)

    def work(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Callable[[], Any]:
        """What the thread calls."""
        return partial(function, *args)

    def conclude(self, value: Any, error: BaseException | None) -> None:
        """Take the outcome of `work`, on the loop."""
        self.value = value
        self.finish(error)

    def withdraw(self, reason: str) -> bool:
        if not self.done and self._turn is not None and self._turn.recall():
            self.scheduler.domain.host_tasks -= 1
            self.state = WAITING
            if self.times is not None:
                del self.times[1:]
        return super().withdraw(reason)

    def _returned(self, value: Any, error: BaseException | None) -> None:
        if self._turn is not None and self._turn.is_recalled:
            return
        # A lambda around a coroutine function looks plain, but its work has yet to happen.
        if inspect.iscoroutine(value):
            self._spawn(value)
            if self._cancelled:
                self.cancel()
        else:
            self.scheduler.domain.host_tasks -= 1
            self.conclude(value, error)

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._cancel = self.scheduler.poller.loop.spawn(
            coroutine, self.keep_alive[2], self._awaited
        )

    def _awaited(self, value: Any, error: BaseException | None) -> None:
        scheduler = self.scheduler
        scheduler.domain.host_tasks -= 1
        self._cancel, self.value = None, value
        if error is not None and scheduler.poller.loop.is_cancellation(error):
            # Raised as itself, it would look like the cancellation of whoever awaits the task.
            if self._cancelled:
                withdrawn = WithdrawnError("the host task was cancelled as the device closed")
                self._fail(scheduler.failures.add_withdrawal(withdrawn))
            error = None if self._cancelled else Error("the host task was cancelled")
        self.finish(error)

    def end_stray(self) -> None:
        if self.done or self.state != RUNNING:  # Else its function may be at work.
            super().end_stray()

    def cancel(self) -> None:
        """Cancel a coroutine. A thread cannot be stopped, but a function can be kept from one."""
        self._cancelled = True
        if self._turn is not None:
            self._turn.recall()
        if self._cancel is not None:
            cancel, self._cancel = self._cancel, None
            cancel()


def plan_call(runtime: Runtime, function: Callable[..., Any], args: tuple[Any, ...]) -> Command:
    return HostTask(function, args, runtime)

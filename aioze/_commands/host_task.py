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
from .._memory.buffer import Buffer
from .._memory.host import as_bytes, region_of
from .._memory.region import Region
from .._memory.task_claims import TaskClaim, use_task_claims
from .._order.command import RUNNING, Command
from .._order.deadlocks import enter_task
from .runtime import Runtime

# These have the buffer protocol, but their own bytes are only an address.
_CTYPES_HANDLES = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p, ctypes._Pointer, CFuncPtr


def footprint(value: object, poller: Poller) -> tuple[Region, bool, object]:
    """Return a buffer's or an array's region, whether it is writable, and what owns it."""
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
    """Whether a task's argument is memory that commands may touch, and so has hazards."""
    if isinstance(value, Buffer | np.ndarray):
        return True
    if isinstance(value, (bytes, np.generic, *_CTYPES_HANDLES)):  # No command writes these.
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
    """Call the function inside the task, so that wrong arguments fail the task and not the loop."""
    return await function(*args)


class _QueuedFunction:
    """A function that waits for a thread, and that the loop may recall until then.

    Popping a list is atomic, so either the thread or the loop claims the function, and never both.
    """

    def __init__(self, function: Callable[[], Any], poller: Poller) -> None:
        self._unclaimed = [function]
        self._loop = poller.loop
        self.is_recalled = False

    def run(self) -> Any:
        try:
            function = self._unclaimed.pop()
        except IndexError:
            return None
        return None if self._loop.is_closed() else function()

    def recall(self) -> bool:
        """Keep the function from starting, and return whether it never will."""
        try:
            self._unclaimed.pop()
            self.is_recalled = True
        except IndexError:
            pass
        return self.is_recalled


class HostTask(Command):
    """A function that runs in a thread or as a task, once the commands before it have ended.

    It claims the buffers among its arguments, so that it can use them even if they are freed
    meanwhile.
    """

    __slots__ = (
        *("_cancel_coroutine", "_has_claimed", "_is_cancelled", "_queued"),
        *("is_async", "thread_share", "threads"),
    )

    title = "call"

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], runtime: Runtime
    ) -> None:
        if not callable(function):
            advice = "; pass the function, not its call" if inspect.iscoroutine(function) else ""
            raise TypeError(f"{self.title} takes a function, not {type(function).__name__}{advice}")
        reads: list[Region] = []
        writes: list[Region] = []
        owners = []
        for value in args:
            if _is_memory(value):
                region, writable, owner = footprint(value, runtime.poller)
                owners.append(owner)
                if region.nbytes:
                    (writes if writable else reads).append(region)
        task_claims: list[TaskClaim] = []
        keep_alive = function, args, contextvars.copy_context(), owners, task_claims
        super().__init__(tuple(reads), tuple(writes), None, keep_alive)
        self.overwrites = False
        self.is_async = is_async(function)
        self._cancel_coroutine: Callable[[], object] | None = None
        self._is_cancelled = self._has_claimed = False
        self._queued: _QueuedFunction | None = None
        self.threads = runtime.task_threads
        """The threads that run its device's plain functions."""
        self.thread_share: Workers | Share = self.threads
        """Where it waits for a thread: among all of `threads`, or in a limited share of them."""

    def advance(self) -> None:
        # `advance` is first called at the submission. A task that was only planned claims nothing.
        if not self._has_claimed and not self.done:
            self._has_claimed = True
            _, args, _, _, task_claims = self.keep_alive
            task_claims += filter(
                None, (each._task_claim() for each in args if isinstance(each, Buffer))
            )
        super().advance()

    def begin(self) -> None:
        function, args, context, _, task_claims = self.keep_alive
        context.run(enter_task, self)
        if task_claims:
            context.run(use_task_claims, task_claims)
        self.scheduler.domain.host_tasks += 1
        if self.is_async:
            self._spawn(_call_async(function, args))
            return
        call: Callable[[], Any] = partial(context.run, self.work(function, args))
        if self.thread_share.is_full():
            self._queued = _QueuedFunction(call, self.scheduler.poller)
            call = self._queued.run
        self.thread_share.submit(call, self._function_returned)

    def work(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Callable[[], Any]:
        """Return what the worker thread calls."""
        return partial(function, *args)

    def conclude(self, value: Any, error: BaseException | None) -> None:
        """End the task with what `work` returned or raised. This runs on the loop."""
        self.value = value
        self.finish(error)

    def withdraw(self, reason: str) -> bool:
        if not self.done and self._queued is not None and self._queued.recall():
            self.scheduler.domain.host_tasks -= 1
            self.wait_again()
        return super().withdraw(reason)

    def _function_returned(self, value: Any, error: BaseException | None) -> None:
        if self._queued is not None and self._queued.is_recalled:
            return
        # A lambda around a coroutine function looks plain, but its work has yet to happen.
        if inspect.iscoroutine(value):
            self._spawn(value)
            if self._is_cancelled:
                self.cancel()
        else:
            self.scheduler.domain.host_tasks -= 1
            self.conclude(value, error)

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        _, _, context, _, _ = self.keep_alive
        loop = self.scheduler.poller.loop
        self._cancel_coroutine = loop.spawn(coroutine, context, self._coroutine_ended)

    def _coroutine_ended(self, value: Any, error: BaseException | None) -> None:
        scheduler = self.scheduler
        scheduler.domain.host_tasks -= 1
        self._cancel_coroutine, self.value = None, value
        if error is not None and scheduler.poller.loop.is_cancellation(error):
            # Passed on as it is, the error would look like the cancellation of the task's awaiter.
            if self._is_cancelled:
                withdrawn = WithdrawnError("the host task was cancelled as the device closed")
                self._fail(scheduler.failures.add_withdrawal(withdrawn))
                error = None
            else:
                error = Error("the host task was cancelled")
        self.finish(error)

    def end_stray(self) -> None:
        if self.done or self.state != RUNNING:  # A running function ends the task when it returns.
            super().end_stray()

    def cancel(self) -> None:
        """Cancel a coroutine, or recall a queued function. A thread cannot be stopped."""
        self._is_cancelled = True
        if self._queued is not None:
            self._queued.recall()
        if self._cancel_coroutine is not None:
            cancel, self._cancel_coroutine = self._cancel_coroutine, None
            cancel()


def plan_call(runtime: Runtime, function: Callable[..., Any], args: tuple[Any, ...]) -> Command:
    return HostTask(function, args, runtime)

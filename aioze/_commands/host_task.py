"""Host tasks: Python functions that take their place in the order of commands."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import Error, WithdrawnError
from .._loop.poller import Poller
from .._memory.allocation import HostIndex
from .._memory.buffer import Buffer
from .._memory.host import as_array, region_of
from .._memory.region import Region
from .command import Command
from .lanes import RUNNING

if TYPE_CHECKING:
    from .scheduler import Scheduler

_enclosing: contextvars.ContextVar[tuple[HostTask, ...]] = contextvars.ContextVar(
    "aioze host tasks", default=()
)


def enclosing_tasks() -> list[HostTask]:
    """The unfinished host tasks that the caller is inside."""
    return [task for task in _enclosing.get() if not task.done]


def footprint(value: object, poller: Poller) -> tuple[Region, bool, object]:
    """A buffer's or an array's region, whether it is writable, and what keeps it in place."""
    if isinstance(value, Buffer):
        if value._allocation.owner.poller is not poller:
            value._open_region()
            raise RuntimeError("the buffer belongs to a device of another event loop")
        return value._open_region().touched_by_host(), not value._readonly, None
    array = as_array(value, "an argument")
    if array.dtype.hasobject:  # A host task may take one; only its addresses matter here.
        layout = array.ctypes.data, array.shape, array.strides, np.dtype(f"V{array.itemsize}")
        return Region(*layout), array.flags.writeable, array
    region = region_of(array, poller.shared(HostIndex))
    return region.touched_by_host(), array.flags.writeable, array


def _is_memory(value: Any) -> bool:
    if isinstance(value, Buffer | np.ndarray):
        return True
    if isinstance(value, bytes | np.generic):  # Nothing can write these.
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


class HostTask(Command):
    __slots__ = ("_cancel", "_cancelled")

    title = "call"

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], poller: Poller) -> None:
        if not callable(function):
            advice = "; pass the function, not its call" * inspect.iscoroutine(function)
            raise TypeError(f"call takes a function, not {type(function).__name__}{advice}")
        reads: list[Region] = []
        writes: list[Region] = []
        pinned = []
        for value in args:
            if _is_memory(value):
                region, writable, owner = footprint(value, poller)
                pinned.append(owner)
                if region.nbytes:
                    (writes if writable else reads).append(region)
        keep = function, args, contextvars.copy_context(), pinned
        super().__init__(tuple(reads), tuple(writes), None, keep)
        self.overwrites = False
        self._cancel: Callable[[], object] | None = None
        self._cancelled = False

    def begin(self) -> None:
        function, args, context, _ = self.keep
        context.run(lambda: _enclosing.set((*enclosing_tasks(), self)))
        self.scheduler.domain.host_tasks += 1
        if is_async(function):
            self._spawn(_call_async(function, args))
        else:
            self.scheduler.task_threads.submit(
                partial(context.run, function, *args), self._returned
            )

    def _returned(self, value: Any, error: BaseException | None) -> None:
        # A lambda around a coroutine function looks plain, but its work has yet to happen.
        if inspect.iscoroutine(value):
            self._spawn(value)
            if self._cancelled:
                self.cancel()
        else:
            self.scheduler.domain.host_tasks -= 1
            self.value = value
            self.fired(error)

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._cancel = self.scheduler.poller.loop.spawn(coroutine, self.keep[2], self._awaited)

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
        self.fired(error)

    def end_stray(self) -> None:
        if self.done or self.state != RUNNING:  # Else its function may be at work.
            super().end_stray()

    def cancel(self) -> None:
        """Cancel a coroutine. A thread cannot be stopped."""
        self._cancelled = True
        if self._cancel is not None:
            cancel, self._cancel = self._cancel, None
            cancel()


def plan_call(scheduler: Scheduler, function: Callable[..., Any], args: tuple[Any, ...]) -> Command:
    return HostTask(function, args, scheduler.poller)

"""The adapter for trio. It is imported only under a running trio."""

import sys
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context
from types import CellType, CodeType, FunctionType
from typing import Any

import trio
from trio import lowlevel

from .adapter import CloseSentinel, Finished, Loop, Wakeup

# The private packages that no bookkeeping calls, and whose long calls Ctrl-C should end.
_INTERRUPTIBLE = ("aioze.__main__", "aioze._bench", "aioze._cli", "aioze._discovery")


class _TrioWakeup:
    """A `Wakeup` that parks one of trio's tasks."""

    __slots__ = ("_task",)

    def __init__(self) -> None:
        self._task: lowlevel.Task | None = lowlevel.current_task()

    def done(self) -> bool:
        return self._task is None

    def set_result(self, result: None, /) -> None:
        task, self._task = self._task, None
        if task is not None:
            lowlevel.reschedule(task)

    def _abort(self, raise_cancel: object) -> lowlevel.Abort:
        self._task = None
        return lowlevel.Abort.SUCCEEDED

    def __await__(self) -> Generator[Any, Any, None]:
        yield from lowlevel.wait_task_rescheduled(self._abort).__await__()


def _current() -> object:
    try:
        return lowlevel.current_trio_token()
    except RuntimeError:
        return None


def _protect_code(code: CodeType) -> None:
    """Mark code, and the closures and lambdas inside it, as safe from Ctrl-C.

    trio takes a function but marks its code object, so a throwaway function stands for each.
    """
    cells = tuple(CellType() for _ in code.co_freevars)
    lowlevel.enable_ki_protection(FunctionType(code, {}, closure=cells))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _protect_code(constant)


def _protect(value: object) -> None:
    """Mark a function, or the methods and properties of a class."""
    for member in vars(value).values() if isinstance(value, type) else [value]:
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, staticmethod | classmethod):
            function = function.__func__
        if isinstance(function, FunctionType):
            _protect_code(function.__code__)


def _defer_ctrl_c() -> None:
    """Keep Ctrl-C out of all of aioze's bookkeeping.

    trio raises `KeyboardInterrupt` at any line of a task, unless a function up the stack is marked.
    Compiled functions have no frames, so each function that they might call needs its own mark.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith("aioze._") and not name.startswith(_INTERRUPTIBLE):
            for value in list(vars(module).values()):
                if isinstance(value, type | FunctionType) and value.__module__ == name:
                    _protect(value)


class TrioLoop:
    """A `Loop` on trio. Two system tasks read the eventfd and take the poller's turns."""

    library = "trio"
    always_yields = True
    runnable = ()
    tells_runnable = False

    def __init__(self) -> None:
        self._token = lowlevel.current_trio_token()
        self.identity: object = self._token
        self.current: Callable[[], object] = _current
        self.wakeup: Callable[[], Wakeup] = _TrioWakeup
        self.dropped: Callable[[Loop], None] = lambda _: None
        self.interrupted: Callable[[Loop], None] = lambda _: None
        self._reader_scope = trio.CancelScope()
        self._turns_scope = trio.CancelScope()
        self._turn_wanted = False
        self._parked: _TrioWakeup | None = None

    def start(self, fd: int, readable: Callable[[], None], turn: Callable[[], None]) -> None:
        lowlevel.spawn_system_task(self._read, fd, readable, name="aioze reader")
        lowlevel.spawn_system_task(self._take_turns, turn, name="aioze poller")

    async def _read(self, fd: int, readable: Callable[[], None]) -> None:
        sentinel = CloseSentinel(self)
        try:
            with self._reader_scope:
                while True:
                    await lowlevel.wait_readable(fd)
                    readable()
        finally:
            del sentinel

    async def _take_turns(self, turn: Callable[[], None]) -> None:
        with self._turns_scope:
            while True:
                if self._turn_wanted:
                    await lowlevel.checkpoint()
                else:
                    self._parked = _TrioWakeup()
                    await self._parked
                self._turn_wanted = False
                turn()

    def stop(self) -> None:
        if _current() is self._token:
            self._reader_scope.cancel()
            self._turns_scope.cancel()

    def request_turn(self) -> None:
        self._turn_wanted = True
        if self._parked is not None:
            self._parked.set_result(None)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], object]:
        scope = trio.CancelScope()

        async def run() -> None:
            with scope:
                await trio.sleep(seconds)
                if not scope.cancel_called:
                    callback()

        lowlevel.spawn_system_task(run, name="aioze timer")
        return scope.cancel

    def is_inside_task(self) -> bool:
        return False  # A finalizer may have interrupted trio's own bookkeeping.

    def current_task(self) -> object:
        return lowlevel.current_task()

    def task_name(self) -> str:
        return lowlevel.current_task().name if lowlevel.in_trio_task() else "a callback"

    def checkpoint(self) -> Awaitable[None]:
        return lowlevel.checkpoint()

    def spawn(
        self, coroutine: Coroutine[Any, Any, Any], context: Context, finished: Finished
    ) -> Callable[[], object]:
        scope = trio.CancelScope()

        async def run() -> None:
            with scope:
                try:
                    result = await coroutine
                except BaseException as error:  # Leaving a system task, it would end trio.
                    finished(None, error)
                else:
                    finished(result, None)

        lowlevel.spawn_system_task(run, name="aioze host task", context=context)
        return scope.cancel

    def protect(self, kind: type) -> None:
        _protect(kind)

    def is_cancellation(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return error.split(trio.Cancelled)[1] is None
        return isinstance(error, trio.Cancelled)

    def is_ending_task(self, error: BaseException) -> bool:
        return True

    def is_running(self) -> bool:
        return not self.is_closed()

    def is_closed(self) -> bool:
        try:
            self._token.run_sync_soon(_current, idempotent=True)
        except trio.RunFinishedError:
            return True
        return False


_defer_ctrl_c()

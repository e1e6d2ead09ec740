"""`Batcher`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping, Set
from functools import partial
from numbers import Real
from time import monotonic
from types import TracebackType
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar

import anyio

from .._errors import ClosedError, OverloadedError
from .._log import logger
from .._loop.adapter import Wakeup
from .._loop.poller import Sleepers, wake
from .._settings import count
from ._tasks import Tasks, awaitable

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Failed(NamedTuple):
    error: BaseException
    trace: TracebackType | None
    """Each caller raises from here, or a shared exception would collect the frames of them all."""


def _seconds(value: object, name: str) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} is a number of seconds, not {type(value).__name__}")
    if not float(value) >= 0:
        raise ValueError(f"{name} is at least 0, not {value}")
    return float(value)


class Batcher(Generic[Item, Result]):
    """Turns many tasks' single items into batches. Use it with `async with`.

    `function` is async, and maps a list of up to `max_size` items to a sequence of results. An
    exception in a result's place fails that item alone; one that is raised fails the batch.

    Up to `max_in_flight` batches run at once. While none does, items go at once. Otherwise a batch
    that is not full waits for more, up to `max_wait` seconds. Past `max_pending` waiting items, a
    call raises `OverloadedError`.

    A cancelled call drops its item if that is still waiting, and otherwise only its result. If
    `function` returns the wrong number of results, every caller in that batch raises. Nothing is
    retried. The failure of a batch whose callers have all left is logged.

    `function` runs in tasks of the batcher's own, in a copy of the context that entered the block.
    Leaving the block finishes the accepted items, and new calls raise `ClosedError`. If that wait
    is cancelled, running batches are cancelled, and their callers raise `ClosedError`. Afterwards
    it may be entered again, on any loop, as when each test starts the same app.
    """

    def __init__(
        self,
        function: Callable[[list[Item]], Awaitable[Collection[Result | BaseException]]],
        *,
        max_size: int,
        max_wait: float = 0.0,
        max_pending: int = 1024,
        max_in_flight: int = 2,
    ) -> None:
        if not callable(function):
            raise TypeError(f"function is an async function, not {type(function).__name__}")
        self._function = function
        self._max_wait = _seconds(max_wait, "max_wait")
        self._max_pending = count(max_pending, "max_pending", 1)
        self._max_size = min(count(max_size, "max_size", 1), self._max_pending)
        self._max_in_flight = count(max_in_flight, "max_in_flight", 1)
        self._burst = count(max_size, "max_size", 1) * self._max_in_flight
        """The items of as many full batches as may run at once."""
        # A wake-up that is done before it has a result belongs to a cancelled caller.
        self._waiting: OrderedDict[Wakeup, Item] = OrderedDict()
        self._results: dict[Wakeup, Any] = {}
        self._since = 0.0  # No waiting item is older.
        self._in_flight = 0
        self._forming: list[Wakeup] | None = None
        """The batch whose task has yet to take its items."""
        self._lingering: Sleepers = {}
        self._was_entered = self._entered = self._open = self._aborted = False

    @property
    def pending(self) -> int:
        """How many items are waiting for a batch."""
        return len(self._waiting)

    async def __call__(self, item: Item) -> Result:
        """The item's result. If this is cancelled before its batch starts, the item is dropped."""
        waiting = self._waiting
        ahead = len(waiting)
        if not self._open or self._current() is not self._identity or ahead >= self._max_pending:
            self._refuse()
        wakeup = self._wakeup()
        waiting[wakeup] = item
        if not ahead:
            self._since = monotonic()
            self._advance()
        elif ahead + 1 == self._max_size:
            self._advance()
        try:
            await wakeup
        except BaseException:
            waiting.pop(wakeup, None)
            self._results.pop(wakeup, None)
            raise
        result = self._results.pop(wakeup)
        if type(result) is _Failed:
            try:
                raise result.error.with_traceback(result.trace)
            finally:
                del result  # The traceback holds this frame.
        return result  # type: ignore[no-any-return]

    def _refuse(self) -> NoReturn:
        if not self._was_entered:
            raise RuntimeError("a Batcher is called inside its `async with` block")
        if not self._open:
            raise ClosedError("the batcher is closed")
        self._tasks.check_loop()
        raise OverloadedError(
            f"{self._max_pending} items are waiting, which is the batcher's max_pending"
        )

    def _should_linger(self) -> bool:
        return self._open and self._in_flight > 0 and len(self._waiting) < self._max_size

    def _advance(self) -> None:
        if self._forming is not None:
            if not self._should_linger():
                wake(self._lingering)
        elif self._waiting and self._in_flight < self._max_in_flight:
            batch: list[Wakeup] = []
            self._forming = batch
            self._tasks.start(self._run(batch), partial(self._finished, batch))

    async def _run(self, batch: list[Wakeup]) -> None:
        while self._max_wait and self._should_linger():
            since = self._since
            with anyio.move_on_after(since + self._max_wait - monotonic()):
                await self._tasks.sleep(self._lingering)
            if self._since == since:  # Else all those callers left, and others began to wait.
                break
        if self._tasks.loop.runnable:  # Among these may be the timeout of a caller.
            await self._tasks.loop.checkpoint()
        waiting, items = self._waiting, []
        room = self._max_size
        while waiting and room:
            wakeup, item = waiting.popitem(False)
            if not wakeup.done():
                batch.append(wakeup)
                items.append(item)
                room -= 1
        if batch:
            self._forming = None
            self._in_flight += 1
            self._advance()
            self._deliver(batch, await awaitable(self._function(items)))

    def _deliver(self, batch: list[Wakeup], results: Collection[Any]) -> None:
        if not isinstance(results, Collection) or isinstance(results, Mapping | Set):
            raise TypeError(
                f"a batcher's function returns a sequence of results, not {type(results).__name__}"
            )
        if len(results) != len(batch):
            raise ValueError(
                f"the batcher's function returned {len(results)} results for {len(batch)} items"
            )
        delivered = self._results
        for wakeup, result in zip(batch, results, strict=True):
            if not wakeup.done():
                if isinstance(result, BaseException):
                    result = _Failed(self._tasks.raisable(result), result.__traceback__)
                delivered[wakeup] = result
                wakeup.set_result(None)

    def _fail(self, wakeups: Collection[Wakeup], error: BaseException) -> bool:
        """Return whether any caller was there to be told."""
        present = [wakeup for wakeup in wakeups if not wakeup.done()]
        self._deliver(present, [error] * len(present))
        return bool(present)

    def _finished(self, batch: list[Wakeup], _: None, error: BaseException | None) -> None:
        if batch is self._forming:
            self._forming = None
        else:
            self._in_flight -= 1
        if error is not None:
            cancelled = self._tasks.loop.is_cancellation(error)
            if cancelled and self._aborted:
                error = ClosedError("the batcher was closed while the item's batch was running")
            if not self._fail(batch, error) and not cancelled:
                logger().error("a batch failed after all of its callers had left", exc_info=error)
        self._advance()

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a Batcher is entered only once at a time; leave its block first")
        self._tasks = Tasks("batcher")
        loop = self._tasks.loop
        self._current, self._identity, self._wakeup = loop.current, loop.identity, loop.wakeup
        self._was_entered = self._entered = self._open = True
        self._aborted = False
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Refuse new items and finish the accepted ones. Under cancellation, fail them instead."""
        if self._tasks.is_collected(error):
            return
        self._tasks.check_loop()
        self._open = False
        try:
            if error is None or isinstance(error, Exception | GeneratorExit):
                self._advance()
                await self._tasks.wait()
        except GeneratorExit:
            raise
        except BaseException:
            await self._abort()
            raise
        await self._abort()

    async def _abort(self) -> None:
        self._aborted = True
        self._fail(self._waiting, ClosedError("the batcher was closed before the item's turn"))
        self._waiting.clear()
        await self._tasks.cancel()
        self._entered = False

    def __repr__(self) -> str:
        state = " closed" if self._was_entered and not self._open else ""
        return f"<aioze.serving.Batcher {self.pending} waiting, {self._in_flight} in flight{state}>"

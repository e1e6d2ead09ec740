"""`Batcher`, which gathers the single items of many tasks into batches."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping, Set
from enum import Enum, auto
from functools import partial
from numbers import Real
from time import monotonic
from types import TracebackType
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar

import anyio

from .._errors import ClosedError, OverloadedError, name_given
from .._log import logger
from .._loop.adapter import Wakeup
from .._loop.poller import Sleepers, wake
from .._settings import count
from ._tasks import Tasks, checked_awaitable

Item = TypeVar("Item")
Result = TypeVar("Result")


class _BatcherState(Enum):
    """A batcher passes through these in order, and may go from the last to `OPEN` again."""

    NEW = auto()
    OPEN = auto()
    DRAINING = auto()
    ABORTING = auto()
    CLOSED = auto()


class _Failed(NamedTuple):
    """Stands in the place of an item's result if the item has failed."""

    error: BaseException
    trace: TracebackType | None
    """The original traceback. Each caller raises with it afresh, since an exception that a whole
    batch shares would otherwise collect the frames of all its callers."""


def _seconds(value: object, name: str) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} is a number of seconds, not {name_given(value)}")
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
        self._most_running_items = count(max_size, "max_size", 1) * self._max_in_flight
        """The items of as many full batches as may run at once. `Admission` paces by it."""
        # A caller is known by the wake-up that it awaits. One that is done before it has a result
        # belongs to a cancelled caller.
        self._waiting: OrderedDict[Wakeup, Item] = OrderedDict()
        self._results: dict[Wakeup, Any] = {}
        self._waiting_since = 0.0
        """When `_waiting` last got a first item. No waiting item is older than that."""
        self._in_flight = 0
        self._forming: list[Wakeup] | None = None
        """The batch whose task has yet to take its items."""
        self._lingering: Sleepers = {}
        """The forming batch's task sleeps here while it waits for more items."""
        self._state = _BatcherState.NEW

    @property
    def pending(self) -> int:
        """How many items are waiting for a batch."""
        return len(self._waiting)

    async def __call__(self, item: Item) -> Result:
        """The item's result. If this is cancelled before its batch starts, the item is dropped."""
        waiting = self._waiting
        ahead = len(waiting)
        if (
            self._state is not _BatcherState.OPEN
            or self._current_loop() is not self._own_loop
            or ahead >= self._max_pending
        ):
            self._refuse()
        wakeup = self._new_wakeup()
        waiting[wakeup] = item
        if not ahead:
            self._waiting_since = monotonic()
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
                del result  # The traceback holds this frame, so this name would close a cycle.
        return result  # type: ignore[no-any-return]

    def _refuse(self) -> NoReturn:
        if self._state is _BatcherState.NEW:
            raise RuntimeError("this Batcher was never entered; call it inside `async with`")
        if self._state is not _BatcherState.OPEN:
            raise ClosedError("the batcher is closed; call it inside its `async with` block")
        self._tasks.check_loop()
        raise OverloadedError(
            f"{self._max_pending} items are waiting, which is the batcher's max_pending; "
            "try again later"
        )

    def _should_linger(self) -> bool:
        """Return whether the forming batch should wait for more items, as far as time allows."""
        is_open = self._state is _BatcherState.OPEN
        return is_open and self._in_flight > 0 and len(self._waiting) < self._max_size

    def _advance(self) -> None:
        """Wake the forming batch if it should go now, or begin one if there are items and room."""
        if self._forming is not None:
            if not self._should_linger():
                wake(self._lingering)
        elif self._waiting and self._in_flight < self._max_in_flight:
            batch: list[Wakeup] = []
            self._forming = batch
            self._tasks.start(self._run_batch(batch), partial(self._batch_ended, batch))

    async def _run_batch(self, batch: list[Wakeup]) -> None:
        """Wait for items, put their callers into the empty `batch`, and run the function."""
        while self._max_wait and self._should_linger():
            since = self._waiting_since
            with anyio.move_on_after(since + self._max_wait - monotonic()):
                await self._tasks.sleep(self._lingering)
            # If that time has moved, all of those callers have left, and newer ones are waiting.
            if self._waiting_since == since:
                break
        # Let the loop's ready callbacks run first. One may be a timeout that drops a waiting item.
        if self._tasks.loop.runnable:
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
            self._deliver(batch, await checked_awaitable(self._function(items)))

    def _deliver(self, batch: list[Wakeup], results: Collection[Any]) -> None:
        if not isinstance(results, Collection) or isinstance(results, Mapping | Set):
            raise TypeError(
                f"a batcher's function returns a sequence of results, not {name_given(results)}"
            )
        if len(results) != len(batch):
            advice = "; for several arrays, return list(zip(*arrays))"
            raise ValueError(
                f"the batcher's function returned {len(results)} results for {len(batch)} items"
                + (advice if isinstance(results, tuple) else "; return one for each item")
            )
        delivered = self._results
        for wakeup, result in zip(batch, results, strict=True):
            if not wakeup.done():
                if isinstance(result, BaseException):
                    result = _Failed(self._tasks.safe_to_raise(result), result.__traceback__)
                delivered[wakeup] = result
                wakeup.set_result(None)

    def _fail(self, wakeups: Collection[Wakeup], error: BaseException) -> bool:
        """Give the error to those callers that are still waiting. Return whether there were any."""
        present = [wakeup for wakeup in wakeups if not wakeup.done()]
        self._deliver(present, [error] * len(present))
        return bool(present)

    def _batch_ended(self, batch: list[Wakeup], _: None, error: BaseException | None) -> None:
        if batch is self._forming:
            self._forming = None
        else:
            self._in_flight -= 1
        if error is not None:
            cancelled = self._tasks.loop.is_cancellation(error)
            if cancelled and self._state in (_BatcherState.ABORTING, _BatcherState.CLOSED):
                error = ClosedError("the batcher was closed while the item's batch was running")
            if not self._fail(batch, error) and not cancelled:
                logger().error("a batch failed after all of its callers had left", exc_info=error)
        self._advance()

    async def __aenter__(self) -> Self:
        if self._state not in (_BatcherState.NEW, _BatcherState.CLOSED):
            raise RuntimeError("a Batcher is entered only once at a time; leave its block first")
        self._tasks = Tasks("batcher")
        loop = self._tasks.loop
        # `__call__` needs these for every item, so they are looked up once.
        self._current_loop = loop.current
        self._own_loop = loop.identity
        self._new_wakeup = loop.wakeup
        self._state = _BatcherState.OPEN
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Refuse new items and finish the accepted ones. Under cancellation, fail them instead."""
        if self._tasks.is_being_collected(error):
            return
        self._tasks.check_loop()
        self._state = _BatcherState.DRAINING
        try:
            if error is None or isinstance(error, Exception | GeneratorExit):
                self._advance()
                await self._tasks.wait()
        except GeneratorExit:  # A coroutine that is being closed may not await anything more.
            raise
        except BaseException:
            await self._abort()
            raise
        await self._abort()

    async def _abort(self) -> None:
        """Fail the waiting items and cancel the running batches, if any are left, and close."""
        self._state = _BatcherState.ABORTING
        self._fail(self._waiting, ClosedError("the batcher was closed before the item's turn"))
        self._waiting.clear()
        try:
            await self._tasks.cancel()
        finally:
            self._state = _BatcherState.CLOSED

    def __repr__(self) -> str:
        state = "" if self._state in (_BatcherState.NEW, _BatcherState.OPEN) else " closed"
        return f"<aioze.serving.Batcher {self.pending} waiting, {self._in_flight} in flight{state}>"

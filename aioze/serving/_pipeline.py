"""`pipeline`, which maps an async function over items with a bounded number in flight."""

from __future__ import annotations

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
)
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Generic, Self, TypeVar

from .._errors import ClosedError
from .._log import logger
from .._loop.poller import Sleepers, wake
from .._settings import count
from ._tasks import Tasks, checked_awaitable

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Pipeline(Generic[Item, Result]):
    """The context manager behind `pipeline`, and the iterator of its results.

    Each item runs in a task of its own. At most `depth` items are started and not yet released.
    """

    def __init__(
        self,
        function: Callable[[Item], Awaitable[Result]],
        items: Iterable[Item] | AsyncIterable[Item],
        depth: int,
        ordered: bool,
    ) -> None:
        self._function = function
        self._source: Iterator[Item] | AsyncIterator[Item] | None
        self._source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        self._source_is_async = isinstance(items, AsyncIterable)
        self._source_error: BaseException | None = None
        self._depth = depth
        self._ordered = ordered
        # These count items: the started ones, the ended ones, those given to the consumer, and
        # those that it has released by asking for a later one.
        self._started = self._ended = self._given = self._released = 0
        self._outcomes: dict[int, tuple[Any, BaseException | None]] = {}
        """The result and the failure of each ended item, by its position in the output."""
        self._consumer: Sleepers = {}
        self._feeder: Sleepers = {}
        self._feeder_task: object = None
        self._entered = self._closed = False
        self._consumer_is_waiting = self._feeder_is_reading = False

    def _has_room(self) -> bool:
        return self._started - self._released < self._depth

    def _start(self, item: Item) -> None:
        self._tasks.start(self._run_item(item), partial(self._item_ended, self._started))
        self._started += 1

    async def _run_item(self, item: Item) -> Result | None:
        # Trio runs a task that was cancelled before its start up to its first checkpoint.
        return None if self._closed else await checked_awaitable(self._function(item))

    def _item_ended(self, index: int, result: Any, error: BaseException | None) -> None:
        position = index if self._ordered else self._ended
        self._ended += 1
        self._outcomes[position] = result, error
        if position == self._given:
            wake(self._consumer)

    def _refill(self) -> None:
        """Start items while there is room, or wake the feeder to do so for an async source."""
        if self._source_is_async:
            wake(self._feeder)
            return
        source: Any = self._source
        try:
            while source is not None and self._has_room():
                self._start(next(source))
        except StopIteration:
            self._source = None
        except Exception as error:
            self._source_ended(None, error)

    async def _feed(self, source: AsyncIterator[Item]) -> None:
        """Start an async source's items. This is a task, so a slow source holds back no result."""
        try:
            while not self._closed:
                if self._has_room():
                    self._feeder_is_reading = True
                    self._start(await anext(source))
                    self._feeder_is_reading = False
                else:
                    await self._tasks.sleep(self._feeder)
        except StopAsyncIteration:
            pass
        finally:
            # This task closes the generator, since a cancel scope must end in the task it began in.
            if isinstance(source, AsyncGenerator):
                await source.aclose()

    def _source_ended(self, _: None, error: BaseException | None) -> None:
        self._source, self._source_error = None, error
        wake(self._consumer)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        if not self._entered:
            raise RuntimeError("this pipeline was never entered; read it inside `async with`")
        tasks = self._tasks
        tasks.check_loop()
        if self._consumer_is_waiting:
            raise RuntimeError("another task is already waiting for this pipeline's next result")
        self._consumer_is_waiting = True
        try:
            if not self._closed:
                self._released = self._given
                self._refill()
            if tasks.loop.always_yields:
                await tasks.loop.checkpoint()
            while not self._closed and self._given not in self._outcomes:
                if self._source is None and self._given == self._started:
                    error, self._source_error = self._source_error, None
                    raise (
                        StopAsyncIteration if error is None else self._safe_to_raise(error, "items")
                    )
                await tasks.sleep(self._consumer)
        finally:
            self._consumer_is_waiting = False
        if self._closed:
            raise ClosedError("the pipeline is closed; read its results inside `async with`")
        result: Result
        result, error = self._outcomes.pop(self._given)
        self._given += 1
        if error is not None:
            raise self._safe_to_raise(error, "function")
        return result

    def _safe_to_raise(self, error: BaseException, origin: str) -> BaseException:
        if isinstance(error, StopAsyncIteration):  # It would end the consumer's loop in silence.
            raise RuntimeError(f"the pipeline's {origin} raised StopAsyncIteration") from error
        return self._tasks.safe_to_raise(error)

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a pipeline can be entered only once; make a new one")
        self._tasks = Tasks("pipeline")
        self._entered = True
        if self._source_is_async:
            source: Any = self._source
            self._feeder_task = self._tasks.start(self._feed(source), self._source_ended)
        try:
            self._refill()
        except BaseException:  # Ctrl-C struck in a plain source, and Python will not call the exit.
            await self.__aexit__(None, None, None)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        tasks = self._tasks
        if tasks.is_being_collected(error):
            return
        tasks.check_loop()
        self._closed = True
        wake(self._consumer)
        wake(self._feeder)
        try:
            # Between two items the feeder ends by itself. Cancelling it would cut short the
            # generator's cleanup under trio, and skip it under asyncio if it has yet to begin.
            await tasks.cancel(spared=None if self._feeder_is_reading else self._feeder_task)
        finally:
            errors = [*(error for _, error in self._outcomes.values()), self._source_error]
            self._outcomes.clear()
            self._source = self._source_error = None
            for unseen in errors:
                if unseen is not None and not tasks.loop.is_cancellation(unseen):
                    logger().error(
                        "a pipeline was left before this failure's turn", exc_info=unseen
                    )

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{self._started - self._released} in flight"
        return f"<aioze.serving.pipeline {self._given} given, {state}>"


def pipeline(
    function: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    depth: int = 4,
    ordered: bool = True,
) -> AbstractAsyncContextManager[AsyncIterator[Result]]:
    """Map an async function over items, `depth` at a time. `async with` gives the results.

    An item counts against `depth` until the consumer asks for the result after its own. Results
    come in the items' order, or as they finish. A failure is raised as itself, at its item's turn.
    Leaving the block cancels the calls that are running, and waits for them.

    `items` is a plain or an async iterable, and is read only as there is room. A plain one is read
    on the loop, so it must not block. Its failure is raised after the results of all that it gave.
    In order, item `i` may reuse the memory of item `i - depth`.

    One task asks for results at a time, and a cancelled wait loses none. A consumer that catches a
    failure can ask for the next result. A failure whose turn never comes is logged.
    """
    if not callable(function):
        raise TypeError(f"function is an async function, not {type(function).__name__}")
    return _Pipeline(function, items, count(depth, "depth", 1), bool(ordered))

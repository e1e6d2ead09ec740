"""The background tasks of a pipeline, a batcher, a set of actors or a client's listener.

A task group would put a cancel scope around the user's block, which then could not be left from
another task. These tasks run outside the user's task groups, and their owner waits for them.
"""

from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from inspect import isawaitable
from typing import Any, TypeVar

import anyio

from .._loop.adapter import Finished
from .._loop.poller import Sleepers, wake
from .._loop.running import running_loop

T = TypeVar("T")


def checked_awaitable(returned: Awaitable[T], name: str = "function") -> Awaitable[T]:
    """Return what the user's function returned, or raise if that cannot be awaited.

    The function itself cannot be checked, since a plain lambda may return a coroutine.
    """
    if not isawaitable(returned):
        raise TypeError(
            f"{name} is an async function, not one that returns {type(returned).__name__}"
        )
    return returned


class Tasks:
    """The tasks of one owner, on the loop and in copies of the context in which this was made."""

    def __init__(self, owner: str) -> None:
        self.loop = running_loop()
        self._owner = owner
        """What error messages call the owner."""
        self._context = copy_context()
        self._cancels: dict[object, Callable[[], object]] = {}
        """For each unfinished task, its key and the function that cancels it."""
        self._sleepers: Sleepers = {}

    def on_loop(self) -> bool:
        return self.loop.current() is self.loop.identity

    def is_being_collected(self, error: BaseException | None) -> bool:
        """Whether the owner's block ends because the collector closes a dead loop's coroutine."""
        return isinstance(error, GeneratorExit) and not self.on_loop()

    def check_loop(self) -> None:
        if not self.on_loop():
            raise RuntimeError(
                f"this {self._owner} belongs to the event loop that entered it; hand the call to "
                "that one (asyncio.run_coroutine_threadsafe)"
            )

    def start(self, coroutine: Coroutine[Any, Any, Any], finished: Finished) -> object:
        """Start a task, and return its key.

        `finished` gets the task's result and failure, even if it is cancelled before it has begun.
        """

        def report(result: Any, error: BaseException | None) -> None:
            del self._cancels[key]
            finished(result, error)
            if not self._cancels:
                wake(self._sleepers)

        key = object()
        self._cancels[key] = self.loop.spawn(coroutine, self._context.copy(), report)
        return key

    def safe_to_raise(self, error: BaseException) -> BaseException:
        """Return a task's failure in a form that another task can raise.

        A cancellation becomes a `RuntimeError`, or it would pass for that other task's own.
        """
        if not self.loop.is_cancellation(error):
            return error
        failure = RuntimeError(f"the {self._owner}'s work was cancelled")
        failure.__cause__ = error
        return failure

    async def sleep(self, sleepers: Sleepers) -> None:
        """Suspend the calling task until `wake(sleepers)` is called."""
        wakeup = self.loop.wakeup()
        sleepers[wakeup] = None
        try:
            await wakeup
        finally:
            del sleepers[wakeup]

    async def wait(self) -> None:
        while self._cancels:
            await self.sleep(self._sleepers)

    def request_cancel(self, spared: object = None) -> None:
        for key, cancel in list(self._cancels.items()):
            if key is not spared:
                cancel()

    async def cancel(self, spared: object = None) -> None:
        """Cancel every task but `spared`, and wait for all, even if the caller is cancelled."""
        self.request_cancel(spared)
        with anyio.CancelScope(shield=True):
            try:
                await self.wait()
            except BaseException as error:
                if self.loop.is_cancellation(error):  # anyio's shield lets `Task.cancel` through.
                    await self.wait()
                raise

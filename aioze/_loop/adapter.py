"""What the poller needs from an event loop."""

from collections.abc import Awaitable, Callable, Coroutine, Generator, Sized
from contextvars import Context
from typing import Any, Protocol, TypeAlias

from .exiting import finalizer

Finished: TypeAlias = Callable[[Any, BaseException | None], None]
"""Receives a result, or an exception."""


class Wakeup(Protocol):
    """One task's sleep."""

    def done(self) -> bool: ...
    def set_result(self, result: None, /) -> None: ...
    def __await__(self) -> Generator[Any, Any, None]: ...


class Loop(Protocol):
    """One running event loop, of asyncio or of trio."""

    library: str
    """The name of the loop's library, as anyio spells it."""
    identity: object
    """The library's own object for this run of the loop."""
    always_yields: bool
    """Whether every await must let other tasks run."""
    tells_runnable: bool
    """Whether the loop shows its ready callbacks in `runnable`."""
    dropped: Callable[["Loop"], None]
    """Called from a finalizer once the loop has let go of the poller's eventfd, either after `stop`
    or because the loop is closing."""
    interrupted: Callable[["Loop"], None]
    """Called when an exception, such as a signal handler's, has cut the bookkeeping short."""

    @property
    def runnable(self) -> Sized:
        """The callbacks that are waiting for their turn; empty if the loop does not tell."""

    @property
    def current(self) -> Callable[[], object]:
        """Returns the `identity` of this thread's running loop."""

    @property
    def wakeup(self) -> Callable[[], Wakeup]:
        """Makes a sleep for the current task."""

    def start(self, fd: int, readable: Callable[[], None], turn: Callable[[], None]) -> None:
        """Call `readable` whenever the descriptor can be read, and `turn` on each request."""

    def stop(self) -> None: ...

    def request_turn(self) -> None:
        """Call `turn` once, after the tasks that are ready have run."""

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], object]:
        """Call the callback after a delay. Return a function that cancels the call."""

    def is_inside_task(self) -> bool:
        """Whether a task is running, and even a finalizer may therefore call `request_turn`."""

    def current_task(self) -> object: ...
    def task_name(self) -> str: ...

    def checkpoint(self) -> Awaitable[None]: ...

    def spawn(
        self, coroutine: Coroutine[Any, Any, Any], context: Context, finished: Finished
    ) -> Callable[[], object]:
        """Run the coroutine outside the user's task groups. Return a function that cancels it."""

    def protect(self, kind: type) -> None:
        """Keep Ctrl-C out of the methods of a class that the bookkeeping calls, if the loop can."""

    def is_cancellation(self, error: BaseException) -> bool: ...

    def is_ending_task(self, error: BaseException) -> bool:
        """Whether this exception, which is being handled, is interrupting the current task."""

    def is_running(self) -> bool:
        """Whether the loop is running now. Any thread may ask."""

    def is_closed(self) -> bool:
        """Whether the loop will never run again. Any thread may ask."""


class CloseSentinel:
    """Tells when an event loop closes, for which no loop has a hook.

    Only the event loop holds the sentinel, so the sentinel's finalizer runs at that moment.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    @finalizer
    def __del__(self) -> None:
        self._loop.dropped(self._loop)

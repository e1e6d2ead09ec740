"""A limit on how many of a pool's threads one kind of call may take."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from .adapter import Finished
from .workers import Workers


class Share:
    """Lets at most `limit` calls into a pool of threads at once. Only the loop uses it.

    Calls past the limit wait in the order given, and hold no thread.
    """

    def __init__(self, threads: Workers, limit: int) -> None:
        self._threads = threads
        self._room = limit
        self._waiting: deque[tuple[Callable[[], object], Finished]] = deque()

    def is_full(self) -> bool:
        """Whether a call that is submitted now has to wait."""
        return not self._room or self._threads.is_full()

    def submit(self, function: Callable[[], object], finished: Finished) -> None:
        """Call `function` in a thread, then `finished` on the loop."""
        if self._room:
            self._room -= 1
            self._threads.submit(function, partial(self._ended, finished))
        else:
            self._waiting.append((function, finished))

    def _ended(self, finished: Finished, value: Any, error: BaseException | None) -> None:
        self._room += 1
        if self._waiting:
            self.submit(*self._waiting.popleft())
        finished(value, error)

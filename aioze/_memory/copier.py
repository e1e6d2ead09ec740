"""Host copies on native threads, which need no GIL."""

import os
import threading
from functools import partial

from .._cores import usable_cores
from .._loop.adapter import Finished
from .._loop.poller import Poller
from .._native._binding import lib

_MAX_THREADS = 12


class Copier:
    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._ticket = 0
        self._closing = threading.Lock()
        self._running: dict[int, tuple[Finished, bytes]] = {}
        threads = min(_MAX_THREADS, max(1, usable_cores() - 1))
        self._native = lib.aioze_copier_new(poller.fd, threads)
        if not self._native:
            raise MemoryError

    def copy(
        self, plan: bytes, dst: int, src: int, first: int, count: int, finished: Finished
    ) -> None:
        self._ticket += 1
        self._running[self._ticket] = finished, plan  # The thread reads the plan in place.
        if code := lib.aioze_copier_start(self._native, self._ticket, plan, dst, src, first, count):
            del self._running[self._ticket]
            error = OSError(code, f"cannot start a copy thread: {os.strerror(code)}")
            self._poller.soon(partial(finished, None, error))

    def collect(self) -> None:
        """Call it whenever the poller's descriptor was written."""
        while self._running and (ticket := lib.aioze_copier_take(self._native)):
            self._poller.ready.append(partial(self._running.pop(ticket)[0], None, None))

    def wait(self) -> None:
        """Block until no copy is running."""
        with self._closing:
            if self._native:
                lib.aioze_copier_wait(self._native)

    def forget(self) -> None:
        """Tell nobody of the copies that have ended. None may be running."""
        self._running.clear()

    def close(self) -> None:
        """Block until the threads have ended."""
        with self._closing:
            native, self._native = self._native, None
            lib.aioze_copier_free(native)

"""The thread whose event loop owns every blocking device of the process.

With one loop, hazards and `after` work across those devices. Callers could take turns at running it
and save two thread switches, but then `KeyboardInterrupt` could strike inside the scheduler.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from contextvars import Context

from .._device.exit import report_and_park
from .._device.lifetime import open_lifetimes
from .._log import logger

_EXIT_WAIT = 1.0


class LoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()  # Whatever the application's policy is.
        self.loop.set_debug(False)  # Its warnings would be about nothing of the user's.
        self.tasks: set[asyncio.Task[None]] = set()
        """The loop holds tasks only weakly."""
        self.parked = threading.Event()
        threading.Thread(target=self._run, name="aioze-blocking", daemon=True).start()

    def _run(self) -> None:
        with contextlib.suppress(ImportError):
            import sniffio

            # Or anyio would go by a caller's context, which may name trio.
            sniffio.thread_local.name = "asyncio"
        while True:
            try:
                self.loop.run_forever()
            except (KeyboardInterrupt, SystemExit):  # A host task's also fails its operation.
                logger().debug("a callback tried to end the loop", exc_info=True)

    def post(self, callback: Callable[[], object]) -> None:
        """It takes no lock, so a finalizer or a signal handler may call it."""
        self.loop.call_soon_threadsafe(callback, context=Context())

    def _park(self) -> None:
        pollers = {each.poller for each in open_lifetimes() if each.poller.identity is self.loop}
        report_and_park(pollers, self.parked)

    def stop(self) -> None:
        """Closing the loop instead would start releasing the open devices, at the worst moment."""
        self.post(self._park)
        self.parked.wait(_EXIT_WAIT)


_lock = threading.RLock()
_running: LoopThread | None = None


def loop_thread() -> LoopThread:
    global _running
    if _running is None:
        with _lock:
            _running = _running or LoopThread()
    return _running


def on_loop_thread() -> bool:
    return _running is not None and asyncio._get_running_loop() is _running.loop


@atexit.register
def _stop() -> None:
    if _running is not None:
        _running.stop()


def _forget_after_fork() -> None:
    """The parent's devices then refuse the child's new loop, with the usual error."""
    global _lock, _running
    _lock, _running = threading.RLock(), None


os.register_at_fork(after_in_child=_forget_after_fork)

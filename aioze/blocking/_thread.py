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

_PARKING_SECONDS = 1.0
"""How long the interpreter's exit waits for the loop to park."""


class LoopThread:
    """A daemon thread, and the asyncio loop that it runs until the interpreter exits."""

    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()  # The application's loop policy does not apply.
        self.loop.set_debug(False)  # Its warnings would be about nothing of the user's.
        self.tasks: set[asyncio.Task[None]] = set()
        """Keeps the running tasks alive, since the loop holds them only weakly."""
        self.parked = threading.Event()
        """Set at exit, once the loop has stopped for good."""
        threading.Thread(target=self._run, name="aioze-blocking", daemon=True).start()

    def _run(self) -> None:
        with contextlib.suppress(ImportError):
            import sniffio

            # Otherwise anyio would take the library from a caller's context, which may name trio.
            sniffio.thread_local.name = "asyncio"
        while True:
            try:
                self.loop.run_forever()
            except (KeyboardInterrupt, SystemExit):
                # Nothing is lost: if a host task raised this, its operation fails with it too.
                logger().debug("a callback tried to end the loop", exc_info=True)

    def post(self, callback: Callable[[], object]) -> None:
        """Queue a callback. This takes no lock, so finalizers and signal handlers may use it."""
        self.loop.call_soon_threadsafe(callback, context=Context())

    def _park(self) -> None:
        pollers = {each.poller for each in open_lifetimes() if each.poller.identity is self.loop}
        report_and_park(pollers, self.parked)

    def stop(self) -> None:
        """Report the devices' unseen failures, and park the loop for good.

        Closing the loop instead would start to release the open devices while the process exits.
        """
        self.post(self._park)
        self.parked.wait(_PARKING_SECONDS)


_lock = threading.RLock()
_running: LoopThread | None = None


def loop_thread() -> LoopThread:
    """Return the process's loop thread, which the first use starts."""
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
    """Make a forked child start a new loop, which the parent's devices refuse as usual."""
    global _lock, _running
    _lock, _running = threading.RLock(), None


os.register_at_fork(after_in_child=_forget_after_fork)

"""The thread whose event loop owns every blocking device of the process.

With one loop, hazards and `after` work across those devices. Callers could take turns at running it
and save two thread switches, but then `KeyboardInterrupt` could strike inside the scheduler.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from contextvars import Context

from .._device import lifetime as lifetimes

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
                logging.getLogger("aioze").debug("a callback tried to end the loop", exc_info=True)

    def post(self, callback: Callable[[], object]) -> None:
        """It takes no lock, so a finalizer or a signal handler may call it."""
        self.loop.call_soon_threadsafe(callback, context=Context())

    def _lifetimes(self) -> list[lifetimes.Lifetime]:
        return [each for each in list(lifetimes._open) if each.poller.identity is self.loop]

    def _park(self) -> None:
        try:
            for lifetime in self._lifetimes():
                lifetime.scheduler.failures.report_all()
        finally:
            self.parked.set()
            threading.Event().wait()

    def stop(self) -> None:
        """Report what nothing saw, and keep the loop out of the drivers, which unload at exit.

        Closing the loop instead would start releasing the open devices, at the worst moment.
        """
        deadline = time.monotonic() + _EXIT_WAIT
        self.post(self._park)
        self.parked.wait(_EXIT_WAIT)
        for lifetime in self._lifetimes():
            if lifetime._releasing:
                lifetime._released.wait(max(0, deadline - time.monotonic()))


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


@atexit.register  # It runs before the hooks of the layers below, which were imported earlier.
def _stop() -> None:
    if _running is not None:
        _running.stop()


def _forget_after_fork() -> None:
    """The parent's devices then refuse the child's new loop, with the usual error."""
    global _lock, _running
    _lock, _running = threading.RLock(), None


os.register_at_fork(after_in_child=_forget_after_fork)

"""Keeps threads and finalizers out of the way of a process that is exiting.

Drivers unload at exit, and a daemon thread that is inside one by then can crash the process.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import NoReturn, ParamSpec

P = ParamSpec("P")

_threads_in_drivers: set[int] = set()
_barred = False


def finalizer(function: Callable[P, None]) -> Callable[P, None]:
    """Decorate what a `__del__` calls, so that it is skipped once Python tears modules down."""
    is_finalizing = sys.is_finalizing

    @wraps(function)
    def guarded(*args: P.args, **options: P.kwargs) -> None:
        if not is_finalizing():
            function(*args, **options)

    return guarded


def park() -> NoReturn:
    """Sleep until the process has ended."""
    while True:
        time.sleep(3600)


@contextmanager
def delaying_exit() -> Iterator[None]:
    """Make the process's exit wait for this block, in which a thread calls a driver.

    If the exit has begun already, the thread sleeps for ever and the block never runs.
    """
    thread = threading.get_ident()
    _threads_in_drivers.add(thread)
    if _barred:
        _threads_in_drivers.discard(thread)
        park()
    try:
        yield
    finally:
        _threads_in_drivers.discard(thread)


def bar_threads() -> None:
    """From now on, let no thread enter `delaying_exit`."""
    global _barred
    _barred = True


def wait_for_threads(timeout: float) -> None:
    """Block until no thread is inside `delaying_exit`, or the timeout has passed."""
    deadline = time.monotonic() + timeout
    while _threads_in_drivers and time.monotonic() < deadline:
        time.sleep(0.001)


os.register_at_fork(after_in_child=_threads_in_drivers.clear)

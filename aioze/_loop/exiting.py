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

_inside: set[int] = set()
_barred = False


def finalizer(function: Callable[P, None]) -> Callable[P, None]:
    """For what a `__del__` calls. It is skipped once Python sets the names of modules to None."""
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
    """For a thread that calls a driver. The exit waits for the block, or else it never begins."""
    thread = threading.get_ident()
    _inside.add(thread)
    if _barred:
        _inside.discard(thread)
        park()
    try:
        yield
    finally:
        _inside.discard(thread)


def bar_threads() -> None:
    global _barred
    _barred = True


def wait_for_threads(timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while _inside and time.monotonic() < deadline:
        time.sleep(0.001)


os.register_at_fork(after_in_child=_inside.clear)

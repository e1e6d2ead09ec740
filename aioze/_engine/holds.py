"""The defences against stalling calls of NVIDIA's driver, which `cuda/holds.c` describes.

A stalling call, such as a free or the loading of a module, waits for every running kernel of its
GPU, and meanwhile stops all launches of the process.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from .._discovery.drivers import bundled_path
from .._loop.workers import Workers
from .._native._binding import ffi, lib
from .._ze.hardware import Hardware
from .._ze.library import Library
from .resources import Resource


@cache
def _bridge_function(name: str, prototype: str) -> Any:
    return Library(bundled_path("cuda")).function(name, prototype)


def install_gate() -> None:
    """Keep every loop out of the drivers, from now on, while a stalling call is under way."""
    lib.aioze_heed_gate(_bridge_function("aiozeCudaGate", "void *(*)(void)")())


@cache
def _stall_query() -> Callable[[], bool]:
    """Return `aiozeCudaIsStalled` as a function that keeps the GIL.

    A call through cffi would release the GIL, and the loop might then wait for its next turn.
    """
    address = ffi.cast("uintptr_t", _bridge_function("aiozeCudaIsStalled", "void *"))
    return ctypes.PYFUNCTYPE(ctypes.c_bool)(int(address))


def is_stalled() -> bool:
    """Whether a call to NVIDIA's driver might now block until every running kernel has ended."""
    return _stall_query()()


class Hold(Resource):
    """Keeps stalling calls off one GPU, for a kernel that may wait for the host.

    While the hold is taken, no stalling call begins on the GPU. The hold is ready once the calls
    that had already begun have ended.
    """

    def __init__(
        self, hardware: Hardware, threads: Workers, soon: Callable[[partial[None]], None]
    ) -> None:
        super().__init__()
        add_holds = _bridge_function("aiozeCudaHold", "int (*)(ze_device_handle_t, int)")
        wait = _bridge_function("aiozeCudaAwaitHold", "void (*)(ze_device_handle_t)")
        self._add_holds = partial(add_holds, hardware.device)
        self._wait_for_stalling_calls = partial(wait, hardware.device)
        self._threads = threads
        self._soon = soon
        self._taken = threading.Lock()
        """Serves as an atomic flag, which is locked while the hold is taken. Nobody waits on it."""

    def take(self) -> None:
        """Take the hold unless it is taken already, and find out whether it is ready."""
        is_new = self._taken.acquire(blocking=False)
        stalling_calls = self._add_holds(1 if is_new else 0)
        self.is_ready = not stalling_calls

    def release(self) -> None:
        """Release the hold if it is taken. Any thread may call this."""
        self.is_ready = True
        try:
            self._taken.release()  # Of two threads that race here, only one succeeds.
        except RuntimeError:
            return
        self._add_holds(-1)

    def _make(self) -> None:
        self._threads.submit(
            self._wait_for_stalling_calls, lambda _, error: self._answer(error, self._soon)
        )

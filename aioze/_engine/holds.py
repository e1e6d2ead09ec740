"""Deals with the calls of NVIDIA's driver that wait for every kernel. See `cuda/holds.c`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from .._discovery.drivers import bundled_path
from .._loop.workers import Workers
from .._native._binding import lib
from .._ze.hardware import Hardware
from .._ze.library import Library
from .resources import Resource


@cache
def _bridge() -> tuple[Any, Any]:
    library = Library(bundled_path("cuda"))
    return (
        library.function("aiozeCudaHold", "int (*)(ze_device_handle_t, int)"),
        library.function("aiozeCudaAwaitHold", "void (*)(ze_device_handle_t)"),
    )


@cache
def _gate() -> Any:
    """A `struct gate`, which begins with the number of those calls that are under way."""
    return Library(bundled_path("cuda")).function("aiozeCudaGate", "int *(*)(void)")()


def heed_gate() -> None:
    """From now on, no loop calls a driver while one of those calls is under way."""
    lib.aioze_heed_gate(_gate())


def is_stalled() -> bool:
    """Whether a call to NVIDIA's driver might now block until every running kernel has ended."""
    return bool(_gate()[0])


class Hold(Resource):
    """While it is taken, no free and no loading of a module begins on the GPU. It is ready once
    those that had begun are over."""

    def __init__(
        self, hardware: Hardware, threads: Workers, soon: Callable[[partial[None]], None]
    ) -> None:
        super().__init__()
        change, wait = _bridge()
        self._change, self._wait = partial(change, hardware.device), partial(wait, hardware.device)
        self._threads, self._soon = threads, soon
        self._taken: list[None] = []

    def take(self) -> None:
        """It may be repeated."""
        more, self._taken[:] = not self._taken, [None]
        self.is_ready = not self._change(more)

    def release(self) -> None:
        """It may be repeated, and any thread may call it."""
        self.is_ready = True
        try:
            self._taken.pop()  # Atomic: of two threads, only one gets it.
        except IndexError:
            return
        self._change(-1)

    def _make(self) -> None:
        self._threads.submit(self._wait, lambda _, error: self._answer(error, self._soon))

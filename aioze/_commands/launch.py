"""Kernel launches."""

from __future__ import annotations

from typing import Any

from .._native._binding import lib
from .._programs.arguments import Bound
from .._programs.module import Kernel
from .._ze.library import Handle
from .command import Command
from .engines import Lane
from .scheduler import Scheduler

_append_launch = lib.aioze_ring_launch


class Launch(Command):
    """A kernel's arguments are state of its handle, so they are set only at the append."""

    title = "launch"

    def prepare(self, kernel: Kernel, grid: bytes, bound: Bound, lane: Lane) -> None:
        """It stands in for `__init__`, whose call would cost more than this does."""
        if grid:
            self._set_up(bound.reads, bound.writes, lane, kernel)
        else:
            self._set_up((), (), None, None)
        self.overwrites = False
        self.migrates = bound.migrates
        self._layout, self._grid, self._values = bound.layout, grid, bound.values

    def append(self, ring: Handle, staging: int) -> int:
        return _append_launch(ring, self.keep._handle, self._layout, self._grid, self._values)


def plan_launch(
    scheduler: Scheduler, kernel: Kernel, size: Any, group: Any, args: tuple[Any, ...]
) -> Launch:
    if type(kernel) is not Kernel:
        raise TypeError(f"launch takes a Kernel, module['name'], not {type(kernel).__name__}")
    binder = kernel._binder
    if binder._allocator is not scheduler.allocator:
        raise ValueError(f"the kernel {kernel.name} was built for another device")
    grids = kernel._grids
    grid = grids.get(size) if type(size) is int and group is None else None
    if grid is None:
        grid = kernel._grid(size, group)
    launch = Launch.__new__(Launch)
    launch.prepare(kernel, grid, binder.bind(args), scheduler.engines.compute)
    return launch

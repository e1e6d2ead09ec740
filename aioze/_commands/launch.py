"""Kernel launches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._errors import UnsupportedError
from .._memory.buffer import Buffer
from .._native._binding import lib
from .._programs.arguments import Bound
from .._programs.grid import as_triple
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

    def recordable(self) -> bool:
        """Whether `append` may put it in a regular list. Ask before it is submitted."""
        return bool(self._grid) and not self.migrates and not self.keep._binder._prints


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


def capture_options(offset: Any, constants: Any, reaches: Any) -> tuple[Any, ...]:
    """Copies that the caller cannot change or exhaust, since a plan may be made again."""
    if constants is not None and not isinstance(constants, Mapping):
        raise TypeError(f"constants maps ids to values, and is not a {type(constants).__name__}")
    if isinstance(reaches, Buffer):
        raise TypeError("reaches takes an iterable of buffers: write reaches=[buffer]")
    return (
        None if offset is None else as_triple(offset, "offset", fill=0),
        dict(constants or {}),
        () if reaches is None else tuple(reaches),
    )


def plan_special_launch(scheduler: Scheduler, *arguments: Any) -> Launch:
    raise UnsupportedError("a launch takes no options but group and after")

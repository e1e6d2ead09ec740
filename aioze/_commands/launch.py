from typing import Any

from .._native._binding import lib
from .._programs.module import Kernel
from .._ze.library import Handle
from .appends import migrates
from .command import Command
from .engines import Lane


class Launch(Command):
    """A kernel's arguments are state of its handle, so they are set only at the append."""

    __slots__ = ("migrates",)

    title = "launch"
    overwrites = False

    def __init__(self, kernel: Kernel, grid: bytes, args: tuple[Any, ...], lane: Lane) -> None:
        layout, values, reads, writes = kernel._bind(args)
        if not grid:
            reads, writes = [], []
        Command.__init__(
            self, reads, writes, lane if grid else None, (kernel, layout, grid, values)
        )
        self.migrates = kernel._allocator.has_migrating and migrates(*reads, *writes)

    def append(self, ring: Handle, staging: int) -> int:
        kernel, layout, grid, values = self.keep
        return lib.aioze_ring_launch(ring, kernel._handle, layout, grid, values)

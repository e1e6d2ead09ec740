"""Kernel launches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._errors import DeviceLostError, copy_of
from .._memory.buffer import Buffer
from .._native._binding import lib
from .._programs.arguments import Binder, Bound
from .._programs.entry import Entry
from .._programs.grid import Triple, as_triple
from .._programs.module import Kernel
from .._programs.request import Request
from .._ze.library import Handle
from .command import Command
from .feeder import Feeder
from .lanes import Lane
from .scheduler import Scheduler
from .settings import all_of

_append_launch = lib.aioze_ring_launch


class Launch(Command):
    """A kernel's arguments are state of its handle, so they are set only at the append."""

    title = "launch"

    def prepare(self, keep: Any, grid: bytes, binder: Binder, bound: Bound, lane: Lane) -> None:
        """It stands in for `__init__`, whose call would cost more than this does."""
        if grid:
            self._set_up(bound.reads, bound.writes, lane, keep)
        else:
            self._set_up((), (), None, None)
        self.overwrites = False
        self.migrates = bound.migrates
        self._prints = binder._prints
        self._layout, self._grid, self._values = bound.layout, grid, bound.values

    def append(self, ring: Handle, staging: int) -> int:
        return _append_launch(ring, self.keep.handle, self._layout, self._grid, self._values)

    def offer(self, feeder: Feeder) -> bool:
        if self.migrates or type(self) is not Launch:
            feeder.end_run()
            return False
        entry = self.keep
        return feeder.take(entry.packed_handle, self._grid, self._layout, self._values)

    def recordable(self) -> bool:
        """Whether `append` may put it in a regular list. Ask before it is submitted."""
        return bool(self._grid) and not self.migrates and not self._prints


class PrintingLaunch(Launch):
    def fired(self, error: BaseException | None) -> None:
        if self._prints:
            lib.aioze_flush_output()
        super().fired(error)


class SpecialLaunch(PrintingLaunch):
    """It keeps a `Request`, and holds its place in the order while the variant is made."""

    _asked = False

    def advance(self) -> None:
        request = self.keep
        if request is None or request.entry is not None:
            super().advance()
        elif not self._asked:
            self._asked = True
            if (entry := request.loaded.entries.get(request.variant)) is not None:
                self._made(entry, None)
            else:
                request.loaded.request(request.variant, request.first, self._made)

    def _made(self, entry: Entry | None, error: BaseException | None) -> None:
        scheduler = self.scheduler
        if isinstance(error, DeviceLostError):
            scheduler.engines.lose(error)
        if self.done:
            return
        if error is not None:
            error = copy_of(error)
        else:
            try:
                self.keep.settle(entry)
            except Exception as refusal:
                error = refusal
        if error is None:
            self.advance()
        else:
            self.abort(scheduler.failures.add(error, self.queue))

    def append(self, ring: Handle, staging: int) -> int:
        request = self.keep
        arguments = self._layout, request.grid, self._values, request.offset, request.cooperative
        return int(lib.aioze_ring_launch_special(ring, request.entry.handle, *arguments))

    def recordable(self) -> bool:
        # Some of Intel's drivers refuse a list that mixes cooperative launches with others, and a
        # CUDA graph does not keep a cache preference.
        request = self.keep
        return (
            super().recordable()
            and request.entry is not None
            and not (request.cooperative or request.variant.cache)
        )


def _unfit(kernel: object) -> Exception:
    if type(kernel) is not Kernel:
        return TypeError(f"launch takes a Kernel, module['name'], not {type(kernel).__name__}")
    if kernel._entry is None:
        return kernel._unloaded()
    return ValueError(f"the kernel {kernel.name} was built for another device")


def plan_launch(
    scheduler: Scheduler, kernel: Kernel, size: Any, group: Any, args: tuple[Any, ...]
) -> Launch:
    entry = kernel._entry if type(kernel) is Kernel else None
    if entry is None:
        raise _unfit(kernel)
    binder = entry.binder
    if binder._allocator is not scheduler.allocator:
        raise _unfit(kernel)
    grids = entry.grids
    grid = grids.get(size) if type(size) is int and group is None else None
    if grid is None:
        grid = entry.grid(size, group)
    bound = binder.bind(args)
    if bound.wide:
        return plan_special_launch(scheduler, kernel, size, group, args, None, {}, (), False, None)
    launch = PrintingLaunch.__new__(PrintingLaunch) if binder._prints else Launch.__new__(Launch)
    launch.prepare(entry, grid, binder, bound, scheduler.engines.compute)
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
        () if reaches is None else all_of(Buffer, reaches, "reaches takes buffers"),
    )


def plan_special_launch(
    scheduler: Scheduler,
    kernel: Kernel,
    size: Any,
    group: Any,
    args: tuple[Any, ...],
    offset: Triple | None,
    constants: Mapping[int, object],
    reaches: tuple[Any, ...],
    cooperative: bool,
    cache: str | None,
) -> Launch:
    entry = kernel._entry if type(kernel) is Kernel else None
    if entry is None or entry.binder._allocator is not scheduler.allocator:
        raise _unfit(kernel)
    binder = entry.binder
    request = Request(kernel, size, group, args, offset, cooperative)
    bound = binder.bind(args)
    indirect = binder.reach(bound, reaches)
    request.choose(constants, bound.wide, indirect, cache)
    launch = SpecialLaunch.__new__(SpecialLaunch)
    lane = scheduler.engines.compute
    if indirect & lib.ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED and bound.migrates:
        # Intel's lists keep that flag until they are reset. On an immediate one, every later
        # append would move all shared memory to the device, on the loop.
        lane = scheduler.engines.computing("normal", batched=True)
    launch.prepare(request, request.grid, binder, bound, lane)
    if cooperative and lane.route.batched:
        # Intel's older drivers refuse it beside other launches, and this gets it its own batch.
        launch.migrates = True
    return launch

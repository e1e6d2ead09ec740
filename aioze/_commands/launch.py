"""Kernel launches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._engine.phases import pack_head, rerouted
from .._engine.resources import Lane, Route
from .._errors import DeviceLostError, copy_of, name_given
from .._memory.buffer import Buffer
from .._native._binding import lib
from .._order.command import Command
from .._programs.arguments import Bound
from .._programs.clusters import cluster_tail
from .._programs.entry import EntryPoint
from .._programs.grid import Triple, as_triple
from .._programs.module import Kernel
from .._programs.request import Request
from .._settings import all_of
from .barrier import Nothing
from .channel import Channel
from .runtime import Runtime

_LAUNCH, _FIRST_LANE, _MAY_BLOCK = lib.AIOZE_DO_LAUNCH, lib.AIOZE_FIRST_LANE, lib.AIOZE_MAY_BLOCK


class Launch(Command):
    """One launch of a kernel. The dispatcher sets the arguments from its program, at the append."""

    title = "launch"

    def prepare(self, keep_alive: Any, entry: EntryPoint, bound: Bound, route: Route) -> None:
        """Initialize the launch. This stands in for `__init__`, which costs more to call."""
        self._set_up(bound.reads, bound.writes, None, keep_alive)
        self.overwrites = False
        self.route, self.prints = route, entry.prints
        # No hazard covers a module's globals, and printed lines should keep their order.
        self.flags = _FIRST_LANE if entry.shares_state or entry.prints else 0
        if bound.migrates:
            self.flags |= _MAY_BLOCK

    def take_priority(self, route: Route) -> None:
        if self.route.batches != route.batches:  # It must stay on its kind of list.
            return
        self.route, self.resources = route, (route,)
        if self.program is not None:
            self.program = rerouted(self.program, route.address)

    def _note_lane(self, lane: Lane | None) -> None:
        """Set `lane` for a subclass, which cannot set a field of compiled code."""
        self.lane = lane

    def is_encodable(self) -> bool:
        """Whether its program may go into a graph's regular list. Ask before it is submitted."""
        return not (self.flags & _MAY_BLOCK or self.prints)


class PrintingLaunch(Launch):
    """A launch that flushes the output of `printf` when it ends, if its kernel has any."""

    def finish(self, error: BaseException | None) -> None:
        if self.prints:
            lib.aioze_flush_output()
        super().finish(error)


class SpecialLaunch(PrintingLaunch):
    """A launch with options, whose `keep_alive` is their `Request`.

    If those need a variant of the kernel that is not built yet, it has no program at first, and
    holds its place in the order during the build.
    """

    _has_requested_variant = False
    bound: Bound
    tail = b""
    """The bytes of its program after the arguments' values: its cluster's shape, if it has one."""

    def advance(self) -> None:
        request = self.keep_alive
        if request is None or self.program is not None or self.scheduler.is_lost:
            super().advance()
        elif not self._has_requested_variant:
            self._has_requested_variant = True
            if (entry := request.loaded.entries.get(request.variant)) is not None:
                self._variant_built(entry, None)
            else:
                request.loaded.request(request.variant, request.first, self._variant_built)

    def _variant_built(self, entry: EntryPoint | None, error: BaseException | None) -> None:
        scheduler = self.scheduler
        if isinstance(error, DeviceLostError):
            scheduler.engines.lose(error)
        if self.done:
            return
        if error is not None:
            error = copy_of(error)
        else:
            try:
                self.keep_alive.settle(entry)
            except Exception as refusal:
                error = refusal
        if error is None:
            self.write_program()
            self.advance()
        else:
            self.abort(scheduler.failures.add(error, self.queue))

    def write_program(self) -> None:
        request, flags, bound = self.keep_alive, self.flags, self.bound
        if self.tail:
            flags |= lib.AIOZE_CLUSTERED
        if request.offset is not None:
            flags |= lib.AIOZE_OFFSET
        if request.cooperative:
            flags |= lib.AIOZE_COOPERATIVE | lib.AIOZE_EXCLUSIVE | _FIRST_LANE
            # Intel's older drivers refuse it beside other launches. The flag gets it its own batch.
            if self.route.batches:
                flags |= _MAY_BLOCK
        words = self.route.address, request.entry.address, *(request.offset or (0, 0, 0))
        head = pack_head(_LAUNCH, flags, 0, *words)
        self.program = b"".join((head, request.grid, bound.layout, bound.values, self.tail))

    def is_encodable(self) -> bool:
        # Some of Intel's drivers refuse a list that mixes cooperative launches with others, and a
        # CUDA graph does not keep a cache preference.
        request = self.keep_alive
        return (
            super().is_encodable()
            and request.entry is not None
            and not (request.cooperative or request.variant.cache)
        )


class PipeLaunch(SpecialLaunch):
    """A launch that takes pipes. It enrols with them when it is submitted, not when planned."""

    channels: tuple[Channel, ...] = ()
    """Its pipes' channels. They are dropped when it is done, as its operation may live on."""

    def enrol_with_pipes(self) -> None:
        if self.bound.pipes:
            self.channels, self.bound.pipes = tuple(dict.fromkeys(self.bound.pipes)), ()
            for channel in self.channels:
                channel.enrol(self)

    def advance(self) -> None:
        self.enrol_with_pipes()
        if self.done:
            self.channels = ()
        super().advance()

    def may_be_published(self) -> bool:
        """Take the pipes' holds. Before now, the launch might wait for a call that they put off."""
        for channel in self.channels:
            channel.note_start()
        self.resources = self.route, *(each.hold for each in self.channels if each.hold is not None)
        return True

    def finish(self, error: BaseException | None) -> None:
        self.channels = ()
        super().finish(error)

    def is_encodable(self) -> bool:
        return False


def _kernel_error(kernel: object) -> Exception:
    """Return the error for a value that is not a loaded kernel of the launch's device."""
    if type(kernel) is not Kernel:
        return TypeError(f"launch takes a Kernel, module['name'], not {name_given(kernel)}")
    if kernel._entry is None:
        return kernel._unloaded()
    return ValueError(
        f"the kernel {kernel.name} was built for another device; compile it on this one"
    )


def plan_launch(
    runtime: Runtime, kernel: Kernel, size: Any, group: Any, args: tuple[Any, ...]
) -> Command:
    """Plan a launch without options. This is the hot path."""
    entry = kernel._entry if type(kernel) is Kernel else None
    if entry is None:
        raise _kernel_error(kernel)
    binder = entry.binder
    if binder._allocator is not runtime.allocator:
        raise _kernel_error(kernel)
    grids = entry.grids
    grid = None
    if type(size) is int and (group is None or type(group) is int):
        grid = grids.get(size if group is None else (size, group))
    if grid is None:
        grid = entry.grid(size, group)
    bound = binder.bind(args)
    if bound.wide or bound.pipes or runtime.guard is not None:
        return plan_special_launch(
            runtime, kernel, size, group, args, None, {}, (), None, False, None
        )
    if not grid:
        return Nothing("launch")
    route = runtime.engines.compute
    launch = PrintingLaunch.__new__(PrintingLaunch) if entry.prints else Launch.__new__(Launch)
    launch.prepare(entry, entry, bound, route)
    head = pack_head(_LAUNCH, launch.flags, 0, runtime.compute_address, entry.address, 0, 0, 0)
    launch.program = b"".join((head, grid, bound.layout, bound.values))
    return launch


def copied_options(offset: Any, constants: Any, reaches: Any, cluster: Any) -> tuple[Any, ...]:
    """Copy the options, so that the caller cannot change or exhaust what a graph plans again."""
    if constants is not None and not isinstance(constants, Mapping):
        raise TypeError(f"constants maps ids to values, and is not a {type(constants).__name__}")
    if isinstance(reaches, Buffer):
        raise TypeError("reaches takes an iterable of buffers: write reaches=[buffer]")
    return (
        None if offset is None else as_triple(offset, "offset", fill=0),
        dict(constants or {}),
        () if reaches is None else all_of(Buffer, reaches, "reaches takes buffers"),
        None if cluster is None else as_triple(cluster, "cluster"),
    )


def plan_special_launch(
    runtime: Runtime,
    kernel: Kernel,
    size: Any,
    group: Any,
    args: tuple[Any, ...],
    offset: Triple | None,
    constants: Mapping[int, object],
    reaches: tuple[Any, ...],
    cluster: Triple | None,
    cooperative: bool,
    cache: str | None,
) -> Command:
    """Plan a launch that has options, pipes, a guard or a buffer too large for 32-bit offsets."""
    entry = kernel._entry if type(kernel) is Kernel else None
    if entry is None or entry.binder._allocator is not runtime.allocator:
        raise _kernel_error(kernel)
    binder = entry.binder
    request = Request(kernel, size, group, args, offset, cooperative)
    bound = binder.bind(args)
    indirect = binder.reach(bound, reaches)
    for channel in bound.pipes:
        # The state counts as written, which orders the pipe's launches. It points to the words.
        binder.reach(bound, (channel.state,))
        flags = binder.reach(bound, (channel.words,))
        if not channel.is_live:  # Only Intel's driver has to be told of that indirect access.
            indirect |= flags
    request.choose(constants, bound.wide, indirect, cache)
    tail = b""
    if cluster is not None:
        tail = cluster_tail(entry, request.grid, cluster, args)
    if not request.grid:
        return Nothing("launch")
    route = runtime.engines.compute
    if indirect & lib.ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED and bound.migrates:
        # Intel's lists keep that flag until they are reset. On an immediate one, every later
        # append would move all shared memory to the device.
        route = runtime.engines.computing("normal", batches=True)
    special: SpecialLaunch | None = None
    if runtime.guard is not None:
        special = runtime.guard.new_launch(runtime, binder, args, reaches)
    if special is None:
        kind = PipeLaunch if bound.pipes else SpecialLaunch
        special = kind.__new__(kind)
    launch: Launch = special  # Compiled code needs this type to call `prepare`.
    launch.prepare(request, entry, bound, route)
    if bound.pipes and bound.pipes[0].is_live:
        launch.flags |= lib.AIOZE_MAY_WAIT
    special.bound, special.tail, special.resources = bound, tail, (route,)
    if request.entry is not None:
        special.write_program()
    return special

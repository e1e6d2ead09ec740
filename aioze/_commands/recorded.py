"""Regular lists that are recorded off the loop, and then run as one append."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from .._loop.adapter import Finished
from .._loop.exiting import finalizer
from .._memory.buffer import Buffer
from .._memory.region import Region
from .._native._binding import ffi, lib
from .._ze.library import Handle
from .._ze.lists import NativeList
from .appends import migrates
from .command import Command
from .host_task import is_async
from .lanes import Job

if TYPE_CHECKING:
    from .scheduler import Scheduler


class Recording:
    """A regular list. Whatever runs it holds this, and dropping this destroys the list."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._lists = scheduler.engines.context.lists
        self._native: NativeList | None = None

    def record(self, write: Callable[[NativeList], object], finished: Finished) -> None:
        """Call `write` in a thread, close the list, and call `finished` with what it returned."""
        engines, ordinal = self._scheduler.engines, self._scheduler.engines.compute.route.ordinal

        def fill() -> object:
            self._native = self._lists.begin_recording(ordinal)
            return write(self._native)

        def close(value: object) -> object:
            assert self._native is not None
            self._lists.end_recording(self._native)
            return value

        def filled(value: object, error: BaseException | None) -> None:
            if error is None:  # Closing may be slow, so launches do not wait for it.
                engines.threads.submit(partial(close, value), finished)
            else:
                finished(None, error)

        engines.lend_kernels(fill, filled)

    def append(self, ring: Handle) -> int:
        assert self._native is not None
        return lib.aioze_ring_execute(ring, self._native.handle)

    @finalizer
    def __del__(self) -> None:
        if self._native is not None:
            self._scheduler.poller.post(partial(_destroy, self._scheduler, self._native))


def _destroy(scheduler: Scheduler, native: NativeList) -> None:
    def finished(_: object, error: BaseException | None) -> None:
        if error is not None:
            scheduler.failures.report_error(error)

    if not scheduler.allocator.pool.frozen:  # Or else closing destroys it.
        scheduler.threads.submit(partial(scheduler.engines.context.lists.destroy, native), finished)


class _Execution(Job):
    __slots__ = ("_command", "_recording")

    def __init__(self, recording: Recording, command: Command) -> None:
        super().__init__()
        self.executes, self.migrates = True, migrates(*command.reads, *command.writes)
        self._recording = recording
        self._command = command

    def append(self, ring: Handle, staging: int) -> int:
        return self._recording.append(ring)

    def fired(self, error: BaseException | None) -> None:
        self._command.fired(error)


class NativeCall(Command):
    """Other code appends to a fresh list, which then runs."""

    __slots__ = ()

    title = "native call"

    def begin(self) -> None:
        recording, lists = Recording(self.scheduler), self.scheduler.engines.context.lists

        def write(native: NativeList) -> object:
            lists.barrier(native)
            return self.keep[0](int(ffi.cast("uintptr_t", native.handle)))

        def recorded(value: Any, error: BaseException | None) -> None:
            if error is not None:
                self.fired(error)
                return
            self.value = value
            priority = "normal" if self.queue.lane is None else self.queue.lane.route.priority
            lane = self.scheduler.engines.computing(priority, executes=True)
            lane.submit(_Execution(recording, self))

        recording.record(write, recorded)


def plan_native(
    scheduler: Scheduler, function: Callable[[int], object], buffers: tuple[Buffer, ...]
) -> Command:
    if not callable(function):
        raise TypeError(f"native takes a function, not {type(function).__name__}")
    if is_async(function):
        raise TypeError("native takes a plain function, which runs in a thread")
    reads: list[Region] = []
    writes: list[Region] = []
    for buffer in buffers:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"native takes buffers after its function, not {type(buffer).__name__}")
        region = buffer._own_region(scheduler.allocator, "native")
        if region.nbytes:
            (reads if buffer._readonly else writes).append(region)
    command = NativeCall(tuple(reads), tuple(writes), None, (function,))
    command.overwrites = False
    return command

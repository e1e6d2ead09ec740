"""Regular lists that are encoded off the loop and run as one append, and the `native` command."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .._engine.phases import pack_head
from .._engine.resources import Route
from .._errors import name_given
from .._loop.adapter import Finished
from .._loop.exiting import finalizer
from .._memory.buffer import Buffer
from .._memory.region import Region
from .._native._binding import lib
from .._order.command import Command
from .._ze.library import as_number
from .._ze.lists import NativeList, Priority
from .copy.sides import blocking_flag
from .host_task import is_async
from .runtime import Runtime


class RegularList:
    """A regular list. Whatever runs it must hold this object, whose finalizer destroys it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._native: NativeList | None = None

    def encode(self, write: Callable[[NativeList], object], finished: Finished) -> None:
        """Call `write` in a thread, close the list, and call `finished` with what it returned."""
        engines, lists = self._runtime.engines, self._runtime.context.lists

        def write_and_close() -> object:
            self._native = lists.begin_encoding(engines.compute.group.ordinal)
            with engines.borrowing_kernels():
                value = write(self._native)
            lists.end_encoding(self._native)  # Closing may be slow, and launches need not wait.
            return value

        self._runtime.threads.submit(write_and_close, finished)

    def program(self, route: Route, flags: int) -> bytes:
        """Return the program that runs the list, once that has been encoded."""
        assert self._native is not None
        handle = as_number(self._native.handle)
        return pack_head(lib.AIOZE_DO_EXECUTE, flags, 0, route.address, handle, 0, 0, 0)

    @finalizer
    def __del__(self) -> None:
        if self._native is not None:
            self._runtime.poller.post(partial(_destroy, self._runtime, self._native))


def _destroy(runtime: Runtime, native: NativeList) -> None:
    def finished(_: object, error: BaseException | None) -> None:
        if error is not None:
            runtime.scheduler.failures.report_error(error)

    if not runtime.allocator.pool.frozen:  # Otherwise closing the device destroys the list.
        runtime.threads.submit(partial(runtime.context.lists.destroy, native), finished)


class NativeCommand(Command):
    """A list that the user's function appends to. No kernel of its priority runs beside it."""

    __slots__ = ("_priority", "_runtime")

    title = "native call"

    def __init__(
        self,
        runtime: Runtime,
        function: Callable[[int], object],
        reads: tuple[Region, ...],
        writes: tuple[Region, ...],
    ) -> None:
        super().__init__(reads, writes, None, function)
        self.overwrites = self.events_time_work = False
        self._runtime = runtime
        self._priority: Priority = "normal"

    def take_priority(self, route: Route) -> None:
        self._priority = route.priority

    def begin(self) -> None:
        function, lists = self.keep_alive, self._runtime.context.lists

        def write(native: NativeList) -> object:
            lists.barrier(native)
            return function(as_number(native.handle))

        self.keep_alive = RegularList(self._runtime)
        self.keep_alive.encode(write, self._encoded)

    def _encoded(self, value: Any, error: BaseException | None) -> None:
        self.value = value
        self._publish_list(None, error)

    def _publish_list(self, _: None, error: BaseException | None) -> None:
        """Publish the encoded list, once its route is ready."""
        if self.done:  # An interruption has ended it.
            return
        if error is not None or self.scheduler.is_lost:
            self.finish(error or self.loss())
            return
        route = self._runtime.engines.computing(self._priority, executes=True)
        if not route.is_ready:
            route.request(self._publish_list)
            return
        flags = lib.AIOZE_FIRST_LANE | lib.AIOZE_EXCLUSIVE
        for region in (*self.reads, *self.writes):
            flags |= blocking_flag(region)
        self.publish(self.keep_alive.program(route, flags), [])


def plan_native(
    runtime: Runtime, function: Callable[[int], object], buffers: tuple[Buffer, ...]
) -> Command:
    if not callable(function):
        raise TypeError(f"native takes a function, not {type(function).__name__}")
    if is_async(function):
        raise TypeError("native takes a plain function, which runs in a thread")
    reads: list[Region] = []
    writes: list[Region] = []
    for buffer in buffers:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"native takes buffers after its function, not {name_given(buffer)}")
        region = buffer._own_region(runtime.allocator, "native")
        if region.nbytes:
            (reads if buffer._readonly else writes).append(region)
    return NativeCommand(runtime, function, tuple(reads), tuple(writes))

"""One device in the dispatcher: which routes it has, and whether it is lost."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle, islice

from .._errors import DeviceLostError, Error, UnsupportedError
from .._loop.workers import Workers
from .._native._binding import ffi, lib
from .._settings import Settings
from .._ze.context import Context
from .._ze.hardware import INTEL, Hardware, QueueGroup
from .._ze.library import as_number, text
from .._ze.lists import Priority
from .dispatcher import Dispatcher, Report
from .holds import install_gate
from .resources import Lane, LaneMaker, Route, allocated
from .timing import Clock

_REASONS_TO_GIVE_UP = {
    lib.AIOZE_BATCH_REFUSED: "a batch was refused",
    lib.AIOZE_UNRESPONSIVE: "the device takes no commands",
}


class _UnresponsiveError(DeviceLostError):
    """aioze has given up on the device, although the driver has not."""


def _appends_lists(hardware: Hardware) -> bool:
    """Whether an immediate list of this device can run a regular list."""
    listed = "ZE_experimental_immediate_command_list_append" in hardware.extensions
    return listed and hardware.api.has("zeCommandListImmediateAppendCommandListsExp")


class Engines:
    """One device in the dispatcher. Built in a worker thread; after that only its loop touches it.

    Kernels take the route `compute`, uploads `up`, downloads `down`, and copies and fills within
    the device `across`. Where the device has no copy engine, all four are the same route.
    """

    def __init__(
        self, context: Context, dispatcher: Dispatcher, threads: Workers, settings: Settings
    ) -> None:
        hardware = context.hardware
        self.context, self.dispatcher = context, dispatcher
        self.lost: DeviceLostError | None = None
        self.stopped = False
        """Whether the driver itself said that the device is lost, so that nothing runs on it."""
        self.interrupted = False
        """Whether the loss was an exception in the bookkeeping, which left something half done."""
        self.on_lost: Callable[[], None] = lambda: None
        self.clock = Clock(hardware, threads) if settings.profile else None
        self.is_like_intel = hardware.vendor_id == INTEL or hardware.chip is not None
        is_gpu = hardware.type == lib.ZE_DEVICE_TYPE_GPU
        self.runs_ahead = is_gpu and not (self.is_like_intel or settings.profile or settings.serial)
        """Whether `from_host` may return before its copy has ended. That needs a compute lane
        whose copies are as good as a copy lane's."""
        if "AIOZE_driver_cuda" in hardware.extensions:
            install_gate()
        self.lanes: dict[int, Lane] = {}
        handles = context.api.table, hardware.driver, hardware.device, context.handle
        native = allocated(lib.aioze_device_new(dispatcher.native, *handles, settings.profile))
        self.native = ffi.gc(native, lib.aioze_device_free)
        self.address = as_number(native)
        soon = dispatcher.poller.soon
        self.maker = LaneMaker(self.native, context, threads, soon, settings.profile, self.lanes)
        groups = [group for group in hardware.groups if group.engines]
        compute = next((group for group in groups if group.computes), None)
        if compute is None:
            raise UnsupportedError(f"{hardware.name} has no compute engine")
        self._compute_group = compute
        self._kernels_at_once = min(compute.engines, settings.concurrent_kernels or compute.engines)
        self._batches = settings.lists == "regular" or (
            settings.lists == "auto" and not hardware.trusts_immediate_lists
        )
        self._computing: dict[tuple[Priority, bool], Route] = {}
        """The compute routes, by priority and by whether they batch."""
        self.compute = self.computing("normal")
        self.spare_routes: list[Route] = []
        """The routes from `private_route` that their users have given back."""
        self.up, self.down, self.across = self._copy_routes(groups)
        for route in dict.fromkeys((self.compute, self.up, self.down, self.across)):
            route.open_lane()
            route.is_ready = True

    def _copy_routes(self, groups: list[QueueGroup]) -> list[Route]:
        """Return the routes for uploads, downloads and work within the device."""
        # The copy group with one queue is the main engine; one with several holds the link engines.
        copying = [group for group in groups if group.copies and not group.computes]
        engines = [
            (group, range(index, index + 1))
            for group in sorted(copying, key=lambda group: group.engines > 1)
            for index in range(group.engines)
        ]
        # Within the device, Intel's compute engine is the faster one, and many of its cards have
        # one copy engine, where such work would hold up every transfer.
        count = 2 if self.is_like_intel else 3
        routes = [
            Route(self.maker, group, indices, "normal", self._batches)
            for group, indices in islice(cycle(engines), count)
        ]
        return routes + [self.compute] * (3 - len(routes))

    def computing(self, priority: Priority, executes: bool = False, batches: bool = False) -> Route:
        """Return the compute route of a priority. With `executes`, it can run regular lists."""
        batches |= self._batches or (executes and not _appends_lists(self.context.hardware))
        if (priority, batches) not in self._computing:
            group = self._compute_group
            count = self._kernels_at_once if batches == self._batches else 1
            indices = range(group.first_index, group.first_index + count)
            route = Route(self.maker, group, indices, priority, batches)
            self._computing[priority, batches] = route
        return self._computing[priority, batches]

    def private_route(self) -> Route:
        """Return a compute route of one lane, for the caller alone. Opening the lane blocks."""
        with suppress(IndexError):
            return self.spare_routes.pop()
        group = self._compute_group
        route = Route(
            self.maker, group, range(group.first_index, group.first_index + 1), "normal", False
        )
        route.open_lane()
        route.is_ready = True
        return route

    def attach(self) -> None:
        """Join the dispatcher, once the device has opened. Call it on the loop."""
        lib.aioze_device_attach(self.native)
        self.dispatcher.devices.append(self._read_news)
        self.context.api.on_lost = self._lose_soon

    def open_no_more_lanes(self) -> None:
        """Stop the routes from growing, so that no thread makes a list on a released device."""
        for route in self._computing.values():
            route.stop_growing()

    def detach(self) -> None:
        """Give up all steps, and block until the dispatcher has let go. Any thread may call it."""
        if self._read_news in self.dispatcher.devices:
            lib.aioze_device_detach(self.native)

    def forget(self) -> None:
        """Stop hearing the dispatcher's news, once the device is released."""
        self.dispatcher.devices.remove(self._read_news)

    def recall(self) -> None:
        """Make the dispatcher return every step of this device that has not started."""
        lib.aioze_device_recall(self.native)

    @contextmanager
    def borrowing_kernels(self) -> Iterator[None]:
        """Keep all others from setting a kernel's arguments. This blocks, so use it in a thread."""
        lib.aioze_borrow_kernels(self.native)
        try:
            yield
        finally:
            lib.aioze_return_kernels(self.native)

    def error_in(self, report: Report) -> Error:
        return self.context.api.error(text(report.call), report.result, text(report.description))

    def _read_news(self) -> None:
        """Find out whether this device is the one that was lost or that wants a lane."""
        if self.lost is not None:
            return
        report = ffi.new("struct aioze_report *")
        lib.aioze_device_report(self.native, report)
        if report.state == lib.AIOZE_NOT_LOST:
            for route in self._computing.values():
                route.grow_if_wanted()
        elif report.state != lib.AIOZE_LOST_BY_PYTHON:
            error = self.error_in(report)
            why = _REASONS_TO_GIVE_UP.get(report.state)
            self.lose(error if why is None else _UnresponsiveError(f"{why}: {error}"))

    def _lose_soon(self, error: DeviceLostError) -> None:
        """Lose the device in a later turn, after some driver call has said that it is lost.

        That call may be in the middle of a command's bookkeeping, or in another thread.
        """
        poller = self.dispatcher.poller
        (poller.soon if poller.on_loop() else poller.post)(partial(self.lose, error))

    def lose(self, cause: Error) -> None:
        """Count the device as lost from now on, which fails all its unfinished commands."""
        if self.lost is not None:
            return
        says_lost = isinstance(cause, DeviceLostError)
        self.stopped = type(cause) is DeviceLostError
        self.lost = DeviceLostError(str(cause) if says_lost else f"the device is lost: {cause}")
        lib.aioze_device_lose(self.native)
        self.on_lost()
        self.dispatcher.poller.kick()

"""Which routes a device has, and its loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from .._errors import DeviceLostError, Error, UnsupportedError
from .._loop.workers import Workers
from .._native._binding import ffi, lib
from .._settings import Settings
from .._ze.context import Context
from .._ze.hardware import INTEL, Hardware, QueueGroup
from .._ze.library import text
from .._ze.lists import Priority
from .dispatcher import Dispatcher, Report
from .holds import heed_gate
from .resources import Lane, LaneMaker, Route, address_of, made
from .timing import Clock

_GIVEN_UP = {
    lib.AIOZE_BATCH_REFUSED: "a batch was refused",
    lib.AIOZE_DEAF: "the device takes no commands",
}


class _UnresponsiveError(DeviceLostError):
    """aioze has given up on the device, although the driver has not."""


def _appends_lists(hardware: Hardware) -> bool:
    listed = "ZE_experimental_immediate_command_list_append" in hardware.extensions
    return listed and hardware.api.has("zeCommandListImmediateAppendCommandListsExp")


class Engines:
    """One device in the dispatcher. Built in a worker thread; after that only its loop touches it.

    Kernels take the route `compute`, uploads `up`, downloads `down`, and copies and fills within
    the device `across`. Where the device has no copy engine, those are all the same.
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
            heed_gate()
        self.lanes: dict[int, Lane] = {}
        handles = context.api.table, hardware.driver, hardware.device, context.handle
        native = made(lib.aioze_device_new(dispatcher.native, *handles, settings.profile))
        self.native = ffi.gc(native, lib.aioze_device_free)
        self.address = address_of(native)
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
        self.compute = self.computing("normal")
        self.spare_routes: list[Route] = []
        """Those of `private_route` that have been given back."""
        self.up, self.down, self.across = self._copy_routes(groups)
        for route in dict.fromkeys((self.compute, self.up, self.down, self.across)):
            route.open_lane()
            route.is_ready = True

    def _copy_routes(self, groups: list[QueueGroup]) -> list[Route]:
        # The copy group with one queue is the main engine; one with several holds the link engines.
        copying = [group for group in groups if group.copies and not group.computes]
        engines = [
            (group, range(index, index + 1))
            for group in sorted(copying, key=lambda group: group.engines > 1)
            for index in range(group.engines)
        ]
        # Within the device, Intel's compute engine is the faster one, and many of its cards have
        # one copy engine, where such work would hold up every transfer.
        routes = [
            Route(self.maker, *engines[i % len(engines)], "normal", self._batches)
            for i in range(0 if not engines else 2 if self.is_like_intel else 3)
        ]
        return routes + [self.compute] * (3 - len(routes))

    def computing(self, priority: Priority, executes: bool = False, batches: bool = False) -> Route:
        """The compute route of this priority. If it `executes`, one that takes recorded lists."""
        batches |= self._batches or (executes and not _appends_lists(self.context.hardware))
        if (priority, batches) not in self._computing:
            group = self._compute_group
            count = self._kernels_at_once if batches == self._batches else 1
            indices = range(group.first_index, group.first_index + count)
            route = Route(self.maker, group, indices, priority, batches)
            self._computing[priority, batches] = route
        return self._computing[priority, batches]

    def private_route(self) -> Route:
        """A compute route of one lane, for the caller alone. This blocks."""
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
        self.context.api.on_lost = self._told_of_loss

    def open_no_more_lanes(self) -> None:
        """For a device that is about to be released: a thread must not make a list after that."""
        for route in self._computing.values():
            route.stop_growing()

    def detach(self) -> None:
        """Give up all steps, and block until the dispatcher has let go. Any thread may call it."""
        if self._read_news in self.dispatcher.devices:
            lib.aioze_device_detach(self.native)

    def forget(self) -> None:
        """Hear nothing more, once the device is released."""
        self.dispatcher.devices.remove(self._read_news)

    def recall(self) -> None:
        """Have every step returned that has not started."""
        lib.aioze_device_recall(self.native)

    @contextmanager
    def borrowing_kernels(self) -> Iterator[None]:
        """For a worker thread: meanwhile nothing else sets a kernel's arguments. This blocks."""
        lib.aioze_borrow_kernels(self.native)
        try:
            yield
        finally:
            lib.aioze_return_kernels(self.native)

    def error_in(self, report: Report) -> Error:
        return self.context.api.error(text(report.call), report.result, text(report.description))

    def _read_news(self) -> None:
        if self.lost is not None:
            return
        report = ffi.new("struct aioze_report *")
        lib.aioze_device_report(self.native, report)
        if report.state == lib.AIOZE_NOT_LOST:
            for route in self._computing.values():
                route.grow_if_wanted()
        elif report.state != lib.AIOZE_TOLD:
            error, why = self.error_in(report), _GIVEN_UP.get(report.state)
            self.lose(error if why is None else _UnresponsiveError(f"{why}: {error}"))

    def _told_of_loss(self, error: DeviceLostError) -> None:
        """Never at once: the caller may be in the middle of a command's bookkeeping."""
        poller = self.dispatcher.poller
        (poller.soon if poller.on_loop() else poller.post)(partial(self.lose, error))

    def lose(self, cause: Error) -> None:
        if self.lost is not None:
            return
        lost = isinstance(cause, DeviceLostError)
        self.stopped = type(cause) is DeviceLostError
        self.lost = DeviceLostError(str(cause) if lost else f"the device is lost: {cause}")
        lib.aioze_device_lose(self.native)
        self.on_lost()
        self.dispatcher.poller.kick()

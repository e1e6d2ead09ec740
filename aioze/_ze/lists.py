"""A context's lists, queues and events."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from .._errors import DriverError, Error
from .._native._binding import ffi, lib
from .hardware import Hardware
from .library import Handle, structure, text

Priority: TypeAlias = Literal["low", "normal", "high"]

PRIORITIES = {
    "low": lib.ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW,
    "normal": lib.ZE_COMMAND_QUEUE_PRIORITY_NORMAL,
    "high": lib.ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH,
}
_FAILING_QUERIES = 2.0  # seconds
# What is destroyed at closing, children first.
_KINDS = ("CommandList", "Fence", "CommandQueue", "Event", "EventPool")


class ListKind(NamedTuple):
    """How commands reach one engine."""

    ordinal: int
    engine: int
    """The queue's index in its group: `first_index`, plus a number below the group's `engines`."""
    priority: Priority = "normal"
    batched: bool = False
    """Through regular lists on a queue, and not through an immediate list."""
    timed: bool = False


class NativeList(NamedTuple):
    """A list, and the ring that appends to it. A ring that batches has no list of its own."""

    handle: Handle
    ring: Handle


class Lists:
    """Safe to use from several threads."""

    def __init__(self, hardware: Hardware, context: Handle) -> None:
        self._hardware = hardware
        self._api = hardware.api
        self._context = context
        self._lock = threading.Lock()
        self._rings: list[Handle] = []
        self._made: dict[str, dict[Handle, None]] = {kind: {} for kind in _KINDS}

    def _make(self, kind: str, c_name: str, *args: object, variant: str = "") -> Handle:
        handle = self._api.create(f"ze{kind}Create{variant}", c_name, *args)
        with self._lock:
            self._made[kind][handle] = None
        return handle

    def ring(self, handle: Handle, events: list[Handle]) -> Handle:
        """It is freed when it is dropped."""
        table, device = self._api.table, self._hardware.device
        ring = lib.aioze_ring_new(table, device, handle, events, len(events))
        if not ring:
            raise MemoryError
        return ffi.gc(ring, lib.aioze_ring_free)

    def create(self, route: ListKind, events: int) -> NativeList:
        desc = structure(
            "command_queue_desc",
            ordinal=route.ordinal,
            index=route.engine,
            mode=lib.ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
            priority=PRIORITIES[route.priority],
        )
        handle = ffi.NULL if route.batched else self._create_immediate(desc, route.timed)
        ring = self.ring(handle, self.create_events(events, route.timed))
        if route.batched:
            device, batches = self._hardware.device, range(lib.AIOZE_BATCHES)
            queue = self._make("CommandQueue", "command_queue", self._context, device, desc)
            lists = [self._create_regular(route.ordinal) for _ in batches]
            fences = [self._make("Fence", "fence", queue, structure("fence_desc")) for _ in batches]
            lib.aioze_ring_use_queue(ring, queue, lists, fences)
        self._rings.append(ring)
        return NativeList(handle, ring)

    def _create_immediate(self, desc: Handle, timed: bool) -> Handle:
        arguments = "CommandList", "command_list", self._context, self._hardware.device, desc
        # The flag only saves the driver some work: the chain of events keeps the order without it.
        # With it, Intel's driver spins in a query of a timed event until the kernel has ended.
        in_order = self._hardware.has_in_order_lists and not timed
        desc.flags = lib.ZE_COMMAND_QUEUE_FLAG_IN_ORDER if in_order else 0
        try:
            handle = self._make(*arguments, variant="Immediate")
        except DriverError as error:
            if error.result != "ZE_RESULT_ERROR_INVALID_ENUMERATION":
                raise
            desc.flags = 0  # The validation layer of a loader older than the driver refuses it.
            handle = self._make(*arguments, variant="Immediate")
        if os.environ.get("ZE_ENABLE_HANDLE_LIFETIME") == "1":
            # That validation layer takes a new immediate list for a closed one.
            self._api.call("zeCommandListReset", handle)
        return handle

    def _create_regular(self, ordinal: int) -> Handle:
        desc = structure("command_list_desc", commandQueueGroupOrdinal=ordinal)
        return self._make("CommandList", "command_list", self._context, self._hardware.device, desc)

    def name_device(self) -> None:
        """Host memory names no device. The CUDA bridge pins it through the GPU of the context's
        lists, and without a list would start the first GPU, which may be another job's."""
        if "AIOZE_driver_cuda" in self._hardware.extensions and not self._made["CommandList"]:
            self._create_regular(0)

    def create_events(self, count: int, timed: bool = False) -> list[Handle]:
        flags = lib.ZE_EVENT_POOL_FLAG_HOST_VISIBLE
        flags |= lib.ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP if timed else 0
        desc = structure("event_pool_desc", flags=flags, count=count)
        pool = self._make(
            "EventPool", "event_pool", self._context, desc, 1, [self._hardware.device]
        )
        # Without the host's scope an event can fire before its data has left the GPU's caches.
        desc, events = structure("event_desc", signal=lib.ZE_EVENT_SCOPE_FLAG_HOST), []
        for index in range(count):
            desc.index = index
            events.append(self._make("Event", "event", pool, desc))
        return events

    def begin_recording(self, ordinal: int) -> NativeList:
        """A regular list whose commands run in order, to be executed as a whole."""
        handle = self._create_regular(ordinal)
        return NativeList(handle, self.ring(handle, []))

    def barrier(self, recording: NativeList) -> None:
        self._api.call("zeCommandListAppendBarrier", recording.handle, ffi.NULL, 0, ffi.NULL)

    def end_recording(self, recording: NativeList) -> None:
        self.barrier(recording)
        self._api.call("zeCommandListClose", recording.handle)

    def destroy(self, recording: NativeList) -> None:
        with self._lock:
            del self._made["CommandList"][recording.handle]
        self._api.call("zeCommandListDestroy", recording.handle)

    def wait(self) -> Error | None:
        """Sleep until the lists are empty, or the device is lost.

        If the driver goes on failing to say either, give up and return an error that says so.
        """
        for ring in self._rings:
            deadline = time.monotonic() + _FAILING_QUERIES
            while result := lib.aioze_ring_drain(ring):  # A loop in C would outlast the driver.
                if result == lib.ZE_RESULT_NOT_READY:
                    deadline = time.monotonic() + _FAILING_QUERIES
                elif time.monotonic() > deadline:
                    error = self._api.error(text(lib.aioze_ring_failed_call(ring)), result)
                    error.add_note("The device may still be at work, so its memory was not freed.")
                    return error
                time.sleep(0.001)
        return None

    def closing_steps(self) -> list[Callable[[], None]]:
        return [
            partial(self._api.call, f"ze{kind}Destroy", handle)
            for kind, handles in self._made.items()
            for handle in handles
        ]

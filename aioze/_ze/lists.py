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
_MAX_FAILING_SECONDS = 2.0  # how long `Lists.wait` goes on asking a driver whose queries fail
# The kinds of object, by Level Zero's names, in the order of their destruction: children first.
_KINDS = ("CommandList", "Fence", "CommandQueue", "Event", "EventPool")


class ListKind(NamedTuple):
    """What a list is created for: its engine, its priority, and how commands reach the engine."""

    ordinal: int
    engine: int
    """The queue's index in its group: `first_index`, plus a number below the group's `engines`."""
    priority: Priority = "normal"
    batched: bool = False
    """Whether commands go through regular lists on a queue, and not through an immediate list."""
    timed: bool = False
    """Whether its events record timestamps."""


class NativeList(NamedTuple):
    """A list, and the ring that appends to it. If the ring batches, `handle` is null."""

    handle: Handle
    ring: Handle


class Lists:
    """Creates a context's lists, queues, fences and events, and remembers them for its closing.

    Any thread may use it.
    """

    def __init__(self, hardware: Hardware, context: Handle) -> None:
        self._hardware = hardware
        self._api = hardware.api
        self._context = context
        self._lock = threading.Lock()
        self._rings: list[Handle] = []
        self._handles: dict[str, dict[Handle, None]] = {kind: {} for kind in _KINDS}
        """For each kind of object, the live handles. The inner dicts serve as ordered sets."""

    def _create(self, kind: str, c_name: str, *args: object, variant: str = "") -> Handle:
        """Call `ze<kind>Create<variant>` for a `ze_<c_name>_handle_t`, and remember the handle."""
        handle = self._api.create(f"ze{kind}Create{variant}", c_name, *args)
        with self._lock:
            self._handles[kind][handle] = None
        return handle

    def _create_ring(self, handle: Handle, events: list[Handle]) -> Handle:
        """Create the ring that appends to a list. It is freed when its last reference goes."""
        table, device = self._api.table, self._hardware.device
        ring = lib.aioze_ring_new(table, device, handle, events, len(events))
        if not ring:
            raise MemoryError
        return ffi.gc(ring, lib.aioze_ring_free)

    def create(self, kind: ListKind, event_count: int) -> NativeList:
        """Create the list of one lane, with a ring of that many events."""
        desc = structure(
            "command_queue_desc",
            ordinal=kind.ordinal,
            index=kind.engine,
            mode=lib.ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
            priority=PRIORITIES[kind.priority],
        )
        handle = ffi.NULL if kind.batched else self._create_immediate(desc, kind.timed)
        ring = self._create_ring(handle, self.create_events(event_count, kind.timed))
        if kind.batched:
            queue = self._create(
                "CommandQueue", "command_queue", self._context, self._hardware.device, desc
            )
            batches = range(lib.AIOZE_BATCHES)
            lists = [self._create_regular(kind.ordinal) for _ in batches]
            fence_desc = structure("fence_desc")
            fences = [self._create("Fence", "fence", queue, fence_desc) for _ in batches]
            lib.aioze_ring_use_queue(ring, queue, lists, fences)
        self._rings.append(ring)
        return NativeList(handle, ring)

    def _create_immediate(self, desc: Handle, timed: bool) -> Handle:
        arguments = "CommandList", "command_list", self._context, self._hardware.device, desc
        # The in-order flag only saves the driver some work, since each append also waits for the
        # previous event. With the flag, Intel's driver spins in a query of a timed event until the
        # kernel has ended.
        in_order = self._hardware.has_in_order_lists and not timed
        desc.flags = lib.ZE_COMMAND_QUEUE_FLAG_IN_ORDER if in_order else 0
        try:
            handle = self._create(*arguments, variant="Immediate")
        except DriverError as error:
            if error.result != "ZE_RESULT_ERROR_INVALID_ENUMERATION":
                raise
            # The validation layer of a loader that is older than the driver refuses the flag.
            desc.flags = 0
            handle = self._create(*arguments, variant="Immediate")
        if os.environ.get("ZE_ENABLE_HANDLE_LIFETIME") == "1":
            # The loader's lifetime checker takes a new immediate list for a closed one.
            self._api.call("zeCommandListReset", handle)
        return handle

    def _create_regular(self, ordinal: int) -> Handle:
        desc = structure("command_list_desc", commandQueueGroupOrdinal=ordinal)
        return self._create(
            "CommandList", "command_list", self._context, self._hardware.device, desc
        )

    def ensure_list_exists(self) -> None:
        """On the CUDA bridge, create a list if the context has none yet.

        An allocation of host memory names no device, so the bridge pins it through the GPU of the
        context's lists. Without a list it would start the first GPU, which may be another job's.
        """
        if "AIOZE_driver_cuda" in self._hardware.extensions and not self._handles["CommandList"]:
            self._create_regular(0)

    def create_events(self, count: int, timed: bool = False) -> list[Handle]:
        """Create that many events that the host can query, in a pool of their own."""
        flags = lib.ZE_EVENT_POOL_FLAG_HOST_VISIBLE
        flags |= lib.ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP if timed else 0
        desc = structure("event_pool_desc", flags=flags, count=count)
        pool = self._create(
            "EventPool", "event_pool", self._context, desc, 1, [self._hardware.device]
        )
        # Without the host's scope an event can fire before its data has left the GPU's caches.
        desc = structure("event_desc", signal=lib.ZE_EVENT_SCOPE_FLAG_HOST)
        events = []
        for index in range(count):
            desc.index = index
            events.append(self._create("Event", "event", pool, desc))
        return events

    def begin_encoding(self, ordinal: int) -> NativeList:
        """Create a regular list to encode commands in, which is later executed as a whole."""
        handle = self._create_regular(ordinal)
        return NativeList(handle, self._create_ring(handle, []))

    def barrier(self, regular: NativeList) -> None:
        self._api.call("zeCommandListAppendBarrier", regular.handle, ffi.NULL, 0, ffi.NULL)

    def end_encoding(self, regular: NativeList) -> None:
        self.barrier(regular)
        self._api.call("zeCommandListClose", regular.handle)

    def destroy(self, regular: NativeList) -> None:
        with self._lock:
            del self._handles["CommandList"][regular.handle]
        self._api.call("zeCommandListDestroy", regular.handle)

    def wait(self) -> Error | None:
        """Block until every lane's list is empty, or the device is lost.

        If the driver's queries keep failing in another way, give up and return the error.
        """
        for ring in self._rings:
            deadline = time.monotonic() + _MAX_FAILING_SECONDS
            # Python stops this loop at exit. One in C could go on after the driver has shut down.
            while result := lib.aioze_ring_drain(ring):
                if result == lib.ZE_RESULT_NOT_READY:
                    deadline = time.monotonic() + _MAX_FAILING_SECONDS
                elif time.monotonic() > deadline:
                    error = self._api.error(text(lib.aioze_ring_failed_call(ring)), result)
                    error.add_note("The device may still be at work, so its memory was not freed.")
                    return error
                time.sleep(0.001)
        return None

    def destructors(self) -> list[Callable[[], None]]:
        """Return the functions that destroy all of these objects, in order, for the closing."""
        return [
            partial(self._api.call, f"ze{kind}Destroy", handle)
            for kind, handles in self._handles.items()
            for handle in handles
        ]

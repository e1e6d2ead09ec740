"""A context's lists and events."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .._errors import DriverError
from .._native._binding import lib
from .hardware import Hardware
from .library import Handle, structure


@dataclass(frozen=True, slots=True)
class NativeList:
    """An immediate list and the ring of events that its appends signal."""

    handle: Handle
    ring: Handle


class Lists:
    def __init__(self, hardware: Hardware, context: Handle) -> None:
        self.hardware = hardware
        self.api = hardware.api
        self._handle = context
        self._rings: list[Handle] = []
        self._lists: list[Handle] = []
        self._events: list[Handle] = []
        self._pools: list[Handle] = []

    def create(self, ordinal: int, index: int, events: int) -> NativeList:
        api, device = self.api, self.hardware.device
        mode = lib.ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS
        desc = structure("command_queue_desc", ordinal=ordinal, index=index, mode=mode)
        create = partial(
            api.create, "zeCommandListCreateImmediate", "command_list", self._handle, device, desc
        )
        # The flag only saves the driver some work: the chain of events keeps the order without it.
        desc.flags = lib.ZE_COMMAND_QUEUE_FLAG_IN_ORDER if self.hardware.version >= (1, 7) else 0
        try:
            handle = create()
        except DriverError as error:
            if error.result != "ZE_RESULT_ERROR_INVALID_ENUMERATION":
                raise
            desc.flags = 0  # The validation layer of a loader older than the driver refuses it.
            handle = create()
        self._lists.append(handle)
        if os.environ.get("ZE_ENABLE_HANDLE_LIFETIME") == "1":
            # That validation layer takes a new immediate list for a closed one.
            api.call("zeCommandListReset", handle)
        ring = lib.aioze_ring_new(api.table, device, handle, self.create_events(events), events)
        if not ring:
            raise MemoryError
        self._rings.append(ring)
        return NativeList(handle, ring)

    def create_events(self, count: int) -> list[Handle]:
        desc = structure("event_pool_desc", flags=lib.ZE_EVENT_POOL_FLAG_HOST_VISIBLE, count=count)
        pool = self.api.create(
            "zeEventPoolCreate", "event_pool", self._handle, desc, 1, [self.hardware.device]
        )
        self._pools.append(pool)
        # Without the host's scope an event can fire before its data has left the GPU's caches.
        desc = structure("event_desc", signal=lib.ZE_EVENT_SCOPE_FLAG_HOST)
        for index in range(count):
            desc.index = index
            self._events.append(self.api.create("zeEventCreate", "event", pool, desc))
        return self._events[-count:]

    def wait(self) -> None:
        """Sleep until the lists are empty, or the device is lost."""
        for ring in self._rings:
            lib.aioze_ring_wait(ring)

    def closing_steps(self) -> list[Callable[[], None]]:
        steps: list[Callable[[], None]] = [
            partial(lib.aioze_ring_free, ring) for ring in self._rings
        ]
        for call, handles in (
            ("zeCommandListDestroy", self._lists),
            ("zeEventDestroy", self._events),
            ("zeEventPoolDestroy", self._pools),
        ):
            steps += [partial(self.api.call, call, handle) for handle in handles]
        return steps

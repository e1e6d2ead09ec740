"""A Level Zero context, which remembers all that was made in it so that closing misses nothing."""

import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import Literal, TypeAlias

from .._errors import Error
from .._native._binding import ffi
from .hardware import Hardware
from .library import structure
from .lists import Lists
from .modules import Modules

MemoryKind: TypeAlias = Literal["device", "host", "shared"]

_ALIGNMENT = 128  # that of OpenCL's widest vector


class Context:
    """Safe to use from several threads."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.api = hardware.api
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._addresses: set[int] = set()
        self.handle = self.api.create(
            "zeContextCreate", "context", hardware.driver, structure("context_desc")
        )
        self.lists = Lists(hardware, self.handle)
        self.modules = Modules(hardware, self.handle)

    def allocate(self, kind: MemoryKind, size: int) -> int:
        out = ffi.new("void **")
        on_device, on_host = structure("device_mem_alloc_desc"), structure("host_mem_alloc_desc")
        call, device = self.api.call, self.hardware.device
        if kind == "device":
            call("zeMemAllocDevice", self.handle, on_device, size, _ALIGNMENT, device, out)
        elif kind == "host":
            call("zeMemAllocHost", self.handle, on_host, size, _ALIGNMENT, out)
        else:
            call("zeMemAllocShared", self.handle, on_device, on_host, size, _ALIGNMENT, device, out)
        address = int(ffi.cast("uintptr_t", out[0]))
        with self._lock:
            self._addresses.add(address)
        return address

    def free(self, address: int) -> None:
        """Free memory that no command uses."""
        with self._lock:
            self._addresses.remove(address)
        self._free(address)

    def free_kept(self, address: int) -> None:
        """Wait for `close`, then free memory that it kept. The last of that ends the context."""
        self._closed.wait()
        with self._lock:
            if address in self._addresses:
                self._addresses.remove(address)
                self._free(address)
                self._destroy_if_empty()

    def _free(self, address: int) -> None:
        self.api.call("zeMemFree", self.handle, ffi.cast("void *", address))

    def _destroy_if_empty(self) -> None:
        if not self._addresses:
            self.api.call("zeContextDestroy", self.handle)

    def close(self, keep: Collection[int] = ()) -> list[Error]:
        """Destroy everything but the memory at `keep`, children first. Return what went wrong."""
        errors: list[Error] = []

        def attempt(step: Callable[[], None]) -> None:
            try:
                step()
            except Error as error:
                errors.append(error)

        for step in (*self.lists.closing_steps(), *self.modules.closing_steps()):
            attempt(step)
        with self._lock:
            self._closed.set()
            for address in self._addresses.difference(keep):
                self._addresses.remove(address)
                attempt(partial(self._free, address))
            attempt(self._destroy_if_empty)
        return errors

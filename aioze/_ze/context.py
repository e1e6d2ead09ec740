"""A Level Zero context, which remembers all that was made in it so that closing misses nothing."""

import threading
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Literal, TypeAlias

from .._errors import DeviceLostError, Error
from .._native._binding import ffi, lib
from .hardware import Hardware
from .images import Format, Images
from .imports import all_imports, imports_of
from .library import Handle, structure
from .lists import Lists
from .modules import Modules

MemoryKind: TypeAlias = Literal["device", "host", "shared"]

ALIGNMENT = 128  # that of OpenCL's widest vector
MARGIN = 4096
_FAR = 1 << 32


def _common_context(hardware: Hardware) -> int:
    """The handle of SYCL's default context, or of the one that SYCL may yet take for it, or zero.

    SYCL's libraries take only memory of that context.
    """
    from .foreign import default_context  # Not with aioze, whose import must stay quick.
    from .sycl import neighbours_of

    neighbours = neighbours_of(hardware)
    return neighbours[0].context if neighbours else default_context(hardware)


class Context:
    """Safe to use from several threads. Its handle may be SYCL's, or another `Context`'s, too."""

    def __init__(self, hardware: Hardware) -> None:
        self.api = copy(hardware.api)  # Its own, for the sake of `on_lost`.
        self.hardware = hardware = replace(hardware, api=self.api)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._addresses: dict[int, int] = {}
        """For each address that was handed out, the driver's own, which may lie before it."""
        self.adds_margins = False
        """Whether new allocations get `MARGIN` spare bytes on both sides, for the guard."""
        self.with_margins: set[int] = set()
        self._far: dict[int, range] = {}
        """For each of the driver's allocations that is longer than `_FAR`, what lies beyond."""
        self._lent: Counter[int] = Counter()
        self._overdue: set[int] = set()
        """What would have been freed, had it not been lent."""
        self._borrowed: list[tuple[Context, int]] = []
        self.exported_to_sycl = False
        """Whether SYCL's queues may use memory that their library has let go of."""
        self.handle: Handle = ffi.cast("ze_context_handle_t", _common_context(hardware))
        self._owns_handle = not self.handle
        if self._owns_handle:
            desc = structure("context_desc")
            self.handle = self.api.create("zeContextCreate", "context", hardware.driver, desc)
        self.lists = Lists(hardware, self.handle)
        self.modules = Modules(hardware, self.handle)
        self.images = Images(hardware, self.handle)

    def allocate(
        self,
        kind: MemoryKind | Format,
        size: int,
        alignment: int = ALIGNMENT,
        chain: Handle = ffi.NULL,
    ) -> int:
        """`chain` extends the description of the allocation."""
        if isinstance(kind, Format):
            return self.images.allocate(kind)
        before = max(MARGIN, alignment) if self.adds_margins and chain == ffi.NULL else 0
        if before and size + before + MARGIN + alignment <= self.hardware.max_allocation:
            size += before + MARGIN
        else:
            before = 0
        base = self._allocate(kind, size, alignment, chain)
        if base % alignment:  # Intel's older drivers ignore the argument.
            self._free(base)
            base = self._allocate(kind, size + alignment, ALIGNMENT, chain)
        address = base + -base % alignment + before
        with self._lock:
            if before:
                self.with_margins.add(address)
            self._addresses[address] = base
        return address

    def base_of(self, address: int) -> int:
        """Where the driver's allocation begins."""
        return self._addresses[address]

    def _allocate(self, kind: MemoryKind, size: int, alignment: int, chain: Handle) -> int:
        out = ffi.new("void **")
        on_device, on_host = structure("device_mem_alloc_desc"), structure("host_mem_alloc_desc")
        (on_host if kind == "host" else on_device).pNext = chain
        # Intel's driver holds host memory to the limit of its first device, which may be lower.
        beyond = kind == "host" or size > self.hardware.max_allocation
        if beyond and self.hardware.relaxes_limit_for(size):
            flags = lib.ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE
            relaxed = structure("relaxed_allocation_limits_exp_desc", flags=flags, pNext=chain)
            (on_host if kind == "host" else on_device).pNext = relaxed
        call, device = self.api.call, self.hardware.device
        if kind == "device":
            call("zeMemAllocDevice", self.handle, on_device, size, alignment, device, out)
        elif kind == "host":
            self.lists.name_device()
            call("zeMemAllocHost", self.handle, on_host, size, alignment, out)
        else:
            call("zeMemAllocShared", self.handle, on_device, on_host, size, alignment, device, out)
        base = int(ffi.cast("uintptr_t", out[0]))
        if size > _FAR:
            self._far[base] = range(base + _FAR, base + size)
        return base

    @cached_property
    def some_address(self) -> int:
        """The address of a byte of device memory that nothing uses. The first use blocks."""
        return self.allocate("device", 1)

    def lies_far(self, address: int) -> bool:
        """Whether its offset in its allocation needs more than 32 bits."""
        in_own = any(address in beyond for beyond in tuple(self._far.values()))
        return in_own or any(each.start + _FAR <= address < each.end for each in all_imports())

    def free(self, address: int) -> None:
        """Free memory that no command uses."""
        if address in self.images.by_address:
            self.images.free(address)
            return
        with self._lock:
            self.with_margins.discard(address)
            if address in self._lent:
                self._overdue.add(address)
                return
            base = self._addresses.pop(address)
        self._free(base)

    def _outlast_sycl(self) -> None:
        """Block until the work that SYCL's libraries have queued is done with exported memory."""
        if self.exported_to_sycl:
            from .sycl import QueuedWork

            # Their queues have failed if this does, and the libraries report that themselves.
            with suppress(Exception):
                QueuedWork(self.hardware).wait()

    def wait_closed(self) -> None:
        self._closed.wait()

    def free_kept(self, address: int) -> None:
        """Free memory that `close` kept. The last of that ends the context."""
        self._outlast_sycl()
        with self._lock:
            if address in self._addresses:
                self._free(self._addresses.pop(address))
                self._destroy_if_empty()

    def can_access(self, peer: Handle) -> bool:
        """Whether the device's engines reach the memory of another of its driver. This blocks."""
        out = ffi.new("uint8_t *")
        self.api.call("zeDeviceCanAccessPeer", self.hardware.device, peer, out)
        return bool(out[0])

    def borrow(self, lender: "Context", address: int) -> None:
        """Keep another context from freeing an allocation until this one's lists are gone."""
        with lender._lock:
            lender._lent[address] += 1
        self._borrowed.append((lender, address))

    def _take_back(self, address: int) -> None:
        with self._lock:
            self._lent -= Counter([address])
            if address in self._lent or address not in self._overdue:
                return
            self._overdue.remove(address)
            self._free(self._addresses.pop(address))
            if self._closed.is_set():
                self._destroy_if_empty()

    def _free(self, address: int) -> None:
        self._far.pop(address, None)
        self.api.call("zeMemFree", self.handle, ffi.cast("void *", address))

    def _destroy_if_empty(self) -> None:
        if self._owns_handle and not self._addresses:
            self.api.call("zeContextDestroy", self.handle)

    def close(self, spared: Collection[int] = ()) -> list[Error]:
        """Destroy everything but the memory at `spared`, children first. Return what went wrong."""
        errors: list[Error] = []

        def attempt(step: Callable[[], None]) -> None:
            try:
                step()
            except DeviceLostError:
                pass  # The specification lets a lost device answer so to every call.
            except Error as error:
                errors.append(error)

        for step in (*self.lists.closing_steps(), *self.modules.closing_steps()):
            attempt(step)
        for step in self.images.closing_steps():
            attempt(step)
        for lender, address in self._borrowed:
            attempt(partial(lender._take_back, address))
        for pages in imports_of(self.handle):
            attempt(pages.undo)
        self._outlast_sycl()
        with self._lock:
            self._closed.set()
            self._overdue |= self._addresses.keys() & self._lent.keys()
            for address in self._addresses.keys() - spared - self._overdue:
                attempt(partial(self._free, self._addresses.pop(address)))
            attempt(self._destroy_if_empty)
        return errors

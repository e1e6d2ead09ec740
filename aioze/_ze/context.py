"""A Level Zero context and its memory."""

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
from .library import Handle, as_number, structure
from .lists import Lists
from .modules import Modules

MemoryKind: TypeAlias = Literal["device", "host", "shared"]

ALIGNMENT = 128  # that of OpenCL's widest vector
MARGIN = 4096  # the bytes on each side of an allocation in which the guard catches stray writes
_4_GIB = 1 << 32


def _sycl_context(hardware: Hardware) -> int:
    """Return the handle of the context that SYCL uses or may yet use for this device, or zero.

    SYCL's libraries accept only memory of that context. If none of them is imported, the driver's
    default context is the best guess.
    """
    # These are imported late, so that `import aioze` stays quick.
    from .foreign import default_context
    from .sycl import neighbours_of

    neighbours = neighbours_of(hardware)
    return neighbours[0].context if neighbours else default_context(hardware)


class Context:
    """A Level Zero context. It remembers all that was created in it, so `close` misses nothing.

    Any thread may use it. The driver's handle may be shared with SYCL and with other `Context`s.
    """

    def __init__(self, hardware: Hardware) -> None:
        self.api = copy(hardware.api)  # Each context sets its own `on_lost`.
        self.hardware = hardware = replace(hardware, api=self.api)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._bases: dict[int, int] = {}
        """For each address that `allocate` returned, where the driver's allocation begins."""
        self.adds_margins = False
        """Whether new allocations get `MARGIN` spare bytes on both sides, for the guard."""
        self.with_margins: set[int] = set()
        """The addresses of the allocations that have such margins."""
        self._tails: dict[int, range] = {}
        """For each base of an allocation of over 4 GiB, the addresses past the first 4 GiB."""
        self._borrowers: Counter[int] = Counter()
        """For each address that other contexts have borrowed, how often. See `borrow`."""
        self._deferred_frees: set[int] = set()
        """The borrowed addresses that are to be freed when their last borrower closes."""
        self._borrowed: list[tuple[Context, int]] = []
        """The lender and the address of each allocation that this context has borrowed."""
        self.exported_to_sycl = False
        """Whether a SYCL library got some of the memory. Its queues may go on using that memory
        after it has dropped its array."""
        self.handle: Handle = ffi.cast("ze_context_handle_t", _sycl_context(hardware))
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
        """Allocate memory or an image, and return its address.

        `chain` is a structure that extends the description of the allocation, through `pNext`.
        """
        if isinstance(kind, Format):
            return self.images.allocate(kind)
        front_margin = max(MARGIN, alignment)
        margins_fit = size + front_margin + MARGIN + alignment <= self.hardware.max_allocation
        if self.adds_margins and chain == ffi.NULL and margins_fit:
            size += front_margin + MARGIN
        else:
            front_margin = 0
        base = self._allocate(kind, size, alignment, chain)
        if base % alignment:  # Intel's older drivers ignore the alignment.
            self._free(base)
            base = self._allocate(kind, size + alignment, ALIGNMENT, chain)
        address = base + -base % alignment + front_margin
        with self._lock:
            if front_margin:
                self.with_margins.add(address)
            self._bases[address] = base
        return address

    def base_of(self, address: int) -> int:
        """Return where the driver's allocation begins, for an address that `allocate` returned."""
        return self._bases[address]

    def _allocate(self, kind: MemoryKind, size: int, alignment: int, chain: Handle) -> int:
        out = ffi.new("void **")
        on_device, on_host = structure("device_mem_alloc_desc"), structure("host_mem_alloc_desc")
        extended = on_host if kind == "host" else on_device
        extended.pNext = chain
        # Intel's driver holds host memory to the limit of its first device, which may be lower.
        may_exceed_limit = kind == "host" or size > self.hardware.max_allocation
        if may_exceed_limit and self.hardware.relaxes_limit_for(size):
            flags = lib.ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE
            relaxed = structure("relaxed_allocation_limits_exp_desc", flags=flags, pNext=chain)
            extended.pNext = relaxed
        call, device = self.api.call, self.hardware.device
        if kind == "device":
            call("zeMemAllocDevice", self.handle, on_device, size, alignment, device, out)
        elif kind == "host":
            self.lists.ensure_list_exists()
            call("zeMemAllocHost", self.handle, on_host, size, alignment, out)
        else:
            call("zeMemAllocShared", self.handle, on_device, on_host, size, alignment, device, out)
        base = as_number(out[0])
        if size > _4_GIB:
            self._tails[base] = range(base + _4_GIB, base + size)
        return base

    @cached_property
    def placeholder_address(self) -> int:
        """The address of a byte of device memory that nothing uses. The first use blocks."""
        return self.allocate("device", 1)

    def lies_past_4_gib(self, address: int) -> bool:
        """Whether an address lies 4 GiB or more into its allocation, or into imported memory."""
        if any(address in tail for tail in tuple(self._tails.values())):
            return True
        return any(pages.start + _4_GIB <= address < pages.end for pages in all_imports())

    def free(self, address: int) -> None:
        """Free memory or an image that no command uses. Borrowed memory is freed later."""
        if address in self.images.by_address:
            self.images.free(address)
            return
        with self._lock:
            self.with_margins.discard(address)
            if address in self._borrowers:
                self._deferred_frees.add(address)
                return
            base = self._bases.pop(address)
        self._free(base)

    def _wait_for_sycl(self) -> None:
        """Block until the work that SYCL's libraries have queued is done with exported memory."""
        if self.exported_to_sycl:
            from .sycl import QueuedWork

            # The wait fails only if their queues have, which the libraries report themselves.
            with suppress(Exception):
                QueuedWork(self.hardware).wait()

    def wait_closed(self) -> None:
        self._closed.wait()

    def free_spared(self, address: int) -> None:
        """Free memory that `close` spared, or defer that if it is borrowed.

        Freeing the last memory destroys the context.
        """
        self._wait_for_sycl()
        with self._lock:
            if address in self._borrowers:
                self._deferred_frees.add(address)
            elif address in self._bases:
                self._free(self._bases.pop(address))
                self._destroy_if_empty()

    def can_access(self, peer: Handle) -> bool:
        """Whether the engines reach the memory of another device of the driver. This blocks."""
        out = ffi.new("uint8_t *")
        self.api.call("zeDeviceCanAccessPeer", self.hardware.device, peer, out)
        return bool(out[0])

    def borrow(self, lender: "Context", address: int) -> None:
        """Keep another context from freeing an allocation until this one has destroyed its lists.

        The engines of a lost device may go on reading a peer's memory until then.
        """
        with lender._lock:
            lender._borrowers[address] += 1
        self._borrowed.append((lender, address))

    def _end_borrowing(self, address: int) -> None:
        """Undo one `borrow` of this context's memory, and free it if that was deferred."""
        with self._lock:
            self._borrowers -= Counter([address])
            if address in self._borrowers or address not in self._deferred_frees:
                return
            self._deferred_frees.remove(address)
            self._free(self._bases.pop(address))
            if self._closed.is_set():
                self._destroy_if_empty()

    def _free(self, base: int) -> None:
        self._tails.pop(base, None)
        self.api.call("zeMemFree", self.handle, ffi.cast("void *", base))

    def _destroy_if_empty(self) -> None:
        if self._owns_handle and not self._bases:
            self.api.call("zeContextDestroy", self.handle)

    def close(self, spared: Collection[int] = ()) -> list[Error]:
        """Destroy everything but the memory at `spared`, children first. Return what went wrong."""
        errors: list[Error] = []

        def attempt(destructor: Callable[[], None]) -> None:
            try:
                destructor()
            except DeviceLostError:
                pass  # The specification lets a lost device answer so to every call.
            except Error as error:
                errors.append(error)

        for objects in self.lists, self.modules, self.images:
            for destructor in objects.destructors():
                attempt(destructor)
        for lender, address in self._borrowed:
            attempt(partial(lender._end_borrowing, address))
        for pages in imports_of(self.handle):
            attempt(pages.undo)
        self._wait_for_sycl()
        with self._lock:
            self._closed.set()
            unwanted = self._bases.keys() - spared
            self._deferred_frees |= unwanted & self._borrowers.keys()
            for address in unwanted - self._deferred_frees:
                attempt(partial(self._free, self._bases.pop(address)))
            attempt(self._destroy_if_empty)
        return errors

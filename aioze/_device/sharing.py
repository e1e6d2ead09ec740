"""The part of `Device` that takes in memory and semaphores of other processes and APIs."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, SupportsIndex, TypeVar, cast

from .._commands.runtime import Runtime
from .._errors import UnsupportedError, name_given
from .._memory import semaphores
from .._memory.allocation import Lease, allocation_of
from .._memory.buffer import Buffer, buffer_over
from .._memory.handles import Shareable, SharedAllocation, SharedHandle, SharedView
from .._memory.region import BYTE, Region
from .._memory.semaphores import Semaphore
from .._memory.sharing import check_sharing, make_shareable
from .._order.deadlocks import refuse_deadlock
from .._order.operation import wait_for_ends
from .._settings import count
from .._ze import external
from .._ze.descriptors import Descriptor, file_behind
from .base import DeviceBase

T = TypeVar("T")


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


def _number_of(fd: SupportsIndex | _HasDescriptor) -> int:
    """The number of an open file descriptor, which is given as an int or as a file."""
    number = count(fd.fileno() if hasattr(fd, "fileno") else fd, "fd", 0, 2**31 - 1)
    if file_behind(number) is None:
        raise ValueError(f"the descriptor {number} is not open")
    return number


def _with_own_descriptor(function: Callable[[Descriptor], T], number: int) -> Callable[[], T]:
    """Bind a function to a copy of the descriptor, for a thread to call once.

    The thread outlasts a cancelled wait, after which the caller may close the original.
    """
    descriptor = Descriptor.copy_of(number)

    def call() -> T:
        try:
            return function(descriptor)
        finally:
            descriptor.close()  # An exception's frames would keep it open.

    return call


def _findable_buffer(lease: Lease, region: Region, readonly: bool) -> Buffer:
    """A buffer over a part of the lease's memory. `buffer_at` finds it, unless an earlier buffer
    over the same allocation is still open."""
    allocation = allocation_of(lease)
    buffer = buffer_over(lease, region, readonly)
    if allocation.whole is not None:
        _, earlier_lease_ref, *_ = allocation.whole
        if (earlier_lease := earlier_lease_ref()) is not None and earlier_lease.claim is not None:
            return buffer
    # `buffer_at` makes a buffer of this layout once this one is gone, and only views are left.
    is_whole = region.contiguous and region.nbytes == allocation.nbytes
    shape, dtype = (region.shape, region.dtype) if is_whole else ((allocation.nbytes,), BYTE)
    allocation.whole = weakref.ref(buffer), weakref.ref(lease), shape, None, dtype
    return buffer


async def _lease_if_mapped(runtime: Runtime, memory: SharedAllocation) -> Lease | None:
    """A new lease on the device's existing allocation of that memory, or None if it has none.

    Hazards are found by allocation, so a device must have only one for each shared memory.
    """
    allocator = runtime.allocator
    while (found := allocator.shareable.get(memory.key)) is not None and found.sharing is not None:
        if (claim := allocator.claim_on(found)) is not None:
            return allocator.lease_again(claim)
        # The allocation was freed, but commands may still hold it. Wait for those, since the
        # commands of a new allocation would overtake them.
        pending = found.pending_commands()
        if not pending:
            break
        refuse_deadlock(pending, "attach()")
        await wait_for_ends(pending)
        runtime.scheduler.check_usable()
    return None


async def _attach_memory(runtime: Runtime, view: SharedView, descriptor: Descriptor) -> Buffer:
    allocator, memory = runtime.allocator, view.memory
    hardware = allocator.hardware
    if (memory.device_name, memory.device_uuid) != (hardware.name, hardware.uuid):
        raise ValueError(
            f"the handle is of another device: {memory.device_name} with the UUID "
            f"{memory.device_uuid.hex()}, and this is {hardware.name} with {hardware.uuid.hex()}"
        )
    check_sharing(allocator)
    if (lease := await _lease_if_mapped(runtime, memory)) is None:
        opening = partial(external.open_memory, runtime.context, memory.kind, memory.size)
        opened = await allocator.open(memory.kind, memory.size, partial(opening, descriptor))
        # Another task may have attached the same memory meanwhile.
        if (lease := await _lease_if_mapped(runtime, memory)) is None:
            lease = opened
            base = allocation_of(lease).block.address
            make_shareable(allocator, lease, Shareable(memory, descriptor, base))
    address = allocation_of(lease).sharing.base + view.offset
    region = Region(address, view.shape, view.strides, view.dtype)
    return _findable_buffer(lease, region, view.readonly)


class Sharing(DeviceBase):
    """The part of `Device` that attaches and imports memory and semaphores."""

    __slots__ = ()

    async def _checkpoint(self) -> None:
        self._scheduler.poller.check_loop()
        await self._scheduler.poller.checkpoint()
        self._scheduler.check_usable()

    async def attach(self, handle: SharedHandle[T]) -> T:
        """The buffer or the semaphore that a handle stands for. Nothing is copied.

        It lives until every process has let go of it. Hazards do not order the commands of
        different processes: semaphores do. `memory_limit` does not count an attached buffer.

        It raises `ClosedError` for a stale handle, and `ValueError` for memory of another device.
        Cancelling leaves nothing attached.
        """
        if not isinstance(handle, SharedHandle):
            raise TypeError(f"attach takes the result of share(), not {name_given(handle)}")
        descriptor = handle._open_descriptor()
        await self._checkpoint()
        attached: Any
        if handle._view is None:
            attached = Semaphore(self._runtime.allocator, semaphores.map_counter(descriptor))
        else:
            attached = await _attach_memory(self._runtime, handle._view, descriptor)
        return cast(T, attached)

    async def import_memory(
        self, fd: SupportsIndex | _HasDescriptor, nbytes: int, *, offset: int = 0
    ) -> Buffer:
        """Another API's memory, such as Vulkan's, as a "device" buffer of bytes, with no copy.

        The buffer begins `offset` bytes into what the descriptor stands for. The descriptor stays
        the caller's, who may close it afterwards. `memory_limit` does not count the buffer.

        It raises `ValueError` for a descriptor that is not so much memory of this device, and
        `UnsupportedError` if the device lacks external_memory. Cancelling leaves nothing imported.

        Lavapipe's memory begins at `offset=4096`. On NVIDIA, a semaphore's descriptor passes
        unnoticed for memory of up to 4,096 bytes.
        """
        nbytes = count(nbytes, "nbytes", 1, sys.maxsize)
        offset = count(offset, "offset", 0, sys.maxsize - nbytes)
        await self._checkpoint()
        runtime = self._runtime
        number = _number_of(fd)
        size = offset + nbytes
        if not self.info.has("external_memory"):
            raise UnsupportedError(
                f"{self.info.name} lacks external_memory: its driver imports no descriptors"
            )
        if semaphores.is_aioze_semaphore(number):
            raise ValueError(
                "the descriptor stands for a semaphore, and not for memory; use import_semaphore"
            )
        opening = partial(external.open_memory, runtime.context, "device", size)
        lease = await runtime.allocator.open("device", size, _with_own_descriptor(opening, number))
        region = Region(allocation_of(lease).block.address + offset, (nbytes,), None, BYTE)
        return _findable_buffer(lease, region, readonly=False)

    async def semaphore(self) -> Semaphore:
        """A new timeline semaphore, at 0. Its `share()` takes it to other processes.

        It raises `OSError` if the process has too many open files. Cancelling leaves nothing.
        """
        await self._checkpoint()
        return Semaphore(self._runtime.allocator, semaphores.new_counter())

    async def import_semaphore(self, fd: SupportsIndex | _HasDescriptor) -> Semaphore:
        """A timeline semaphore that Vulkan has exported, or the `fileno()` of one of aioze's.

        The descriptor stays the caller's, who may close it afterwards.

        It raises `ValueError` for a descriptor of another kind, and `UnsupportedError` if the
        device lacks external_semaphores. Cancelling leaves nothing imported.

        The first import opens the GPU in Vulkan, for the life of the process. Binary semaphores are
        not supported. On NVIDIA, a descriptor of Vulkan's host memory passes unnoticed for a
        semaphore.
        """
        await self._checkpoint()
        runtime, number = self._runtime, _number_of(fd)
        if semaphores.is_aioze_semaphore(number):
            return Semaphore(runtime.allocator, semaphores.map_counter(Descriptor.copy_of(number)))
        if not self.info.has("external_semaphores"):
            raise UnsupportedError(
                f"{self.info.name} lacks external_semaphores, which need a GPU and Vulkan's loader "
                "(libvulkan.so.1), and the descriptor is not a semaphore of aioze's own"
            )
        importing = partial(semaphores.imported_counter, runtime.context.hardware)
        counter = await runtime.threads.run(_with_own_descriptor(importing, number))
        self._scheduler.check_usable()
        return Semaphore(runtime.allocator, counter)

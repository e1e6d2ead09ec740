"""The methods of `Device` that make buffers and images, and that manage its memory."""

from __future__ import annotations

import sys
from contextlib import AbstractAsyncContextManager
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._commands.commands import Extent
from .._commands.copy.choose import Arrival, plan_from_host, plan_memcpy
from .._commands.fill import plan_zeros
from .._commands.submitter import Plan
from .._errors import DriverError, UnsupportedError
from .._memory.allocating import cached_buffer, measure
from .._memory.buffer import Buffer, open_buffer_of, whole_buffer
from .._memory.host import as_array, as_source, region_of
from .._memory.image import Image
from .._memory.region import BYTE, Region, Shape, plain_dtype
from .._memory.sharing import allocate_shareable
from .._order.deadlocks import refuse_deadlock
from .._order.operation import wait_for_ends
from .._settings import count
from .._ze.context import ALIGNMENT, MemoryKind
from .base import DeviceBase

_MAX_ALIGNMENT = 1 << 30
_COMPILED_INTO_NUMPY = 1  # `dtype.isbuiltin` of NumPy's own types, in native byte order


def _checked_alignment(alignment: int | None) -> int:
    if alignment is None:
        return ALIGNMENT
    number = count(alignment, "alignment", 1, _MAX_ALIGNMENT)
    if number.bit_count() != 1:
        raise ValueError(f"alignment is a power of two, not {number}")
    return max(number, ALIGNMENT)


def _source_of(array: Any) -> Any:
    """What `from_host` copies from: a buffer, or else the value as an array."""
    if isinstance(array, list | tuple | int | float | complex):
        return np.asarray(array)
    return array if isinstance(array, Buffer) else as_source(array, "the array")


def _layout_like(x: Any, dtype: DTypeLike | None) -> tuple[Shape, DTypeLike]:
    example = x if isinstance(x, Buffer | Image) else as_source(x, "x")
    return example.shape, plain_dtype(example.dtype).newbyteorder("=") if dtype is None else dtype


class Allocating(DeviceBase):
    """The part of `Device` that makes buffers."""

    __slots__ = ()

    async def empty(
        self,
        shape: Extent,
        dtype: DTypeLike,
        *,
        kind: MemoryKind = "device",
        alignment: int | None = None,
        shareable: bool = False,
    ) -> Buffer:
        """Allocate a buffer in "device", "host" (pinned) or "shared" memory, with any contents.

        Its address is a multiple of 128, and of `alignment`, which is a power of two. Other
        processes can attach a `shareable` buffer: see `Buffer.share`.

        It waits for freed buffers that operations still hold, but never for live ones: then it
        raises `OutOfMemoryError`. It raises `UnsupportedError` for a kind or a size that the device
        does not take, `ClosedError` or `DeviceLostError` for the device, and `TypeError` or
        `ValueError` for a wrong argument. Cancelling it leaves nothing allocated.
        """
        allocator = self._runtime.allocator
        poller = allocator.poller
        poller.check_loop()
        extents, element, nbytes = measure(shape, dtype, kind)
        if shareable:
            lease = await allocate_shareable(allocator, kind, nbytes, _checked_alignment(alignment))
            return whole_buffer(lease, extents, None, element)
        if alignment is None and not poller.must_yield():
            buffer = cached_buffer(allocator, extents, element, nbytes, kind)
            if buffer is not None:
                return buffer
        lease = await allocator.allocate(kind, nbytes, _checked_alignment(alignment))
        return whole_buffer(lease, extents, None, element)

    async def zeros(
        self,
        shape: Extent,
        dtype: DTypeLike,
        *,
        kind: MemoryKind = "device",
        alignment: int | None = None,
        shareable: bool = False,
    ) -> Buffer:
        """Allocate a buffer whose bytes are all zero.

        It raises what `empty` and `fill` do. Cancelling frees the buffer, once its fill has ended.
        """
        caller = sys._getframe(1)
        buffer = await self.empty(shape, dtype, kind=kind, alignment=alignment, shareable=shareable)
        return await self._initialize(buffer, plan_zeros, (buffer,), caller)

    async def empty_like(
        self, x: Any, dtype: DTypeLike | None = None, *, kind: MemoryKind = "device"
    ) -> Buffer:
        """Allocate a C-ordered buffer with the shape of a buffer or an array, and any contents.

        Without `dtype`, it has the element type of `x` in native byte order. It raises what `empty`
        does, and `TypeError` if `x` is no array. Cancelling it leaves nothing allocated.
        """
        return await self.empty(*_layout_like(x, dtype), kind=kind)

    async def zeros_like(
        self, x: Any, dtype: DTypeLike | None = None, *, kind: MemoryKind = "device"
    ) -> Buffer:
        """Allocate a buffer as `empty_like` does, whose bytes are all zero.

        It raises what `empty_like` and `fill` do. Cancelling frees the buffer, once its fill has
        ended.
        """
        caller = sys._getframe(1)
        buffer = await self.empty_like(x, dtype, kind=kind)
        return await self._initialize(buffer, plan_zeros, (buffer,), caller)

    async def from_host(
        self,
        array: Any,
        *,
        kind: MemoryKind = "device",
        alignment: int | None = None,
        shareable: bool = False,
    ) -> Buffer:
        """Allocate a buffer with the array's shape, type and values, in native byte order.

        It takes whatever `memcpy` takes as a host source, such as a CPU tensor or a PIL image, and
        also a list or a number.

        It raises what `empty` and `memcpy` do. Cancelling frees the buffer once its copy has ended,
        and until then the array must not be changed.

            with await device.from_host(np.arange(4)) as x:
                assert (await device.to_host(x)).sum() == 6
        """
        caller = sys._getframe(1)
        poller = self._scheduler.poller
        source = array if type(array) is np.ndarray else _source_of(array)
        dtype = source.dtype
        buffer = None
        if dtype.isbuiltin != _COMPILED_INTO_NUMPY or dtype.hasobject:
            dtype = plain_dtype(dtype).newbyteorder("=")
        elif alignment is None and kind == "device" and type(array) is np.ndarray and not shareable:
            # This is the usual request, so try the cache without the cost of calling `empty`.
            poller.check_loop()
            buffer = cached_buffer(
                self._runtime.allocator, source.shape, dtype, source.nbytes, kind
            )
        if buffer is None:
            buffer = await self.empty(
                source.shape, dtype, kind=kind, alignment=alignment, shareable=shareable
            )
            return await self._initialize(buffer, plan_memcpy, (buffer, source), caller)
        try:
            copy = self._target.submit(plan_from_host, (buffer, source), None, caller)
            command = copy._command
            # A copy that has read the array and is about to end need not be awaited, except under
            # trio, which wants every await to be a checkpoint.
            if type(command) is not Arrival or poller.always_yields or not command.runs_ahead():
                await copy
        except BaseException:
            buffer.free()
            raise
        return buffer

    async def _initialize(
        self,
        buffer: Buffer,
        plan: Plan,
        arguments: tuple[Any, ...],
        caller: FrameType,
    ) -> Buffer:
        """Await the command that gives a new buffer its contents. Free the buffer if that fails."""
        try:
            await self._target.submit(plan, arguments, None, caller)
        except BaseException:
            buffer.free()
            raise
        return buffer

    async def image(self, shape: Extent, dtype: DTypeLike, *, normalized: bool = False) -> Image:
        """Allocate an image of one to three dimensions, with any contents.

        `shape` is NumPy's, and ends with 1, 2 or 4 channels. With `normalized`, kernels see
        integers of 8 or 16 bits as 0 to 1, or as -1 to 1 if they have a sign.

        It waits and raises as `empty` does. Cancelling it leaves nothing allocated.

        The dtype is float16, float32, or an integer of up to 32 bits. Kernels read floats and
        normalized integers with `read_imagef`, and other integers with `read_imagei` or
        `read_imageui`. A missing green or blue reads as 0, and a missing alpha as 1. To fill an
        image, copy `np.broadcast_to(color, image.shape)` into it.
        """
        from .images import create  # Few programs need it.

        self._scheduler.poller.check_loop()
        return await create(self._target, shape, dtype, normalized, sys._getframe(1))

    async def pin(self, array: Any) -> Buffer:
        """Pin a writable, contiguous array where it lies, and return a "host" buffer over it.

        Until that is freed, copies to and from the array need no staging. It first waits for the
        commands that are pending on the array. No two pinned arrays can share a page.

        It raises `ValueError` for an array that is read-only or strided or touches a pinned page,
        `UnsupportedError` if the device lacks pinning, and `DriverError` if the driver refuses.
        Cancelling leaves the array unpinned.

        aioze holds the array until the buffer is freed and no operation uses it. Await `trim`
        before you close a pinned `mmap`. Other devices, and copies that reach beyond the pinned
        bytes, still stage the array.
        """
        scheduler = self._scheduler
        scheduler.poller.check_loop()
        scheduler.check_usable()
        if isinstance(array, Buffer):
            raise TypeError(
                "pin takes a host array, not a Buffer; a buffer of kind='host' is pinned"
            )
        array = as_array(array, "the array")
        dtype = plain_dtype(array.dtype)
        if not array.flags.writeable:
            raise ValueError("a read-only array cannot be pinned; pin a copy of it")
        if not array.flags.forc:
            raise ValueError("a strided array cannot be pinned; pin the array that it is a view of")
        if not self.info.has("pinning"):
            raise UnsupportedError(
                f"{self.info.name} lacks pinning: its driver cannot import host memory; "
                "allocate with kind='host' instead"
            )
        if not array.nbytes:
            return await self.empty(array.shape, dtype, kind="host")
        shape, strides = array.shape, array.strides
        pins = self._runtime.allocator.pins
        lease, allocation = pins.add(array)
        # Arrays that reach into the pin stay pageable, so it shares the host's ledger with them.
        allocation.ledger = scheduler.domain.host
        try:
            blocks = [each.block for each in (allocation, *pins.freed_neighbours(allocation))]
            ranges = [Region(each.address, (each.size,), None, BYTE) for each in blocks]
            commands = scheduler.conflicts((), ranges)
            refuse_deadlock(commands, "pin()")
            await wait_for_ends(commands)
            await pins.activate(allocation)
        except BaseException as error:
            lease.claim = None
            if isinstance(error, DriverError):
                error.add_note(f"aioze asked the driver to pin {allocation.nbytes} bytes")
            raise
        return whole_buffer(lease, shape, strides, dtype)

    async def from_dlpack(self, array: Any) -> Buffer:
        """A buffer over another library's array, with no copy. It keeps that memory alive.

        The array has `__dlpack__` or `__cuda_array_interface__`. This waits for the work that is
        on the producer's current stream. Its later work is not ordered with commands.

        It raises `TypeError` for an object with neither protocol, `UnsupportedError` for memory
        that the device cannot reach, `ValueError` for another device's, and `BufferError` for an
        array that no buffer can stand for. Cancelling lets go of the array.

        A read-only or broadcast array gives a read-only buffer, and so does an array of JAX,
        TensorFlow or Arrow. Commands on overlapping imports keep their order, but invalid bytes are
        remembered only by the import that a failed command wrote through. A host array has no
        stream, so after a non-blocking copy to the host, first await `watch` of that copy's stream.
        """
        from .._memory.offers import take_offer
        from .interop import accept

        self._scheduler.poller.check_loop()
        self._scheduler.check_usable()
        offer = take_offer(self._lifetime.context.hardware, array)
        return await accept(self._lifetime, offer, sys._getframe(1))

    def buffer_at(self, where: Any) -> Buffer | None:
        """The whole open buffer of this device that holds an address or an array, or else None.

        It raises `TypeError` for any other argument, and `ClosedError` or `DeviceLostError` for the
        device.
        """
        scheduler = self._scheduler
        scheduler.poller.check_loop()
        scheduler.check_usable()
        allocator = self._runtime.allocator
        if isinstance(where, int | np.integer):
            return open_buffer_of(allocator.find(count(where, "an address", 0, 2**64 - 1)))
        try:
            array = as_array(where, "the array")
        except TypeError:
            name = type(where).__name__
            raise TypeError(f"buffer_at takes an address or a host array, not {name}") from None
        found = None if array.dtype.hasobject else region_of(array, allocator.host_index).allocation
        return open_buffer_of(found if found is not None and found.owner is allocator else None)

    async def trim(self) -> int:
        """Give the cached blocks back to the driver, and return how many bytes they had.

        When it returns, the driver has also let go of freed pins that no operation holds. It raises
        `ClosedError` or `DeviceLostError` for the device. Cancelling ends only the wait: the blocks
        still go back.
        """
        self._scheduler.poller.check_loop()
        return await self._runtime.allocator.trim()

    def reserve(self, nbytes: int) -> AbstractAsyncContextManager[None]:
        """Wait, first come first served, until that much memory can be promised.

        Allocations inside the `async with` block draw on the promise. So do reservations inside
        it, and those of child tasks if they are no larger.

        Entering raises `OutOfMemoryError` for more than the device's limit, and `ClosedError` or
        `DeviceLostError` for the device. Cancelling the wait gives up its place in the line.
        """
        return self._runtime.allocator.reserve(count(nbytes, "nbytes", 0))

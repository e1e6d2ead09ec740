from __future__ import annotations

import math
import sys
from contextlib import AbstractAsyncContextManager
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._commands.commands import Extent
from .._commands.copy import plan_memcpy
from .._commands.fill import plan_zeros
from .._commands.settings import count
from .._commands.submitter import Plan
from .._errors import DeviceLostError
from .._memory.buffer import Buffer
from .._memory.host import as_array
from .._memory.region import Region, as_shape, plain_dtype
from .._ze.context import MemoryKind
from .base import DeviceBase


class Allocating(DeviceBase):
    """The part of `Device` that makes buffers."""

    __slots__ = ()

    async def empty(
        self, shape: Extent, dtype: DTypeLike, *, kind: MemoryKind = "device"
    ) -> Buffer:
        """Allocate a buffer in "device", "host" (pinned) or "shared" memory, with any contents."""
        scheduler = self._scheduler
        scheduler.poller.check_loop()
        if kind not in ("device", "host", "shared"):
            raise ValueError(f"kind is 'device', 'host' or 'shared', not {kind!r}")
        element = plain_dtype(dtype)
        extents = as_shape(as_shape(shape) + element.shape)
        if min(extents, default=0) < 0:
            raise ValueError(f"a shape cannot be negative: {extents}")
        if max(extents, default=0) > sys.maxsize:
            raise OverflowError(f"the shape {extents} is too large")
        if not element.itemsize:
            raise ValueError(f"the dtype {element} has no size")
        nbytes = math.prod(extents) * element.base.itemsize
        try:
            lease = await scheduler.allocator.allocate(kind, nbytes)
        except DeviceLostError as error:
            scheduler.engines.lose(error)
            raise
        assert lease.claim is not None
        allocation = lease.claim.allocation
        region = Region(allocation.block.address, extents, None, element.base, allocation)
        return Buffer(lease, allocation, region, readonly=False, root=True)

    async def zeros(
        self, shape: Extent, dtype: DTypeLike, *, kind: MemoryKind = "device"
    ) -> Buffer:
        """Allocate a buffer whose bytes are all zero."""
        caller = sys._getframe(1)
        buffer = await self.empty(shape, dtype, kind=kind)
        return await self._initialize(buffer, plan_zeros, (buffer,), caller)

    async def from_host(self, array: Any, *, kind: MemoryKind = "device") -> Buffer:
        """Allocate a buffer with the array's shape, type and values, in native byte order."""
        caller = sys._getframe(1)
        if isinstance(array, list | tuple | int | float | complex):
            array = np.asarray(array)
        source = array if isinstance(array, Buffer) else as_array(array, "the array")
        dtype = plain_dtype(source.dtype).newbyteorder("=")
        buffer = await self.empty(source.shape, dtype, kind=kind)
        return await self._initialize(buffer, plan_memcpy, (buffer, source), caller)

    async def _initialize(
        self,
        buffer: Buffer,
        plan: Plan,
        arguments: tuple[Any, ...],
        caller: FrameType,
    ) -> Buffer:
        try:
            await self._target.submit(plan, arguments, None, caller)
        except BaseException:
            buffer.free()
            raise
        return buffer

    def reserve(self, nbytes: int) -> AbstractAsyncContextManager[None]:
        """Wait, first come first served, until that much memory can be promised.

        Allocations inside the `async with` block draw on the promise.
        """
        return self._scheduler.allocator.reserve(count(nbytes, "nbytes", 0))

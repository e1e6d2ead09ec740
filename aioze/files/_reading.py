"""Brings one array from its file into a buffer, in C order and native byte order."""

from __future__ import annotations

from contextlib import suppress
from typing import IO

import numpy as np

from .._commands.copy.choose import plan_memcpy
from .._commands.files import plan_swapping_read
from .._device.device import Device
from .._errors import OutOfMemoryError
from .._memory.buffer import Buffer
from ._job import SLAB, Job, slabs, stretches
from ._stored import StoredArray, read_exactly

_SHORTEST_LINE = 8 << 10
"""A device transposes with one append for each line along the longest axis. With lines of fewer
bytes than this, the host does it faster."""


class _Elements:
    """An array's elements, in the file's order. Each read takes those that come next."""

    def __init__(
        self, job: Job, device: Device, file: IO[bytes], entry: StoredArray, stream: IO[bytes]
    ):
        """`stream` is the archive's member, or else the file."""
        self._job, self._runtime, self._dtype = job, device._runtime, entry.dtype
        self._file, self._stream, self._offset = file, stream, entry.offset

    async def read(self, into: Buffer) -> None:
        """Straight into pinned chunks, where the workers swap the bytes. `into` is contiguous."""
        is_native = self._dtype == into.dtype
        fits = is_native or self._dtype.itemsize <= self._runtime.settings.staging_chunk
        if self._offset is None or not fits:
            await self.read_through_thread(into)
            return
        for part in stretches(into):
            arguments = part, self._file, self._offset, self._dtype
            await self._job.submit(self._runtime, plan_swapping_read, *arguments)
            self._offset += part.nbytes

    async def read_through_thread(self, into: Buffer) -> None:
        """zlib gives only new bytes, so these are copied once more. `into` has any layout."""
        job = self._job
        for part in slabs(into):
            data = await job.off_loop(self._next_bytes, part.nbytes)
            await job.settle(1)
            array = np.ndarray(part.shape, self._dtype, data)
            await job.submit(self._runtime, plan_memcpy, part, array)

    def _next_bytes(self, nbytes: int) -> bytes:
        if self._offset is not None and self._stream is self._file:
            self._file.seek(self._offset)
            self._offset += nbytes
        return read_exactly(self._stream, nbytes, "an array")


async def _read_transposed(
    job: Job, device: Device, elements: _Elements, transposed: Buffer
) -> None:
    """Each stretch arrives in spare device memory as it is, and the device turns its axes round."""
    first, spare = next(stretches(transposed)), None
    if max(first.shape, default=1) * first.dtype.itemsize >= _SHORTEST_LINE:
        with suppress(OutOfMemoryError):
            spare = await device.empty(first.size, first.dtype)
    if spare is None:
        await elements.read_through_thread(transposed)
        return
    with spare:
        for part in stretches(transposed):
            arrived = spare[: part.size].reshape(part.shape)
            await elements.read(arrived)
            await job.submit(device._runtime, plan_memcpy, part, arrived)


async def read_array(
    job: Job, device: Device, file: IO[bytes], entry: StoredArray, buffer: Buffer
) -> None:
    """Its last commands may still be pending in the job."""
    stream = file if entry.member is None else await job.off_loop(entry.member)
    elements = _Elements(job, device, file, entry, stream)
    if buffer.nbytes and entry.fortran:
        await _read_transposed(job, device, elements, _transposed(buffer))
    elif buffer.nbytes:
        await elements.read(buffer)
    while stream is not file and await job.off_loop(_skip_slab, stream):
        pass  # At a member's end, its checksum is verified.


def _skip_slab(stream: IO[bytes]) -> bool:
    return len(stream.read(SLAB)) == SLAB


def _transposed(buffer: Buffer) -> Buffer:
    region = buffer._open_region()
    shape, strides = region.shape[::-1], region.steps()[::-1]
    return buffer._derive(region.derive(region.address, shape, strides, region.dtype))

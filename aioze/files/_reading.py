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


class _ElementReader:
    """Reads one array's elements in the file's order. Each read takes those that come next."""

    def __init__(
        self, job: Job, device: Device, file: IO[bytes], stored: StoredArray, stream: IO[bytes]
    ) -> None:
        """`stream` is the archive's member, or else the file itself."""
        self._job = job
        self._runtime = device._runtime
        self._file = file
        self._stream = stream
        self._dtype = stored.dtype
        self._offset = stored.offset
        """Where the next element lies in the file, or None if the array is compressed."""

    async def read(self, into: Buffer) -> None:
        """Fill a contiguous buffer, if possible by commands that read straight into staging."""
        is_native = self._dtype == into.dtype
        # The workers swap an element's bytes within one chunk.
        suits_workers = is_native or self._dtype.itemsize <= self._runtime.settings.staging_chunk
        if self._offset is None or not suits_workers:
            await self.read_through_thread(into)
            return
        for part in stretches(into):
            arguments = part, self._file, self._offset, self._dtype
            await self._job.submit(self._runtime, plan_swapping_read, *arguments)
            self._offset += part.nbytes

    async def read_through_thread(self, into: Buffer) -> None:
        """Fill a buffer of any layout with bytes that the job's thread reads or decompresses.

        That costs one more copy, since zlib cannot write into given memory.
        """
        job = self._job
        for part in slabs(into):
            data = await job.off_loop(self._next_bytes, part.nbytes)
            await job.wait_for_commands(left=1)  # Each pending copy holds a slab of host memory.
            array = np.ndarray(part.shape, self._dtype, data)
            await job.submit(self._runtime, plan_memcpy, part, array)

    def _next_bytes(self, nbytes: int) -> bytes:
        if self._offset is not None and self._stream is self._file:
            self._file.seek(self._offset)
            self._offset += nbytes
        return read_exactly(self._stream, nbytes, "an array")


async def _read_transposed(
    job: Job, device: Device, reader: _ElementReader, transposed: Buffer
) -> None:
    """Read an array in Fortran order, into a view of its buffer with the axes reversed.

    Each stretch goes to spare device memory as it is, and the device copies it into place. If there
    is no room for that, or it would be slow, the host rearranges the elements.
    """
    first = next(stretches(transposed))
    spare = None
    if max(first.shape, default=1) * first.dtype.itemsize >= _SHORTEST_LINE:
        with suppress(OutOfMemoryError):
            spare = await device.empty(first.size, first.dtype)
    if spare is None:
        await reader.read_through_thread(transposed)
        return
    with spare:
        for part in stretches(transposed):
            arrived = spare[: part.size].reshape(part.shape)
            await reader.read(arrived)
            await job.submit(device._runtime, plan_memcpy, part, arrived)


async def read_array(
    job: Job, device: Device, file: IO[bytes], stored: StoredArray, buffer: Buffer
) -> None:
    """Submit the commands that fill the buffer. The last may still be pending when this returns."""
    stream = file if stored.open_member is None else await job.off_loop(stored.open_member)
    reader = _ElementReader(job, device, file, stored, stream)
    if buffer.nbytes and stored.is_fortran:
        await _read_transposed(job, device, reader, buffer.T)
    elif buffer.nbytes:
        await reader.read(buffer)
    while stream is not file and await job.off_loop(_skip_slab, stream):
        pass  # `zipfile` verifies a member's checksum only when it reaches the end.


def _skip_slab(stream: IO[bytes]) -> bool:
    """Read past one slab, and return whether more may follow."""
    return len(stream.read(SLAB)) == SLAB

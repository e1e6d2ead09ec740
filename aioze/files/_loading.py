"""`load`."""

from __future__ import annotations

import os
import stat
import sys
import zipfile
import zlib
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from .._commands.copy.choose import plan_memcpy
from .._commands.files import FilePath, plan_read_file
from .._device.device import Device
from .._errors import Error
from .._memory.buffer import Buffer
from . import _npy, _safetensors
from ._entry import Entry, read_exactly
from ._job import SLAB, Job, slabs, stretches

_DAMAGE = ValueError, OverflowError, NotImplementedError, zipfile.BadZipFile, zlib.error


async def load(device: Device, path: FilePath) -> Any:
    """Read a `.npy` file into a new `Buffer`, or a safetensors or `.npz` file into a dict of them.

    The buffers are device memory, in C order and native byte order.

    It raises `ValueError` or `EOFError` for a file that is damaged, cut short or pickled, `OSError`
    for one that cannot be read, `UnsupportedError` if a package is missing, and what `Device.empty`
    does. A failure, or cancelling it, leaves nothing allocated.
    """
    if not isinstance(device, Device):
        advice = "; use aioze.blocking.files" * (type(device).__name__ == "blocking.Device")
        raise TypeError(f"load takes a Device, not {type(device).__name__}{advice}")
    device._scheduler.poller.check_loop()
    device._scheduler.check_usable()
    name = os.fsdecode(path)
    buffers: dict[str, Buffer] = {}
    try:
        async with Job(sys._getframe(1)) as job:
            file, entries, is_single = await job.off_loop(_open, job.resources, name)
            for entry in entries:
                buffer = await device.empty(entry.shape, entry.dtype.newbyteorder("="))
                buffers[entry.name] = buffer
                await _read(job, device, file, entry, buffer)
            await job.settle()
    except BaseException as error:
        for buffer in buffers.values():
            buffer.free()
        if isinstance(error, EOFError):
            raise EOFError(f"cannot load {name}: {str(error) or 'it is cut short'}") from None
        if isinstance(error, _DAMAGE):
            raise ValueError(f"cannot load {name}: {error}") from None
        if isinstance(error, Error | OSError) and name not in str(error):
            error.add_note(f"aioze was loading {name}")
        raise
    return buffers[""] if is_single else buffers


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # Opening a pipe would wait for its other end.


def _open(resources: ExitStack, path: str) -> tuple[IO[bytes], list[Entry], bool]:
    """The file, its arrays, and whether it is a `.npy` file. Its first bytes tell the format."""
    file = resources.enter_context(open(path, "rb", opener=_without_waiting))  # noqa: SIM115
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    start, size = file.read(32), status.st_size
    file.seek(0)
    if start.startswith(_npy.MAGIC):
        return file, [_npy.read_entry(file, size)], True
    if start.startswith(_npy.ARCHIVE_MAGICS):
        return file, _npy.read_archive(file, size), False
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; fetch the file itself with `git lfs pull`")
    if len(start) < 10:
        raise EOFError(f"its {len(start)} bytes are too few for a header")
    if start[8:].lstrip().startswith(b"{") or path.lower().endswith(".safetensors"):
        return file, _safetensors.read_entries(file, size), False
    if start.startswith(b"\x80"):
        raise ValueError("it holds pickled Python objects, which aioze never loads")
    raise ValueError("it does not begin as a safetensors, .npy or .npz file does")


async def _read(job: Job, device: Device, file: IO[bytes], entry: Entry, buffer: Buffer) -> None:
    runtime, stream = device._runtime, file
    if entry.member is not None:
        stream = await job.off_loop(entry.member)
    if entry.offset is not None and not entry.fortran and entry.dtype == buffer.dtype:
        for at, part in stretches(buffer):
            await job.submit(runtime, plan_read_file, part, file, entry.offset + at)
    elif buffer.nbytes:
        if stream is file:
            await job.off_loop(file.seek, entry.offset)
        # The copy to the device swaps the bytes, and turns the axes round.
        for part in slabs(_transposed(buffer) if entry.fortran else buffer):
            data = await job.off_loop(read_exactly, stream, part.nbytes, "an array")
            await job.settle(1)
            await job.submit(runtime, plan_memcpy, part, np.ndarray(part.shape, entry.dtype, data))
    while stream is not file and await job.off_loop(_skip_slab, stream):
        pass  # At a member's end, its checksum is verified.


def _skip_slab(stream: IO[bytes]) -> bool:
    return len(stream.read(SLAB)) == SLAB


def _transposed(buffer: Buffer) -> Buffer:
    region = buffer._open_region()
    shape, strides = region.shape[::-1], region.steps()[::-1]
    return buffer._derive(region.derive(region.address, shape, strides, region.dtype))

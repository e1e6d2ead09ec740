"""`load`, which finds the format of a file from its first bytes."""

from __future__ import annotations

import os
import pickle
import stat
import sys
import zipfile
import zlib
from contextlib import ExitStack
from typing import IO, Any

from .._commands.files import FilePath
from .._device.device import Device
from .._errors import Error
from .._memory.buffer import Buffer
from . import _npy, _safetensors
from ._job import Job
from ._reading import read_array
from ._stored import StoredArray

_DAMAGE = ValueError, OverflowError, NotImplementedError, zipfile.BadZipFile, zlib.error
"""What the parsers raise for a damaged file."""
_SHORTEST_FILE = 10
"""A safetensors file with no tensors: the length of its header in eight bytes, and `{}`."""


async def load(device: Device, path: FilePath) -> Any:
    """Read a `.npy` file into a new `Buffer`, or a safetensors or `.npz` file into a dict of them.

    The buffers are device memory, in C order and native byte order.

    It raises `ValueError` or `EOFError` for a file that is damaged, cut short or pickled, `OSError`
    for one that cannot be read, `UnsupportedError` if a package is missing, and what `Device.empty`
    does. A failure, or cancelling it, leaves nothing allocated.
    """
    if not isinstance(device, Device):
        given = type(device).__name__
        advice = "; use aioze.blocking.files" if given == "blocking.Device" else ""
        raise TypeError(f"load takes a Device, not {given}{advice}")
    device._scheduler.poller.check_loop()
    device._scheduler.check_usable()
    name = os.fsdecode(path)
    buffers: dict[str, Buffer] = {}
    try:
        async with Job(sys._getframe(1)) as job:
            file, arrays, is_single = await job.off_loop(_open, job.cleanup, name)
            for stored in arrays:
                buffer = await device.empty(stored.shape, stored.dtype.newbyteorder("="))
                buffers[stored.name] = buffer
                await read_array(job, device, file, stored, buffer)
            await job.wait_for_commands()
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


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # Opening a pipe would wait for its other end.


def _open(cleanup: ExitStack, path: str) -> tuple[IO[bytes], list[StoredArray], bool]:
    """Open the file and read its headers. Return it, its arrays, and whether it is a `.npy`."""
    file = cleanup.enter_context(open(path, "rb", opener=_open_without_waiting))  # noqa: SIM115
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    size = status.st_size
    start = file.read(32)
    file.seek(0)
    if start.startswith(_npy.MAGIC):
        return file, [_npy.describe_array(file, size)], True
    if start.startswith(_npy.ARCHIVE_MAGICS):
        return file, _npy.describe_archive(file, size), False
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; fetch the file itself with `git lfs pull`")
    if len(start) < _SHORTEST_FILE:
        raise EOFError(f"its {len(start)} bytes are too few for a header")
    if start[8:].lstrip().startswith(b"{") or path.lower().endswith(".safetensors"):
        return file, _safetensors.describe_tensors(file, size), False
    if start.startswith(pickle.PROTO):
        raise ValueError("it holds pickled Python objects, which aioze never loads")
    raise ValueError("it does not begin as a safetensors, .npy or .npz file does")

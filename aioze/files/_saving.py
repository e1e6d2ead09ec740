"""`save`, which writes a hidden file and then renames it."""

from __future__ import annotations

import os
import stat
import sys
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .._commands.copy.choose import plan_to_host
from .._commands.copy.sides import runtime_of
from .._commands.files import FilePath, plan_write_file
from .._errors import name_given
from .._memory.buffer import Buffer
from . import _npy, _safetensors
from ._job import Job, slabs, stretches


async def save(path: FilePath, buffers: Buffer | Mapping[str, Buffer]) -> None:
    """Write a `Buffer` as `.npy`, or a dict of them as `.safetensors` or `.npz`, by the suffix.

    It reads each buffer after the commands that are pending on it. The file appears whole or not at
    all: a failure, or cancelling it, leaves an older file as it was.

    It raises `TypeError` or `ValueError` for what the format cannot hold, `OSError` for a file that
    cannot be written, and what `to_host` does.

    The new file has the old one's mode, and a symbolic link is followed. A `.npz` is not
    compressed.
    """
    name = os.fsdecode(path)
    suffix = "." + name.rpartition(".")[2].lower()
    named = _checked_buffers(name, suffix, buffers)
    try:
        async with Job(sys._getframe(1)) as job:
            draft = await job.off_loop(_Draft, job.cleanup, name)
            if suffix == ".npz":
                await _write_archive(job, draft.file, named)
            elif suffix == ".npy":
                header = await job.off_loop(_npy.header_for, named[""].shape, named[""].dtype)
                await _write_flat_file(job, draft.file, header, [named[""]], as_little_endian=False)
            else:
                header, ordered = await job.off_loop(_safetensors.lay_out, named)
                await _write_flat_file(job, draft.file, header, ordered, as_little_endian=True)
            await job.wait_for_commands()
            await job.off_loop(draft.make_durable)
            await job.off_loop(draft.replace_target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, name) from None  # Name the user's file.


def _checked_buffers(path: str, suffix: str, buffers: object) -> dict[str, Buffer]:
    """Check the arguments of `save`, and return the buffers by name. That of a `.npy` is ""."""
    if suffix not in (".npy", ".npz", ".safetensors"):
        raise ValueError(f"cannot save {path}: its name must end in .safetensors, .npy or .npz")
    if suffix == ".npy" and isinstance(buffers, Buffer):
        buffers = {"": buffers}
    elif suffix == ".npy" or not isinstance(buffers, Mapping):
        wanted = "one Buffer" if suffix == ".npy" else "a dict of buffers"
        raise TypeError(f"a {suffix} file holds {wanted}, not {name_given(buffers)}")
    named = dict(buffers)
    for name, buffer in named.items():
        if not isinstance(name, str):
            raise TypeError(f"a buffer's name is a str, not {name_given(name)}")
        if suffix == ".npz" and "\0" in name:
            raise ValueError(f"a .npz file cannot hold the name {name!r}, which has a NUL in it")
        if not isinstance(buffer, Buffer):
            raise TypeError(f"save takes buffers, and {name!r} is {type(buffer).__name__}")
        buffer._open_region()
        buffer._allocation.owner.poller.check_loop()
    return named


class _Draft:
    """A hidden file beside the target, which either takes the target's place or is removed.

    Its methods block, so they run in the job's thread.
    """

    def __init__(self, cleanup: ExitStack, path: str) -> None:
        self._target = Path(os.path.realpath(path))
        mode = None
        with suppress(FileNotFoundError):
            mode = self._target.stat().st_mode
        if mode is not None and not stat.S_ISREG(mode):
            raise ValueError(f"cannot save {path}: it exists, and is not a regular file")
        self._path = self._target.with_name(f".aioze-{os.urandom(8).hex()}.tmp")
        # Nobody who could not open the old file may open the new one, not even for a moment.
        opener = partial(os.open, mode=0o666 if mode is None else 0o600)
        self.file = open(self._path, "xb", opener=opener)  # noqa: SIM115
        cleanup.callback(self._discard)
        if mode is not None:
            with suppress(PermissionError):  # Some file systems have no modes.
                os.fchmod(self.file.fileno(), stat.S_IMODE(mode))

    def make_durable(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()

    def replace_target(self) -> None:
        self._path.replace(self._target)

    def _discard(self) -> None:
        self._path.unlink(missing_ok=True)  # It is gone if it has replaced the target.
        _close_unwanted(self.file)


def _close_unwanted(stream: IO[bytes] | zipfile.ZipFile) -> None:
    """Close a stream of a failed job. Its last write may fail as the one that ended the job did."""
    with suppress(OSError):
        stream.close()


def _write_array(stream: IO[bytes], array: NDArray[Any], as_little_endian: bool) -> None:
    if as_little_endian and not array.dtype.isnative:
        array = array.byteswap(inplace=True)
    stream.write(array.reshape(-1).view(np.uint8).data)


async def _write_through_thread(
    job: Job, stream: IO[bytes], buffer: Buffer, as_little_endian: bool
) -> None:
    """Download a buffer of any layout slab by slab, and let the job's thread write each."""
    runtime = runtime_of(buffer._allocation)
    for part in slabs(buffer) if buffer.nbytes else ():
        download = await job.submit(runtime, plan_to_host, part)
        array = await download
        await job.wait_for_commands()
        await job.off_loop(_write_array, stream, array, as_little_endian)


async def _write_flat_file(
    job: Job, file: IO[bytes], header: bytes, buffers: list[Buffer], as_little_endian: bool
) -> None:
    """Write the header and then the buffers, by `write_file` where their bytes go as they are."""
    await job.off_loop(file.write, header)
    await job.off_loop(file.flush)  # Else `write_file` would flush it on the loop.
    offset = len(header)
    for buffer in buffers:
        if buffer._open_region().contiguous and (buffer.dtype.isnative or not as_little_endian):
            runtime = runtime_of(buffer._allocation)
            for part in stretches(buffer) if buffer.nbytes else ():
                await job.submit(runtime, plan_write_file, file, part, offset)
                offset += part.nbytes
        else:
            await job.off_loop(file.seek, offset)
            await _write_through_thread(job, file, buffer, as_little_endian)
            await job.off_loop(file.flush)
            offset += buffer.nbytes


def _open_archive(cleanup: ExitStack, file: IO[bytes]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file, "w")
    cleanup.callback(_close_unwanted, archive)
    return archive


def _open_member(
    cleanup: ExitStack, archive: zipfile.ZipFile, name: str, buffer: Buffer
) -> IO[bytes]:
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    cleanup.callback(_close_unwanted, member)
    member.write(_npy.header_for(buffer.shape, buffer.dtype))
    return member


async def _write_archive(job: Job, file: IO[bytes], buffers: dict[str, Buffer]) -> None:
    """Write a `.npz`. Each member needs a checksum, so its bytes pass through the job's thread."""
    archive = await job.off_loop(_open_archive, job.cleanup, file)
    for name, buffer in buffers.items():
        member = await job.off_loop(_open_member, job.cleanup, archive, name, buffer)
        await _write_through_thread(job, member, buffer, as_little_endian=False)
        await job.off_loop(member.close)
    await job.off_loop(archive.close)

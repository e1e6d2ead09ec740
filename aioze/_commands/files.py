"""Commands between a file and memory. The dispatcher's workers open, read and write the file."""

from __future__ import annotations

import fcntl
import io
import os
import struct
from itertools import chain
from pathlib import Path
from typing import IO, Any, SupportsIndex, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from .._engine.dispatcher import Report
from .._engine.phases import linear_tiling, pack_head
from .._engine.resources import SMALL
from .._loop.exiting import finalizer
from .._memory.layout import element_parts
from .._memory.region import Region
from .._native._binding import lib
from .._order.command import Command
from .._settings import count
from .copy.sides import blocking_flag, mover, side
from .runtime import Runtime

FilePath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
File: TypeAlias = FilePath | IO[Any] | int

_LAST_OFFSET = 2**63 - 1
_pack_file = struct.Struct("=iIQ").pack
"""A `struct aioze_file`."""


class _Duplicate:
    """A descriptor of our own for an open file, which its user may close while commands pend."""

    number = -1

    def __init__(self, file: object, descriptor: int) -> None:
        self.file, self.original = file, descriptor
        self.number = os.dup(descriptor)

    @finalizer
    def __del__(self) -> None:
        if self.number >= 0:
            os.close(self.number)


_duplicates: WeakValueDictionary[int, _Duplicate] = WeakValueDictionary()
"""By the file's `id`. Its pending commands share one, or a backlog would use up the descriptors."""


def _duplicate(file: Any, reads: bool) -> _Duplicate:
    is_number = isinstance(file, int) and not isinstance(file, bool)
    # A compressed file has the descriptor of other bytes than those that it reads and writes.
    inner = file.buffer if isinstance(file, io.TextIOWrapper) else file
    is_stream = isinstance(inner, io.BufferedIOBase) and not hasattr(inner, "raw")
    if is_stream or not (is_number or hasattr(file, "fileno")):
        raise TypeError(f"a file is a path or an open file on a disk, not {type(file).__name__}")
    descriptor = count(file if is_number else file.fileno(), "a descriptor", 0, 2**31 - 1)
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if flags & os.O_ACCMODE == (os.O_WRONLY if reads else os.O_RDONLY):
        raise io.UnsupportedOperation(
            f"the file is not open for {'reading' if reads else 'writing'}"
        )
    if not reads and flags & os.O_APPEND:
        raise io.UnsupportedOperation(
            "a file opened for appending ignores offsets; open it as 'r+b'"
        )
    if is_number:  # It may stand for another file each time.
        return _Duplicate(file, descriptor)
    if flags & os.O_ACCMODE != os.O_RDONLY and hasattr(file, "flush"):
        file.flush()
    duplicate = _duplicates.get(id(file))
    if duplicate is None or duplicate.original != descriptor:
        duplicate = _duplicates[id(file)] = _Duplicate(file, descriptor)
    return duplicate


def _absolute(path: FilePath) -> bytes:
    """The path as the working folder resolves it now."""
    encoded = os.fsencode(path)
    if not encoded or b"\0" in encoded:
        raise ValueError(f"{path!r} is not a path")
    return encoded if encoded.startswith(b"/") else bytes(Path.cwd()) + b"/" + encoded


def _swapping(stored: np.dtype[Any] | None) -> bytes:
    """The `struct swapping` that turns elements of this dtype into native byte order."""
    if stored is None:
        return bytes(16)
    parts = [part for part in element_parts(stored.newbyteorder("="), stored, False) if part[2] > 1]
    return struct.pack(f"={2 + 3 * len(parts)}Q", stored.itemsize, len(parts), *chain(*parts))


class FileCopy(Command):
    """One phase, staged if the memory is the device's, and else a host copy."""

    __slots__ = ("_fault", "_name", "_reach", "title", "track")

    def __init__(
        self,
        runtime: Runtime,
        reads: bool,
        memory: Any,
        file: File,
        offset: SupportsIndex,
        swapped: np.dtype[Any] | None = None,
    ) -> None:
        """`swapped` is the file's dtype, if its byte order is not native. That is only for a read
        into device memory, of elements that fit a chunk."""
        self.title = "read_file" if reads else "write_file"
        self.track = "file reads" if reads else "file writes"
        """Its place in a trace."""
        region, owner = side(runtime, memory, "destination" if reads else "source")
        _check_memory(runtime, region, self.title)
        start = count(offset, "offset", 0, _LAST_OFFSET - region.nbytes)
        self._reach, self._fault = start + region.nbytes, -1
        duplicate = None
        if isinstance(file, str | bytes | os.PathLike):
            self._name: object = os.fspath(file)
            tail = _pack_file(-1, 0, 0) + _absolute(file)
        else:
            self._name, duplicate = getattr(file, "name", file), _duplicate(file, reads)
            tail = _pack_file(duplicate.number, 0, 0)
        regions = (region,) if region.nbytes else ()
        super().__init__(
            () if reads else regions, regions if reads else (), None, (owner, duplicate)
        )
        phase = self._phase(
            runtime, reads, region, start, 1 if swapped is None else swapped.itemsize
        )
        self.program = phase + tail + bytes(8 - len(tail) % 8) + _swapping(swapped)

    def _phase(self, runtime: Runtime, reads: bool, region: Region, start: int, item: int) -> bytes:
        flags = lib.AIOZE_SLOW_MEMORY | (lib.AIOZE_READS_FILE if reads else lib.AIOZE_WRITES_FILE)
        dst, src = (region.address, start) if reads else (start, region.address)
        if not region.nbytes:  # Its path is opened all the same.
            return pack_head(lib.AIOZE_DO_HOST_COPY, flags, 0, 0, dst, src, 0, 0)
        kind, route, other = lib.AIOZE_DO_HOST_COPY, 0, 0
        if mover(runtime, region) is not None:
            staging = runtime.uploads if reads else runtime.downloads
            kind = lib.AIOZE_DO_UPLOAD if reads else lib.AIOZE_DO_DOWNLOAD
            route, other = runtime.up_address if reads else runtime.down_address, staging.address
            flags |= blocking_flag(region)
            self.resources = (staging,)
        piece = min(runtime.settings.staging_chunk, max(1, region.nbytes // (8 * SMALL)) * SMALL)
        piece = max(1, piece // item) * item
        head = pack_head(kind, flags | lib.AIOZE_TILED, 0, route, dst, src, piece, other)
        return head + linear_tiling(region.nbytes)

    def reported(self, report: Report) -> None:
        if report.state == lib.AIOZE_FAILED and report.result // lib.AIOZE_FILE_FAULT == 1:
            self._fault = report.result - lib.AIOZE_FILE_FAULT
        super().reported(report)

    def finish(self, error: BaseException | None) -> None:
        if self._fault > 0:
            error = OSError(self._fault, os.strerror(self._fault), self._name)
        elif self._fault == 0:
            error = EOFError(f"the file {self._name!r} ends before byte {self._reach}")
        super().finish(error)


def _check_memory(runtime: Runtime, region: Region, command: str) -> None:
    if not region.contiguous:
        raise ValueError(
            f"{command} takes C-contiguous memory, and this view is strided; go through a "
            "contiguous buffer with memcpy"
        )
    allocation = region.allocation
    if allocation is None or allocation.owner is runtime.allocator:
        return
    # The operating system cannot move shared memory to the host, as a touch by the program does.
    if allocation.kind == "device" or (allocation.migrates and not allocation.owner.detached):
        raise ValueError(f"{command} was given a buffer of another device; use that device")


def plan_read_file(runtime: Runtime, dst: Any, file: File, offset: SupportsIndex) -> Command:
    return FileCopy(runtime, True, dst, file, offset)


def plan_swapping_read(
    runtime: Runtime, dst: Any, file: File, offset: int, stored: np.dtype[Any]
) -> Command:
    """A read that puts the file's elements into native byte order, while they are in a chunk."""
    return FileCopy(runtime, True, dst, file, offset, None if stored == dst.dtype else stored)


def plan_write_file(runtime: Runtime, file: File, src: Any, offset: SupportsIndex) -> Command:
    return FileCopy(runtime, False, src, file, offset)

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
from .._engine.resources import STRIP_COPY_LIMIT
from .._errors import name_given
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
"""A `struct aioze_file`: the descriptor, and two counts that start at zero."""
_OPEN_THE_PATH = -1
"""The descriptor that makes the workers open the path that follows the struct."""
_PIECES = 8
"""A copy is cut into about this many pieces, so that workers and the engine work side by side."""


class _Duplicate:
    """aioze's own descriptor for an open file, which its user may close while commands pend."""

    number = -1  # It stays so if `os.dup` fails.

    def __init__(self, file: object, descriptor: int) -> None:
        self.file = file
        """It is kept alive, so that no other file gets its `id`."""
        self.original = descriptor
        self.number = os.dup(descriptor)

    @finalizer
    def __del__(self) -> None:
        if self.number >= 0:
            os.close(self.number)


_duplicates: WeakValueDictionary[int, _Duplicate] = WeakValueDictionary()
"""By the file's `id`. A file's commands share one, or a backlog would use up the descriptors."""


def _duplicate(file: Any, reads: bool) -> _Duplicate:
    """Check that an open file or a descriptor allows the access, flush it, and duplicate it."""
    is_number = isinstance(file, int) and not isinstance(file, bool)
    # A stream without a `raw` file may be compressed, and its descriptor would give other bytes.
    inner = file.buffer if isinstance(file, io.TextIOWrapper) else file
    is_stream = isinstance(inner, io.BufferedIOBase) and not hasattr(inner, "raw")
    if is_stream or not (is_number or hasattr(file, "fileno")):
        raise TypeError(f"a file is a path or an open file on a disk, not {name_given(file)}")
    descriptor = count(file if is_number else file.fileno(), "a descriptor", 0, 2**31 - 1)
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if flags & os.O_ACCMODE == (os.O_WRONLY if reads else os.O_RDONLY):
        access, mode = ("reading", "rb") if reads else ("writing", "r+b")
        raise io.UnsupportedOperation(f"the file is not open for {access}; open it as {mode!r}")
    if not reads and flags & os.O_APPEND:
        raise io.UnsupportedOperation(
            "a file opened for appending ignores offsets; open it as 'r+b'"
        )
    if is_number:  # The same number may stand for another file next time, so it is not shared.
        return _Duplicate(file, descriptor)
    if flags & os.O_ACCMODE != os.O_RDONLY and hasattr(file, "flush"):
        file.flush()
    duplicate = _duplicates.get(id(file))
    if duplicate is None or duplicate.original != descriptor:
        duplicate = _duplicates[id(file)] = _Duplicate(file, descriptor)
    return duplicate


def _absolute(path: FilePath) -> bytes:
    """Make the path absolute now, as the working folder may change before a worker opens it."""
    encoded = os.fsencode(path)
    if not encoded or b"\0" in encoded:
        raise ValueError(f"{path!r} is not a path: it is empty, or has a NUL in it")
    return encoded if encoded.startswith(b"/") else bytes(Path.cwd()) + b"/" + encoded


def _swapping(stored: np.dtype[Any] | None) -> bytes:
    """The `struct swapping` that turns elements of this dtype into native byte order."""
    if stored is None:
        return struct.pack("=2Q", 0, 0)
    all_parts = element_parts(stored.newbyteorder("="), stored, False)
    parts = [(offset, length, width) for offset, length, width in all_parts if width > 1]
    return struct.pack(f"={2 + 3 * len(parts)}Q", stored.itemsize, len(parts), *chain(*parts))


class FileCopy(Command):
    """A `read_file` or a `write_file`, whose program is one phase.

    The bytes pass through staging if only the device can reach the memory. Otherwise the workers
    read or write the memory itself.
    """

    __slots__ = ("_end_offset", "_errno", "_name", "title", "track")

    def __init__(
        self,
        runtime: Runtime,
        reads: bool,
        memory: Any,
        file: File,
        offset: SupportsIndex,
        swapped: np.dtype[Any] | None = None,
    ) -> None:
        """`swapped` is the file's dtype, if its bytes are to be put into native order.

        That works only in a read into device memory, and only for elements that fit a chunk.
        """
        self.title = "read_file" if reads else "write_file"
        self.track = "file reads" if reads else "file writes"
        """The track that shows it in a trace."""
        region, owner = side(runtime, memory, "destination" if reads else "source")
        _check_memory(runtime, region, self.title)
        start = count(offset, "offset", 0, _LAST_OFFSET - region.nbytes)
        self._end_offset = start + region.nbytes
        self._errno: int | None = None
        """Why the file has failed the step, if it has. Zero means that the file is too short."""
        duplicate = None
        if isinstance(file, str | bytes | os.PathLike):
            self._name: object = os.fspath(file)
            tail = _pack_file(_OPEN_THE_PATH, 0, 0) + _absolute(file)
        else:
            self._name = getattr(file, "name", file)
            duplicate = _duplicate(file, reads)
            tail = _pack_file(duplicate.number, 0, 0)
        regions = (region,) if region.nbytes else ()
        super().__init__(
            () if reads else regions, regions if reads else (), None, (owner, duplicate)
        )
        tail += bytes(8 - len(tail) % 8)  # At least one NUL ends the path, and the rest align it.
        itemsize = 1 if swapped is None else swapped.itemsize
        phase = self._phase(runtime, reads, region, start, itemsize)
        self.program = phase + tail + _swapping(swapped)

    def _phase(
        self, runtime: Runtime, reads: bool, region: Region, start: int, itemsize: int
    ) -> bytes:
        """The phase's head and its tiling, into pieces that are multiples of `itemsize`."""
        flags = lib.AIOZE_SLOW_MEMORY | (lib.AIOZE_READS_FILE if reads else lib.AIOZE_WRITES_FILE)
        dst, src = (region.address, start) if reads else (start, region.address)
        if not region.nbytes:  # The path is opened all the same, to create the file or to fail.
            return pack_head(lib.AIOZE_DO_HOST_COPY, flags, 0, 0, dst, src, 0, 0)
        kind, route, staging_address = lib.AIOZE_DO_HOST_COPY, 0, 0
        if mover(runtime, region) is not None:
            staging = runtime.uploads if reads else runtime.downloads
            kind = lib.AIOZE_DO_UPLOAD if reads else lib.AIOZE_DO_DOWNLOAD
            route = runtime.up_address if reads else runtime.down_address
            staging_address = staging.address
            flags |= blocking_flag(region)
            self.resources = (staging,)
        piece = min(
            runtime.settings.staging_chunk,
            max(1, region.nbytes // (_PIECES * STRIP_COPY_LIMIT)) * STRIP_COPY_LIMIT,
        )
        piece = max(1, piece // itemsize) * itemsize
        head = pack_head(kind, flags | lib.AIOZE_TILED, 0, route, dst, src, piece, staging_address)
        return head + linear_tiling(region.nbytes)

    def reported(self, report: Report) -> None:
        if report.state == lib.AIOZE_FAILED and report.result // lib.AIOZE_FILE_FAULT == 1:
            self._errno = report.result - lib.AIOZE_FILE_FAULT
        super().reported(report)

    def finish(self, error: BaseException | None) -> None:
        if self._errno == 0:
            error = EOFError(f"the file {self._name!r} ends before byte {self._end_offset}")
        elif self._errno is not None:
            error = OSError(self._errno, os.strerror(self._errno), self._name)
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
    # Another device's shared memory moves to the host when a process touches it, but not when a
    # system call does.
    if allocation.kind == "device" or (allocation.migrates and not allocation.owner.detached):
        raise ValueError(f"{command} was given a buffer of another device; use that device")


def plan_read_file(runtime: Runtime, dst: Any, file: File, offset: SupportsIndex) -> Command:
    return FileCopy(runtime, True, dst, file, offset)


def plan_swapping_read(
    runtime: Runtime, dst: Any, file: File, offset: int, stored: np.dtype[Any]
) -> Command:
    """A read whose workers put the file's elements into native byte order, in the staging chunk."""
    return FileCopy(runtime, True, dst, file, offset, None if stored == dst.dtype else stored)


def plan_write_file(runtime: Runtime, file: File, src: Any, offset: SupportsIndex) -> Command:
    return FileCopy(runtime, False, src, file, offset)

"""Checks the two sides of a copy, and chooses its path.

A strided copy is made of region copies. An overlapping one goes through temporary device memory. A
reversed axis of length n takes n appends, or about twice the root of n through temporary memory.
Longer reversals, swapped bytes, and copies whose temporary memory does not fit go through the host.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..._engine.phases import linear_tiling, pack_head
from ..._engine.resources import STRIP_COPY_LIMIT
from ..._errors import name_given
from ..._memory import layout
from ..._memory.buffer import Buffer
from ..._memory.host import address_of, is_raw, region_of
from ..._memory.image import Image, native_of
from ..._memory.layout import Parts, element_parts, host_plan
from ..._memory.region import Region, packed_strides
from ..._native._binding import lib
from ..._order.command import Command
from ..barrier import Nothing
from ..runtime import Runtime
from .images import pixels_of, plan_image_copy
from .peers import copy_between
from .planner import BUS_PIECE, PAST_THE_CACHE, Planner, chunk_size
from .sides import FITS_ANY_LANE, SHORT, blocking_flag, is_own, mover, on_host, route_for, side
from .transfer import Transfer
from .within import copy_within, suits_engine

_SMALL_STRIDED = 16 << 10
_empty = np.empty
_COPY, _CROSSES_BUS = lib.AIOZE_DO_COPY, lib.AIOZE_CROSSES_BUS
_run_ahead = lib.aioze_run_ahead
_SMALL_UPLOAD, _SMALL_DOWNLOAD = lib.AIOZE_DO_SMALL_UPLOAD, lib.AIOZE_DO_SMALL_DOWNLOAD


class Copy(Command):
    """A copy whose whole program is one phase."""

    title = "memcpy"


class EngineCopy(Copy):
    """A short copy between the device's own buffers, which may go into a graph's regular list."""


class SmallUpload(Copy):
    """An upload whose append also copies the array into the lane's strip.

    So it cannot be appended behind a command that has yet to write the array.
    """

    def may_follow(self, earlier: Command) -> bool:
        return not earlier.writes_to(self.reads[0])


class Arrival(SmallUpload):
    """The upload of a `from_host` on an idle device.

    It goes to a compute lane, so that a kernel can follow it there, and its caller need not wait
    for it.
    """

    runtime: Runtime

    def runs_ahead(self) -> bool:
        """Return whether the array has been read, and the copy is moments from its end.

        If so, the copy becomes the device's `arrival`.
        """
        runtime = self.runtime
        if self.number < 0 or not _run_ahead(self.scheduler.native, self.number):
            return False
        runtime.arrival, self.keep_alive = self, None
        return True

    def finish(self, error: BaseException | None) -> None:
        if self.runtime.arrival is self:
            self.runtime.arrival = None
            # Only the device's loss can fail it now, and the next command reports that.
            if error is not None:
                self._fail(self.scheduler.failures.add_withdrawal(error))
                error = None
        Command.finish(self, error)


class SmallDownload(Copy):
    """A download whose array gets its data from the lane's strip once the event has fired.

    The array is pageable, so nothing on the device can touch it. The copies out of the strip keep
    the lane's order.
    """


class SmallHostCopy(Command):
    """A copy within the host's memory.

    The loop makes it at once if it waits for nothing, and otherwise one of the dispatcher's workers
    does.
    """

    def __init__(
        self,
        title: str,
        reads: tuple[Region, ...],
        dst: Region,
        src: int,
        plan: bytes,
        keep_alive: object,
    ) -> None:
        flags = lib.AIOZE_PLANNED if plan else 0
        head = pack_head(lib.AIOZE_DO_HOST_COPY, flags, 0, 0, dst.address, src, dst.nbytes, 0)
        Command.__init__(self, reads, (dst,), head + plan, keep_alive)
        self._title, self._plan, self._src = title, plan, src
        self.prefers_begin = True

    @property
    def title(self) -> str:  # type: ignore[override]
        return self._title

    def begin(self) -> None:
        dst = self.writes[0]
        if self._plan:
            lib.aioze_copy(self._plan, dst.address, self._src, 0, dst.nbytes // dst.dtype.itemsize)
        else:
            lib.aioze_memcpy(dst.address, self._src, dst.nbytes)
        self.finish(None)


def _shaped_like(raw: Region, other: Region) -> Region:
    """View raw bytes with the shape and the dtype of the copy's other side."""
    if raw.nbytes != other.nbytes:
        raise ValueError(f"cannot copy between {raw.nbytes} raw bytes and {other.nbytes} bytes")
    return raw.derive(raw.address, other.shape, None, other.dtype)


def plan_memcpy(runtime: Runtime, destination: Any, source: Any) -> Command:
    has_image = type(destination) is Image or type(source) is Image
    if has_image:
        destination, source = pixels_of(destination), pixels_of(source)
    dst, dst_owner = side(runtime, destination, "destination")
    src, src_owner = side(runtime, source, "source")
    raw_dst = dst_owner is not None and dst_owner is not destination and is_raw(destination)
    if raw_dst:
        dst = _shaped_like(dst, src)
    elif src_owner is not None and src_owner is not source and is_raw(source):
        src = _shaped_like(src, dst)
    parts: Parts = ()
    if dst.dtype is not src.dtype or dst.dtype.names is not None:
        parts = element_parts(
            dst.dtype, src.dtype, not (raw_dst or isinstance(destination, Buffer))
        )
    if dst.shape != src.shape:
        raise ValueError(
            f"cannot copy shape {src.shape} to shape {dst.shape}: memcpy does not broadcast"
        )
    if has_image and (native_of(dst) or native_of(src)):
        return plan_image_copy(runtime, dst, src, parts, (dst_owner, src_owner))
    return choose(runtime, dst, src, parts, (dst_owner, src_owner))


def plan_to_host(runtime: Runtime, buffer: Buffer | Image) -> Command:
    if not isinstance(buffer, Buffer):
        if type(buffer) is not Image:
            raise TypeError(f"to_host takes a Buffer or an Image, not {name_given(buffer)}")
        array = _empty(buffer.shape, buffer.dtype)
        command = plan_memcpy(runtime, array, buffer)
        command.value = array
        return command
    src, owner = side(runtime, buffer, "source")
    array = _empty(src.shape, src.dtype)
    dst = Region(address_of(array), src.shape, None, src.dtype)
    command = choose(runtime, dst, src, (), (array, owner))
    command.value = array
    if type(command) is SmallDownload:  # No other command can name the array before this one ends.
        command.writes = ()
    return command


def plan_from_host(runtime: Runtime, buffer: Buffer, array: Any) -> Command:
    """Plan the upload to a new buffer of the device, which has the array's shape and dtype."""
    dst, src = buffer._region, region_of(array, runtime.allocator.host_index)
    if src.allocation is not None or src.slow or not src.contiguous or not dst.nbytes:
        return plan_memcpy(runtime, buffer, array)
    if (
        dst.nbytes > STRIP_COPY_LIMIT
        or runtime.scheduler.unfinished
        or not runtime.engines.runs_ahead
    ):
        return choose(runtime, dst, src, (), (None, array))
    words = runtime.compute_address, dst.address, src.address, dst.nbytes, 0
    arrival = Arrival.__new__(Arrival)
    arrival._set_up((src,), buffer._region_alone(), pack_head(_SMALL_UPLOAD, 0, 0, *words), array)
    arrival.runtime = runtime
    return arrival


def choose(
    runtime: Runtime, dst: Region, src: Region, parts: Parts, owners: tuple[object, object]
) -> Command:
    """Choose a copy's path, and plan it. `owners` keep the sides alive; a buffer's is None."""
    if not dst.nbytes:
        return Nothing("memcpy")
    if _is_foreign(runtime, dst) or _is_foreign(runtime, src) or dst.overlaps(src):
        return plan_any_layout(runtime, "memcpy", (src,), dst, src, parts, owners)
    host_dst, host_src = on_host(runtime, dst), on_host(runtime, src)
    plain = dst.contiguous and src.contiguous and not parts
    if host_dst and host_src:
        return plan_any_layout(runtime, "memcpy", (src,), dst, src, parts, owners)
    if not parts and is_own(runtime, dst) and is_own(runtime, src):
        if plain and dst.nbytes <= (BUS_PIECE if host_dst or host_src else layout.MAX_SPAN):
            return _one_append(runtime, dst, src, owners)
        if not plain and dst.nbytes <= SHORT and suits_engine(runtime, dst, src):
            return _short_region(runtime, dst, src, owners)
    elif host_src and dst.contiguous and _is_small(dst, src, plain):
        return _through_strip(runtime, True, dst, src, parts, owners)
    elif host_dst and src.contiguous and dst.allocation is None and _is_small(dst, src, plain):
        return _through_strip(runtime, False, dst, src, parts, owners)
    elif plain and (host_dst or host_src) and dst.dtype.itemsize <= STRIP_COPY_LIMIT:
        return _through_staging(runtime, dst, src, host_src, owners)
    return plan_any_layout(runtime, "memcpy", (src,), dst, src, parts, owners)


def plan_any_layout(
    runtime: Runtime,
    title: str,
    reads: tuple[Region, ...],
    dst: Region,
    src: Region,
    parts: Parts,
    keep_alive: object,
) -> Command:
    """Plan a copy or a fill of any layout: on the host, within one device, or between two."""
    dst_device, src_device = mover(runtime, dst), mover(runtime, src)
    if dst_device is not None and src_device is not None and dst_device is not src_device:
        plan = partial(copy_between, dst_device, src_device, dst, src, parts)
        return Transfer(runtime, title, reads, dst, plan, keep_alive, (dst_device, src_device))
    plain = dst.contiguous and src.contiguous and not parts
    is_on_host = dst_device is None and src_device is None
    if is_on_host and _is_small(dst, src, plain) and not dst.overlaps(src):
        layout_plan = (
            b"" if plain else _host_plan_for(dst, dst.full_strides(), src.full_strides(), parts)
        )
        return SmallHostCopy(title, reads, dst, src.address, layout_plan, keep_alive)
    device = dst_device or src_device or runtime
    other_devices = () if device is runtime else (device,)
    plan = partial(copy_within, device, dst, src, parts)
    return Transfer(runtime, title, reads, dst, plan, keep_alive, other_devices)


def _is_foreign(runtime: Runtime, region: Region) -> bool:
    """Whether the region is device memory of another device."""
    allocation = region.allocation
    if allocation is None or allocation.owner is runtime.allocator:
        return False
    return allocation.kind == "device"


def _is_small(dst: Region, src: Region, plain: bool) -> bool:
    """Whether the host's part of the copy is short enough to be done on the loop."""
    return dst.nbytes <= (STRIP_COPY_LIMIT if plain else _SMALL_STRIDED) and not (
        dst.slow or src.slow
    )


def _host_plan_for(like: Region, dst: tuple[int, ...], src: tuple[int, ...], parts: Parts) -> bytes:
    return host_plan(list(zip(like.shape, dst, src, strict=True)), like.dtype.itemsize, parts)


def _new_copy(kind: Any, dst: Region, src: Region, program: bytes, owners: object) -> Command:
    command: Command = kind.__new__(kind)
    command._set_up((src,), (dst,), program, owners)
    return command


def _class_for(flags: int, owners: tuple[object, object]) -> type[Copy]:
    # An array may not stay pinned, so no graph encodes a copy that names one.
    is_encodable = flags & FITS_ANY_LANE and not flags & lib.AIOZE_MAY_BLOCK
    return EngineCopy if is_encodable and owners[0] is None and owners[1] is None else Copy


def _one_append(runtime: Runtime, dst: Region, src: Region, owners: tuple[Any, Any]) -> Command:
    """Plan a contiguous copy within the device's own memory."""
    flags = blocking_flag(dst) | blocking_flag(src) | (FITS_ANY_LANE if dst.nbytes <= SHORT else 0)
    if on_host(runtime, dst) or on_host(runtime, src):
        flags |= _CROSSES_BUS
    route = route_for(runtime, dst, src).address
    program = pack_head(_COPY, flags, 0, route, dst.address, src.address, dst.nbytes, 0)
    return _new_copy(_class_for(flags, owners), dst, src, program, owners)


def _short_region(runtime: Runtime, dst: Region, src: Region, owners: tuple[Any, Any]) -> Command:
    """Plan a short strided copy within the device's own memory."""
    planner, route = Planner([]), route_for(runtime, dst, src)
    planner.engine_copy(runtime, dst, src, route)
    (phase,) = planner.phases
    flags = phase.flags
    if planner.piece_count == 1:
        flags |= FITS_ANY_LANE if planner.suits_copy_engines else lib.AIOZE_FITS_COMPUTE
    planner.phases[0] = phase._replace(flags=flags)
    return _new_copy(_class_for(flags, owners), dst, src, planner.program(), owners)


def _through_strip(
    runtime: Runtime, up: bool, dst: Region, src: Region, parts: Parts, owners: object
) -> Command:
    """Plan a small upload or download, which passes through a lane's strip."""
    plan = b""
    flags = blocking_flag(dst if up else src)
    # On Intel's chips a copy on a compute lane is a kernel, which is slow over the bus.
    if dst.nbytes <= SHORT or not runtime.is_like_intel:
        flags |= FITS_ANY_LANE
    if parts or not (dst.contiguous and src.contiguous):
        packed = packed_strides(dst.shape, dst.dtype.itemsize)
        strides = (packed, src.full_strides()) if up else (dst.full_strides(), packed)
        plan = _host_plan_for(dst, strides[0], strides[1], parts)
        flags |= lib.AIOZE_PLANNED
    route = runtime.up_address if up else runtime.down_address
    action = _SMALL_UPLOAD if up else _SMALL_DOWNLOAD
    head = pack_head(action, flags, 0, route, dst.address, src.address, dst.nbytes, 0)
    command: Command = (
        SmallUpload.__new__(SmallUpload) if up else SmallDownload.__new__(SmallDownload)
    )
    command._set_up((src,), (dst,), head + plan, owners)
    return command


def _through_staging(
    runtime: Runtime, dst: Region, src: Region, up: bool, owners: object
) -> Command:
    """Plan a large contiguous upload or download, as `Planner.staged` would but much faster."""
    engines = runtime.engines
    staging, route = (runtime.uploads, engines.up) if up else (runtime.downloads, engines.down)
    flags = lib.AIOZE_TILED | blocking_flag(dst if up else src)
    if runtime.context.hardware.discrete if up else dst.nbytes >= PAST_THE_CACHE:
        flags |= lib.AIOZE_UNCACHED
    if dst.slow or src.slow:
        flags |= lib.AIOZE_SLOW_MEMORY
    action = lib.AIOZE_DO_UPLOAD if up else lib.AIOZE_DO_DOWNLOAD
    chunk = chunk_size(runtime, dst)
    addresses = route.address, dst.address, src.address
    head = pack_head(action, flags, 0, *addresses, chunk, staging.address)
    command = _new_copy(Copy, dst, src, head + linear_tiling(dst.nbytes), owners)
    command.resources = (staging,)
    return command

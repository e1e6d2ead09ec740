"""Checks the two sides of a copy, and picks its path."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import UnsupportedError
from .._memory.buffer import Buffer
from .._memory.host import as_array, is_raw, region_of
from .._memory.layout import Axis, Box, Parts, align, boxes, element_parts, host_plan, split_run
from .._memory.region import Region, packed_strides
from .._memory.staging import SMALL
from . import transfer
from .appends import EngineCopy, SmallDownload, SmallHostCopy, SmallUpload
from .command import Command, Nothing
from .engines import Lane
from .transfer import Phase, Transfer

if TYPE_CHECKING:
    from .scheduler import Scheduler

_SMALL_STRIDED = 16 << 10
_WIDE_RUN = 256  # With shorter runs, packing on the host beats a region copy over the bus.


def side(scheduler: Scheduler, value: Any, role: str) -> tuple[Region, object]:
    """The region of a "source" or a "destination", and what must be kept alive for it."""
    allocator = scheduler.allocator
    if isinstance(value, Buffer):
        region = value._open_region()
        if value._readonly and role == "destination":
            raise ValueError("the destination is a read-only view")
        if value._allocation.owner is allocator:
            return region, None
        if value._allocation.owner.poller is not scheduler.poller:
            raise RuntimeError(f"the {role} belongs to a device of another event loop")
        if value.kind == "device":
            raise UnsupportedError(
                f"the {role} is in another device's memory; copy through a host array"
            )
        value = value.numpy()
    array = as_array(value, f"the {role}")
    if role == "destination" and not array.flags.writeable:
        raise ValueError("the destination is read-only")
    region = region_of(array, allocator.host_index)
    if region.allocation is None:
        return region, array
    if region.allocation.owner is allocator:
        return region, None
    return region.touched_by_host(), array


def _is_own(scheduler: Scheduler, region: Region) -> bool:
    return region.allocation is not None and region.allocation.owner is scheduler.allocator


def on_host(scheduler: Scheduler, region: Region) -> bool:
    """Whether the host does this side of a copy itself."""
    allocation = region.allocation
    return allocation is None or allocation.host_side or allocation.owner is not scheduler.allocator


def _shaped_like(raw: Region, other: Region) -> Region:
    if raw.nbytes != other.nbytes:
        raise ValueError(f"cannot copy between {raw.nbytes} raw bytes and {other.nbytes} bytes")
    return raw.derive(raw.address, other.shape, None, other.dtype)


def plan_memcpy(scheduler: Scheduler, destination: Any, source: Any) -> Command:
    dst, dst_owner = side(scheduler, destination, "destination")
    src, src_owner = side(scheduler, source, "source")
    raw_dst = dst_owner is not None and is_raw(destination)
    if raw_dst:
        dst = _shaped_like(dst, src)
    elif src_owner is not None and is_raw(source):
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
    return plan_copy(scheduler, "memcpy", dst, src, parts, (dst_owner, src_owner))


def plan_to_host(scheduler: Scheduler, buffer: Buffer) -> Command:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"to_host takes a Buffer, not {type(buffer).__name__}")
    src, owner = side(scheduler, buffer, "source")
    array = np.empty(src.shape, src.dtype)
    dst = Region(array.ctypes.data, src.shape, None, src.dtype)
    command = plan_copy(scheduler, "memcpy", dst, src, (), (array, owner))
    command.value = array
    return command


def plan_copy(
    scheduler: Scheduler, title: str, dst: Region, src: Region, parts: Parts, keep: object
) -> Command:
    if not dst.nbytes:
        return Nothing(title)
    host_dst, host_src = on_host(scheduler, dst), on_host(scheduler, src)
    plain = dst.contiguous and src.contiguous and not parts
    small = dst.nbytes <= (SMALL if plain else _SMALL_STRIDED) and not (dst.slow or src.slow)
    if dst.overlaps(src):
        pass
    elif host_dst and host_src:
        if small:
            plan = None if plain else _plan(dst, dst.steps(), src.steps(), parts)
            return SmallHostCopy(title, dst, src, plan, keep)
    elif not parts and _is_own(scheduler, dst) and _is_own(scheduler, src):
        if box := _single_box(scheduler, dst, src):
            return EngineCopy(dst, src, box, _lane(scheduler, dst, src))
    elif small and title == "memcpy":
        packed = () if plain else packed_strides(dst.shape, dst.dtype.itemsize)
        if host_src and dst.contiguous:
            plan = None if plain else _plan(dst, packed, src.steps(), parts)
            return SmallUpload(dst, src, plan, scheduler.engines.up, keep)
        if host_dst and src.contiguous and dst.allocation is None:
            plan = None if plain else _plan(dst, dst.steps(), packed, parts)
            return SmallDownload(dst, src, plan, scheduler.engines.down, keep)
    return Transfer(title, dst, src, phases(scheduler, dst, src, parts), keep)


def _plan(like: Region, dst: tuple[int, ...], src: tuple[int, ...], parts: Parts) -> bytes:
    return host_plan(list(zip(like.shape, dst, src, strict=True)), like.dtype.itemsize, parts)


def _lane(scheduler: Scheduler, dst: Region, src: Region) -> Lane:
    engines = scheduler.engines
    if on_host(scheduler, src):
        return engines.up
    return engines.down if on_host(scheduler, dst) else engines.across


def _suits_engine(scheduler: Scheduler, dst: Region, src: Region, axes: list[Axis]) -> bool:
    if any(dst_stride <= 0 or src_stride <= 0 for _, dst_stride, src_stride in axes):
        return False
    run, above = split_run(axes, dst.dtype.itemsize)
    crosses_bus = on_host(scheduler, dst) or on_host(scheduler, src)
    return not (crosses_bus and above and run < _WIDE_RUN)


def _single_box(scheduler: Scheduler, dst: Region, src: Region) -> Box | None:
    if dst.contiguous and src.contiguous:
        return Box(dst.address, src.address, dst.nbytes)
    to, origin, axes = align(dst, src)
    if not _suits_engine(scheduler, dst, src, axes):
        return None
    all_boxes = boxes(axes, dst.dtype.itemsize, transfer.WHOLE)
    box = next(all_boxes)
    return None if next(all_boxes, None) else box._replace(dst=to, src=origin)


def phases(scheduler: Scheduler, dst: Region, src: Region, parts: Parts) -> Iterator[Phase]:
    host_dst, host_src = on_host(scheduler, dst), on_host(scheduler, src)
    if not dst.overlaps(src):
        if host_dst and host_src:
            yield transfer.on_host(scheduler, dst, src, parts)
            return
        reachable = not parts and _is_own(scheduler, dst) and _is_own(scheduler, src)
        if reachable and _suits_engine(scheduler, dst, src, align(dst, src)[2]):
            yield transfer.on_device(scheduler, dst, src, _lane(scheduler, dst, src))
            return
        oversized = dst.dtype.itemsize > scheduler.settings.staging_chunk
        if host_dst != host_src and not (oversized and parts):
            if oversized:
                dst, src = dst.as_bytes(), src.as_bytes()
            yield transfer.staged(scheduler, dst, src, parts, upload=host_src)
            return

    def through(middle: Region) -> Iterator[Phase]:
        # An element too large for a chunk can have its bytes swapped only from host to host.
        swap_first = host_src and not host_dst
        yield from phases(scheduler, middle, src, parts if swap_first else ())
        yield from phases(scheduler, dst, middle, () if swap_first else parts)

    yield from transfer.bounced(scheduler, src, through)

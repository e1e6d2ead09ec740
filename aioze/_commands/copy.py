"""Checks the two sides of a copy, and picks its path."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._memory import layout
from .._memory.buffer import Buffer
from .._memory.host import as_array, is_raw, region_of
from .._memory.layout import Box, Parts, element_parts, host_plan
from .._memory.region import Region, packed_strides
from .._memory.staging import SMALL
from .appends import EngineCopy, PinnedCopy, SmallDownload, SmallHostCopy, SmallUpload
from .boxes import suits_copy_engine
from .command import Command, Nothing
from .peers import home_of, plan_visit
from .routes import is_own, lane_for, on_host, phases, single_box
from .transfer import Transfer

if TYPE_CHECKING:
    from .scheduler import Scheduler

_SMALL_STRIDED = 16 << 10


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
            home_of(region.allocation).check_usable()
            return region, None
        value = value.numpy()
    array = as_array(value, f"the {role}")
    if role == "destination" and not array.flags.writeable:
        raise ValueError("the destination is read-only")
    region = region_of(array, allocator.host_index)
    if region.allocation is None or region.allocation.pages is not None:
        return region, array
    if region.allocation.owner is allocator:
        return region, None
    return region.touched_by_host(), array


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
    scheduler: Scheduler,
    title: str,
    dst: Region,
    src: Region,
    parts: Parts,
    keep: tuple[object, object],
) -> Command:
    if not dst.nbytes:
        return Nothing(title)
    for each in dst.allocation, src.allocation:
        if each is not None and each.owner is not scheduler.allocator and each.kind == "device":
            return plan_visit(scheduler, dst, src, parts, keep)
    host_dst, host_src = on_host(scheduler, dst), on_host(scheduler, src)
    plain = dst.contiguous and src.contiguous and not parts
    small = dst.nbytes <= (SMALL if plain else _SMALL_STRIDED) and not (dst.slow or src.slow)
    if dst.overlaps(src):
        pass
    elif host_dst and host_src:
        if small:
            plan = None if plain else _plan(dst, dst.steps(), src.steps(), parts)
            return SmallHostCopy(title, dst, src, plan, keep)
    elif not parts and is_own(scheduler, dst) and is_own(scheduler, src):
        if plain and dst.nbytes <= layout.MAX_SPAN:
            box: Box | None = Box(dst.address, src.address, dst.nbytes)
        else:
            box = single_box(scheduler, dst, src)
        if box:
            kind = EngineCopy if keep[0] is None and keep[1] is None else PinnedCopy
            if plain or suits_copy_engine(scheduler.engines.context, 0, 0, box):
                return kind(dst, src, box, lane_for(scheduler, dst, src))
            return kind(dst, src, box, scheduler.engines.compute, on_any_engine=False)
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

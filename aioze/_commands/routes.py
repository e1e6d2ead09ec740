"""The phases of a copy that one device makes: on its engines, on the host, or between the two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from .._memory.layout import Axis, Box, Parts, align, beats_host, boxes, in_step, merge, split_run
from .._memory.region import Region
from . import transfer
from .lanes import Lane
from .transfer import Phase

if TYPE_CHECKING:
    from .scheduler import Scheduler

_WIDE_RUN = 256  # With shorter runs, packing on the host beats a region copy over the bus.


def is_own(scheduler: Scheduler, region: Region) -> bool:
    return region.allocation is not None and region.allocation.owner is scheduler.allocator


def on_host(scheduler: Scheduler, region: Region) -> bool:
    """Whether the host does this side of a copy itself."""
    allocation = region.allocation
    return allocation is None or allocation.host_side or allocation.owner is not scheduler.allocator


def lane_for(scheduler: Scheduler, dst: Region, src: Region) -> Lane:
    engines = scheduler.engines
    if on_host(scheduler, src):
        return engines.up
    return engines.down if on_host(scheduler, dst) else engines.across


def _reversals(axes: list[Axis]) -> list[int]:
    """An engine never walks backwards, so each step along these takes an append of its own."""
    return [extent for extent, _, src_stride in merge(axes) if src_stride < 0]


def _suits_engine(scheduler: Scheduler, dst: Region, src: Region, axes: list[Axis]) -> bool:
    if not all(map(all, axes)) or not beats_host(math.prod(_reversals(axes)), dst.nbytes):
        return False
    run, above = split_run(axes, dst.dtype.itemsize)
    crosses_bus = on_host(scheduler, dst) or on_host(scheduler, src)
    return not (crosses_bus and above and run < _WIDE_RUN)


def stays_on_device(dst: Region, src: Region) -> bool:
    """Whether engines are the better way between these layouts, in one device's memory."""
    axes = align(dst, src)[2]
    *others, longest = sorted([1, *_reversals(axes)])
    inner = math.isqrt(longest)
    in_two_passes = math.prod(others) * sum(divmod(longest, inner)) + inner
    appends = min(math.prod(others) * longest, in_two_passes)
    return all(map(all, axes)) and beats_host(appends, dst.nbytes)


def single_box(scheduler: Scheduler, dst: Region, src: Region) -> Box | None:
    """The one append that makes a copy within the device's own memory, if there is one."""
    to, origin, axes = align(dst, src)
    if not _suits_engine(scheduler, dst, src, axes):
        return None
    all_boxes = boxes(axes, dst.dtype.itemsize)
    box = next(all_boxes)
    return None if next(all_boxes, None) else box._replace(dst=to, src=origin)


def phases(scheduler: Scheduler, dst: Region, src: Region, parts: Parts) -> Iterator[Phase]:
    host_dst, host_src = on_host(scheduler, dst), on_host(scheduler, src)
    overlapping = dst.overlaps(src)
    if not overlapping:
        if host_dst and host_src:
            yield transfer.on_host(scheduler, dst, src, parts)
            return
        reachable = not parts and is_own(scheduler, dst) and is_own(scheduler, src)
        if reachable and _suits_engine(scheduler, dst, src, align(dst, src)[2]):
            yield transfer.on_device(scheduler, dst, src, lane_for(scheduler, dst, src))
            return
        oversized = dst.dtype.itemsize > scheduler.settings.staging_chunk
        if host_dst != host_src and not (oversized and parts):
            if oversized:
                dst, src = dst.as_bytes(), src.as_bytes()
            yield transfer.staged(scheduler, dst, src, parts, upload=host_src)
            return
    elif not parts and (dst.address, dst.strides) == (src.address, src.strides):
        return
    dst, src = in_step(dst, src)

    def through(middle: Region) -> Iterator[Phase]:
        # An element too large for a chunk can have its bytes swapped only from host to host.
        swap_first = host_src and not host_dst
        yield from phases(scheduler, middle, src, parts if swap_first else ())
        yield from phases(scheduler, dst, middle, () if swap_first else parts)

    by_host = transfer.bounced(scheduler, src, through)
    if host_dst or host_src or parts or not stays_on_device(dst, src):
        yield from by_host
    else:
        by_engines = through if overlapping else partial(_reversed_twice, scheduler, dst, src)
        yield from transfer.in_scratch(scheduler, src, by_engines, by_host)


def _reversed_twice(
    scheduler: Scheduler, dst: Region, src: Region, middle: Region
) -> Iterator[Phase]:
    """Reverse an axis of n in about 2√n appends: cut it into rows, and reverse first their order,
    then the order within them. The regions are in step."""
    length, axis = max((n, at) for at, n in enumerate(src.shape) if src.steps()[at] < 0)
    inner = math.isqrt(length)
    rows, left = divmod(length, inner)

    def cut(region: Region) -> Region:
        shape, strides = list(region.shape), list(region.steps())
        shape[axis : axis + 1] = rows, inner
        strides.insert(axis, strides[axis] * inner)
        return region.derive(region.address, tuple(shape), tuple(strides), region.dtype)

    before, lane = (slice(None),) * axis, scheduler.engines.across
    half_way = cut(middle).index((*before, slice(None), slice(None, None, -1)))
    yield transfer.on_device(scheduler, half_way, cut(src), lane)
    yield transfer.on_device(scheduler, cut(dst), half_way, lane)
    if left:
        rest = (*before, slice(-left, None))
        yield transfer.on_device(scheduler, dst.index(rest), src.index(rest), lane)

"""Plans a copy that one device makes: on its engines, on the host, or between the two."""

from __future__ import annotations

import math

from ..._memory.layout import Axis, Parts, align, beats_host, in_fewest_axes, merge, split_stretch
from ..._memory.region import Region
from ..runtime import Runtime
from .planner import Planner
from .sides import is_own, on_host, route_for

_WIDE_ROW = 256  # With shorter rows, packing on the host beats a region copy over the bus.


def _reversals(axes: list[Axis]) -> list[int]:
    """Return the lengths of the axes along which the source runs backwards.

    An engine never walks backwards, so each step along these takes an append of its own.
    """
    return [extent for extent, _, src_stride in merge(axes) if src_stride < 0]


def _repeats_elements(axes: list[Axis]) -> bool:
    """Whether a side has a stride of zero, which no engine takes."""
    return not all(map(all, axes))


def suits_engine(runtime: Runtime, dst: Region, src: Region) -> bool:
    """Whether an engine should make this copy within the device's own memory, in one pass."""
    _, _, axes = align(dst, src)
    if _repeats_elements(axes) or not beats_host(math.prod(_reversals(axes)), dst.nbytes):
        return False
    row_bytes, outer_axes = split_stretch(axes, dst.dtype.itemsize)
    crosses_bus = on_host(runtime, dst) or on_host(runtime, src)
    return not (crosses_bus and outer_axes and row_bytes < _WIDE_ROW)


def stays_on_device(dst: Region, src: Region) -> bool:
    """Whether engines beat the host at a copy between these layouts, in one device's memory.

    They take one pass, or the two of `_reverse_twice`.
    """
    _, _, axes = align(dst, src)
    *others, longest = sorted([1, *_reversals(axes)])
    inner = math.isqrt(longest)
    in_two_passes = math.prod(others) * sum(divmod(longest, inner)) + inner
    appends = min(math.prod(others) * longest, in_two_passes)
    return not _repeats_elements(axes) and beats_host(appends, dst.nbytes)


def copy_within(runtime: Runtime, dst: Region, src: Region, parts: Parts, planner: Planner) -> None:
    """Write the phases of a copy: directly if it can be, and else through temporary memory."""
    host_dst, host_src = on_host(runtime, dst), on_host(runtime, src)
    overlapping = dst.overlaps(src)
    if not overlapping:
        if host_dst and host_src:
            planner.host_copy(runtime, dst, src, parts)
            return
        reachable = not parts and is_own(runtime, dst) and is_own(runtime, src)
        if reachable and suits_engine(runtime, dst, src):
            planner.engine_copy(runtime, dst, src, route_for(runtime, dst, src))
            return
        oversized = dst.dtype.itemsize > runtime.settings.staging_chunk
        if host_dst != host_src and not (oversized and parts):
            if oversized:
                dst, src = dst.as_bytes(), src.as_bytes()
            planner.staged(runtime, dst, src, parts, up=host_src)
            return
    elif not parts and (dst.address, dst.strides) == (src.address, src.strides):
        return  # Each element would be copied onto itself.
    dst, src = in_fewest_axes(dst, src)
    by_engines = not (host_dst or host_src or parts) and stays_on_device(dst, src)
    middle = planner.scratch(runtime, src) if by_engines else None
    if middle is not None and not overlapping:
        _reverse_twice(runtime, dst, src, middle, planner)
        return
    if middle is None:
        middle = Region(planner.host_memory(src.nbytes), src.shape, None, src.dtype)
    # An element too large for a chunk can have its bytes swapped only from host to host.
    swap_first = host_src and not host_dst
    copy_within(runtime, middle, src, parts if swap_first else (), planner)
    copy_within(runtime, dst, middle, () if swap_first else parts, planner)


def _reverse_twice(
    runtime: Runtime, dst: Region, src: Region, middle: Region, planner: Planner
) -> None:
    """Reverse an axis of length n in about 2√n appends.

    It is cut into rows. One pass reverses their order, and the other the order within them. `dst`
    and `src` must come from `in_fewest_axes`.
    """
    length, axis = max((n, at) for at, n in enumerate(src.shape) if src.full_strides()[at] < 0)
    inner = math.isqrt(length)
    rows, left = divmod(length, inner)

    def cut(region: Region) -> Region:
        shape, strides = list(region.shape), list(region.full_strides())
        shape[axis : axis + 1] = rows, inner
        strides.insert(axis, strides[axis] * inner)
        return region.derive(region.address, tuple(shape), tuple(strides), region.dtype)

    before, route = (slice(None),) * axis, runtime.engines.across
    half_way = cut(middle).index((*before, slice(None), slice(None, None, -1)))
    planner.engine_copy(runtime, half_way, cut(src), route)
    planner.engine_copy(runtime, cut(dst), half_way, route)
    if left:
        rest = (*before, slice(-left, None))
        planner.engine_copy(runtime, dst.index(rest), src.index(rest), route)

"""Converts a fill's value, and picks its path."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from .._engine.phases import Phase, pack_head, tiled
from .._engine.resources import STRIP_COPY_LIMIT, Route
from .._memory import layout
from .._memory.buffer import Buffer
from .._memory.elements import as_element
from .._memory.layout import (
    Axis,
    align,
    boxes,
    element_parts,
    in_box_order,
    linear_boxes,
    split_stretch,
)
from .._memory.region import BYTE, Region
from .._native._binding import lib
from .._order.command import Command
from .barrier import Nothing
from .copy.choose import plan_any_layout
from .copy.planner import Planner
from .copy.sides import SHORT, blocking_flag, mover, side
from .copy.transfer import Transfer
from .copy.within import copy_within
from .runtime import Runtime

_MAX_PATTERN = 16  # Drivers claim more, but their long patterns are the least tested.
# If a strided region has this few rows, or rows this long, each gets an append of its own.
_FEW_ROWS = 4
_LONG_ROW = 1 << 20


def _shortest_pattern(pattern: bytes) -> bytes:
    """Return one byte or a repeated half of the pattern, if that fills with the same bytes."""
    if pattern.count(pattern[:1]) == len(pattern):
        return pattern[:1]
    while (half := len(pattern) // 2) and pattern[:half] == pattern[half:]:
        pattern = pattern[:half]
    return pattern


class EngineFill(Command):
    """A fill that takes one append. A graph may encode a short one into a regular list."""

    __slots__ = ("is_encodable",)

    title = "fill"

    def __init__(self, runtime: Runtime, dst: Region, pattern: bytes, route: Route) -> None:
        flags, engines = blocking_flag(dst), runtime.engines
        if dst.nbytes <= SHORT:
            up, down, across = engines.up, engines.down, engines.across
            if len(pattern) <= min(up.max_pattern, down.max_pattern, across.max_pattern):
                flags |= lib.AIOZE_FITS_COPY
            if len(pattern) <= engines.compute.max_pattern:
                flags |= lib.AIOZE_FITS_COMPUTE
        words = route.address, dst.low, 0, dst.nbytes, len(pattern)
        super().__init__((), (dst,), pack_head(lib.AIOZE_DO_FILL, flags, 0, *words) + pattern, None)
        self.is_encodable = bool(flags & lib.AIOZE_FITS_COMPUTE and not blocking_flag(dst))


def plan_fill(runtime: Runtime, destination: Any, value: Any) -> Command:
    dst, owner = side(runtime, destination, "destination")
    element = as_element(value, dst.dtype)
    parts = element_parts(dst.dtype, dst.dtype, not isinstance(destination, Buffer))
    if not dst.nbytes:
        return Nothing("fill")
    src = Region(element.ctypes.data, dst.shape, (0,) * len(dst.shape), dst.dtype)
    device = mover(runtime, dst)
    if parts or device is None or not (dst.contiguous or _is_nested(dst)):
        return plan_any_layout(runtime, "fill", (), dst, src, parts, (owner, element))
    pattern = _shortest_pattern(element.tobytes())
    one_append = device is runtime and dst.contiguous and dst.nbytes <= layout.MAX_SPAN
    if one_append and (route := _fill_route(runtime, pattern, dst.address)):
        return EngineFill(runtime, dst, pattern, route)
    plan = partial(_fill_on_engines, device, dst, src, pattern)
    other_devices = () if device is runtime else (device,)
    return Transfer(runtime, "fill", (), dst, plan, (owner, element), other_devices)


def _is_nested(region: Region) -> bool:
    """Whether each axis's stride is at least the span of the axes below it, so none interleave."""
    span = region.dtype.itemsize
    _, _, axes = align(region, region)
    for extent, stride, _ in reversed(axes):
        if stride < span:
            return False
        span += (extent - 1) * stride
    return True


def _fill_route(runtime: Runtime, pattern: bytes, *offsets: int) -> Route | None:
    """Return a route whose engine can fill with the pattern, or None.

    A fill may begin at any sum of multiples of `offsets`, and each must be aligned to the pattern.
    """
    size, engines = len(pattern), runtime.engines
    if size <= _MAX_PATTERN and size.bit_count() == 1 and not math.gcd(*offsets) % size:
        for route in (engines.across, engines.compute):
            if size <= route.max_pattern:
                return route
    return None


def plan_zeros(runtime: Runtime, buffer: Buffer) -> Command:
    region = buffer._region
    as_bytes = region.derive(region.address, (region.nbytes,), None, BYTE)
    return plan_fill(runtime, buffer._derive(as_bytes), 0)


def _fill_on_engines(
    runtime: Runtime, dst: Region, src: Region, pattern: bytes, planner: Planner
) -> None:
    """Plan a fill that takes several appends.

    No engine fills a strided region, and none takes every pattern. So unless each contiguous row
    can have a fill of its own, this sets the start of the first row, and copies that to the rest.
    """
    itemsize = dst.dtype.itemsize
    start, _, axes = align(dst, dst)
    row_bytes, outer_axes = split_stretch(axes, itemsize)
    filled = row_bytes // itemsize
    axes = [*outer_axes, (filled, itemsize, itemsize)]

    def fill(route: Route, axes: list[Axis]) -> None:
        words = route.address, start, 0, 0, len(pattern)
        phase = Phase(lib.AIOZE_DO_FILL, blocking_flag(dst), *words, pattern)
        planner.phases.append(tiled(phase, linear_boxes(axes, itemsize)))

    route = _fill_route(runtime, pattern, start, *(stride for _, stride, _ in outer_axes))
    if route and (row_bytes >= _LONG_ROW or dst.nbytes <= _FEW_ROWS * row_bytes):
        fill(route, axes)
        return
    if route := _fill_route(runtime, pattern, start):
        fill(route, axes[-1:])
    else:
        filled = max(1, min(row_bytes, STRIP_COPY_LIMIT) // itemsize)
        head = dst.derive(start, (filled,), None, dst.dtype)
        copy_within(runtime, head, src.derive(src.address, (filled,), (0,), src.dtype), (), planner)
    _spread_by_doubling(runtime, dst, start, axes, filled, planner)


def _spread_by_doubling(
    runtime: Runtime, dst: Region, start: int, axes: list[Axis], filled: int, planner: Planner
) -> None:
    """Copy the first `filled` elements to the whole region, twice as many in each phase.

    Each phase reads what those before it write. It need not wait for their end, because they all go
    to one list.
    """
    engines, itemsize = runtime.engines, dst.dtype.itemsize
    # A copy engine with limits would pass some of the regions on to another route.
    has_limits = len(axes) > 1 and runtime.context.hardware.region_limits is not None
    route = engines.compute if has_limits else engines.across
    flags = blocking_flag(dst)
    for level in reversed(range(len(axes))):
        extent, stride, _ = axes[level]
        while filled < extent:
            count = min(filled, extent - filled)
            to = start + filled * stride
            block = in_box_order([(count, stride, stride), *axes[level + 1 :]], itemsize)
            planner.boxes(runtime, route, to, start, boxes(block, itemsize), flags)
            flags |= lib.AIOZE_IN_LIST_ORDER
            filled += count
        filled = 1

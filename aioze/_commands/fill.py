"""Converts a fill's value, and picks its path."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from .._engine.phases import Phase, pack_head, tiled
from .._engine.resources import SMALL, Route
from .._memory import layout
from .._memory.buffer import Buffer
from .._memory.elements import as_element
from .._memory.layout import Axis, align, boxes, element_parts, in_box_order, runs, split_run
from .._memory.region import BYTE, Region
from .._native._binding import lib
from .._order.command import Command
from .barrier import Nothing
from .copy.choose import planned
from .copy.planner import Planner
from .copy.sides import SHORT, blocking_flag, mover, side
from .copy.transfer import Transfer
from .copy.within import copy_within
from .runtime import Runtime

_MAX_PATTERN = 16  # Drivers claim more, but their long patterns are the least trodden path.
_FEW_RUNS = 4
_LONG_RUN = 1 << 20  # Each run this long gets a fill of its own, which reads nothing.


def _shortest(pattern: bytes) -> bytes:
    if pattern.count(pattern[:1]) == len(pattern):
        return pattern[:1]
    while (half := len(pattern) // 2) and pattern[:half] == pattern[half:]:
        pattern = pattern[:half]
    return pattern


class EngineFill(Command):
    """One append. A graph may record a short one."""

    __slots__ = ("is_recordable",)

    title = "fill"

    def __init__(self, runtime: Runtime, dst: Region, pattern: bytes, route: Route) -> None:
        flags, engines = blocking_flag(dst), runtime.engines
        if dst.nbytes <= SHORT:
            fits_copy = len(pattern) <= min(engines.up.max_pattern, engines.down.max_pattern)
            flags |= lib.AIOZE_FITS_COPY * (
                fits_copy and len(pattern) <= engines.across.max_pattern
            )
            flags |= lib.AIOZE_FITS_COMPUTE * (len(pattern) <= engines.compute.max_pattern)
        words = route.address, dst.low, 0, dst.nbytes, len(pattern)
        super().__init__((), (dst,), pack_head(lib.AIOZE_DO_FILL, flags, 0, *words) + pattern, None)
        self.is_recordable = bool(flags & lib.AIOZE_FITS_COMPUTE and not blocking_flag(dst))


def plan_fill(runtime: Runtime, destination: Any, value: Any) -> Command:
    dst, owner = side(runtime, destination, "destination")
    element = as_element(value, dst.dtype)
    parts = element_parts(dst.dtype, dst.dtype, not isinstance(destination, Buffer))
    if not dst.nbytes:
        return Nothing("fill")
    src = Region(element.ctypes.data, dst.shape, (0,) * len(dst.shape), dst.dtype)
    device = mover(runtime, dst)
    if parts or device is None or not (dst.contiguous or _is_nested(dst)):
        return planned(runtime, "fill", (), dst, src, parts, (owner, element))
    pattern = _shortest(element.tobytes())
    one_append = device is runtime and dst.contiguous and dst.nbytes <= layout.MAX_SPAN
    if one_append and (route := _route_for(runtime, pattern, dst.address)):
        return EngineFill(runtime, dst, pattern, route)
    plan = partial(_fill_on_engines, device, dst, src, pattern)
    hosts = () if device is runtime else (device,)
    return Transfer(runtime, "fill", (), dst, plan, (owner, element), hosts)


def _is_nested(region: Region) -> bool:
    """Whether each step along an axis passes all that the axes below it cover."""
    span = region.dtype.itemsize
    for extent, stride, _ in reversed(align(region, region)[2]):
        if stride < span:
            return False
        span += (extent - 1) * stride
    return True


def _route_for(runtime: Runtime, pattern: bytes, *offsets: int) -> Route | None:
    """The route whose engine can fill with the pattern, at any sum of multiples of the offsets."""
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
    """No engine fills a region, and none takes every pattern. So unless each run can have a fill of
    its own, set the start of the first, and copy what is there to the rest."""
    itemsize = dst.dtype.itemsize
    start, _, axes = align(dst, dst)
    run, above = split_run(axes, itemsize)
    done = run // itemsize
    axes = [*above, (done, itemsize, itemsize)]

    def fill(route: Route, axes: list[Axis]) -> None:
        words = route.address, start, 0, 0, len(pattern)
        phase = Phase(lib.AIOZE_DO_FILL, blocking_flag(dst), *words, pattern)
        planner.phases.append(tiled(phase, runs(axes, itemsize)))

    route = _route_for(runtime, pattern, start, *(axis[1] for axis in above))
    if route and (run >= _LONG_RUN or dst.nbytes <= _FEW_RUNS * run):
        fill(route, axes)
        return
    if route := _route_for(runtime, pattern, start):
        fill(route, axes[-1:])
    else:
        done = max(1, min(run, SMALL) // itemsize)
        head = dst.derive(start, (done,), None, dst.dtype)
        copy_within(runtime, head, src.derive(src.address, (done,), (0,), src.dtype), (), planner)
    _double(runtime, dst, start, axes, done, planner)


def _double(
    runtime: Runtime, dst: Region, start: int, axes: list[Axis], done: int, planner: Planner
) -> None:
    """`done` elements of the last axis are set. Each phase reads what those before it write, and
    need not wait for their end because they all go to one list."""
    engines, itemsize = runtime.engines, dst.dtype.itemsize
    # A copy engine with limits would pass some of the regions on to another route.
    limited = len(axes) > 1 and runtime.context.hardware.region_limits is not None
    route, flags = engines.compute if limited else engines.across, blocking_flag(dst)
    for level in reversed(range(len(axes))):
        extent, stride, _ = axes[level]
        while done < extent:
            step, to = min(done, extent - done), start + done * stride
            block = in_box_order([(step, stride, stride), *axes[level + 1 :]], itemsize)
            planner.boxes(runtime, route, to, start, boxes(block, itemsize), flags)
            flags |= lib.AIOZE_IN_LIST_ORDER
            done += step
        done = 1

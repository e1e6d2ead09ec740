"""Converts a fill's value, and picks its path."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .._loop.adapter import Finished
from .._memory import layout
from .._memory.buffer import Buffer
from .._memory.elements import as_element
from .._memory.layout import Axis, align, boxes, element_parts, in_box_order, runs, split_run
from .._memory.region import Region
from .._memory.staging import SMALL
from .._native._binding import lib
from .._ze.library import Handle
from .appends import EngineFill, migrates
from .command import Command, Nothing
from .copy import plan_copy, side
from .lanes import Lane
from .peers import Visit, mover
from .routes import phases
from .transfer import Phase, Step, Transfer, on_engine, one_step

if TYPE_CHECKING:
    from .scheduler import Scheduler

_BYTE = np.dtype(np.uint8)
_MAX_PATTERN = 16  # Drivers claim more, but their long patterns are the least trodden path.
_FEW_RUNS = 4
_LONG_RUN = 1 << 20  # Each run this long gets a fill of its own, which reads nothing.


def _shortest(pattern: bytes) -> bytes:
    if pattern.count(pattern[:1]) == len(pattern):
        return pattern[:1]
    while (half := len(pattern) // 2) and pattern[:half] == pattern[half:]:
        pattern = pattern[:half]
    return pattern


def plan_fill(scheduler: Scheduler, destination: Any, value: Any) -> Command:
    dst, owner = side(scheduler, destination, "destination")
    element = as_element(value, dst.dtype)
    parts = element_parts(dst.dtype, dst.dtype, not isinstance(destination, Buffer))
    if not dst.nbytes:
        return Nothing("fill")
    src = Region(element.ctypes.data, dst.shape, (0,) * len(dst.shape), dst.dtype)
    device = mover(scheduler, dst)
    if parts or device is None or not (dst.contiguous or _is_nested(dst)):
        return plan_copy(scheduler, "fill", dst, src, parts, (owner, element))
    pattern = _shortest(element.tobytes())
    one_append = device is scheduler and dst.contiguous and dst.nbytes <= layout.MAX_SPAN
    if one_append and (lane := _lane_for(scheduler, pattern, dst.address)):
        return EngineFill(dst, pattern, lane)
    steps = _on_engines(device, dst, src, pattern)
    if device is scheduler:
        return Transfer("fill", dst, src, steps, (owner, element))
    return Visit("fill", dst, src, steps, element, (device,))


def _is_nested(region: Region) -> bool:
    """Whether each step along an axis passes all that the axes below it cover."""
    span = region.dtype.itemsize
    for extent, stride, _ in reversed(align(region, region)[2]):
        if stride < span:
            return False
        span += (extent - 1) * stride
    return True


def _lane_for(scheduler: Scheduler, pattern: bytes, *offsets: int) -> Lane | None:
    """The lane whose engine can fill with the pattern, at any sum of multiples of the offsets."""
    size, engines = len(pattern), scheduler.engines
    if size <= _MAX_PATTERN and size.bit_count() == 1 and not math.gcd(*offsets) % size:
        for lane in (engines.across, engines.compute):
            if size <= lane.max_pattern:
                return lane
    return None


def plan_zeros(scheduler: Scheduler, buffer: Buffer) -> Command:
    region = buffer._region
    as_bytes = region.derive(region.address, (region.nbytes,), None, _BYTE)
    return plan_fill(scheduler, buffer._derive(as_bytes), 0)


class _RunFill(Step):
    __slots__ = ("_arguments",)

    def __init__(
        self, scheduler: Scheduler, address: int, pattern: bytes, nbytes: int, finished: Finished
    ) -> None:
        super().__init__(scheduler.poller, finished)
        self._arguments = address, pattern, len(pattern), nbytes
        self.patterned = True

    def append(self, ring: Handle, staging: int) -> int:
        return lib.aioze_ring_fill(ring, *self._arguments)


def _on_engines(scheduler: Scheduler, dst: Region, src: Region, pattern: bytes) -> Iterator[Phase]:
    """No engine fills a region, and none takes every pattern. So unless each run can have a fill of
    its own, set the start of the first, and copy what is there to the rest."""
    itemsize = dst.dtype.itemsize
    start, _, axes = align(dst, dst)
    run, above = split_run(axes, itemsize)
    done = run // itemsize
    axes = [*above, (done, itemsize, itemsize)]

    def fills(lane: Lane, axes: list[Axis]) -> Phase:
        def submit(offset: int, nbytes: int, finished: Finished) -> None:
            job = _RunFill(scheduler, start + offset, pattern, nbytes, finished)
            job.migrates = migrates(dst)
            lane.submit(job)

        for box in runs(axes, itemsize):
            yield one_step(partial(submit, box.dst, box.width))

    lane = _lane_for(scheduler, pattern, start, *(axis[1] for axis in above))
    if lane and (run >= _LONG_RUN or dst.nbytes <= _FEW_RUNS * run):
        yield fills(lane, axes)
        return
    if lane := _lane_for(scheduler, pattern, start):
        yield fills(lane, axes[-1:])
    else:
        done = max(1, min(run, SMALL) // itemsize)
        head = dst.derive(start, (done,), None, dst.dtype)
        yield from phases(scheduler, head, src.derive(src.address, (done,), (0,), src.dtype), ())
    yield _doublings(scheduler, dst, start, axes, done)


def _doublings(scheduler: Scheduler, dst: Region, start: int, axes: list[Axis], done: int) -> Phase:
    """`done` elements of the last axis are set. Each piece reads what those before it write, which
    holds because they go to one lane in order."""
    engines, itemsize = scheduler.engines, dst.dtype.itemsize
    # A copy engine with limits would pass some of the regions on to another lane.
    limited = len(axes) > 1 and engines.context.hardware.region_limits is not None
    lane = engines.compute if limited else engines.across
    for level in reversed(range(len(axes))):
        extent, stride, _ = axes[level]
        while done < extent:
            step, to = min(done, extent - done), start + done * stride
            block = in_box_order([(step, stride, stride), *axes[level + 1 :]], itemsize)
            for box in boxes(block, itemsize):
                yield one_step(on_engine(scheduler, lane, to, start, box, migrates(dst)))
            done += step
        done = 1

"""Writes the phases of a copy or a fill that takes many appends or host copies."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ..._engine.phases import Phase, program_of, tiled
from ..._engine.resources import SMALL, Resource, Route
from ..._loop.adapter import Finished
from ..._memory import layout
from ..._memory.layout import Axis, Box, Parts, Tiling, align, boxes, host_plan, in_box_order, merge
from ..._memory.region import Region, packed_strides
from ..._native._binding import lib
from ..._ze.context import Context
from ..runtime import Runtime
from .sides import blocking_flag, on_host

BUS_PIECE = 16 << 20
"""A copy over the bus is cut into pieces of this size, so that a small one can pass it."""
PAST_THE_CACHE = 32 << 20
"""A download of this size is written past the CPU's cache."""
_FAR = 1 << 32


def chunk_size(runtime: Runtime, region: Region) -> int:
    """Small enough that the host's copies and the engine's overlap, even in a short transfer."""
    itemsize: int = region.dtype.itemsize
    nbytes: int = min(runtime.settings.staging_chunk, max(SMALL // 2, region.nbytes // 8))
    return max(1, nbytes // itemsize) * itemsize


def suits_copy_engine(context: Context, box: Box, *starts: int) -> bool:
    """Whether the driver gets such region copies right. `starts` are their farthest addresses."""
    limits = context.hardware.region_limits
    if limits is None or box.height == box.depth == 1:
        return True
    return (
        box.width <= limits.width
        and max(box.dst_pitch, box.src_pitch) <= limits.pitch
        and box.depth <= limits.depth
        and not any(map(context.lies_far, starts))
    )


def _against_packed(axes: list[Axis], itemsize: int) -> tuple[list[Axis], list[Axis]]:
    """Split a copy in two, with packed memory in the middle: into it, and out of it."""
    packed = packed_strides(tuple(axis[0] for axis in axes), itemsize)
    return (
        [(extent, stride, src) for (extent, _, src), stride in zip(axes, packed, strict=True)],
        [(extent, dst, stride) for (extent, dst, _), stride in zip(axes, packed, strict=True)],
    )


class UnansweredError(Exception):
    """The plan needs something that only the loop can get, once the command may run."""

    def __init__(self, ask: Callable[[Finished], None], is_kept: bool = True) -> None:
        self.ask, self.is_kept = ask, is_kept


class Planner:
    """Collects phases. A plan that meets a new question is made again once it has the answer.

    So a plan must ask the same questions in the same order each time.
    """

    def __init__(self, answers: list[Any]) -> None:
        self.phases: list[Phase] = []
        self.resources: dict[Resource, None] = {}
        self._answers = answers
        self._asked = 0
        self.piece_count = 0
        """Of the copies within the device's own memory; and whether a copy engine takes them."""
        self.suits_copy_engines = True

    def program(self) -> bytes:
        return program_of(*self.phases)

    def answer(self, ask: Callable[[Finished], None]) -> Any:
        if self._asked == len(self._answers):
            raise UnansweredError(ask)
        self._asked += 1
        return self._answers[self._asked - 1]

    def learn(self, ask: Callable[[Finished], None]) -> NoReturn:
        """Give up until `ask` has called back. What it finds out is kept elsewhere."""
        raise UnansweredError(ask, is_kept=False)

    def scratch(self, runtime: Runtime, like: Region) -> Region | None:
        """Temporary device memory with the shape and type of `like`, if there is room."""
        allocation = self.answer(partial(runtime.allocator.take_scratch, like.nbytes))
        if allocation is None:
            return None
        return Region(allocation.block.address, like.shape, None, like.dtype, allocation)

    def host_memory(self, nbytes: int) -> int:
        """The address of a temporary host array."""
        array = self.answer(lambda finished: finished(np.empty(nbytes, np.uint8), None))
        return int(array.ctypes.data)

    def host_copy(self, runtime: Runtime, dst: Region, src: Region, parts: Parts) -> None:
        to, origin, axes = align(dst, src)
        plan = host_plan(axes, dst.dtype.itemsize, parts)
        phase = Phase(lib.AIOZE_DO_HOST_COPY, lib.AIOZE_PLANNED, 0, to, origin, 0, 0, plan)
        size = min(chunk_size(runtime, dst), dst.nbytes)
        self.phases.append(tiled(phase, Tiling(Box(size), 0, dst.nbytes, [])))

    def engine_copy(self, runtime: Runtime, dst: Region, src: Region, route: Route) -> None:
        """Both sides are the device's own memory."""
        to, origin, axes = align(dst, src)
        itemsize, flags = dst.dtype.itemsize, blocking_flag(dst) | blocking_flag(src)
        limit = layout.MAX_SPAN
        if on_host(runtime, dst) != on_host(runtime, src):
            flags, limit = flags | lib.AIOZE_CROSSES_BUS, BUS_PIECE
        reversed_first = sorted(merge(axes), key=lambda axis: axis[2] > 0)
        tiling = boxes(in_box_order(reversed_first, itemsize), itemsize, limit)
        self.boxes(runtime, route, to, origin, tiling, flags)

    def boxes(
        self, runtime: Runtime, route: Route, dst: int, src: int, tiling: Tiling, flags: int
    ) -> None:
        far_dst, far_src = tiling.farthest()
        if not suits_copy_engine(runtime.context, tiling.box, dst + far_dst, src + far_src):
            route, self.suits_copy_engines = runtime.engines.compute, False
        self.piece_count += tiling.box_count()
        self.phases.append(
            tiled(Phase(lib.AIOZE_DO_COPY, flags, route.address, dst, src, 0), tiling)
        )

    def staged(self, runtime: Runtime, dst: Region, src: Region, parts: Parts, up: bool) -> None:
        """Between host and device, in chunks. An element is at most one chunk long."""
        itemsize, engines = dst.dtype.itemsize, runtime.engines
        to, origin, axes = align(dst, src, by_source=not up)
        axes = in_box_order(merge(axes), itemsize, (1, 1) if up else (2, 2))
        packing, unpacking = _against_packed(axes, itemsize)
        # An engine across the bus reads memory faster than it reads another core's cache.
        uncached = runtime.context.hardware.discrete if up else dst.nbytes >= PAST_THE_CACHE
        plan = host_plan(packing if up else unpacking, itemsize, parts, uncached)
        tiling = boxes(unpacking if up else packing, itemsize, chunk_size(runtime, dst))
        staging, route = (runtime.uploads, engines.up) if up else (runtime.downloads, engines.down)
        farthest = to + tiling.farthest()[0] if up else origin + tiling.farthest()[1]
        flags = lib.AIOZE_PLANNED | blocking_flag(dst if up else src)
        suits = suits_copy_engine(runtime.context, tiling.box, farthest)
        is_linear = tiling.box.height == tiling.box.depth == 1
        if not (suits and (is_linear or staging.nbytes <= _FAR)) and route is not engines.compute:
            route, flags = engines.compute, flags | lib.AIOZE_DETOUR
        kind = lib.AIOZE_DO_UPLOAD if up else lib.AIOZE_DO_DOWNLOAD
        phase = Phase(kind, flags, route.address, to, origin, 0, staging.address, plan)
        self.phases.append(tiled(phase, tiling))
        self.resources[staging] = None

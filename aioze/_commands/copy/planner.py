"""Writes the phases of a copy or a fill that takes many appends or host copies."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ..._engine.phases import Phase, program_of, tiled
from ..._engine.resources import STRIP_COPY_LIMIT, Resource, Route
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
_REACH_OF_32_BITS = 1 << 32
_CHUNKS_PER_COPY = 8


def chunk_size(runtime: Runtime, region: Region) -> int:
    """Return the bytes that one piece of a staged copy moves, in whole elements.

    A piece is small enough that the host's copies and the engine's overlap, even in a short
    transfer.
    """
    itemsize: int = region.dtype.itemsize
    wanted = max(STRIP_COPY_LIMIT // 2, region.nbytes // _CHUNKS_PER_COPY)
    nbytes: int = min(runtime.settings.staging_chunk, wanted)
    return max(1, nbytes // itemsize) * itemsize


def writes_past_cache(runtime: Runtime, nbytes: int, up: bool) -> bool:
    """Whether the host's part of a staged copy should bypass the CPU's cache."""
    # An engine across the bus reads memory faster than it reads another core's cache.
    return runtime.context.hardware.discrete if up else nbytes >= PAST_THE_CACHE


def suits_copy_engine(context: Context, box: Box, *starts: int) -> bool:
    """Whether the driver gets region copies of this box right on a copy engine.

    `starts` are the highest addresses at which such a box begins.
    """
    limits = context.hardware.region_limits
    if limits is None or box.height == box.depth == 1:
        return True
    return (
        box.width <= limits.width
        and max(box.dst_pitch, box.src_pitch) <= limits.pitch
        and box.depth <= limits.depth
        and not any(map(context.lies_past_4_gib, starts))
    )


def _against_packed(axes: list[Axis], itemsize: int) -> tuple[list[Axis], list[Axis]]:
    """Return the axes of a copy into packed memory, and those of the copy out of it."""
    packed = packed_strides(tuple(axis[0] for axis in axes), itemsize)
    return (
        [(extent, stride, src) for (extent, _, src), stride in zip(axes, packed, strict=True)],
        [(extent, dst, stride) for (extent, dst, _), stride in zip(axes, packed, strict=True)],
    )


class UnansweredError(Exception):
    """A plan needs temporary memory or a driver's answer. The command asks once it may run."""

    def __init__(self, ask: Callable[[Finished], None], keeps_answer: bool = True) -> None:
        """With `keeps_answer`, the next planner is given what `ask` calls back with."""
        self.ask, self.keeps_answer = ask, keeps_answer


class Planner:
    """Collects the phases of one program, and the resources that they need.

    A plan that asks a new question is given up, and is made again once the answer has come. So it
    must ask the same questions in the same order each time.
    """

    def __init__(self, answers: list[Any]) -> None:
        self.phases: list[Phase] = []
        self.resources: dict[Resource, None] = {}
        self._answers = answers
        self._answers_used = 0
        self.piece_count = 0
        """How many appends the copies within the device's own memory take."""
        self.suits_copy_engines = True
        """Whether a copy engine can make all of those appends."""

    def program(self) -> bytes:
        return program_of(*self.phases)

    def answer(self, ask: Callable[[Finished], None]) -> Any:
        """Return the answer to the plan's next question, or raise `UnansweredError`."""
        if self._answers_used == len(self._answers):
            raise UnansweredError(ask)
        self._answers_used += 1
        return self._answers[self._answers_used - 1]

    def retry_after(self, ask: Callable[[Finished], None]) -> NoReturn:
        """Give up the plan until `ask` has called back. `ask` keeps what it finds out elsewhere."""
        raise UnansweredError(ask, keeps_answer=False)

    def scratch(self, runtime: Runtime, like: Region) -> Region | None:
        """Return temporary device memory shaped like `like`, or None if there is no room."""
        allocation = self.answer(partial(runtime.allocator.take_scratch, like.nbytes))
        if allocation is None:
            return None
        return Region(allocation.block.address, like.shape, None, like.dtype, allocation)

    def host_memory(self, nbytes: int) -> int:
        """Return the address of a temporary host array."""
        array = self.answer(lambda finished: finished(np.empty(nbytes, np.uint8), None))
        return int(array.ctypes.data)

    def host_copy(self, runtime: Runtime, dst: Region, src: Region, parts: Parts) -> None:
        to, origin, axes = align(dst, src)
        plan = host_plan(axes, dst.dtype.itemsize, parts)
        phase = Phase(lib.AIOZE_DO_HOST_COPY, lib.AIOZE_PLANNED, 0, to, origin, 0, 0, plan)
        size = min(chunk_size(runtime, dst), dst.nbytes)
        self.phases.append(tiled(phase, Tiling(Box(size), 0, dst.nbytes, [])))

    def engine_copy(self, runtime: Runtime, dst: Region, src: Region, route: Route) -> None:
        """Add a copy whose sides are both the device's own memory."""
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
        """Add a copy of the boxes, on the compute route if a copy engine would get it wrong."""
        far_dst, far_src = tiling.farthest()
        if not suits_copy_engine(runtime.context, tiling.box, dst + far_dst, src + far_src):
            route, self.suits_copy_engines = runtime.engines.compute, False
        self.piece_count += tiling.box_count()
        self.phases.append(
            tiled(Phase(lib.AIOZE_DO_COPY, flags, route.address, dst, src, 0), tiling)
        )

    def staged(self, runtime: Runtime, dst: Region, src: Region, parts: Parts, up: bool) -> None:
        """Add an upload or a download through staging. An element is at most one chunk long."""
        itemsize, engines = dst.dtype.itemsize, runtime.engines
        to, origin, axes = align(dst, src, by_source=not up)
        device_side = 1 if up else 2  # Where an `Axis` has the device's stride.
        axes = in_box_order(merge(axes), itemsize, (device_side, device_side))
        packing, unpacking = _against_packed(axes, itemsize)
        uncached = writes_past_cache(runtime, dst.nbytes, up)
        plan = host_plan(packing if up else unpacking, itemsize, parts, uncached)
        tiling = boxes(unpacking if up else packing, itemsize, chunk_size(runtime, dst))
        staging, route = (runtime.uploads, engines.up) if up else (runtime.downloads, engines.down)
        far_dst, far_src = tiling.farthest()
        farthest = to + far_dst if up else origin + far_src
        flags = lib.AIOZE_PLANNED | blocking_flag(dst if up else src)
        suits = suits_copy_engine(runtime.context, tiling.box, farthest)
        is_linear = tiling.box.height == tiling.box.depth == 1
        staging_suits = is_linear or staging.nbytes <= _REACH_OF_32_BITS
        if not (suits and staging_suits) and route is not engines.compute:
            route, flags = engines.compute, flags | lib.AIOZE_DETOUR
        kind = lib.AIOZE_DO_UPLOAD if up else lib.AIOZE_DO_DOWNLOAD
        phase = Phase(kind, flags, route.address, to, origin, 0, staging.address, plan)
        self.phases.append(tiled(phase, tiling))
        self.resources[staging] = None

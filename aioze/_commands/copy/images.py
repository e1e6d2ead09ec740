"""Plans a copy that has an image of the driver's on one side, or on both."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..._engine.phases import Phase, tiled
from ..._engine.resources import Route, address_of
from ..._memory import layout
from ..._memory.image import Image, native_of
from ..._memory.layout import Box, Parts, Tiling, host_plan
from ..._memory.region import Region, packed_strides
from ..._native._binding import ffi, lib
from ..._order.command import Command
from ..._ze.images import Format
from ..barrier import Nothing
from ..runtime import Runtime
from .planner import BUS_PIECE, PAST_THE_CACHE, Planner, chunk_size
from .sides import blocking_flag, home_of, is_own, mover, on_host, route_for
from .transfer import Transfer
from .within import copy_within


def pixels_of(value: Any) -> Any:
    """An image's buffer, which is good for the usual checks of a copy. Any other value stays."""
    return value._open_pixels() if type(value) is Image else value


def _position(format: Format, offset: int) -> tuple[int, int, int]:
    width, height, _ = format.size
    row, x = divmod(offset // format.pixel_size, width)
    return x, row % height, row // height


def _box_of(region: Region) -> Any:
    """The `aioze_image_box` of a slice of an image."""
    native = native_of(region)
    assert native is not None and region.allocation is not None
    format, start = native.format, region.allocation.block.address
    first, last = _position(format, region.low - start), _position(format, region.high - 1 - start)
    extent = (high - low + 1 for low, high in zip(first, last, strict=True))
    fields = native.handles[0], (*first, *extent), format.pixel_size
    return ffi.new("struct aioze_image_box *", fields)


def _tiling(box: Any, limit: int) -> Tiling:
    """Pieces of up to `limit` bytes, each of which is a box and is one run of the packed pixels."""
    row = box.region.width * box.pixel_size
    runs = box.pixel_size, row, row * box.region.height, row * box.region.height * box.region.depth
    level = max(at for at, run in enumerate(runs[:-1]) if run <= limit)
    unit, extent = runs[level], runs[level + 1]
    axes = [(runs[-1] // extent, extent, extent)] * (extent < runs[-1])
    return Tiling(Box(min(limit // unit * unit, extent)), 0, extent, axes)


class _Plan:
    """Plans a copy to or from an image, and keeps the boxes that its phases point at."""

    def __init__(self) -> None:
        self._boxes: dict[Region, Any] = {}

    def _box(self, region: Region) -> Any:
        if region not in self._boxes:
            self._boxes[region] = _box_of(region)
        return self._boxes[region]

    def copy(
        self, runtime: Runtime, dst: Region, src: Region, parts: Parts, planner: Planner
    ) -> None:
        if native_of(dst) is None and native_of(src) is None:
            home = mover(runtime, dst) or mover(runtime, src) or runtime
            copy_within(home, dst, src, parts, planner)
            return
        image, other = (dst, src) if native_of(dst) else (src, dst)
        home = home_of(image.allocation)
        is_near = mover(home, other) in (None, home)
        if is_near and not parts and self._suits_one_append(home, image, other):
            self._direct(home, dst, src, image, planner)
        elif mover(home, other) is None:
            self._staged(home, image, other, parts, image is dst, planner)
        else:
            middle = planner.scratch(home, image) if is_near and not parts else None
            if middle is None:
                middle = Region(planner.host_memory(image.nbytes), image.shape, None, image.dtype)
            self.copy(home, middle, src, parts if src is other else (), planner)
            self.copy(home, dst, middle, parts if dst is other else (), planner)

    def _suits_one_append(self, home: Runtime, image: Region, other: Region) -> bool:
        mine, theirs = native_of(image), native_of(other)
        if mine is None or theirs is None:
            return is_own(home, other) and other.contiguous
        a, b = self._box(image).region, self._box(other).region
        return (
            (a.width, a.height, a.depth) == (b.width, b.height, b.depth)
            and mine.format.type == theirs.format.type
            and mine.format.dimensions == theirs.format.dimensions
            and not image.overlaps(other)
        )

    def _direct(
        self, home: Runtime, dst: Region, src: Region, image: Region, planner: Planner
    ) -> None:
        flags, limit = blocking_flag(dst) | blocking_flag(src), layout.MAX_SPAN
        if on_host(home, dst) or on_host(home, src):
            flags, limit = flags | lib.AIOZE_CROSSES_BUS, BUS_PIECE
        to, origin = dst.address, src.address
        if native_of(dst):
            flags, to = flags | lib.AIOZE_TO_IMAGE, address_of(self._box(dst))
        if native_of(src):
            flags, origin = flags | lib.AIOZE_FROM_IMAGE, address_of(self._box(src))
        route = _route(home, route_for(home, dst, src))
        phase = Phase(lib.AIOZE_DO_COPY, flags, route.address, to, origin, 0)
        planner.phases.append(tiled(phase, _tiling(self._box(image), limit)))

    def _staged(
        self, home: Runtime, image: Region, array: Region, parts: Parts, up: bool, planner: Planner
    ) -> None:
        box, itemsize = self._box(image), image.dtype.itemsize
        packed = packed_strides(image.shape, itemsize)
        if up:
            kind, flags, usual = lib.AIOZE_DO_UPLOAD, lib.AIOZE_TO_IMAGE, home.engines.up
            staging, sides = home.uploads, (address_of(box), array.address)
            axes, uncached = (packed, array.steps()), home.context.hardware.discrete
        else:
            kind, flags, usual = lib.AIOZE_DO_DOWNLOAD, lib.AIOZE_FROM_IMAGE, home.engines.down
            staging, sides = home.downloads, (array.address, address_of(box))
            axes, uncached = (array.steps(), packed), array.nbytes >= PAST_THE_CACHE
        plan = host_plan(list(zip(image.shape, *axes, strict=True)), itemsize, parts, uncached)
        route = _route(home, usual)
        flags |= lib.AIOZE_PLANNED | lib.AIOZE_DETOUR * (route is not usual)
        phase = Phase(kind, flags, route.address, *sides, 0, staging.address, plan)
        planner.phases.append(tiled(phase, _tiling(box, chunk_size(home, image))))
        planner.resources[staging] = None


def _route(home: Runtime, usual: Route) -> Route:
    """On Intel's chips the copy is a kernel of the driver's, free of the copy engines' limits."""
    return home.engines.compute if home.is_like_intel else usual


def plan_image_copy(
    runtime: Runtime, dst: Region, src: Region, parts: Parts, owners: object
) -> Command:
    if not dst.nbytes:
        return Nothing("memcpy")
    homes = dict.fromkeys(mover(runtime, each) for each in (dst, src))
    hosts = tuple(each for each in homes if each is not None and each is not runtime)
    plan = _Plan()
    write = partial(plan.copy, runtime, dst, src, parts)
    return Transfer(runtime, "memcpy", (src,), dst, write, (owners, plan), hosts)

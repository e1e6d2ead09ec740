"""Plans a copy that has an image of the driver's on one side, or on both."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..._engine.phases import Phase, tiled
from ..._engine.resources import Route
from ..._memory import layout
from ..._memory.image import Image, native_of
from ..._memory.layout import Box, Parts, Tiling, host_plan
from ..._memory.region import Region, packed_strides
from ..._native._binding import ffi, lib
from ..._order.command import Command
from ..._ze.images import Format
from ..._ze.library import as_number
from ..barrier import Nothing
from ..runtime import Runtime
from .planner import BUS_PIECE, Planner, chunk_size, writes_past_cache
from .sides import blocking_flag, is_own, mover, on_host, route_for, runtime_of
from .transfer import Transfer
from .within import copy_within


def pixels_of(value: Any) -> Any:
    """Return an image's pixels as a buffer, for a copy's usual checks. Other values stay."""
    return value._open_pixels() if type(value) is Image else value


def _position(format: Format, offset: int) -> tuple[int, int, int]:
    """Return the x, y and z of the pixel at a byte offset in the packed image."""
    width, height, _ = format.size
    row, x = divmod(offset // format.pixel_size, width)
    return x, row % height, row // height


def _box_of(region: Region) -> Any:
    """Return the `aioze_image_box` of a slice of an image."""
    native = native_of(region)
    assert native is not None and region.allocation is not None
    format, start = native.format, region.allocation.block.address
    first, last = _position(format, region.low - start), _position(format, region.high - 1 - start)
    extent = (high - low + 1 for low, high in zip(first, last, strict=True))
    fields = native.handles[0], (*first, *extent), format.pixel_size
    return ffi.new("struct aioze_image_box *", fields)


def _tiling(box: Any, limit: int) -> Tiling:
    """Cut an image's box into pieces of up to `limit` bytes.

    Each piece is whole planes, whole rows of one plane, or pixels of one row. So it is a box, and
    is also contiguous in the packed pixels.
    """
    row = box.region.width * box.pixel_size
    plane = row * box.region.height
    whole = plane * box.region.depth
    if plane <= limit:
        unit, extent = plane, whole
    elif row <= limit:
        unit, extent = row, plane
    else:
        unit, extent = box.pixel_size, row
    axes = [(whole // extent, extent, extent)] if extent < whole else []
    return Tiling(Box(min(limit // unit * unit, extent)), 0, extent, axes)


class _ImageCopy:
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
        """Write the copy's phases: direct, through staging, or through temporary memory."""
        if native_of(dst) is None and native_of(src) is None:
            device = mover(runtime, dst) or mover(runtime, src) or runtime
            copy_within(device, dst, src, parts, planner)
            return
        image, other = (dst, src) if native_of(dst) else (src, dst)
        device = runtime_of(image.allocation)
        is_reachable = mover(device, other) in (None, device)
        if is_reachable and not parts and self._suits_one_append(device, image, other):
            self._direct(device, dst, src, image, planner)
        elif mover(device, other) is None:
            self._staged(device, image, other, parts, image is dst, planner)
        else:
            middle = planner.scratch(device, image) if is_reachable and not parts else None
            if middle is None:
                middle = Region(planner.host_memory(image.nbytes), image.shape, None, image.dtype)
            self.copy(device, middle, src, parts if src is other else (), planner)
            self.copy(device, dst, middle, parts if dst is other else (), planner)

    def _suits_one_append(self, device: Runtime, image: Region, other: Region) -> bool:
        native, other_native = native_of(image), native_of(other)
        if native is None or other_native is None:
            return is_own(device, other) and other.contiguous
        a, b = self._box(image).region, self._box(other).region
        return (
            (a.width, a.height, a.depth) == (b.width, b.height, b.depth)
            and native.format.type == other_native.format.type
            and native.format.dimensions == other_native.format.dimensions
            and not image.overlaps(other)
        )

    def _direct(
        self, device: Runtime, dst: Region, src: Region, image: Region, planner: Planner
    ) -> None:
        flags, limit = blocking_flag(dst) | blocking_flag(src), layout.MAX_SPAN
        if on_host(device, dst) or on_host(device, src):
            flags, limit = flags | lib.AIOZE_CROSSES_BUS, BUS_PIECE
        to, origin = dst.address, src.address
        if native_of(dst):
            flags, to = flags | lib.AIOZE_TO_IMAGE, as_number(self._box(dst))
        if native_of(src):
            flags, origin = flags | lib.AIOZE_FROM_IMAGE, as_number(self._box(src))
        route = _image_route(device, route_for(device, dst, src))
        phase = Phase(lib.AIOZE_DO_COPY, flags, route.address, to, origin, 0)
        planner.phases.append(tiled(phase, _tiling(self._box(image), limit)))

    def _staged(
        self,
        device: Runtime,
        image: Region,
        array: Region,
        parts: Parts,
        up: bool,
        planner: Planner,
    ) -> None:
        box, itemsize = self._box(image), image.dtype.itemsize
        packed = packed_strides(image.shape, itemsize)
        if up:
            kind, flags, usual = lib.AIOZE_DO_UPLOAD, lib.AIOZE_TO_IMAGE, device.engines.up
            staging, sides = device.uploads, (as_number(box), array.address)
            strides = packed, array.full_strides()
        else:
            kind, flags, usual = lib.AIOZE_DO_DOWNLOAD, lib.AIOZE_FROM_IMAGE, device.engines.down
            staging, sides = device.downloads, (array.address, as_number(box))
            strides = array.full_strides(), packed
        uncached = writes_past_cache(device, array.nbytes, up)
        plan = host_plan(list(zip(image.shape, *strides, strict=True)), itemsize, parts, uncached)
        route = _image_route(device, usual)
        flags |= lib.AIOZE_PLANNED | lib.AIOZE_DETOUR * (route is not usual)
        phase = Phase(kind, flags, route.address, *sides, 0, staging.address, plan)
        planner.phases.append(tiled(phase, _tiling(box, chunk_size(device, image))))
        planner.resources[staging] = None


def _image_route(device: Runtime, usual: Route) -> Route:
    """Return the route of an image's copy.

    On Intel's chips the copy is a kernel of the driver's, which is free of the copy engines'
    limits.
    """
    return device.engines.compute if device.is_like_intel else usual


def plan_image_copy(
    runtime: Runtime, dst: Region, src: Region, parts: Parts, owners: object
) -> Command:
    if not dst.nbytes:
        return Nothing("memcpy")
    devices = dict.fromkeys(mover(runtime, each) for each in (dst, src))
    other_devices = tuple(each for each in devices if each is not None and each is not runtime)
    image_copy = _ImageCopy()
    plan = partial(image_copy.copy, runtime, dst, src, parts)
    return Transfer(runtime, "memcpy", (src,), dst, plan, (owners, image_copy), other_devices)

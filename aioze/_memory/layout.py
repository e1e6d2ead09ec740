"""Turns the two regions of a copy into what the host's copier and the device's engines can do.

`align` describes both regions as one list of axes, outermost first. A *stretch* is the bytes that
are contiguous on both sides. An engine moves one `Box` in each append, and a `Tiling` says how
boxes cover the axes. The host's copier takes the axes themselves, in a `host_plan`.
"""

import itertools
import math
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .region import Region

Axis: TypeAlias = tuple[int, int, int]
"""One dimension of a copy: its extent, the destination's stride and the source's, in bytes."""
_EXTENT, _DST, _SRC = range(3)
Parts: TypeAlias = tuple[tuple[int, int, int], ...]
"""The parts of an element that are copied. Each has an offset, a length, and the width of the
numbers in it whose bytes are reversed, or 0."""

MAX_SPAN = 1 << 31
"""The most that one append covers. Intel's fill and region kernels count in 32 bits, and its older
drivers copy that way too. An append may start anywhere in a larger allocation."""
_MAX_ROWS = 1 << 16  # A driver may spend host time on each row of a region.
_FEW_APPENDS = 16
_APPEND_COST = 64 << 10  # About this many bytes go to the host and back in the time of one append.
_WIDTH, _HEIGHT, _DEPTH = range(3)


class Box(NamedTuple):
    """The shape of one append. With a height and a depth of one, the copy is linear."""

    width: int
    height: int = 1
    depth: int = 1
    dst_pitch: int = 0
    src_pitch: int = 0
    dst_slice: int = 0
    src_slice: int = 0

    @property
    def nbytes(self) -> int:
        return self.width * self.height * self.depth


class Tiling(NamedTuple):
    """Boxes that cover a copy, in order.

    The box repeats in its dimension `cut` until it has covered `extent`. All of that then repeats
    along the axes.
    """

    box: Box
    cut: int
    """`_WIDTH`, `_HEIGHT` or `_DEPTH`, each of which is the index of a field of the box."""
    extent: int
    axes: list[Axis]

    def box_count(self) -> int:
        along_cut = -(-self.extent // self.box[self.cut])  # rounded up
        return along_cut * math.prod(axis[_EXTENT] for axis in self.axes)

    def farthest(self) -> tuple[int, int]:
        """The highest offsets at which a box begins, in the destination and in the source."""
        box = self.box
        last_start = (self.extent - 1) // box[self.cut] * box[self.cut]
        strides = ((1, 1), (box.dst_pitch, box.src_pitch), (box.dst_slice, box.src_slice))
        axes = [*self.axes, (last_start + 1, *strides[self.cut])]
        dst = sum(max(0, (extent - 1) * stride) for extent, stride, _ in axes)
        src = sum(max(0, (extent - 1) * stride) for extent, _, stride in axes)
        return dst, src


def _leaves(dst: np.dtype[Any], src: np.dtype[Any], offset: int) -> Iterator[tuple[int, int, int]]:
    """The part for each field of an element that has no fields of its own."""
    count = math.prod(dst.shape)
    dst, src = dst.base, src.base
    if dst.names is None:
        swapped = dst.isnative != src.isnative
        width = {"c": dst.itemsize // 2, "U": 4}.get(dst.kind, dst.itemsize) if swapped else 0
        yield offset, count * dst.itemsize, width
        return
    assert dst.fields is not None
    for start in (offset + i * dst.itemsize for i in range(count)):
        for name in dst.names:
            yield from _leaves(dst[name], src[name], start + dst.fields[name][1])


@lru_cache(maxsize=256)
def element_parts(dst: np.dtype[Any], src: np.dtype[Any], spare_padding: bool) -> Parts:
    """The parts in which to copy one element, or none if its bytes go over as they are.

    With `spare_padding`, the bytes between fields are not written. A NumPy view of some of a
    record's fields needs that, because its padding is the other fields.
    """
    if dst != src and dst.newbyteorder("=") != src.newbyteorder("="):
        raise TypeError(
            f"cannot copy {src} to {dst}: memcpy does not cast; convert with an array's astype() "
            "or in a fused function, or reinterpret the bytes with view()"
        )
    parts: list[tuple[int, int, int]] = []
    for offset, length, width in sorted(_leaves(dst, src, 0)):
        if parts:
            last_offset, last_length, last_width = parts[-1]
            if last_width == width and last_offset + last_length == offset:
                parts[-1] = last_offset, last_length + length, width
                continue
        parts.append((offset, length, width))
    if dst == src and (not spare_padding or parts == [(0, dst.itemsize, 0)]):
        return ()
    return tuple(parts)


def align(dst: Region, src: Region, by_source: bool = False) -> tuple[int, int, list[Axis]]:
    """Reorder and flip the axes of both sides alike, so that the destination is walked from low
    addresses to high; or with `by_source`, the source.

    Return the addresses of the first elements of the destination and the source, and the axes.
    """
    lead = _SRC if by_source else _DST
    dst_start, src_start, axes = dst.address, src.address, []
    for axis in zip(dst.shape, dst.full_strides(), src.full_strides(), strict=True):
        extent, dst_stride, src_stride = axis
        if extent == 1:
            continue
        if axis[lead] < 0:
            dst_start += (extent - 1) * dst_stride
            src_start += (extent - 1) * src_stride
            axis = extent, -dst_stride, -src_stride
        axes.append(axis)
    axes.sort(key=lambda axis: -axis[lead])
    return dst_start, src_start, axes


def merge(axes: list[Axis]) -> list[Axis]:
    """Join neighbouring axes whose elements are evenly spaced on both sides."""
    merged: list[Axis] = []
    for extent, dst_stride, src_stride in axes:
        if merged and merged[-1][_DST:] == (extent * dst_stride, extent * src_stride):
            extent *= merged.pop()[_EXTENT]
        merged.append((extent, dst_stride, src_stride))
    return merged


def in_fewest_axes(dst: Region, src: Region) -> tuple[Region, Region]:
    """The same copy in the fewest axes, which walk the destination from low addresses to high."""
    dst_start, src_start, axes = align(dst, src)
    shape, dst_strides, src_strides = zip(*merge(axes), strict=True) if axes else ((), (), ())
    return (
        dst.derive(dst_start, shape, dst_strides, dst.dtype),
        src.derive(src_start, shape, src_strides, src.dtype),
    )


def host_plan(axes: list[Axis], itemsize: int, parts: Parts, uncached: bool = False) -> bytes:
    """The plan for `aioze_copy`; host.h has its format."""
    axes = merge(axes) or [(1, itemsize, itemsize)]
    words = [itemsize, len(axes), len(parts), uncached, *itertools.chain(*axes, *parts)]
    return struct.pack(f"={len(words)}q", *words)


def split_stretch(axes: list[Axis], itemsize: int) -> tuple[int, list[Axis]]:
    """The length in bytes of a stretch, and the axes along which the stretches repeat."""
    axes = merge(axes)
    if axes and axes[-1][_DST:] == (itemsize, itemsize):
        return axes.pop()[_EXTENT] * itemsize, axes
    return itemsize, axes


def _offsets(axes: list[Axis]) -> Iterator[tuple[int, int]]:
    """The offsets in the destination and in the source of every position along the axes."""
    if not axes:
        yield 0, 0
        return
    extent, dst_stride, src_stride = axes[-1]
    for dst, src in _offsets(axes[:-1]):
        for i in range(extent):
            yield dst + i * dst_stride, src + i * src_stride


def _can_be_pitch(axis: Axis, dst_span: int, src_span: int) -> bool:
    """Whether the axis's strides go forward past those spans, and are small enough for a box."""
    return dst_span <= axis[_DST] <= MAX_SPAN and src_span <= axis[_SRC] <= MAX_SPAN


def linear_boxes(axes: list[Axis], itemsize: int, limit: int = MAX_SPAN) -> Tiling:
    """Cover the axes with linear boxes of whole elements."""
    stretch, axes = split_stretch(axes, itemsize)
    widest = max(1, min(limit, MAX_SPAN) // itemsize) * itemsize
    return Tiling(Box(min(widest, stretch)), _WIDTH, stretch, axes)


def tiles(axes: list[Axis], itemsize: int, limit: int) -> Iterator[tuple[int, int, list[Axis]]]:
    """Cut the axes into tiles of at most `limit` bytes. Yield each tile's offsets in the
    destination and in the source, and its axes."""
    outer, size = merge(axes), itemsize
    inner: list[Axis] = []
    while outer and size * outer[-1][_EXTENT] <= limit:
        size *= outer[-1][_EXTENT]
        inner.insert(0, outer.pop())
    extent, dst_stride, src_stride = outer.pop() if outer else (1, 0, 0)
    for dst, src in _offsets(outer):
        for at in range(0, extent, limit // size):
            cut = min(limit // size, extent - at), dst_stride, src_stride
            yield dst + at * dst_stride, src + at * src_stride, [cut, *inner]


def boxes(axes: list[Axis], itemsize: int, limit: int = MAX_SPAN) -> Tiling:
    """Cover the axes with boxes of whole elements, each of at most `limit` bytes."""
    limit = min(limit, MAX_SPAN)
    stretch, outer = split_stretch(axes, itemsize)
    if not outer or 2 * stretch > limit or not _can_be_pitch(outer[-1], stretch, stretch):
        return linear_boxes(axes, itemsize, limit)
    height, dst_pitch, src_pitch = outer.pop()
    rows = min(limit // stretch, _MAX_ROWS, (MAX_SPAN - stretch) // max(dst_pitch, src_pitch) + 1)
    spans = (height - 1) * dst_pitch + stretch, (height - 1) * src_pitch + stretch
    # Intel's driver divides the slice pitch by the pitch, to count a slice in rows.
    whole_rows = outer and not (outer[-1][_DST] % dst_pitch or outer[-1][_SRC] % src_pitch)
    if whole_rows and rows >= 2 * height and _can_be_pitch(outer[-1], *spans):
        depth, dst_slice, src_slice = outer.pop()
        slices = min(rows // height, (MAX_SPAN - max(spans)) // max(dst_slice, src_slice) + 1)
        pitches = dst_pitch, src_pitch, dst_slice, src_slice
        return Tiling(Box(stretch, height, min(slices, depth), *pitches), _DEPTH, depth, outer)
    return Tiling(Box(stretch, min(rows, height), 1, dst_pitch, src_pitch), _HEIGHT, height, outer)


def beats_host(appends: int, nbytes: int) -> bool:
    """Whether that many appends are better than packing the bytes on the host."""
    return appends <= max(_FEW_APPENDS, nbytes // _APPEND_COST)


def in_box_order(
    axes: list[Axis], itemsize: int, sides: tuple[int, int] = (_DST, _SRC)
) -> list[Axis]:
    """Reorder the axes so that boxes are large, if their usual order makes many small ones.

    The axis that gives the largest box becomes its rows. `sides` says which of an axis's strides
    the engine sees, as its destination's and as its source's.
    """
    outer_count, stretch = len(axes), itemsize
    while outer_count and all(axes[outer_count - 1][side] == stretch for side in sides):
        outer_count -= 1
        stretch *= axes[outer_count][_EXTENT]
    if outer_count < 2:
        return axes

    def box_bytes(order: list[Axis]) -> int:
        seen = [(axis[_EXTENT], axis[sides[0]], axis[sides[1]]) for axis in order]
        return boxes(seen, itemsize).box.nbytes

    nbytes, usual_bytes = itemsize * math.prod(axis[_EXTENT] for axis in axes), box_bytes(axes)
    if beats_host(nbytes // usual_bytes, nbytes):
        return axes
    orders = (
        [*axes[:i], *axes[i + 1 : outer_count], axes[i], *axes[outer_count:]]
        for i in range(outer_count - 1)
    )
    return max([axes, *orders], key=box_bytes)

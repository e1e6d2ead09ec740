"""Turns a pair of regions into what the host's copier and the device's engines can do."""

import itertools
import math
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .region import Region

Axis: TypeAlias = tuple[int, int, int]
"""An extent, the destination's stride and the source's."""
Parts: TypeAlias = tuple[tuple[int, int, int], ...]
"""The pieces of an element: offset, length, and the width of numbers whose bytes are reversed."""

MAX_SPAN = 1 << 31
"""The most that one append covers. Intel's fill and region kernels count in 32 bits, and its older
drivers copy that way too. An append may start anywhere in a larger allocation."""
_MAX_ROWS = 1 << 16  # A driver may spend host time on each row of a region.
_FEW_APPENDS = 16
_APPEND_COST = 64 << 10  # about as many bytes go to the host and back in the time of one append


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
    """Boxes that cover a copy in order. The box repeats until `extent` is covered in the dimension
    `cut` (0 for its width, 1 for its height, 2 for its depth), and all of that along the axes."""

    box: Box
    cut: int
    extent: int
    axes: list[Axis]

    def box_count(self) -> int:
        return -(-self.extent // self.box[self.cut]) * math.prod(axis[0] for axis in self.axes)

    def farthest(self) -> tuple[int, int]:
        """The highest offsets at which a box begins, in the destination and in the source."""
        box, last = self.box, (self.extent - 1) // self.box[self.cut] * self.box[self.cut]
        along_cut = ((1, 1), (box.dst_pitch, box.src_pitch), (box.dst_slice, box.src_slice))
        axes = [*self.axes, (last + 1, *along_cut[self.cut])]
        dst, src = (sum(max(0, (axis[0] - 1) * axis[side]) for axis in axes) for side in (1, 2))
        return dst, src


def _leaves(dst: np.dtype[Any], src: np.dtype[Any], offset: int) -> Iterator[tuple[int, int, int]]:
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
    """How to copy one element; empty if its bytes go over as they are.

    A NumPy view of some fields has the other fields as its padding, so that must be spared.
    """
    if dst != src and dst.newbyteorder("=") != src.newbyteorder("="):
        raise TypeError(f"cannot copy {src} to {dst}: memcpy does not cast; use astype() or view()")
    parts: list[tuple[int, int, int]] = []
    for offset, length, width in sorted(_leaves(dst, src, 0)):
        if parts and parts[-1][2] == width and sum(parts[-1][:2]) == offset:
            parts[-1] = parts[-1][0], parts[-1][1] + length, width
        else:
            parts.append((offset, length, width))
    if dst == src and (not spare_padding or parts == [(0, dst.itemsize, 0)]):
        return ()
    return tuple(parts)


def align(dst: Region, src: Region, by_source: bool = False) -> tuple[int, int, list[Axis]]:
    """Reorder and flip both sides alike, until one of them is walked from low addresses to high.

    Return the addresses of the first elements, and the axes.
    """
    lead = 2 if by_source else 1
    to, origin, axes = dst.address, src.address, []
    for axis in zip(dst.shape, dst.steps(), src.steps(), strict=True):
        extent, dst_stride, src_stride = axis
        if extent == 1:
            continue
        if axis[lead] < 0:
            to += (extent - 1) * dst_stride
            origin += (extent - 1) * src_stride
            axis = extent, -dst_stride, -src_stride
        axes.append(axis)
    axes.sort(key=lambda axis: -axis[lead])
    return to, origin, axes


def merge(axes: list[Axis]) -> list[Axis]:
    """Join neighbouring axes that are one even run on both sides."""
    merged: list[Axis] = []
    for extent, dst_stride, src_stride in axes:
        if merged and merged[-1][1:] == (extent * dst_stride, extent * src_stride):
            extent *= merged.pop()[0]
        merged.append((extent, dst_stride, src_stride))
    return merged


def in_step(dst: Region, src: Region) -> tuple[Region, Region]:
    """The same copy in the fewest axes, which walk the destination from low addresses to high."""
    to, origin, axes = align(dst, src)
    shape, dst_strides, src_strides = zip(*merge(axes), strict=True) if axes else ((), (), ())
    return (
        dst.derive(to, shape, dst_strides, dst.dtype),
        src.derive(origin, shape, src_strides, src.dtype),
    )


def host_plan(axes: list[Axis], itemsize: int, parts: Parts, uncached: bool = False) -> bytes:
    """The plan for `aioze_copy`; host.h has its format."""
    axes = merge(axes) or [(1, itemsize, itemsize)]
    words = [itemsize, len(axes), len(parts), uncached, *itertools.chain(*axes, *parts)]
    return struct.pack(f"={len(words)}q", *words)


def split_run(axes: list[Axis], itemsize: int) -> tuple[int, list[Axis]]:
    """The length in bytes of the runs that are contiguous on both sides, and the axes above."""
    axes = merge(axes)
    if axes and axes[-1][1:] == (itemsize, itemsize):
        return axes.pop()[0] * itemsize, axes
    return itemsize, axes


def _corners(axes: list[Axis]) -> Iterator[tuple[int, int]]:
    if not axes:
        yield 0, 0
        return
    extent, dst_stride, src_stride = axes[-1]
    for dst, src in _corners(axes[:-1]):
        for i in range(extent):
            yield dst + i * dst_stride, src + i * src_stride


def _steps_over(axis: Axis, dst_span: int, src_span: int) -> bool:
    return dst_span <= axis[1] <= MAX_SPAN and src_span <= axis[2] <= MAX_SPAN


def runs(axes: list[Axis], itemsize: int, limit: int = MAX_SPAN) -> Tiling:
    """Cover the axes with linear boxes of whole elements."""
    run, axes = split_run(axes, itemsize)
    step = max(1, min(limit, MAX_SPAN) // itemsize) * itemsize
    return Tiling(Box(min(step, run)), 0, run, axes)


def tiles(axes: list[Axis], itemsize: int, limit: int) -> Iterator[tuple[int, int, list[Axis]]]:
    """Cut the axes into blocks of at most `limit` bytes: each one's two offsets, and its axes."""
    outer, size = merge(axes), itemsize
    inner: list[Axis] = []
    while outer and size * outer[-1][0] <= limit:
        size *= outer[-1][0]
        inner.insert(0, outer.pop())
    extent, dst_stride, src_stride = outer.pop() if outer else (1, 0, 0)
    for dst, src in _corners(outer):
        for at in range(0, extent, limit // size):
            cut = min(limit // size, extent - at), dst_stride, src_stride
            yield dst + at * dst_stride, src + at * src_stride, [cut, *inner]


def boxes(axes: list[Axis], itemsize: int, limit: int = MAX_SPAN) -> Tiling:
    """Cover the axes with boxes of whole elements, each of at most `limit` bytes."""
    limit = min(limit, MAX_SPAN)
    run, above = split_run(axes, itemsize)
    if not above or 2 * run > limit or not _steps_over(above[-1], run, run):
        return runs(axes, itemsize, limit)
    height, dst_pitch, src_pitch = above.pop()
    rows = min(limit // run, _MAX_ROWS, (MAX_SPAN - run) // max(dst_pitch, src_pitch) + 1)
    spans = (height - 1) * dst_pitch + run, (height - 1) * src_pitch + run
    # Intel's driver divides the slice pitch by the pitch, to count a slice in rows.
    whole_rows = above and not (above[-1][1] % dst_pitch or above[-1][2] % src_pitch)
    if whole_rows and rows >= 2 * height and _steps_over(above[-1], *spans):
        depth, dst_slice, src_slice = above.pop()
        slices = min(rows // height, (MAX_SPAN - max(spans)) // max(dst_slice, src_slice) + 1)
        pitches = dst_pitch, src_pitch, dst_slice, src_slice
        return Tiling(Box(run, height, min(slices, depth), *pitches), 2, depth, above)
    return Tiling(Box(run, min(rows, height), 1, dst_pitch, src_pitch), 1, height, above)


def beats_host(appends: int, nbytes: int) -> bool:
    """Whether that many appends are better than packing the bytes on the host."""
    return appends <= max(_FEW_APPENDS, nbytes // _APPEND_COST)


def in_box_order(axes: list[Axis], itemsize: int, sides: tuple[int, int] = (1, 2)) -> list[Axis]:
    """If the innermost axes make many small boxes, make the longest axis their rows instead.

    `sides` says which of an axis's strides the engine sees.
    """
    at, run = len(axes), itemsize
    while at and all(axes[at - 1][side] == run for side in sides):
        at -= 1
        run *= axes[at][0]
    if at < 2:
        return axes

    def box_bytes(order: list[Axis]) -> int:
        seen = [(axis[0], axis[sides[0]], axis[sides[1]]) for axis in order]
        return boxes(seen, itemsize).box.nbytes

    nbytes, usual = itemsize * math.prod(axis[0] for axis in axes), box_bytes(axes)
    if beats_host(nbytes // usual, nbytes):
        return axes
    orders = ([*axes[:i], *axes[i + 1 : at], axes[i], *axes[at:]] for i in range(at - 1))
    return max([axes, *orders], key=box_bytes)

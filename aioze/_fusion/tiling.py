"""Shares the elements of given arrays out among groups and work-items."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._memory.region import Region, Shape
from .generator import Bincount, ElementWise, Fusing, Reduction, Scan, Top
from .kernel import GROUP
from .serial import Serial

FEW_ELEMENTS = 1 << 16
"""Up to here, the number of launches matters more than the order of the loads."""
_GPU_GROUPS, _CPU_GROUPS = 4096, 64
"""Long rows are cut into parts until there are about this many groups."""
_MOST_IN_GROUP = 1 << 30  # A kernel counts a group's elements in 32 bits.
_LONG_AXIS = 256
_COLUMNS_EACH = 32
_CPU_BLOCK = 4096


class Tiling(NamedTuple):
    order: list[int]
    """The axis of the columns, that of the seats, and then the others."""
    lanes: int
    seats: int
    across: bool
    parts: int
    part_length: int
    holds_rows: bool = False
    """Whether a row is one tile long, and it pays to take it so."""


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(at_least) - 1, 0).bit_length()


def _fastest_first(shape: Shape, region: Region | None) -> list[int]:
    """The axes by their strides in the region, or else in C order."""
    steps = region.steps() if region else (0,) * len(shape)
    backwards = range(len(shape))[::-1]
    return sorted(backwards, key=lambda axis: abs(steps[axis]) * (shape[axis] > 1) or math.inf)


def _distinct_bytes(region: Region) -> int:
    extents = (n for n, step in zip(region.shape, region.steps(), strict=True) if step)
    return math.prod(extents) * region.dtype.itemsize


def tile(
    kernel: Fusing, shape: Shape, axes: tuple[int, ...], reads: list[Region], in_parts: bool = True
) -> Tiling:
    """One of the `axes` becomes that of the columns: the first in memory that is long enough."""
    is_map = isinstance(kernel, ElementWise) and not kernel.inlines
    by_reads = _fastest_first(shape, max(reads, key=_distinct_bytes, default=None))
    order = _fastest_first(shape, None) if is_map else by_reads
    column = max((a for a in order if a in axes), key=lambda axis: min(shape[axis], _LONG_AXIS))
    across = column != order[0]
    others = [axis for axis in (order if across else by_reads) if axis != column]
    length, rows = shape[column], shape[others[0]] if others else 1
    is_small = math.prod(shape) <= FEW_ELEMENTS
    # Where neighbours in memory are in different rows, a group needs several of those.
    neighbours = min(rows, 32 if across else 8 if by_reads[0] != column else 1)
    if kernel.inlines and is_small:
        neighbours = 1

    k = kernel.target.detail if isinstance(kernel, Top) else 1
    if isinstance(kernel, Serial):
        across = across and rows >= 8 and isinstance(kernel, Reduction | Scan)
        seats = kernel.turns if across else max(2 * neighbours, FEW_ELEMENTS // max(length, 1))
        lanes, seats = 1, min(rows, seats)
        step, least, enough = 1, FEW_ELEMENTS // seats, _CPU_GROUPS
        if is_map and neighbours > 1:  # The seats find in the cache what the first one fetched.
            seats = min(rows, 64)
            least, enough = _CPU_BLOCK // seats, _MOST_IN_GROUP
        holds_rows = length <= kernel.turns and neighbours < 8
    else:
        each = kernel.turns if is_map or is_small or kernel.inlines else _COLUMNS_EACH
        wanted = _power_of_two(max(length / each, 1 if across else min(length, 8)))
        lanes = min(wanted, GROUP // _power_of_two(neighbours))
        seats, step = min(rows, GROUP // lanes), lanes * kernel.turns
        least = step * (1 if is_map or not is_small else 4)
        # These two kinds have much to do once in each group.
        enough = _GPU_GROUPS // (4 if k > 1 or isinstance(kernel, Bincount) else 1)
        holds_rows = length <= step
    if kernel.inlines or not in_parts:
        return Tiling([column, *others], lanes, seats, across, 1, length, holds_rows)

    groups = -(-rows // seats) * math.prod(shape[axis] for axis in others[1:])
    parts = -(-enough // groups) if is_map or 4 * groups < enough else 1
    part_length = min(max(-(-length // parts), least, 16 * k), _MOST_IN_GROUP // seats)
    part_length += -part_length % step
    parts = max(length - k, 0) // part_length + 1  # The last part has at least k columns.
    return Tiling([column, *others], lanes, seats, across, parts, part_length)

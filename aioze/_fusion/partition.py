"""Shares the elements of one launch out among groups and work-items, in `writer.py`'s terms."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._memory.region import Region, Shape
from .cpu_kernels import CpuKernel
from .gpu_kernels import Bincount, ElementWise, FusedKernel, Reduction, Scan, Top
from .writer import GROUP

FEW_ELEMENTS = 1 << 16
"""Up to this many elements, the number of launches matters more than the order of the loads."""
_GPU_GROUPS, _CPU_GROUPS = 4096, 64
"""Long rows are cut into parts until there are about this many groups."""
_MOST_IN_GROUP = 1 << 30  # A kernel counts a group's elements in 32 bits.
_LONG_AXIS = 256
"""An axis of this extent makes columns as good as any longer one."""
_SEATS_ACROSS, _SEATS_TRANSPOSING = 32, 8
"""The rows that a group takes to use whole cache lines: if memory runs across the rows, and if
only that of the inputs does."""
_COLUMNS_PER_MEMBER = 32
"""What a member of a reduction or a scan takes of a row before the team is made larger."""
_CPU_TRANSPOSED_SEATS, _CPU_TRANSPOSED_ELEMENTS = 64, 4096
"""The block that a CPU transposes within its cache."""


class Partition(NamedTuple):
    axes: list[int]
    """The axis of the columns, that of the seats, and then the others."""
    team: int
    seats: int
    across: bool
    parts: int
    part_length: int
    suits_inlining: bool
    """Whether a row fits in one tile, and it pays to take it so."""


class _Walk(NamedTuple):
    """The rows of a launch, and how they lie in memory."""

    length: int
    rows: int
    """The extent of the seats' axis."""
    across: bool
    neighbours: int
    """How many rows a group should have at least, because they share cache lines."""
    is_small: bool


class _GroupChoice(NamedTuple):
    """The shape of a group, and what its kind of device wants of the parts."""

    team: int
    seats: int
    across: bool
    suits_inlining: bool
    wanted_groups: int
    shortest_part: int
    part_multiple: int = 1


def partition(
    kernel: FusedKernel, shape: Shape, axes: tuple[int, ...], reads: list[Region], may_cut: bool
) -> Partition:
    """Choose the columns among the `axes`, a group's shape and, if it `may_cut`, the parts."""
    read_order = _fastest_first(shape, max(reads, key=_distinct_bytes, default=None))
    # A plain map follows its result in memory. The others write little, and follow their inputs.
    order = _fastest_first(shape, None) if _is_plain_map(kernel) else read_order
    column = max((a for a in order if a in axes), key=lambda axis: min(shape[axis], _LONG_AXIS))
    across = column != order[0]
    others = [axis for axis in (order if across else read_order) if axis != column]
    length = shape[column]
    rows = shape[others[0]] if others else 1
    is_small = math.prod(shape) <= FEW_ELEMENTS
    neighbours = _SEATS_ACROSS if across else _SEATS_TRANSPOSING if read_order[0] != column else 1
    if kernel.inlines and is_small:
        neighbours = 1
    walk = _Walk(length, rows, across, min(rows, neighbours), is_small)
    group = _cpu_group(kernel, walk) if isinstance(kernel, CpuKernel) else _gpu_group(kernel, walk)

    parts, part_length = 1, length
    if may_cut and not kernel.inlines:
        groups = math.ceil(rows / group.seats) * math.prod(shape[axis] for axis in others[1:])
        parts, part_length = _cut_rows(kernel, group, groups, length)
    team, seats, across, suits_inlining = group[:4]
    return Partition([column, *others], team, seats, across, parts, part_length, suits_inlining)


def _gpu_group(kernel: FusedKernel, walk: _Walk) -> _GroupChoice:
    is_map = _is_plain_map(kernel)
    columns_each = (
        kernel.turns if is_map or walk.is_small or kernel.inlines else _COLUMNS_PER_MEMBER
    )
    # Along a row, up to eight members load neighbouring elements together.
    smallest_team = 1 if walk.across else min(walk.length, 8)
    wanted_team = _power_of_two(max(walk.length / columns_each, smallest_team))
    team = min(wanted_team, GROUP // _power_of_two(walk.neighbours))
    tile = team * kernel.turns
    has_costly_groups = _kept_per_part(kernel) > 1 or isinstance(kernel, Bincount)
    return _GroupChoice(
        team,
        seats=min(walk.rows, GROUP // team),
        across=walk.across,
        suits_inlining=walk.length <= tile,
        wanted_groups=_GPU_GROUPS // 4 if has_costly_groups else _GPU_GROUPS,
        # Joining the parts of a small array would cost more than a few further tiles do.
        shortest_part=4 * tile if walk.is_small and not is_map else tile,
        part_multiple=tile,
    )


def _cpu_group(kernel: FusedKernel, walk: _Walk) -> _GroupChoice:
    # Only these two kinds have code for a tile that lies across the seats.
    across = walk.across and walk.rows >= 8 and isinstance(kernel, Reduction | Scan)
    suits_inlining = walk.length <= kernel.turns and walk.neighbours < _SEATS_TRANSPOSING
    if _is_plain_map(kernel) and walk.neighbours > 1:
        # Each group takes a small block, so its seats find in the cache what the first one loaded.
        seats = min(walk.rows, _CPU_TRANSPOSED_SEATS)
        wanted_groups, elements = _MOST_IN_GROUP, _CPU_TRANSPOSED_ELEMENTS
    else:
        enough_work = max(2 * walk.neighbours, FEW_ELEMENTS // max(walk.length, 1))
        seats = min(walk.rows, kernel.turns if across else enough_work)
        wanted_groups, elements = _CPU_GROUPS, FEW_ELEMENTS
    return _GroupChoice(1, seats, across, suits_inlining, wanted_groups, elements // seats)


def _cut_rows(
    kernel: FusedKernel, group: _GroupChoice, groups: int, length: int
) -> tuple[int, int]:
    """The number of parts and their length, where whole rows would make this many `groups`."""
    # Except in a plain map, parts cost a launch that joins them, so groups must be really scarce.
    is_worth_it = _is_plain_map(kernel) or 4 * groups < group.wanted_groups
    wanted_parts = math.ceil(group.wanted_groups / groups) if is_worth_it else 1
    kept = _kept_per_part(kernel)
    part_length = max(math.ceil(length / wanted_parts), group.shortest_part, 16 * kept)
    part_length = min(part_length, _MOST_IN_GROUP // group.seats)
    part_length += -part_length % group.part_multiple
    # The last part takes the rest, and has at least as many columns as it must keep.
    return max(length - kept, 0) // part_length + 1, part_length


def _is_plain_map(kernel: FusedKernel) -> bool:
    return isinstance(kernel, ElementWise) and not kernel.inlines


def _kept_per_part(kernel: FusedKernel) -> int:
    return int(kernel.target.detail) if isinstance(kernel, Top) else 1


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(at_least) - 1, 0).bit_length()


def _fastest_first(shape: Shape, region: Region | None) -> list[int]:
    """The axes by their strides in the region, or else in C order. Broadcast axes come last."""
    strides = region.full_strides() if region else (0,) * len(shape)
    backwards = range(len(shape))[::-1]
    return sorted(backwards, key=lambda axis: abs(strides[axis]) * (shape[axis] > 1) or math.inf)


def _distinct_bytes(region: Region) -> int:
    """The size of a region without the axes along which it is broadcast."""
    extents = (n for n, stride in zip(region.shape, region.full_strides(), strict=True) if stride)
    return math.prod(extents) * region.dtype.itemsize

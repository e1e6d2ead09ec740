"""Splits a launch's work-items into groups."""

import math
import operator
import struct
from collections.abc import Mapping, Sequence, Set
from typing import Any, SupportsIndex, TypeAlias

from .._memory.region import BufferBase, as_shape
from .._ze.hardware import Hardware

Triple: TypeAlias = tuple[int, ...]

_PREFERRED_ITEMS = 256  # the work-items in a group that aioze picks, where the size allows it
_WAVE = 32  # GPUs run this many work-items together, or a divisor of it.
_PACKED_GRID = struct.Struct("=6I")


def pack_grid(group: Triple, counts: Triple) -> bytes:
    """Return the size of a group and the numbers of groups, as a launch's program holds them."""
    return _PACKED_GRID.pack(*group, *counts)


def unpack_grid(packed: bytes) -> tuple[Triple, Triple]:
    words = _PACKED_GRID.unpack(packed)
    return words[:3], words[3:]


def as_triple(value: Any, what: str, fill: int = 1) -> Triple:
    """Return one to three ints as three, padded with `fill`. Errors call the value `what`."""
    try:
        items = value if hasattr(value, "__len__") else (value,)
        if type(items) is not tuple:
            if isinstance(items, str | Mapping | Set | BufferBase):
                raise TypeError
            # An array with no dimensions has __len__, and is one number.
            items = (items,) if getattr(items, "ndim", 1) == 0 else items
        if not 1 <= len(items) <= 3:
            raise ValueError(f"{what} has one to three dimensions, not {len(items)}")
        extents = tuple(map(operator.index, items))
    except TypeError:
        raise TypeError(f"{what} is an int or up to three ints, not {value!r}") from None
    if min(extents) < 0:
        raise ValueError(f"{what} cannot be negative: {value!r}")
    return extents + (fill,) * (3 - len(extents))


def grid(
    shape: SupportsIndex | Sequence[SupportsIndex],
    group: SupportsIndex | Sequence[SupportsIndex] | None = None,
) -> tuple[int, ...]:
    """The launch size for a NumPy shape: reversed, so that `get_global_id(0)` is the last axis.

    `group` is the one that is given to `launch`, and the size is rounded up to whole groups of it.
    The kernel must then check its bounds. It raises `TypeError` for what is not made of ints, and
    `ValueError` for more than three dimensions, a negative extent or an empty group.

        device.launch(blur, aioze.grid(x.shape, (32, 8)), x, y, *x.shape, group=(32, 8))
    """
    extents = as_shape(shape)
    if len(extents) > 3:
        raise ValueError(f"a launch has at most three dimensions, so merge some axes of {extents}")
    if any(extent < 0 for extent in extents):
        raise ValueError(f"a shape cannot be negative: {extents}")
    multiples = (1, 1, 1) if group is None else as_triple(group, "group")
    if 0 in multiples:
        raise ValueError(f"a group has at least one work-item in each dimension, not {group!r}")
    size = (*reversed(extents), 1, 1, 1)[:3]
    rank = max(1, len(extents), *(axis for axis, n in enumerate(multiples, 1) if n > 1))
    return tuple(extent + -extent % n for extent, n in zip(size, multiples, strict=True))[:rank]


def pick_group(size: Triple, most: int, hardware: Hardware) -> Triple:
    """Return a group of at most `most` work-items that divides the size.

    The best one fills its waves, and is near `_PREFERRED_ITEMS`. Of equals, the widest in x wins.
    """
    choices = [
        [n for n in range(1, min(extent, most, limit) + 1) if not extent % n]
        for extent, limit in zip(size, hardware.max_group_size, strict=True)
    ]
    # A dimension may need a large group to keep its count within the limit.
    xs, ys, zs = (
        [n for n in divisors if extent // n <= limit] or divisors[-1:]
        for divisors, extent, limit in zip(choices, size, hardware.max_group_count, strict=True)
    )

    def merit(group: Triple) -> tuple[float, ...]:
        items = math.prod(group)
        filled = items / (items + -items % _WAVE)
        return filled * min(items / _PREFERRED_ITEMS, _PREFERRED_ITEMS / items) ** 0.25, *group

    fitting = [(x, y, z) for x in xs for y in ys if x * y <= most for z in zs if x * y * z <= most]
    return max(fitting, key=merit, default=(1, 1, 1))


def count_groups(size: Triple, group: Triple, most: int, hardware: Hardware) -> Triple:
    """Check that the group suits the size, the kernel and the device, and count the groups."""
    if 0 in group or any(extent % n for extent, n in zip(size, group, strict=True)):
        raise ValueError(
            f"the group {group} does not divide the size {size}; leave the group out, or round "
            "the size up with aioze.grid(shape, group) and check the bounds in the kernel"
        )
    if math.prod(group) > most or any(map(operator.gt, group, hardware.max_group_size)):
        raise ValueError(
            f"the group {group} is too large: this kernel takes {most} work-items in a group, "
            f"and the device at most {hardware.max_group_size}"
        )
    counts = tuple(extent // n for extent, n in zip(size, group, strict=True))
    if all(counts) and any(map(operator.gt, counts, hardware.max_group_count)):
        raise ValueError(
            f"the size {size} makes {counts} groups of {group}, "
            f"and the device takes at most {hardware.max_group_count}"
        )
    return counts

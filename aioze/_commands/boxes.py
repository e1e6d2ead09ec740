"""Keeps from a copy engine the region copies that its driver would get wrong."""

from __future__ import annotations

from .._memory.layout import Box
from .._ze.context import Context
from .engines import Engines
from .lanes import Lane


def suits_copy_engine(context: Context, dst: int, src: int, box: Box) -> bool:
    """The box's offsets count from the two addresses."""
    limits = context.hardware.region_limits
    if limits is None or box.height == box.depth == 1:
        return True
    return (
        box.width <= limits.width
        and max(box.dst_pitch, box.src_pitch) <= limits.pitch
        and box.depth <= limits.depth
        and not (context.lies_far(dst + box.dst) or context.lies_far(src + box.src))
    )


def lane_for_box(engines: Engines, wanted: Lane, dst: int, src: int, box: Box) -> Lane:
    return wanted if suits_copy_engine(engines.context, dst, src, box) else engines.compute

"""The bytes of a buffer that a failed command left invalid.

They are kept exactly, as sorted runs. A strided view with too many runs for that counts as its
whole range, and only an overwrite of that range or of the same view repairs it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._memory.layout import align, split_run
from .._memory.region import Region
from .failures import Failure

_MAX_RUNS = 1 << 14

Edges: TypeAlias = NDArray[np.int64]
"""The start and end offsets of runs, alternating and ascending."""


@dataclass(slots=True)
class _Damage:
    edges: Edges
    view: object
    failure: Failure


def _locate(region: Region) -> tuple[Edges, bool, object]:
    """A region's edges, whether they are exact, and a key that is equal for equal views."""
    assert region.allocation is not None
    address, _, axes = align(region, region)
    run, axes = split_run(axes, region.dtype.itemsize)
    start = address - region.allocation.block.address
    view = start, run, axes
    span = run
    for extent, stride, _ in reversed(axes):
        nested = stride >= span  # not so for some views that NumPy can make of pinned memory
        span += (extent - 1) * stride
        if not nested:
            break
    else:
        if math.prod(extent for extent, _, _ in axes) <= _MAX_RUNS:
            edges = np.array([start, start + run], np.int64)
            for extent, stride, _ in reversed(axes):
                edges = np.add.outer(np.arange(extent) * stride, edges).ravel()
            return edges, True, view
    end = start + run + sum((extent - 1) * stride for extent, stride, _ in axes)
    return np.array([start, end], np.int64), False, view


def _inside(points: Edges, edges: Edges) -> NDArray[np.bool_]:
    inside: NDArray[np.bool_] = np.searchsorted(edges, points, "right") % 2 == 1
    return inside


def _subtract(edges: Edges, other: Edges) -> Edges:
    points = np.sort(np.concatenate([edges, other]))
    kept = _inside(points, edges) & ~_inside(points, other)
    return points[np.diff(kept, prepend=False)]


def spoil(region: Region, failure: Failure) -> None:
    allocation = region.allocation
    assert allocation is not None
    edges, _, view = _locate(region)
    _erase(region, edges, view)
    allocation.damage = [*(allocation.damage or ()), _Damage(edges, view, failure)]


def repair(region: Region) -> None:
    edges, exact, view = _locate(region)
    _erase(region, edges if exact else edges[:0], view)


def _erase(region: Region, edges: Edges, view: object) -> None:
    allocation = region.allocation
    assert allocation is not None
    kept = []
    for damage in allocation.damage or ():
        if damage.view == view:
            continue
        if len(edges) and damage.edges[0] < edges[-1] and edges[0] < damage.edges[-1]:
            damage.edges = _subtract(damage.edges, edges)
        if len(damage.edges):
            kept.append(damage)
    allocation.damage = kept or None


def spoiler(region: Region) -> Failure | None:
    """The failure that left some of the region's bytes invalid."""
    assert region.allocation is not None
    edges = _locate(region)[0]
    for damage in region.allocation.damage:
        if _inside(edges[::2], damage.edges).any() or _inside(damage.edges[::2], edges).any():
            failure: Failure = damage.failure
            return failure
    return None

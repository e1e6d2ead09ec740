"""The bytes of a buffer that a failed command left invalid.

Invalid bytes are recorded exactly, as sorted runs. A strided view with too many runs counts as its
whole range, and only an overwrite of that range or of the same view repairs it.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._memory.layout import align, split_stretch
from .._memory.region import Region
from .failures import Failure

_MAX_RUNS = 1 << 14

Edges: TypeAlias = NDArray[np.int64]
"""The start and end offsets of runs, alternating and ascending."""


class _Damage:
    """For the bytes from each offset up to the next, the failure that spoiled them, or None."""

    def __init__(self) -> None:
        self.offsets = [-1]
        self.failures: list[Failure | None] = [None]

    def _window(self, edges: Edges) -> slice:
        """Return the slice of the offsets that the runs touch, with the one before them."""
        first = bisect_left(self.offsets, int(edges[0])) - 1
        return slice(first, bisect_right(self.offsets, int(edges[-1])))

    def _cut(
        self, edges: Edges, window: slice
    ) -> tuple[Edges, NDArray[np.object_], NDArray[np.bool_]]:
        """Cut the window's ranges at the edges.

        Return each part's offset, its failure, and whether it lies inside a run.
        """
        offsets = np.array(self.offsets[window])
        points = np.sort(np.concatenate([offsets, edges]), kind="stable")
        points = points[np.append(points[1:] != points[:-1], True)]
        failures = np.array(self.failures[window], object)
        inside = np.searchsorted(edges, points, "right") % 2 == 1
        return points, failures[np.searchsorted(offsets, points, "right") - 1], inside

    def assign(self, edges: Edges, failure: Failure | None) -> None:
        """Put a failure on the bytes of the runs, or with None make them valid."""
        window = self._window(edges)
        points, failures, inside = self._cut(edges, window)
        failures[inside] = failure
        changes = np.append(True, failures[1:] != failures[:-1])
        self.offsets[window] = points[changes].tolist()
        self.failures[window] = failures[changes].tolist()

    def causes(self) -> set[Failure]:
        """Return every failure that this record keeps alive."""
        found: set[Failure] = set()
        unread = list(filter(None, self.failures))
        while unread:
            if (failure := unread.pop()) not in found:
                found.add(failure)
                unread += failure.parents
        return found

    def find(self, edges: Edges) -> Failure | None:
        """Return a failure that spoiled some byte of the runs."""
        if len(edges) == 2:
            first = bisect_right(self.offsets, int(edges[0])) - 1
            at = range(first, bisect_left(self.offsets, int(edges[1])))
            return next(filter(None, map(self.failures.__getitem__, at)), None)
        _, failures, inside = self._cut(edges, self._window(edges))
        return next(filter(None, failures[inside]), None)


def _locate(region: Region) -> tuple[Edges, bool, object]:
    """Return a region's edges, whether they are exact, and a key that is equal for equal views."""
    assert region.allocation is not None
    address, _, axes = align(region, region)
    run, axes = split_stretch(axes, region.dtype.itemsize)
    start = address - region.allocation.block.address
    view = start, run, *axes
    span = run
    for extent, stride, _ in reversed(axes):
        nested = stride >= span  # NumPy can make views of pinned memory whose axes interleave.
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


def spoil(region: Region, failure: Failure) -> None:
    """Mark the region's bytes as invalid because of the failure."""
    allocation = region.allocation
    assert allocation is not None
    edges, exact, view = _locate(region)
    if allocation.damage is None:
        allocation.damage = {}
    # Each inexact view has a record of its own, so that it overwrites no other record.
    allocation.damage.setdefault(None if exact else view, _Damage()).assign(edges, failure)


def repair(region: Region) -> None:
    """Mark the region's bytes as valid, because a command overwrites them."""
    assert region.allocation is not None
    damage: dict[object, _Damage] = region.allocation.damage
    edges, exact, view = _locate(region)
    damage.pop(view, None)
    for key, record in list(damage.items()) if exact else ():
        record.assign(edges, None)
        if len(record.offsets) == 1:
            del damage[key]


def failure_in(region: Region) -> Failure | None:
    """Return the failure that left some of the region's bytes invalid."""
    assert region.allocation is not None
    damage: dict[object, _Damage] = region.allocation.damage
    edges = _locate(region)[0]
    return next(filter(None, (record.find(edges) for record in damage.values())), None)

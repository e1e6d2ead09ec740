"""Checks a request for a buffer, and serves it at once from the cache if it can."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._ze.context import ALIGNMENT, MemoryKind
from .allocator import Allocator
from .buffer import Buffer, whole_buffer
from .region import Shape, as_shape, plain_dtype

_LARGEST = sys.maxsize
_KINDS = "device", "host", "shared"
_SCALAR_TYPES: dict[object, np.dtype[Any]] = {
    np.dtype(code).type: np.dtype(code) for code in "?bBhHiIlLefdFD"
}
"""The dtypes of NumPy's scalar types. Looking one up here is quicker than calling `np.dtype`."""


def measure(shape: Any, dtype: DTypeLike, kind: str) -> tuple[Shape, np.dtype[Any], int]:
    """Check a request, and return the new buffer's shape, element type and size in bytes.

    A subarray dtype adds its own extents to the shape.
    """
    if kind not in _KINDS:
        raise ValueError(f"kind is 'device', 'host' or 'shared', not {kind!r}")
    element = _SCALAR_TYPES.get(dtype) if type(dtype) is type else None
    if element is None:
        element = plain_dtype(dtype)
    extents = (shape,) if type(shape) is int else as_shape(shape)
    nbytes = element.itemsize
    for extent in extents:
        if extent < 0:
            raise ValueError(f"a shape cannot be negative: {extents}")
        nbytes *= extent
    if (not nbytes or nbytes > _LARGEST) and max(extents, default=0) > _LARGEST:
        raise OverflowError(f"the shape {extents} is too large: an extent is at most {_LARGEST}")
    if not element.itemsize:
        raise ValueError(f"the dtype {element} has no size; give a string's length, as in 'S8'")
    if element.subdtype is None:
        return extents, element, nbytes
    extents = as_shape(extents + element.shape)
    return extents, element.base, math.prod(extents) * element.base.itemsize


def cached_buffer(
    allocator: Allocator, extents: Shape, element: np.dtype[Any], nbytes: int, kind: MemoryKind
) -> Buffer | None:
    """A new buffer from the cache, or None if `Allocator.allocate` has to be awaited for it.

    The caller is on the device's loop, and has the layout from `measure` or from an array with a
    plain dtype. It raises if the device is closed or lost.
    """
    lease = allocator.take_cached(kind, nbytes, ALIGNMENT)
    return None if lease is None else whole_buffer(lease, extents, None, element)

"""Where the elements of a buffer or a host array lie, and NumPy's rules for views of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Set
from itertools import islice
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .._errors import name_given
from .allocation import Allocation, Lease
from .small_floats import NAMES, small_float

Shape: TypeAlias = tuple[int, ...]
_Key: TypeAlias = SupportsIndex | slice | EllipsisType | None
Index: TypeAlias = _Key | tuple[_Key, ...]

# These types have a name, because with a union written in the call, Cython takes an exception from
# `isinstance` for a yes.
_NO_SHAPES = str, Mapping, Set
_MAX_DIMENSIONS = 64

BYTE = np.dtype(np.uint8)


def packed_strides(shape: Shape, itemsize: int) -> Shape:
    """The strides of C order."""
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent or 1
    return tuple(reversed(strides))


def as_shape(shape: Any) -> Shape:
    """An int or a sequence of ints, as a tuple. They may be negative."""
    try:
        if type(shape) is tuple:
            given = shape
        elif isinstance(shape, _NO_SHAPES) or isinstance(shape, BufferBase):  # noqa: SIM101
            raise TypeError
        else:  # A huge `range(n)`, mistaken for `(n,)`, must not be read to its end.
            given = tuple(islice(shape, _MAX_DIMENSIONS + 1)) if np.iterable(shape) else (shape,)
        extents = tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(f"a shape is an int or a sequence of ints, not {shape!r}") from None
    if len(extents) > _MAX_DIMENSIONS:
        raise ValueError(f"a shape has at most {_MAX_DIMENSIONS} dimensions")
    return extents


def plain_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """The value as a dtype. It raises `TypeError` for one that holds Python objects."""
    result = small_float(dtype) if isinstance(dtype, str) and dtype in NAMES else np.dtype(dtype)
    if result.hasobject:
        raise TypeError(f"dtype {result} holds Python objects, which a device cannot use")
    return result


class Region:
    """Where the elements of a buffer or a host array lie.

    It is never changed, and it keeps no host array alive. Pageable memory has no `allocation`.
    """

    def __init__(
        self,
        address: int,
        shape: Shape,
        strides: Shape | None,
        dtype: np.dtype[Any],
        allocation: Allocation | None = None,
        slow: bool = False,
    ) -> None:
        """`strides` is None for C order. `slow` memory, such as a mapped file, may block whoever
        touches it."""
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.allocation = allocation
        self.slow = slow
        self.exclusive = False
        """Whether even a read must be ordered as a write. See `touched_by_host`."""
        nbytes = dtype.itemsize
        for extent in shape:
            nbytes *= extent
        self.nbytes = nbytes
        self.low, self.high = address, address + nbytes
        """The range of addresses around all of its elements, by which hazards are found."""
        self.contiguous = True
        self.strides: Shape | None = None
        """None if the region is contiguous."""
        if strides is not None and nbytes:
            self._take_strides(strides)

    def _take_strides(self, strides: Shape) -> None:
        """Keep the strides and widen the range, unless they are those of C order."""
        shape, itemsize = self.shape, self.dtype.itemsize
        packed = packed_strides(shape, itemsize)
        if any(n > 1 and a != b for n, a, b in zip(shape, strides, packed, strict=True)):
            spans = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
            self.low += sum(span for span in spans if span < 0)
            self.high = self.address + sum(span for span in spans if span > 0) + itemsize
            self.contiguous, self.strides = False, strides

    def full_strides(self) -> Shape:
        """The strides in bytes. Unlike the attribute `strides`, this is never None."""
        return self.strides or packed_strides(self.shape, self.dtype.itemsize)

    def overlaps(self, other: Region) -> bool:
        """Whether the two ranges have bytes in common. The gaps of a strided region count."""
        if self.low >= other.high or other.low >= self.high:
            return False
        mine, theirs = self.allocation, other.allocation
        # Different allocations share bytes only if both are the user's memory: a pageable array may
        # reach into a pin, and loans may overlap.
        return mine is theirs or (
            (mine is None or mine.user_memory is not None)
            and (theirs is None or theirs.user_memory is not None)
        )

    def derive(
        self, address: int, shape: Shape, strides: Shape | None, dtype: np.dtype[Any]
    ) -> Region:
        """Another region in the same memory."""
        return Region(address, shape, strides, dtype, self.allocation, self.slow)

    def as_bytes(self) -> Region:
        """The same memory, with the bytes of each element as one more dimension."""
        shape = (*self.shape, self.dtype.itemsize)
        return self.derive(self.address, shape, (*self.full_strides(), 1), BYTE)

    def touched_by_host(self) -> Region:
        """The region that host code must be ordered on when it touches these elements."""
        allocation = self.allocation
        if allocation is None or not allocation.migrates:
            return self
        # One touch moves the whole allocation away from under the device.
        whole = Region(self.address, self.shape, self.strides, self.dtype, allocation, slow=True)
        whole.low = allocation.block.address
        whole.high = whole.low + allocation.nbytes
        whole.exclusive = True
        return whole

    def index(self, index: Index) -> Region:
        keys = list(index) if isinstance(index, tuple) else [index]
        ellipses = [at for at, key in enumerate(keys) if key is ...]
        unindexed = len(self.shape) - sum(key is not None for key in keys) + len(ellipses)
        if len(ellipses) > 1:
            raise IndexError("an index has at most one ellipsis")
        if unindexed < 0:
            raise IndexError(f"too many indices for a buffer of shape {self.shape}")
        at = ellipses[0] if ellipses else len(keys)
        keys[at : at + 1] = [slice(None)] * unindexed
        address, axes = self.address, zip(self.shape, self.full_strides(), strict=True)
        kept: list[tuple[int, int]] = []
        for key in keys:
            if key is None:
                kept.append((1, 0))
                continue
            extent, stride = next(axes)
            if isinstance(key, slice):
                chosen = range(*key.indices(extent))
                address += chosen.start * stride if chosen else 0
                kept.append((len(chosen), stride * chosen.step))
            else:
                address += _position(key, extent) * stride
        shape, strides = tuple(n for n, _ in kept), tuple(stride for _, stride in kept)
        return self.derive(address, as_shape(shape), strides, self.dtype)

    def transpose(self, axes: Shape) -> Region:
        rank = len(self.shape)
        order = [axis + rank if axis < 0 else axis for axis in axes]
        if sorted(order) != list(range(rank)):
            raise ValueError(
                f"transpose takes each axis of the shape {self.shape} once, not {axes}"
            )
        old_strides = self.full_strides()
        shape, strides = [self.shape[axis] for axis in order], [old_strides[axis] for axis in order]
        return self.derive(self.address, tuple(shape), tuple(strides), self.dtype)

    def reshape(self, shape: Shape) -> Region:
        size, known = math.prod(self.shape), math.prod(n for n in shape if n != -1)
        wanted = shape
        if shape.count(-1) == 1 and known > 0:
            shape = tuple(size // known if n == -1 else n for n in shape)
        if any(n < 0 for n in shape) or math.prod(shape) != size:
            raise ValueError(f"cannot reshape a buffer of shape {self.shape} to {wanted}")
        strides = None if self.contiguous else self._strides_for(shape)
        return self.derive(self.address, shape, strides, self.dtype)

    def _strides_for(self, shape: Shape) -> Shape:
        """The strides that give a strided region another shape. It raises if there are none."""
        # Each group is evenly spaced elements: how many, and how far apart.
        groups: list[tuple[int, int]] = []
        for extent, stride in zip(self.shape, self.full_strides(), strict=True):
            if extent > 1 and groups and groups[-1][1] == extent * stride:
                groups[-1] = groups[-1][0] * extent, stride
            elif extent > 1:
                groups.append((extent, stride))
        strides, left, stride = [], 1, 0
        for extent in reversed(shape):
            if left == 1 and extent > 1:
                left, stride = groups.pop()
            if left % extent:
                raise ValueError(
                    f"reshaping this strided view to {shape} would need a copy; "
                    "memcpy it into a buffer from empty_like() first"
                )
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return tuple(reversed(strides))

    def view(self, dtype: np.dtype[Any]) -> Region:
        old, new = self.dtype.itemsize, dtype.itemsize
        shape, strides = self.shape, self.full_strides()
        if new != old:
            if not shape or (self.nbytes and shape[-1] > 1 and strides[-1] != old):
                raise ValueError(
                    "a view with another item size needs a contiguous last axis, and this one has "
                    f"the shape {shape} and the strides {strides}"
                )
            if not new or shape[-1] * old % new:
                raise ValueError(
                    f"the last axis has {shape[-1] * old} bytes, which {dtype} does not divide"
                )
            shape, strides = (*shape[:-1], shape[-1] * old // new), (*strides[:-1], new)
        strides += packed_strides(dtype.shape, dtype.base.itemsize)
        return self.derive(self.address, shape + dtype.shape, strides, dtype.base)


class BufferBase:
    """The fields of a `Buffer`, in a compiled base class where compiled code can read them."""

    __slots__ = ("_allocation", "_lease", "_readonly", "_region", "_region_tuple", "_root")

    def __init__(
        self, lease: Lease, allocation: Allocation, region: Region, readonly: bool, root: bool
    ) -> None:
        # `free()` ends the lease of a `root` buffer. A view is no root, and closes only itself.
        self._lease = lease
        self._allocation = allocation
        self._region = region
        self._readonly = readonly
        self._root = root
        self._region_tuple: tuple[Region] | None = None

    def _region_alone(self) -> tuple[Region]:
        """A tuple of just its region. All commands on the buffer share that tuple, so that a
        backlog gives the garbage collector less to do."""
        if self._region_tuple is None:
            self._region_tuple = (self._region,)
        return self._region_tuple


def _position(key: Any, extent: int) -> int:
    """An index along one axis, checked and counted from the front."""
    try:
        if isinstance(key, bool):
            raise TypeError
        position = operator.index(key)
    except TypeError:
        raise TypeError(
            f"a buffer takes ints, slices, ... and None as indices, not {name_given(key)}"
        ) from None
    if not -extent <= position < extent:
        raise IndexError(f"index {position} is out of bounds for an axis of size {extent}")
    return position % extent

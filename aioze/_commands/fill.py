"""Converts a fill's value, and picks its path."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._memory.buffer import Buffer
from .._memory.layout import element_parts
from .._memory.region import Region
from .._memory.staging import SMALL
from .appends import EngineFill
from .command import Command, Nothing
from .copy import on_host, phases, plan_copy, side
from .transfer import Phase, Transfer

if TYPE_CHECKING:
    from .scheduler import Scheduler

_BYTE = np.dtype(np.uint8)
_MAX_PATTERN = 16  # Drivers claim more, but their long patterns are the least trodden path.


def _as_element(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The value as one element. What NumPy would silently cut or wrap is refused."""
    element = np.zeros((), dtype)
    if (
        isinstance(value, np.ndarray | np.generic)
        and value.dtype.kind in "biufc"
        and not value.ndim
    ):
        value = value if value.dtype == dtype else value.item()
    if dtype.kind in "biufc":
        if np.ndim(value):
            raise ValueError("fill takes one value, not a sequence; memcpy copies many")
        if value is None or isinstance(value, str | bytes):
            raise TypeError(f"cannot fill {dtype} with {type(value).__name__}")
    if dtype.kind in "iu" and not isinstance(value, complex) and value % 1 != 0:
        raise TypeError(f"cannot fill {dtype} with {value}, which is not a whole number")
    try:
        with np.errstate(over="raise"):
            element[()] = value
    except FloatingPointError:
        raise OverflowError(f"{value} does not fit {dtype}") from None
    if dtype.kind in "SU" and isinstance(value, str | bytes):
        room = dtype.itemsize // (4 if dtype.kind == "U" else 1)
        if len(value) > room:
            raise ValueError(f"{value!r} does not fit {dtype}")
    return element


def _shortest(pattern: bytes) -> bytes:
    if pattern.count(pattern[:1]) == len(pattern):
        return pattern[:1]
    while (half := len(pattern) // 2) and pattern[:half] == pattern[half:]:
        pattern = pattern[:half]
    return pattern


def plan_fill(scheduler: Scheduler, destination: Any, value: Any) -> Command:
    dst, owner = side(scheduler, destination, "destination")
    element = _as_element(value, dst.dtype)
    parts = element_parts(dst.dtype, dst.dtype, not isinstance(destination, Buffer))
    if not dst.nbytes:
        return Nothing("fill")
    src = Region(element.ctypes.data, dst.shape, (0,) * len(dst.shape), dst.dtype)
    if parts or not dst.contiguous or on_host(scheduler, dst):
        return plan_copy(scheduler, "fill", dst, src, parts, (owner, element))
    pattern, engines = _shortest(element.tobytes()), scheduler.engines
    size = len(pattern)
    if size <= _MAX_PATTERN and size.bit_count() == 1 and not dst.address % size:
        for lane in (engines.across, engines.compute):
            if size <= lane.max_pattern:
                return EngineFill(dst, pattern, lane)
    return Transfer("fill", dst, src, _by_doubling(scheduler, dst, src), (owner, element))


def plan_zeros(scheduler: Scheduler, buffer: Buffer) -> Command:
    region = buffer._region
    return plan_fill(scheduler, buffer._derive(_span(region, 0, region.nbytes)), 0)


def _span(region: Region, start: int, nbytes: int) -> Region:
    return region.derive(region.address + start, (nbytes,), None, _BYTE)


def _by_doubling(scheduler: Scheduler, dst: Region, src: Region) -> Iterator[Phase]:
    """For a pattern that no engine takes: upload a little, then copy what is there to the rest."""
    itemsize = dst.dtype.itemsize
    count = max(1, min(dst.nbytes, SMALL) // itemsize)
    head = dst.derive(dst.address, (count,), None, dst.dtype)
    yield from phases(scheduler, head, src.derive(src.address, (count,), (0,), src.dtype), ())
    done = count * itemsize
    while done < dst.nbytes:
        step = min(done, dst.nbytes - done)
        yield from phases(scheduler, _span(dst, done, step), _span(dst, 0, step), ())
        done += step

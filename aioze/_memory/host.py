"""Host arrays: NumPy's, and anything else with the buffer protocol."""

import mmap
import sys
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import name_given, outside_aioze
from .._native._binding import ffi
from .allocation import HostIndex
from .region import Region, plain_dtype

_ARRAY_PROTOCOLS = "__array__", "__array_interface__", "__array_struct__"
_RAW = (bytes, bytearray, mmap.mmap)
_cast, _from_buffer = ffi.cast, ffi.from_buffer
_ADDRESS, _BYTES = ffi.typeof("uintptr_t"), ffi.typeof("char[]")


def _without_mask(array: NDArray[Any], role: str) -> NDArray[Any]:
    """The array, or for a masked array its data, with a warning."""
    # `numpy.ma` is slow to import, and until it is imported no array has a mask.
    masked = sys.modules.get("numpy.ma")
    if masked is None or masked.getmask(array) is masked.nomask:
        return array
    warnings.warn(
        f"{role} has a mask, which a device ignores; pass its .filled(value) or its .data",
        RuntimeWarning,
        stacklevel=outside_aioze(),
    )
    return np.asarray(array)


def as_array(value: Any, role: str) -> NDArray[Any]:
    """An array over the value's own memory. `role` names the value in messages.

    While the array lives, the value cannot be resized or unmapped.
    """
    if isinstance(value, np.ndarray):
        return value if type(value) is np.ndarray else _without_mask(value, role)
    if isinstance(value, np.generic):  # The buffer protocol would lose a date's or a record's type.
        array = np.asarray(value)
        array.flags.writeable = False
        return array
    try:
        view = memoryview(value)
    except TypeError:
        raise TypeError(
            f"{role} must be a Buffer, a NumPy array or an object with the buffer protocol, "
            f"not {name_given(value)}"
        ) from None
    return np.asarray(view)


def as_source(value: Any, role: str) -> NDArray[Any]:
    """Like `as_array`, for a value that is only read, and so may be one that NumPy converts."""
    try:
        return as_array(value, role)
    except TypeError:
        # A list has none of these protocols, and its element type would be a guess.
        if not any(hasattr(value, name) for name in _ARRAY_PROTOCOLS):
            raise
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError) as error:  # PyTorch raises both, and says what to do.
        raise TypeError(
            f"{role} is a {type(value).__name__} that NumPy cannot read: {error}"
        ) from error


def as_bytes(value: Any, role: str) -> NDArray[Any]:
    """Like `as_array`, where only the addresses matter: NumPy need not know the element type."""
    if isinstance(value, np.ndarray):
        return value
    try:
        view = None if isinstance(value, np.generic) else memoryview(value)
    except TypeError:
        view = None
    if view is None or not view.c_contiguous:
        return as_array(value, role)
    return np.frombuffer(view, np.uint8)


def is_raw(value: object) -> bool:
    """Whether the value is bytes with no shape or element type of their own."""
    if isinstance(value, memoryview):
        return value.format == "B" and value.ndim == 1 and value.c_contiguous and is_raw(value.obj)
    return isinstance(value, _RAW)


def is_mapped(base: object) -> bool:
    """Whether an array, or the base of one, is a view of an `mmap`, whose page faults may block."""
    while base is not None and not isinstance(base, mmap.mmap):
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return base is not None


def address_of(array: NDArray[Any]) -> int:
    """A quicker `array.ctypes.data`, which makes two calls of Python code."""
    try:
        return int(_cast(_ADDRESS, _from_buffer(_BYTES, array)))
    except (ValueError, BufferError):  # It is strided, or has a dtype that no buffer describes.
        return int(array.ctypes.data)


def region_of(array: NDArray[Any], index: HostIndex) -> Region:
    """Where a host array lies. If that is in a buffer or a pin, the region has its allocation."""
    dtype = array.dtype
    if dtype.hasobject:
        plain_dtype(dtype)  # It raises.
    address = address_of(array)
    base = array.base
    if index.revealed:
        index.admit_revealed()
    region = Region(
        address,
        array.shape,
        None if array.flags.c_contiguous else array.strides,
        dtype,
        index.find(address) if index.starts else None,
        base is not None and is_mapped(base),
    )
    if index.pinning_allocators and region.nbytes:
        region = _among_pins(region, index)
    if index.loans and region.allocation is None and index.reaches_loan(region.low, region.high):
        return _as_slow(region)
    return region


def _among_pins(region: Region, index: HostIndex) -> Region:
    """The region, or a slow one with no allocation if a pin overlaps it but cannot serve it.

    Unlike a buffer's memory, a pinned array can be a part of a larger array. A pin also serves
    nothing before the driver has made it, or after it is freed.
    """
    pin = index.find(region.low, region.high)
    if pin is None or pin.user_memory is None:
        return region
    start = pin.block.address
    if pin.user_memory.in_service and start <= region.low and region.high <= start + pin.nbytes:
        return region
    return _as_slow(region)


def _as_slow(region: Region) -> Region:
    """The region as slow, pageable memory.

    A small download into ordinary pageable memory reaches the array only after its event has fired.
    An engine that touches the same bytes through a pin or a loan could overtake that, and slow
    memory never takes that path.
    """
    return Region(region.address, region.shape, region.strides, region.dtype, slow=True)

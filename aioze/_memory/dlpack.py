"""DLPack's capsules.

NumPy makes the capsules that aioze exports, so that their destructors are C code, which is safe on
any thread, during an exception and at exit. An imported capsule is never marked as used: holding it
keeps the memory alive, and its own destructor gives the memory back.
"""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import UnsupportedError
from .region import Region, as_shape
from .small_floats import FLOAT8, bits_of, is_small_float, small_float

CPU, CUDA, CUDA_HOST, CUDA_MANAGED, ONEAPI = 1, 2, 3, 13, 14
"""DLPack's device types."""
VERSION = 1, 0

_READ_ONLY, _COPIED = 1, 2
_LEGACY, _VERSIONED = b"dltensor", b"dltensor_versioned"
_DTYPES = {
    (code, 8 * size): np.dtype(f"{kind}{size}")
    for code, kind, sizes in (
        (0, "i", (1, 2, 4, 8)),
        (1, "u", (1, 2, 4, 8)),
        (2, "f", (2, 4, 8)),
        (5, "c", (8, 16)),
        (6, "b", (1,)),
    )
    for size in sizes
}
"""NumPy's dtypes, by DLPack's type code and width in bits."""
_SMALL_FLOATS = {(4, 16): "bfloat16"} | {(code, 8): name for code, name in enumerate(FLOAT8, 7)}
_SMALL_FLOAT_CODES = {name: code for (code, _), name in _SMALL_FLOATS.items()}

# These have prototypes of their own, since every library shares those of `ctypes.pythonapi`.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`."""

    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Header(ctypes.Structure):
    """What comes before the tensor in a versioned capsule."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
    )


def _open(capsule: object) -> tuple[_Header, _Tensor]:
    """The structures inside a capsule, which may be changed in place. A legacy capsule has no
    header, and gets a blank one that belongs to nothing."""
    if _is_capsule(capsule, _LEGACY):
        return _Header(), _Tensor.from_address(_contents(capsule, _LEGACY))
    if not _is_capsule(capsule, _VERSIONED):
        raise TypeError(f"__dlpack__ returned {capsule!r}, which is not an unused DLPack capsule")
    address = _contents(capsule, _VERSIONED)
    header = _Header.from_address(address)
    if header.major > VERSION[0]:
        raise BufferError(f"the array uses DLPack {header.major}, and aioze reads version 1")
    return header, _Tensor.from_address(address + ctypes.sizeof(header))


def check_exportable(region: Region, readonly: bool, versioned: bool) -> None:
    """Raise `BufferError` for a view that DLPack cannot describe.

    NumPy would refuse these too, but with an array over device memory in the traceback.
    """
    dtype = region.dtype
    if dtype not in _DTYPES.values() and not is_small_float(dtype):
        raise BufferError(f"DLPack has no type for {dtype}; export a view() as another type")
    if any(
        n > 1 and s % dtype.itemsize
        for n, s in zip(region.shape, region.full_strides(), strict=True)
    ):
        raise BufferError(
            f"DLPack needs strides that are whole elements of {dtype}, not {region.strides}; "
            "memcpy the view into a buffer from empty_like() first"
        )
    if readonly and not versioned:
        raise BufferError(
            "a read-only view needs DLPack 1.0 from the consumer; export the writable buffer"
        )


def pack(array: NDArray[Any], device: tuple[int, int], versioned: bool, copied: bool) -> Any:
    """A capsule that describes the array as lying on that DLPack device.

    It never reads the array's elements, so the array may lie over device memory.
    """
    dtype = array.dtype
    if is_small_float(dtype):  # NumPy exports only its own types.
        array = array.view(bits_of(dtype))
    capsule = array.__dlpack__(max_version=VERSION if versioned else None)
    header, tensor = _open(capsule)
    if is_small_float(dtype):
        tensor.code = _SMALL_FLOAT_CODES[dtype.type.__name__]
        if dtype.itemsize == 1:  # DLPack 1.1 added these codes.
            header.minor = max(header.minor, 1)
    tensor.device_type, tensor.device_id = device
    if device[0] == CUDA and not array.size:
        tensor.data = 0  # NumPy's pointer for an empty array is a host address.
    header.flags |= _COPIED * copied
    return capsule


def adjust_for_sycl(capsule: object, start: int, region: Region) -> object:
    """Rewrite a capsule for dpnp, and return an object that must live as long as the tensor.

    dpnp takes the data pointer for the `start` of the memory. It also crashes without strides,
    which NumPy before 2.4 leaves out of a contiguous array.
    """
    _, tensor = _open(capsule)
    tensor.data, tensor.byte_offset = start, region.address - start if region.nbytes else 0
    if not region.nbytes:  # An empty array has no base that could keep strides alive.
        tensor.strides = tensor.shape  # Any strides will do, since there is no element to reach.
        return None
    strides = (c_int64 * tensor.ndim)(*(s // region.dtype.itemsize for s in region.full_strides()))
    tensor.strides = strides
    return strides


def _dtype_of(tensor: _Tensor) -> np.dtype[Any]:
    key = tensor.code, tensor.bits
    if tensor.lanes == 1 and key in _DTYPES:
        return _DTYPES[key]
    if tensor.lanes == 1 and key in _SMALL_FLOATS:
        try:
            return small_float(_SMALL_FLOATS[key])
        except UnsupportedError as error:
            raise BufferError(str(error)) from None
    raise BufferError(
        f"NumPy has no dtype for DLPack's type {tensor.code} of width "
        f"{tensor.bits * tensor.lanes}; view the array as unsigned integers of that width first"
    )


def unpack(capsule: object) -> tuple[Region, bool]:
    """Where a capsule's elements lie, and whether they are read-only."""
    header, tensor = _open(capsule)
    dtype = _dtype_of(tensor)
    shape = as_shape(tensor.shape[: tensor.ndim] if tensor.ndim else ())
    strides = None
    if tensor.ndim and tensor.strides:
        # The product wraps as in C, because CuPy divides a negative stride by the item size as if
        # it had no sign.
        in_elements = tensor.strides[: tensor.ndim]
        strides = tuple(c_int64(stride * dtype.itemsize).value for stride in in_elements)
    region = Region(tensor.data + tensor.byte_offset, shape, strides, dtype)
    return region, bool(header.flags & _READ_ONLY)

"""What another library hands over, by DLPack or by the CUDA array interface.

Take an offer on the user's thread and before any await: a producer orders its current stream.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from .._errors import UnsupportedError
from .._ze.hardware import Hardware
from .._ze.sycl import QueuedWork, failure_of, neighbours_of
from . import dlpack
from .cuda import DEFAULT_STREAM, Gpu, Mark, gpu_of
from .host import is_mapped
from .region import Region, as_shape, plain_dtype
from .small_floats import bits_of, is_small_float

# These libraries' arrays must never change, and a capsule from before DLPack 1.0 cannot say so.
_IMMUTABLE = "jax.", "jaxlib.", "tensorflow.", "pyarrow.lib.Array"


class Offer(NamedTuple):
    region: Region
    readonly: bool
    on_host: bool
    owner: object
    """Keeps the memory alive."""
    mark: Mark | None = None
    """Marks the work that the producer has queued so far."""
    sycl_work: QueuedWork | None = None
    """The work that a producer on SYCL has queued so far. Other producers have none."""


def _capsule(array: Any, **options: object) -> object:
    try:
        return array.__dlpack__(max_version=dlpack.VERSION, **options)
    except TypeError:  # A producer from before DLPack 1.0.
        return array.__dlpack__(**options)


def _gpu(hardware: Hardware) -> Gpu:
    if (gpu := gpu_of(hardware)) is None:
        raise UnsupportedError(f"the array is in CUDA memory, which {hardware.name} cannot reach")
    return gpu


def _from_sycl(hardware: Hardware, array: Any) -> Offer:
    if not neighbours_of(hardware):
        raise UnsupportedError(
            f"the array is in the memory of a SYCL context, which {hardware.name} cannot reach; "
            "copy it through the host"
        ) from failure_of(hardware)
    capsule = _capsule(array)  # These producers order nothing themselves.
    return Offer(*dlpack.unpack(capsule), False, capsule, None, QueuedWork(hardware, [array]))


def _by_dlpack(hardware: Hardware, array: Any) -> Offer:
    kind, number = map(int, array.__dlpack_device__())
    if kind in (dlpack.CPU, dlpack.CUDA_HOST) or isinstance(array, np.ndarray):
        region, readonly = dlpack.unpack(capsule := _capsule(array))
        if isinstance(array, np.ndarray) and is_mapped(array):
            region = Region(region.address, region.shape, region.strides, region.dtype, slow=True)
        return Offer(region, readonly, True, capsule)
    if kind == dlpack.ONEAPI:
        return _from_sycl(hardware, array)
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise UnsupportedError(
            f"the array is in DLPack device {kind}, which aioze cannot import; "
            "copy it through the host"
        )
    gpu = _gpu(hardware)
    if kind == dlpack.CUDA and number != gpu.ordinal:
        raise ValueError(f"the array is on CUDA device {number}, and this is {gpu.ordinal}")
    with gpu.current(), gpu.idle_stream() as stream:
        capsule = _capsule(array, stream=stream)
        return Offer(*dlpack.unpack(capsule), False, capsule, gpu.mark(stream))


def _by_interface(hardware: Hardware, array: object, fields: dict[str, Any]) -> Offer:
    gpu = _gpu(hardware)
    if fields.get("mask") is not None:
        raise BufferError("the array has a mask, which a buffer cannot have")
    dtype = plain_dtype(fields["typestr"])
    if dtype.kind == "V" and fields.get("descr"):
        dtype = plain_dtype(np.lib.format.descr_to_dtype(fields["descr"]))
    (address, readonly), strides = fields["data"], fields.get("strides")
    region = Region(address, as_shape(fields["shape"]), strides and as_shape(strides), dtype)
    # Before version 3 a producer could not name its stream.
    stream = fields.get("stream") if fields["version"] >= 3 else DEFAULT_STREAM
    return Offer(region, bool(readonly), False, array, None if stream is None else gpu.mark(stream))


def _interface(hardware: Hardware, array: object) -> Any:
    with gpu.current() if (gpu := gpu_of(hardware)) else nullcontext():
        return getattr(array, "__cuda_array_interface__", None)


def _is_immutable(array: object) -> bool:
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(array).__mro__)
    return any(name.startswith(_IMMUTABLE) for name in names)


def take_offer(hardware: Hardware, array: object) -> Offer:
    if isinstance(array, np.ndarray) and is_small_float(array.dtype):
        offer = _by_dlpack(hardware, array.view(bits_of(array.dtype)))  # NumPy cannot export it.
        offer = offer._replace(region=offer.region.view(array.dtype))
    elif hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        offer = _by_dlpack(hardware, array)
    elif (fields := _interface(hardware, array)) is not None:
        offer = _by_interface(hardware, array, fields)
    else:
        raise TypeError(
            "from_dlpack takes an array with __dlpack__ or __cuda_array_interface__, "
            f"not {type(array).__name__}"
        )
    region = offer.region
    if min(region.shape, default=0) < 0 or (region.nbytes and not region.address):
        raise BufferError(f"the array claims shape {region.shape} at address {region.address:#x}")
    # The elements of a broadcast array share their bytes, so a write would race with itself.
    broadcast = any(n > 1 and not s for n, s in zip(region.shape, region.steps(), strict=True))
    return offer._replace(readonly=True) if broadcast or _is_immutable(array) else offer

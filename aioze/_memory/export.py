"""Exports a buffer's memory to other libraries, by DLPack or by the CUDA array interface.

Any thread may export. An export cannot wait, so it refuses memory on which commands are pending.
"""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .._native._binding import lib
from .._ze.context import Context
from . import dlpack
from .allocation import Allocation, Block, Claim
from .arrays import ArrayBase, array_over
from .cuda import gpu_of, order_consumer, stream_to_follow
from .region import Region
from .sycl import library_in_context

_HOST = dlpack.CPU, 0


class Exportable(Protocol):
    """What an export needs of a `Buffer`."""

    _allocation: Allocation
    _region: Region
    _readonly: bool
    _cuda_export: ArrayBase

    def _claim(self) -> Claim | None: ...
    def _closed(self) -> Exception: ...
    def _open_region(self) -> Region: ...


def _sycl_places(context: Context) -> list[tuple[int, int]]:
    """The DLPack device by which SYCL's libraries know the context's device, or else raise."""
    advice = "allocate with kind='shared' or kind='host', or await device.to_host(buffer)"
    return [(dlpack.ONEAPI, library_in_context(context, "exported", advice).number)]


def is_only_for_sycl(allocation: Allocation) -> bool:
    """Whether neither the host nor CUDA can use the memory."""
    hardware = allocation.owner.hardware
    is_hidden = allocation.kind == "device" and hardware.type != lib.ZE_DEVICE_TYPE_CPU
    return is_hidden and gpu_of(hardware) is None


def places(allocation: Allocation) -> list[tuple[int, int]]:
    """The DLPack devices that can use the memory where it lies. The first is its own."""
    hardware, kind = allocation.owner.hardware, allocation.kind
    if (gpu := gpu_of(hardware)) is not None:
        on_gpu, managed = (dlpack.CUDA, gpu.ordinal), (dlpack.CUDA_MANAGED, gpu.ordinal)
        return {"device": [on_gpu], "shared": [managed, on_gpu, _HOST], "host": [_HOST]}[kind]
    return _sycl_places(allocation.owner.context) if is_only_for_sycl(allocation) else [_HOST]


def _claim_for_export(buffer: Exportable, writes: bool, to_sycl: bool = False) -> ArrayBase:
    """Check that no pending command is in the way, and return what keeps the memory alive."""
    claim, allocation = buffer._claim(), buffer._allocation
    owner = allocation.owner
    peer = owner.peer  # Read this before the check below, since the loop may be closing the device.
    region = buffer._open_region()
    if claim is None:
        raise buffer._closed()
    if type(allocation.block) is not Block:
        raise BufferError("a module's variable goes with its module; export a copy of it")
    if region.nbytes:
        peer.check_settled(region, writes)
    if to_sycl:
        owner.context.exported_to_sycl = True
    if to_sycl or gpu_of(owner.hardware) is not None:
        owner.note_export(allocation)
    elif allocation.kind == "device" and region.nbytes:
        owner.host_index.reveal(allocation)
    return ArrayBase(claim, buffer._readonly)


def to_capsule(
    buffer: Exportable,
    max_version: tuple[int, int] | None,
    wanted: tuple[int, int] | None,
    copy: bool | None,
    stream: Any = None,
) -> Any:
    """`Buffer.__dlpack__`. `wanted` is the DLPack device that the consumer asks for, if any."""
    region, possible = buffer._open_region(), places(buffer._allocation)
    place = possible[0] if wanted is None else (int(wanted[0]), int(wanted[1]))
    if copy and wanted is None and _HOST in possible:
        place = _HOST
    context, to_sycl = buffer._allocation.owner.context, place[0] == dlpack.ONEAPI
    # Looking for SYCL's devices starts its runtime, so host memory is offered there only to a
    # consumer that asks for it.
    if to_sycl and possible == [_HOST]:
        possible += _sycl_places(context)
    if place not in possible:
        raise BufferError(
            f"the buffer is on DLPack device {possible[0]}, and an export cannot wait for a copy "
            f"to {place}; await device.to_host(buffer) or device.memcpy() first"
        )
    if copy and place != _HOST:
        raise BufferError("an export cannot wait for a copy on the device; await device.memcpy()")
    versioned = max_version is not None and max_version[0] >= 1
    dlpack.check_exportable(region, buffer._readonly and not copy, versioned)
    base = _claim_for_export(buffer, not (buffer._readonly or copy), to_sycl)
    if place[0] == dlpack.CUDA:
        order_consumer(context.hardware, stream)
    array: NDArray[Any] = array_over(base, region)
    capsule = dlpack.pack(array.copy() if copy else array, place, versioned, bool(copy))
    if to_sycl:
        # SYCL's libraries look every pointer up, even that of an empty array.
        start = region.low if region.nbytes else context.placeholder_address
        vars(base)["strides"] = dlpack.adjust_for_sycl(capsule, start, region)
    return capsule


def cuda_interface(buffer: Exportable) -> dict[str, Any]:
    """`Buffer.__cuda_array_interface__`."""
    if gpu_of(buffer._allocation.owner.hardware) is None or buffer._allocation.kind == "host":
        raise AttributeError(
            "only the device and shared memory of an NVIDIA GPU has __cuda_array_interface__"
        )
    # This protocol has no deleter. A consumer holds the buffer itself, so the buffer holds the
    # claim.
    buffer._cuda_export = _claim_for_export(buffer, not buffer._readonly)
    region = buffer._region
    dtype: np.dtype[Any] = region.dtype
    return {
        "version": 3,
        "shape": region.shape,
        "strides": region.strides,
        "typestr": dtype.str,
        "descr": dtype.descr,
        "data": (region.address if region.nbytes else 0, buffer._readonly),
        "stream": stream_to_follow(buffer._allocation.owner.hardware),
    }

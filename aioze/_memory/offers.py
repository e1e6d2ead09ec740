"""Takes another library's array, by DLPack or by the CUDA array interface, with no copy.

`take_offer` asks the library for the array, and gives an `Offer`: a description that no device has
seen yet. Unless that memory is one of the device's own buffers, it then becomes a `Loan`.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._discovery.drivers import bundled_path
from .._errors import UnsupportedError, name_given
from .._ze.context import Context, MemoryKind
from .._ze.hardware import Hardware
from .._ze.imports import Import, _lock, _registered
from .._ze.library import Handle, Library
from .._ze.sycl import QueuedWork, failure_of, neighbours_of
from . import dlpack
from .cuda import DEFAULT_STREAM, Gpu, Mark, gpu_of
from .host import is_mapped
from .region import Region, as_shape, plain_dtype
from .small_floats import bits_of, is_small_float
from .sycl import locate_loan

# These libraries' arrays must never change, and a capsule from before DLPack 1.0 cannot say so.
_IMMUTABLE = "jax.", "jaxlib.", "tensorflow.", "pyarrow.lib.Array"


class Offer(NamedTuple):
    """Where a library's array lies, and the work that must end before a device may use it."""

    region: Region
    readonly: bool
    on_host: bool
    keep_alive: object
    """The capsule or the array, which keeps the memory alive."""
    mark: Mark | None = None
    """Marks the work that the producer has queued so far."""
    sycl_work: QueuedWork | None = None
    """The work that a producer on SYCL has queued so far. Other producers have none."""


def _capsule(array: Any, **options: object) -> object:
    """Call the array's `__dlpack__`, for the newest version that both sides know."""
    try:
        return array.__dlpack__(max_version=dlpack.VERSION, **options)
    except TypeError:  # The producer is older than DLPack 1.0, and takes no `max_version`.
        return array.__dlpack__(**options)


def _require_gpu(hardware: Hardware) -> Gpu:
    if (gpu := gpu_of(hardware)) is None:
        raise UnsupportedError(
            f"the array is in CUDA memory, which {hardware.name} cannot reach; open the NVIDIA "
            "GPU, or copy it through the host"
        )
    return gpu


def _check_same_gpu(gpu: Gpu, ordinal: int) -> None:
    if ordinal != gpu.ordinal:
        raise ValueError(
            f"the array is on CUDA device {ordinal}, and this is {gpu.ordinal}; import it on that "
            "device, and memcpy it from there"
        )


def _from_sycl(hardware: Hardware, array: Any) -> Offer:
    if not neighbours_of(hardware):
        raise UnsupportedError(
            f"the array is in the memory of a SYCL context, which {hardware.name} cannot reach; "
            "copy it through the host"
        ) from failure_of(hardware)
    capsule = _capsule(array)  # A producer on SYCL takes no stream, and orders nothing itself.
    return Offer(*dlpack.unpack(capsule), False, capsule, None, QueuedWork(hardware, [array]))


def _by_dlpack(hardware: Hardware, array: Any) -> Offer:
    kind, ordinal = map(int, array.__dlpack_device__())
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
    gpu = _require_gpu(hardware)
    if kind == dlpack.CUDA:
        _check_same_gpu(gpu, ordinal)
    with gpu.current(), gpu.idle_stream() as stream:
        capsule = _capsule(array, stream=stream)
        return Offer(*dlpack.unpack(capsule), False, capsule, gpu.mark(stream))


def _by_interface(hardware: Hardware, array: object, fields: dict[str, Any]) -> Offer:
    gpu = _require_gpu(hardware)
    if fields.get("mask") is not None:
        raise BufferError("the array has a mask, which a buffer cannot have; fill it in first")
    dtype = plain_dtype(fields["typestr"])
    if dtype.kind == "V" and fields.get("descr"):
        dtype = plain_dtype(np.lib.format.descr_to_dtype(fields["descr"]))
    (address, readonly), strides = fields["data"], fields.get("strides")
    region = Region(address, as_shape(fields["shape"]), strides and as_shape(strides), dtype)
    # Before version 3 a producer could not name its stream.
    stream = fields.get("stream") if fields["version"] >= 3 else DEFAULT_STREAM
    return Offer(region, bool(readonly), False, array, None if stream is None else gpu.mark(stream))


def _cuda_interface_of(hardware: Hardware, array: object) -> Any:
    with gpu.current() if (gpu := gpu_of(hardware)) else nullcontext():
        return getattr(array, "__cuda_array_interface__", None)


def _is_immutable(array: object) -> bool:
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(array).__mro__)
    return any(name.startswith(_IMMUTABLE) for name in names)


def take_offer(hardware: Hardware, array: object) -> Offer:
    """Ask another library for its array.

    Call it on the user's thread and before any await, because the producer orders the array behind
    the work of its current stream.
    """
    if isinstance(array, np.ndarray) and is_small_float(array.dtype):
        offer = _by_dlpack(hardware, array.view(bits_of(array.dtype)))  # NumPy cannot export it.
        offer = offer._replace(region=offer.region.view(array.dtype))
    elif hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        offer = _by_dlpack(hardware, array)
    elif (fields := _cuda_interface_of(hardware, array)) is not None:
        offer = _by_interface(hardware, array, fields)
    else:
        raise TypeError(
            "from_dlpack takes an array with __dlpack__ or __cuda_array_interface__, "
            f"not {name_given(array)}"
        )
    region = offer.region
    if min(region.shape, default=0) < 0 or (region.nbytes and not region.address):
        raise BufferError(f"the array claims shape {region.shape} at address {region.address:#x}")
    # The elements of a broadcast array share their bytes, so a write would race with itself.
    broadcast = any(
        n > 1 and not s for n, s in zip(region.shape, region.full_strides(), strict=True)
    )
    return offer._replace(readonly=True) if broadcast or _is_immutable(array) else offer


@cache
def _cpu_function(path: str, name: str) -> Handle:
    """A function of the CPU driver, from the library at `path` that the device was opened with.

    If that library is a loader, it lacks the function, and has loaded the bundled driver.
    """
    wanted = f"aiozeCpu{name}", "ze_result_t (*)(uintptr_t, uintptr_t)"
    return Library(path).function(*wanted) or Library(bundled_path("cpu")).function(*wanted)


def _is_cpu_driver(hardware: Hardware) -> bool:
    return "AIOZE_driver_cpu" in hardware.extensions


def _kind_of(hardware: Hardware, offer: Offer) -> MemoryKind:
    """The kind of memory that an offer is to the device. It raises if the device cannot use it."""
    if _is_cpu_driver(hardware):
        return "host"
    gpu = gpu_of(hardware)
    kind, ordinal = (None, 0) if gpu is None else gpu.locate(offer.region.low)
    if gpu is not None and kind is not None and gpu.locate(offer.region.high - 1)[0] == kind:
        if kind == "device":
            _check_same_gpu(gpu, ordinal)
        return kind
    if not offer.on_host:
        raise BufferError(f"CUDA does not know the array's memory at {offer.region.address:#x}")
    raise UnsupportedError(
        f"the array is in pageable host memory, which {hardware.name} cannot reach; upload it with "
        "device.from_host(), or pin it where it lies with device.pin()"
    )


class Loan(Import):
    """Another library's memory, lent to a device.

    A loan ends as a pinned array's `Import` does: when no command needs it, or when the context
    closes. But it pins no pages, so it may overlap any other loan.
    """

    def __init__(self, context: Context, offer: Offer) -> None:
        """This raises if the device cannot use the memory where it lies."""
        super().__init__(context.api, context.handle, 0, 0, offer.keep_alive)
        self._range = offer.region.low, offer.region.high
        self._needs_cpu_driver = offer.sycl_work is None and _is_cpu_driver(context.hardware)
        self.kind: MemoryKind
        """The kind that buffers over this memory have."""
        if offer.sycl_work is None:
            self.kind = _kind_of(context.hardware, offer)
        else:  # `Context.lies_past_4_gib` needs the bounds of the driver's allocation.
            self.kind, _, bounds = locate_loan(context, offer.region)
            self.start, self.end = bounds.start, bounds.stop

    def _tell_cpu_driver(self, name: str) -> None:
        """Begin or end the loan in the CPU driver, which takes only addresses that it knows."""
        if self._needs_cpu_driver and (result := _cpu_function(self._api.path, name)(*self._range)):
            raise self._api.error(f"aiozeCpu{name}", result)

    def make(self) -> None:
        with _lock:
            self._tell_cpu_driver("Lend")
            _registered.add(self)

    def undo(self) -> None:
        with _lock:
            if self in _registered:
                self._tell_cpu_driver("TakeBack")
                _registered.remove(self)
        self._owner = None

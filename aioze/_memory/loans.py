"""Memory that another library has lent to a device."""

from __future__ import annotations

from functools import cache

from .._discovery.drivers import bundled_path
from .._errors import UnsupportedError
from .._ze.context import Context, MemoryKind
from .._ze.hardware import Hardware
from .._ze.imports import Import, _lock, _made
from .._ze.library import Handle, Library
from .cuda import gpu_of
from .offers import Offer
from .sycl import locate_loan


@cache
def _cpu_function(path: str, name: str) -> Handle:
    """From the device's own copy of the driver. A loader has none, and loads the bundled one."""
    wanted = f"aiozeCpu{name}", "ze_result_t (*)(uintptr_t, uintptr_t)"
    return Library(path).function(*wanted) or Library(bundled_path("cpu")).function(*wanted)


def _takes_pageable(hardware: Hardware) -> bool:
    return "AIOZE_driver_cpu" in hardware.extensions


def _kind_of(hardware: Hardware, offer: Offer) -> MemoryKind:
    if _takes_pageable(hardware):
        return "host"
    gpu = gpu_of(hardware)
    kind, ordinal = (None, 0) if gpu is None else gpu.locate(offer.region.low)
    if gpu is not None and kind is not None and gpu.locate(offer.region.high - 1)[0] == kind:
        if kind == "device" and ordinal != gpu.ordinal:
            raise ValueError(f"the array is on CUDA device {ordinal}, and this is {gpu.ordinal}")
        return kind
    if not offer.on_host:
        raise BufferError(f"CUDA does not know the array's memory at {offer.region.address:#x}")
    raise UnsupportedError(
        f"the array is in pageable host memory, which {hardware.name} cannot reach; upload it with "
        "device.from_host(), or pin it where it lies with device.pin()"
    )


class Loan(Import):
    """Another library's memory, lent to a device. The loan ends as an import does: when no command
    needs it, or when the context closes. But it pins no pages, so it may overlap any other loan."""

    def __init__(self, context: Context, offer: Offer) -> None:
        """Raises if the device cannot use the memory where it lies."""
        super().__init__(context.api, context.handle, 0, 0, offer.owner)
        self._range = offer.region.low, offer.region.high
        self._on_cpu = offer.sycl_work is None and _takes_pageable(context.hardware)
        self.kind: MemoryKind
        """What the memory is to the device."""
        if offer.sycl_work is None:
            self.kind = _kind_of(context.hardware, offer)
        else:  # `Context.lies_far` needs the bounds of the driver's allocation.
            self.kind, _, bounds = locate_loan(context, offer.region)
            self.start, self.end = bounds.start, bounds.stop

    def _tell(self, name: str) -> None:
        if self._on_cpu and (result := _cpu_function(self._api.path, name)(*self._range)):
            raise self._api.error(f"aiozeCpu{name}", result)

    def make(self) -> None:
        with _lock:
            self._tell("Lend")
            _made.add(self)

    def undo(self) -> None:
        with _lock:
            if self in _made:
                self._tell("TakeBack")
                _made.remove(self)
        self._owner = None

"""The driver's default context, and memory that another client of the driver has allocated.

SYCL reaches a driver only through the loader, so the functions that only this module needs are
looked up there, and are not part of `Api`.
"""

import os
from functools import cache
from typing import Any, Literal, NamedTuple

from .._native._binding import ffi, lib
from .hardware import Hardware
from .library import Handle, Library, as_number, structure

_DRIVER_HANDLE = 0  # ZEL_HANDLE_DRIVER
_KINDS: dict[int, Literal["host", "device", "shared"]] = {
    lib.ZE_MEMORY_TYPE_HOST: "host",
    lib.ZE_MEMORY_TYPE_DEVICE: "device",
    lib.ZE_MEMORY_TYPE_SHARED: "shared",
}
_PROTOTYPES = {
    "zelLoaderTranslateHandle": "ze_result_t (*)(int, void *, void **)",
    "zeDriverGetDefaultContext": "ze_context_handle_t (*)(ze_driver_handle_t)",
    "zeMemGetAddressRange": "ze_result_t (*)(ze_context_handle_t, size_t, size_t *, size_t *)",
}


class ForeignMemory(NamedTuple):
    """What the driver tells of an allocation that another library has made."""

    kind: Literal["host", "device", "shared"]
    device: int
    """The handle of the device that it belongs to, or zero."""
    addresses: range


@cache
def _function(path: str, name: str) -> Any:
    """Return one of the `_PROTOTYPES` from the library at `path`, or null if it has none."""
    return Library(path).function(name, _PROTOTYPES[name])


def is_behind_loader(hardware: Hardware) -> bool:
    return bool(_function(hardware.api.path, "zelLoaderTranslateHandle"))


def default_context(hardware: Hardware) -> int:
    """Return the handle of the driver's default context, or zero if it has no usable one."""
    if hardware.version < (1, 14) or not is_behind_loader(hardware):
        return 0
    # The loader's lifetime checker refuses a context whose creation it has not seen.
    if os.environ.get("ZE_ENABLE_HANDLE_LIFETIME") == "1":
        return 0
    # A loader that wraps the driver's handles forgets to wrap the default context's, and crashes
    # on it later. The driver's own handle shows whether this loader wraps them.
    path = hardware.api.path
    unwrapped = ffi.new("void **")
    failed = _function(path, "zelLoaderTranslateHandle")(_DRIVER_HANDLE, hardware.driver, unwrapped)
    if failed or unwrapped[0] != hardware.driver:
        return 0
    get_context = _function(path, "zeDriverGetDefaultContext")
    return as_number(get_context(hardware.driver)) if get_context else 0


def locate(hardware: Hardware, context: Handle, address: int) -> ForeignMemory | None:
    """Return the allocation around an address, or None if the context has none there."""
    api = hardware.api
    properties = structure("memory_allocation_properties")
    device = ffi.new("ze_device_handle_t *")
    api.call("zeMemGetAllocProperties", context, ffi.cast("void *", address), properties, device)
    if properties.type not in _KINDS:
        return None
    base, size = ffi.new("size_t *"), ffi.new("size_t *")
    if result := _function(api.path, "zeMemGetAddressRange")(context, address, base, size):
        raise api.error("zeMemGetAddressRange", result)
    addresses = range(base[0], base[0] + size[0])
    return ForeignMemory(_KINDS[properties.type], as_number(device[0]), addresses)

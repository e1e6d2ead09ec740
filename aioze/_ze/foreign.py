"""The driver's default context, and memory that another client of the driver has allocated.

SYCL reaches a driver only through the loader, so these calls are looked up there alone.
"""

import ctypes
import os
from functools import cache
from typing import Any, Literal, NamedTuple

from .._native._binding import ffi
from .hardware import Hardware
from .library import Handle, Library

_DRIVER_HANDLE = 0  # ZEL_HANDLE_DRIVER
_PROPERTIES = 0x17  # ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES
_KINDS: dict[int, Literal["host", "device", "shared"]] = {1: "host", 2: "device", 3: "shared"}
_PROTOTYPES = {
    "zelLoaderTranslateHandle": "ze_result_t (*)(int, void *, void **)",
    "zeDriverGetDefaultContext": "ze_context_handle_t (*)(ze_driver_handle_t)",
    "zeMemGetAllocProperties": "ze_result_t (*)(ze_context_handle_t, size_t, size_t, size_t *)",
    "zeMemGetAddressRange": "ze_result_t (*)(ze_context_handle_t, size_t, size_t *, size_t *)",
}


class _Properties(ctypes.Structure):
    """A `ze_memory_allocation_properties_t`."""

    _fields_ = (
        ("stype", ctypes.c_uint32),
        ("pNext", ctypes.c_void_p),
        ("type", ctypes.c_uint32),
        ("id", ctypes.c_uint64),
        ("pageSize", ctypes.c_uint64),
    )


class ForeignMemory(NamedTuple):
    """One allocation of the driver's."""

    kind: Literal["host", "device", "shared"]
    device: int
    """The handle of the device that it belongs to, or zero."""
    addresses: range


def as_number(handle: Handle) -> int:
    return int(ffi.cast("uintptr_t", handle))


@cache
def _function(path: str, name: str) -> Any:
    return Library(path).function(name, _PROTOTYPES[name])


def is_behind_loader(hardware: Hardware) -> bool:
    return bool(_function(hardware.api.path, "zelLoaderTranslateHandle"))


def default_context(hardware: Hardware) -> int:
    """The handle of the driver's default context, or zero if it has none that can be used."""
    if hardware.version < (1, 14) or not is_behind_loader(hardware):
        return 0
    # That validation layer refuses a context whose creation it has not seen.
    if os.environ.get("ZE_ENABLE_HANDLE_LIFETIME") == "1":
        return 0
    # A loader that wraps the driver's handles forgets to wrap this one, and crashes on it later.
    path, unwrapped = hardware.api.path, ffi.new("void **")
    failed = _function(path, "zelLoaderTranslateHandle")(_DRIVER_HANDLE, hardware.driver, unwrapped)
    if failed or unwrapped[0] != hardware.driver:
        return 0
    get = _function(path, "zeDriverGetDefaultContext")
    return as_number(get(hardware.driver)) if get else 0


def locate(hardware: Hardware, context: Handle, address: int) -> ForeignMemory | None:
    """The allocation around an address, if the context has one."""

    def ask(name: str, *arguments: object) -> None:
        if result := _function(hardware.api.path, name)(context, address, *arguments):
            raise hardware.api.error(name, result)

    properties = _Properties(_PROPERTIES)
    device, base, size = (ffi.new("size_t *") for _ in range(3))
    ask("zeMemGetAllocProperties", ctypes.addressof(properties), device)
    if properties.type not in _KINDS:
        return None
    ask("zeMemGetAddressRange", base, size)
    return ForeignMemory(_KINDS[properties.type], device[0], range(base[0], base[0] + size[0]))

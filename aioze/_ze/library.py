"""Shared libraries that speak Level Zero, and their entry points."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from .._errors import DeviceLostError, DriverError, Error, OutOfMemoryError, copy_of
from .._native._binding import ffi, lib

Handle: TypeAlias = Any

_LOST = (lib.ZE_RESULT_ERROR_DEVICE_LOST, lib.ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET)
_FULL = (lib.ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY, lib.ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY)


def text(chars: Any) -> str:
    """Decode a C string."""
    return str(ffi.string(chars).decode(errors="replace"))


def result_name(result: int) -> str:
    names: dict[int, str] = ffi.typeof("ze_result_t").elements
    return names.get(result, f"{result:#x}")


def structure(name: str, **fields: Any) -> Any:
    """Allocate `ze_<name>_t` with its `stype` set."""
    stype = getattr(lib, f"ZE_STRUCTURE_TYPE_{name.upper()}")
    return ffi.new(f"ze_{name}_t *", {"stype": stype, **fields})


class Library:
    """A loader or a driver. It is never unloaded."""

    def __init__(self, path: str) -> None:
        error = ffi.new("char[1024]")
        self._handle = lib.aioze_library_open(os.fsencode(path), error, len(error))
        if not self._handle:
            raise OSError(text(error))
        self.path = path

    def function(self, name: str, ctype: Any) -> Any:
        """The exported function, as a pointer that is null if there is none."""
        return ffi.cast(ctype, lib.aioze_library_symbol(self._handle, name.encode()))


class Api:
    """The entry points that a driver of some API version may be asked for. The rest are null."""

    def __init__(
        self, library: Library, version: tuple[int, int] = (1, 0), driver: Handle = None
    ) -> None:
        self.table = ffi.new("struct aioze_api *")
        self.path = library.path
        self._driver = driver
        self.on_lost: Callable[[DeviceLostError], None] = lambda error: None
        """Hears, on any thread, of each call which answers that the device is lost."""
        for name, field in ffi.typeof("struct aioze_api").fields:
            function = library.function(name, field.type)
            # An older loader may lack a later call, and a newer one forwards it to drivers that do.
            since = 1, lib.aioze_function_since(name.encode())
            if not function and since == (1, 0):
                raise OSError(f"{library.path} does not export {name}")
            if version >= since or name == "zeInitDrivers":  # needed before any version is known
                setattr(self.table, name, function)

    def has(self, name: str) -> bool:
        return bool(getattr(self.table, name))

    def call(self, name: str, *args: Any) -> None:
        result = getattr(self.table, name)(*args)
        if result:
            raise self.error(name, result)

    def create(self, name: str, kind: str, *args: Any) -> Handle:
        """Make a call whose last argument receives a `ze_<kind>_handle_t`."""
        out = ffi.new(f"ze_{kind}_handle_t *")
        self.call(name, *args, out)
        return out[0]

    def read(self, name: str, handle: Handle, kind: str) -> Any:
        """Fetch one `ze_<kind>_t` of properties."""
        out = structure(kind)
        self.call(name, handle, out)
        return out

    def enumerate(self, name: str, item: str, *args: Any, after: tuple[Any, ...] = ()) -> list[Any]:
        """Ask for a count, then for that many items of the C type `item`."""
        count = ffi.new("uint32_t *")
        self.call(name, *args, count, ffi.NULL, *after)
        if not count[0]:
            return []
        items = ffi.new(f"{item}[]", count[0])
        stype = getattr(lib, f"ZE_STRUCTURE_TYPE_{item[3:-2].upper()}", None)
        if stype is not None:
            for entry in items:
                entry.stype = stype
        self.call(name, *args, count, items, *after)
        if ffi.typeof(item).kind == "struct":  # An element does not keep its array alive.
            return [ffi.new(f"{item} *", items[i]) for i in range(count[0])]
        return list(items[0 : count[0]])

    def error(self, call: str, result: int, description: str | None = None) -> Error:
        """The exception for a result. Call it at once, on the thread whose call failed, or else
        give the `description` that the driver had for that thread."""
        name = result_name(result)
        message = f"{call} failed with {name}"
        if description is None and self.has("zeDriverGetLastErrorDescription"):
            out = ffi.new("const char **")
            failed = self.table.zeDriverGetLastErrorDescription(self._driver, out)
            description = text(out[0]) if not failed and out[0] else None
        if description := (description or "").strip():
            message += f" (the driver's last message: {description})"
        if result in _LOST:
            lost = DeviceLostError(f"the device is lost: {message}")
            self.on_lost(copy_of(lost))  # A copy, which will hold no frames.
            return lost
        if result in _FULL:
            return OutOfMemoryError(message)
        return DriverError(message, call, name)

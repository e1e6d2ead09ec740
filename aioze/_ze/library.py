"""Loads the shared libraries that speak Level Zero, and calls their functions."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from .._errors import DeviceLostError, DriverError, Error, OutOfMemoryError, copy_of
from .._native._binding import ffi, lib

Handle: TypeAlias = Any

_DEVICE_LOST = (lib.ZE_RESULT_ERROR_DEVICE_LOST, lib.ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET)
_OUT_OF_MEMORY = (lib.ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY, lib.ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY)


def text(chars: Any) -> str:
    """Decode a C string."""
    return str(ffi.string(chars).decode(errors="replace"))


def as_number(pointer: Handle) -> int:
    """Return the value of a handle or of any other C pointer."""
    return int(ffi.cast("uintptr_t", pointer))


def result_name(result: int) -> str:
    names: dict[int, str] = ffi.typeof("ze_result_t").elements
    return names.get(result, f"{result:#x}")


def structure(name: str, **fields: Any) -> Any:
    """Allocate `ze_<name>_t` with its `stype` set."""
    stype = getattr(lib, f"ZE_STRUCTURE_TYPE_{name.upper()}")
    return ffi.new(f"ze_{name}_t *", {"stype": stype, **fields})


class Library:
    """A shared library, such as Level Zero's loader or a driver. It is never unloaded."""

    def __init__(self, path: str) -> None:
        error = ffi.new("char[1024]")
        self._handle = lib.aioze_library_open(os.fsencode(path), error, len(error))
        if not self._handle:
            raise OSError(text(error))
        self.path = path

    def function(self, name: str, ctype: Any) -> Any:
        """Return an exported function as a pointer of this C type, or null if there is none."""
        return ffi.cast(ctype, lib.aioze_library_symbol(self._handle, name.encode()))


class Api:
    """The Level Zero functions of one library, with their results turned into exceptions.

    In `table`, a function that is newer than the driver's API version is null, and must not be
    called.
    """

    def __init__(
        self, library: Library, version: tuple[int, int] = (1, 0), driver: Handle = None
    ) -> None:
        self.table = ffi.new("struct aioze_api *")
        self.path = library.path
        self._driver = driver
        self.on_lost: Callable[[DeviceLostError], None] = lambda error: None
        """Called, on the failing thread, whenever the driver answers that the device is lost."""
        for name, field in ffi.typeof("struct aioze_api").fields:
            function = library.function(name, field.type)
            # An older loader may lack a newer function. A newer loader exports it even if the
            # driver lacks it, so only the driver's version tells whether it can be called.
            since = 1, lib.aioze_function_since(name.encode())
            if not function and since == (1, 0):
                raise OSError(f"{library.path} does not export {name}")
            # zeInitDrivers is needed before any driver's version is known.
            if version >= since or name == "zeInitDrivers":
                setattr(self.table, name, function)

    def has(self, name: str) -> bool:
        return bool(getattr(self.table, name))

    def call(self, name: str, *args: Any) -> None:
        """Call the function of this name, and raise if it fails."""
        result = getattr(self.table, name)(*args)
        if result:
            raise self.error(name, result)

    def create(self, name: str, kind: str, *args: Any) -> Handle:
        """Call a function whose last argument receives a `ze_<kind>_handle_t`, and return that."""
        out = ffi.new(f"ze_{kind}_handle_t *")
        self.call(name, *args, out)
        return out[0]

    def read(self, name: str, handle: Handle, kind: str) -> Any:
        """Call a function that fills one `ze_<kind>_t` with properties, and return that."""
        out = structure(kind)
        self.call(name, handle, out)
        return out

    def enumerate(self, name: str, item: str, *args: Any, after: tuple[Any, ...] = ()) -> list[Any]:
        """Call a function for a count, and again for that many items of the C type `item`.

        The function takes `args`, the count, the array of items, and then `after`.
        """
        count = ffi.new("uint32_t *")
        self.call(name, *args, count, ffi.NULL, *after)
        if not count[0]:
            return []
        items = ffi.new(f"{item}[]", count[0])
        kind = item.removeprefix("ze_").removesuffix("_t")
        stype = getattr(lib, f"ZE_STRUCTURE_TYPE_{kind.upper()}", None)
        if stype is not None:
            for entry in items:
                entry.stype = stype
        self.call(name, *args, count, items, *after)
        if ffi.typeof(item).kind == "struct":
            # Each is copied, because in cffi an element does not keep its array alive.
            return [ffi.new(f"{item} *", items[i]) for i in range(count[0])]
        return list(items[0 : count[0]])

    def error(self, call: str, result: int, description: str | None = None) -> Error:
        """Return the exception for the result of a failed call.

        The driver keeps its last message for each thread. So either call this at once on the thread
        that failed, or pass the `description` that was read there.
        """
        name = result_name(result)
        message = f"{call} failed with {name}"
        if description is None and self.has("zeDriverGetLastErrorDescription"):
            out = ffi.new("const char **")
            failed = self.table.zeDriverGetLastErrorDescription(self._driver, out)
            description = text(out[0]) if not failed and out[0] else None
        if description := (description or "").strip():
            message += f" (the driver's last message: {description})"
        if result in _DEVICE_LOST:
            lost = DeviceLostError(f"the device is lost: {message}")
            self.on_lost(copy_of(lost))  # The copy is never raised, so it holds no frames.
            return lost
        if result in _OUT_OF_MEMORY:
            return OutOfMemoryError(message)
        return DriverError(message, call, name)

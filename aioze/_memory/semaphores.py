"""`Semaphore`, and the two kinds of counter that stand behind one."""

from __future__ import annotations

import os
import threading
from typing import NoReturn, Self

from .._discovery.drivers import bundled_path
from .._errors import ClosedError, DriverError, OutOfMemoryError, UnsupportedError
from .._loop.exiting import finalizer
from .._native._binding import ffi, lib
from .._ze.descriptors import Descriptor
from .._ze.hardware import INTEL, Hardware
from .._ze.library import Handle, Library, as_number
from .allocator import Allocator
from .handles import SharedHandle

# Values of VkResult.
_VULKAN_FULL = -1, -2, -10  # out of host memory, out of device memory, too many objects
_VULKAN_LACKS = -7, -8, -9  # the extension, the feature, or any driver

_vulkan_lock = threading.Lock()
_vulkan_devices: dict[bytes, Handle] = {}
"""Vulkan's devices, by UUID. Opening one is slow, so they last as long as the process."""


class Counter:
    """The `struct aioze_semaphore` behind a `Semaphore`: aioze's own, or one of Vulkan's.

    Commands hold it for as long as the dispatcher may look at it.
    """

    def __init__(self, native: Handle, descriptor: Descriptor | None) -> None:
        self.native = native
        self.address = as_number(native)
        self.descriptor = descriptor
        """Only a semaphore of aioze's own kind has a descriptor. One from Vulkan has None."""
        self._pid = os.getpid()

    def has_reached(self, value: int) -> bool:
        result = lib.aioze_semaphore_try(self.native, lib.AIOZE_SEMAPHORE_WAIT, value)
        return bool(result == lib.ZE_RESULT_SUCCESS)

    @finalizer
    def __del__(self) -> None:
        if self._pid == os.getpid():  # A forked child must leave Vulkan's driver alone.
            lib.aioze_semaphore_release(self.native)


def _os_error(doing: str) -> OSError:
    return OSError(ffi.errno, f"cannot {doing} a semaphore: {os.strerror(ffi.errno)}")


def is_aioze_semaphore(number: int) -> bool:
    """Whether a file descriptor stands for a semaphore of aioze's own kind."""
    return bool(lib.aioze_semaphore_is_own(number))


def map_counter(descriptor: Descriptor) -> Counter:
    """The counter behind the descriptor of one of aioze's own semaphores."""
    native = ffi.new("struct aioze_semaphore *")
    if lib.aioze_semaphore_map(descriptor.number, native):
        raise _os_error("map")
    return Counter(native, descriptor)


def new_counter() -> Counter:
    if (number := lib.aioze_semaphore_create()) < 0:
        raise _os_error("create")
    return map_counter(Descriptor(number))


def _vulkan_device(hardware: Hardware) -> Handle:
    """The GPU as Vulkan knows it. The first call for a GPU opens it, which is slow."""
    with _vulkan_lock:
        if hardware.uuid not in _vulkan_devices:
            out = ffi.new("struct aioze_vulkan **")
            # Intel's semaphores are objects of the kernel, which any of its GPUs can import.
            takes_any = hardware.vendor_id == INTEL
            result = lib.aioze_vulkan_open(hardware.vendor_id, hardware.uuid, takes_any, out)
            if not out[0] and (not result or result in _VULKAN_LACKS):
                raise UnsupportedError(
                    f"no driver for Vulkan 1.2 with external semaphores knows {hardware.name}"
                )
            if not out[0]:
                raise DriverError(
                    f"opening {hardware.name} in Vulkan failed with VkResult {result}"
                )
            _vulkan_devices[hardware.uuid] = out[0]
        return _vulkan_devices[hardware.uuid]


def _is_nvidia_memory(hardware: Hardware, descriptor: Descriptor) -> bool:
    """Whether the descriptor stands for an NVIDIA GPU's memory.

    NVIDIA's Vulkan would import such memory as a semaphore, and a signal would overwrite it.
    """
    if "AIOZE_driver_cuda" not in hardware.extensions or not hardware.discrete:
        return False
    name, prototype = "aiozeCudaIsDeviceMemory", "ze_result_t (*)(ze_device_handle_t, int, int *)"
    ask = Library(bundled_path("cuda")).function(name, prototype)
    if result := ask(hardware.device, descriptor.number, answer := ffi.new("int *")):
        raise hardware.api.error(name, result)
    return bool(answer[0])


def imported_counter(hardware: Hardware, descriptor: Descriptor) -> Counter:
    """Import a timeline semaphore through Vulkan. This blocks."""
    if _is_nvidia_memory(hardware, descriptor):
        raise ValueError(
            "the descriptor stands for memory, and not for a timeline semaphore; use import_memory"
        )
    native = ffi.new("struct aioze_semaphore *")
    result = lib.aioze_vulkan_import(_vulkan_device(hardware), descriptor.number, native)
    if result in _VULKAN_FULL:
        raise OutOfMemoryError(f"importing a semaphore failed with VkResult {result}")
    if result:
        raise ValueError(
            f"the descriptor does not stand for a timeline semaphore of {hardware.name} "
            f"(VkResult {result})"
        )
    return Counter(native, None)


class Semaphore:
    """A counter that only grows, and orders commands with another process or another API.

    `Device.semaphore`, `attach` and `import_semaphore` make one, for `wait_semaphore` and
    `signal_semaphore`. Its methods work from any thread, and none of them waits.
    """

    __slots__ = ("__weakref__", "_counter", "_owner")

    def __init__(self, owner: Allocator, counter: Counter) -> None:
        self._owner = owner
        self._counter: Counter | None = counter
        owner.semaphores.add(self)

    def _open_counter(self) -> Counter:
        if (counter := self._counter) is None:
            closed = self._owner.detached
            raise ClosedError(
                "the semaphore's device is closed" if closed else "the semaphore was freed"
            )
        return counter

    def share(self) -> SharedHandle[Semaphore]:
        """A handle for `Device.attach` in another process, on any device.

        It raises `ValueError` for another API's semaphore, and `ClosedError` once it is freed.
        """
        if (descriptor := self._open_counter().descriptor) is None:
            raise ValueError("an imported semaphore cannot be shared; send its own descriptor")
        return SharedHandle(None, descriptor)

    def free(self) -> None:
        """Let go of it. Pending commands and other processes keep it.

        It may be repeated, and raises nothing.
        """
        self._counter = None

    def __enter__(self) -> Self:
        self._open_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Semaphore cannot be pickled or copied; send its share()")

    def __repr__(self) -> str:
        return f"<aioze.Semaphore{' closed' * (self._counter is None)}>"

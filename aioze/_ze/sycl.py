"""Finds the Level Zero handles and the queued work of the libraries that run on SYCL.

Those are dpctl (under dpnp) and PyTorch XPU. Neither is ever imported here, and neither tells
Python its Level Zero handles. So the C++ methods that return the handles are called by their
symbols, on the objects whose addresses the libraries do tell.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from .foreign import is_behind_loader
from .hardware import Hardware
from .library import as_number

_CONTEXT_HANDLE = "_ZNK4sycl3_V17context9getNativeEv"  # sycl::context::getNative() const
_DEVICE_HANDLE = "_ZNK4sycl3_V16device9getNativeEv"  # sycl::device::getNative() const
_TORCH_CONTEXT = "_ZN3c103xpu18get_device_contextEv"  # c10::xpu::get_device_context()
_TORCH_DEVICE = "_ZN3c103xpu14get_raw_deviceEa"  # c10::xpu::get_raw_device(int8_t)
_TORCH = "PyTorch"
_LONGEST_PAUSE = 0.002  # seconds between two polls
_PAUSE_SHARE = 1 / 16  # of the time waited so far


class Neighbour(NamedTuple):
    """What one SYCL library has of a device that aioze uses too."""

    name: str
    context: int
    """The Level Zero handle of SYCL's default context, which SYCL keeps until the process ends."""
    number: int
    """The library's DLPack number for the device or, if that is a tile, for its root."""
    family: frozenset[int]
    """The Level Zero handles of that root and its tiles."""
    queues: tuple[Any, ...] = ()
    """The queues that dpnp gives to those devices' arrays. PyTorch has none here."""


def _call_cpp(extension: Any, symbol: str, *arguments: int) -> int:
    """Call a C++ function that takes and returns pointers or integers, by its mangled name.

    The symbol is looked up in an extension module, which also searches the libraries that the
    module links to.
    """
    prototype = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * len(arguments))
    return int(prototype((symbol, ctypes.CDLL(extension.__file__)))(*arguments))


def _family_of(hardware: Hardware, root: int) -> frozenset[int]:
    """Return the handles of the whole device that SYCL's device `root` belongs to, and of all its
    sub-devices. The set is empty unless the hardware is among them."""
    api = hardware.api
    for device in api.enumerate("zeDeviceGet", "ze_device_handle_t", hardware.driver):
        family = [device]
        for member in family:  # The list grows as it is walked.
            family += api.enumerate("zeDeviceGetSubDevices", "ze_device_handle_t", member)
        if hardware.device in family and root in map(as_number, family):
            return frozenset(map(as_number, family))
    return frozenset()


def _with_tiles(dpctl: Any, device: Any) -> Iterator[Any]:
    yield device
    if device.partition_max_sub_devices > 1:
        try:
            yield from device.create_sub_devices(partition="next_partitionable")
        except dpctl.SyclSubDeviceCreationError:
            return  # It divides only into compute slices, which own no memory.


def _find_in_dpctl(dpctl: Any, hardware: Hardware) -> Neighbour | None:
    extension = dpctl._sycl_device
    for root in dpctl.get_devices(backend="level_zero"):
        root_handle = _call_cpp(extension, _DEVICE_HANDLE, root.addressof_ref())
        if family := _family_of(hardware, root_handle):
            context = root.sycl_platform.default_context
            handle = _call_cpp(extension, _CONTEXT_HANDLE, context.addressof_ref())
            devices = _with_tiles(dpctl, root)
            queues = tuple(dpctl.get_device_cached_queue((context, each)) for each in devices)
            return Neighbour("dpnp", handle, root.get_device_id(), family, queues)
    return None


def _find_in_torch(torch: Any, hardware: Hardware) -> Neighbour | None:
    if not torch.xpu.is_available():
        return None
    # `init` raises where the C++ functions would throw, which across ctypes would end the process.
    torch.xpu.init()
    for number in range(torch.xpu.device_count()):
        device = _call_cpp(torch._C, _TORCH_DEVICE, number)
        if family := _family_of(hardware, _call_cpp(torch._C, _DEVICE_HANDLE, device)):
            handle = _call_cpp(torch._C, _CONTEXT_HANDLE, _call_cpp(torch._C, _TORCH_CONTEXT))
            return Neighbour(_TORCH, handle, number, family)
    return None


# dpctl comes first, since PyTorch ignores the DLPack number of what it imports.
_FINDERS = {"dpctl": _find_in_dpctl, "torch": _find_in_torch}
_lock = threading.Lock()
_answers: dict[tuple[str, int], Neighbour | Exception | None] = {}
"""What each finder returned or raised, by the library's name and the device's handle."""


def _imported(name: str) -> Any:
    """Return a module, or None if it is not imported or another thread is still importing it."""
    module = sys.modules.get(name)
    is_partial = getattr(getattr(module, "__spec__", None), "_initializing", False)
    return None if is_partial else module


def _ask_libraries(hardware: Hardware) -> Iterator[Neighbour | Exception | None]:
    """Yield each library's `Neighbour`, the error that asking it raised, or None if it is not
    imported or lacks the device. A library is asked only once about a device."""
    for name, find in _FINDERS.items():
        key = name, as_number(hardware.device)
        if key not in _answers and is_behind_loader(hardware) and (module := _imported(name)):
            with _lock:
                try:
                    if key not in _answers:  # Another thread may have asked meanwhile.
                        _answers[key] = find(module, hardware)
                except Exception as error:  # A device must open even if SYCL cannot start.
                    _answers[key] = error.with_traceback(None)
        yield _answers.get(key)


def neighbours_of(hardware: Hardware) -> list[Neighbour]:
    """Return the imported libraries that have the device. The first call blocks to start SYCL."""
    return [each for each in _ask_libraries(hardware) if isinstance(each, Neighbour)]


def failure_of(hardware: Hardware) -> Exception | None:
    """Return the error that kept an imported library from saying whether it has the device."""
    return next((each for each in _ask_libraries(hardware) if isinstance(each, Exception)), None)


class _SyclMark(NamedTuple):
    """An event of either library, which fires when the work queued before it has ended."""

    has_fired: Callable[[], bool]
    wait: Callable[[], object]


def _mark_stream(xpu: Any, number: int | None) -> _SyclMark:
    event = xpu.Event()
    event.record(xpu.current_stream(number))
    return _SyclMark(event.query, event.synchronize)


def _mark_queue(queue: Any) -> _SyclMark:
    event = queue.submit_barrier()
    return _SyclMark(
        lambda: event.execution_status.name not in ("submitted", "running"), event.wait
    )


class QueuedWork:
    """The work that the SYCL libraries had queued on a device when this object was created.

    That is the work in PyTorch's current stream for the creating thread, in dpnp's usual queues,
    and in the queues of the given dpnp arrays. If PyTorch does not have the device, the stream of
    its current device counts.
    """

    def __init__(self, hardware: Hardware | None, arrays: Iterable[object] = ()) -> None:
        self._marks: list[_SyclMark] = []
        neighbours = [] if hardware is None else neighbours_of(hardware)
        if (xpu := getattr(_imported("torch"), "xpu", None)) is not None and xpu.is_initialized():
            number = next((each.number for each in neighbours if each.name == _TORCH), None)
            self._marks.append(_mark_stream(xpu, number))
        queues = [queue for each in neighbours for queue in each.queues]
        if (dpctl := _imported("dpctl")) is not None:
            given = (getattr(each, "sycl_queue", None) for each in arrays)
            queues += (each for each in given if isinstance(each, dpctl.SyclQueue))
        self._marks += map(_mark_queue, dict.fromkeys(queues))

    def wait(self, around_call: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Block until the work has ended. Each call into SYCL is made inside `around_call()`.

        This polls. SYCL's own waits hold a lock that the queue's next submission needs, and dpctl
        submits with the GIL held, so such a wait would stop the whole program.
        """
        began = time.monotonic()
        for mark in self._marks:
            while True:
                with around_call():
                    if mark.has_fired():
                        mark.wait()  # It returns at once, or raises what went wrong.
                        break
                time.sleep(min((time.monotonic() - began) * _PAUSE_SHARE, _LONGEST_PAUSE))

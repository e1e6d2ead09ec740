"""The memory, streams and events of other CUDA libraries, through the bridge's own calls."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from .._discovery.drivers import bundled_path
from .._errors import DriverError, UnsupportedError
from .._native._binding import ffi, lib
from .._ze.context import Context, MemoryKind
from .._ze.hardware import Hardware
from .._ze.library import Handle, Library

DEFAULT_STREAM = 1
"""CUDA's handle for its legacy default stream, which is PyTorch's and CuPy's default."""

_KINDS: dict[int, MemoryKind] = {0: "device", 1: "host", 2: "shared"}
_PROTOTYPES = {
    "Ordinal": "int (*)(ze_device_handle_t)",
    "Enter": "ze_result_t (*)(ze_device_handle_t, uintptr_t *)",
    "Leave": "ze_result_t (*)(uintptr_t)",
    "Locate": "ze_result_t (*)(ze_device_handle_t, uintptr_t, int *, int *)",
    "OpenStream": "ze_result_t (*)(ze_device_handle_t, uintptr_t *)",
    "QueryStream": "ze_result_t (*)(ze_device_handle_t, uintptr_t)",
    "FollowEvent": "ze_result_t (*)(ze_device_handle_t, uintptr_t, uintptr_t)",
    "MarkStream": "ze_result_t (*)(ze_event_handle_t, uintptr_t)",
    "FollowMark": "ze_result_t (*)(ze_event_handle_t, uintptr_t)",
    "WaitForStream": "ze_result_t (*)(ze_device_handle_t, uintptr_t)",
    "BeginWork": "int (*)(ze_device_handle_t, uintptr_t *)",
    "EndWork": "int (*)(ze_device_handle_t, uintptr_t *, uintptr_t)",
    "CloseAsGraph": "ze_result_t (*)(ze_command_list_handle_t, uintptr_t)",
}


class Mark:
    """An event that fires when some of another library's work has ended."""

    def __init__(self, event: Handle, spare: deque[Handle]) -> None:
        self.event = event
        self._spare = spare

    def __del__(self) -> None:
        # Fired or not: the next record replaces what it stands for.
        self._spare.append(self.event)


class Gpu:
    """Any thread may use it. Its events and streams are reused, and last as long as the process,
    because the thread that needs one cannot keep a device from closing meanwhile."""

    def __init__(self, hardware: Hardware) -> None:
        library = Library(bundled_path("cuda"))
        self._hardware = hardware
        self._functions = {
            name: library.function(f"aiozeCuda{name}", ctype) for name, ctype in _PROTOTYPES.items()
        }
        self.ordinal: int = self._functions["Ordinal"](hardware.device)
        self._lists = Context(hardware).lists
        self._events: deque[Handle] = deque()
        self._streams: deque[int] = deque()
        self._lock = threading.Lock()

    def _call(self, name: str, *args: object) -> None:
        if result := self._functions[name](*args):
            raise self._hardware.api.error(f"aiozeCuda{name}", result)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make it this thread's GPU for other libraries, whose current stream depends on that."""
        self._call("Enter", self._hardware.device, previous := ffi.new("uintptr_t *"))
        try:
            yield
        finally:
            self._call("Leave", previous[0])

    def locate(self, address: int) -> tuple[MemoryKind | None, int]:
        """The kind of memory, if CUDA knows it, and the number of its GPU."""
        kind, ordinal = ffi.new("int *"), ffi.new("int *")
        self._call("Locate", self._hardware.device, address, kind, ordinal)
        return _KINDS.get(kind[0]), ordinal[0]

    def mark(self, stream: int) -> Mark:
        """A mark for the work that is in the stream now."""
        with self._lock:
            event = self._events.pop() if self._events else self._lists.create_events(1)[0]
        mark = Mark(event, self._events)
        self._call("MarkStream", event, stream)
        return mark

    def open_stream(self) -> int:
        self._call("OpenStream", self._hardware.device, out := ffi.new("uintptr_t *"))
        return int(out[0])

    def is_idle(self, stream: int) -> bool:
        result: int = self._functions["QueryStream"](self._hardware.device, stream)
        return bool(result == lib.ZE_RESULT_SUCCESS)

    def follow(self, stream: int, event: Handle) -> None:
        """Make the stream's later work wait for the work that the event stands for now."""
        self._call("FollowMark", event, stream)

    def wait(self, stream: int) -> None:
        """Block until the stream's work has ended."""
        self._call("WaitForStream", self._hardware.device, stream)

    def work_calls(self) -> tuple[Callable[..., int], Callable[..., int]]:
        """`aiozeCudaBeginWork` and `aiozeCudaEndWork` for this GPU."""
        begin, end = self._functions["BeginWork"], self._functions["EndWork"]
        return partial(begin, self._hardware.device), partial(end, self._hardware.device)

    def close_as_graph(self, regular_list: Handle, graph: int) -> None:
        """Close an empty list, so that executing it runs another library's CUDA graph."""
        self._call("CloseAsGraph", regular_list, graph)

    @contextmanager
    def idle_stream(self) -> Iterator[int]:
        """A stream to make wait for other work. A busy one would add unrelated work to that."""
        streams = self._streams
        with self._lock:
            if streams and self.is_idle(streams[0]):
                stream = streams.popleft()
            else:
                streams.rotate(-1)
                stream = self.open_stream()
        try:
            yield stream
        finally:
            with self._lock:
                streams.append(stream)

    def mark_event(self, event: int) -> Mark:
        """A mark for the work that the event stands for now. Zero is an event that was never
        recorded."""
        with self.idle_stream() as stream:
            if event:
                self._call("FollowEvent", self._hardware.device, stream, event)
            return self.mark(stream)


@cache
def gpu_of(hardware: Hardware) -> Gpu | None:
    return Gpu(hardware) if "AIOZE_driver_cuda" in hardware.extensions else None


def _stream_of(value: Any, cupy: Any) -> int | None:
    if (protocol := getattr(value, "__cuda_stream__", None)) is not None:
        version, stream = protocol() if callable(protocol) else protocol
        if version != 0:
            raise TypeError(f"aioze knows version 0 of __cuda_stream__, not {version}")
        return int(stream)
    if cupy is not None and isinstance(value, cupy.Stream | cupy.ExternalStream):
        return int(value.ptr)
    return getattr(value, "cuda_stream", None)


def _event_of(value: Any, cupy: Any) -> int | None:
    if cupy is not None and isinstance(value, cupy.Event):
        return int(value.ptr)
    return getattr(value, "cuda_event", None)


def mark_of(hardware: Hardware, value: Any) -> Mark:
    """For another library's stream or event. Call it on the user's thread, which may have a
    default stream of its own."""
    if isinstance(value, Mark):
        return value
    cupy = sys.modules.get("cupy.cuda")
    stream = _stream_of(value, cupy)
    event = _event_of(value, cupy) if stream is None else None
    if stream is None and event is None:
        raise TypeError(
            "watch takes a CUDA stream or event of another library, or for Level Zero the "
            f"event's handle as an int; not {type(value).__name__}"
        )
    if (gpu := gpu_of(hardware)) is None:
        raise UnsupportedError(
            f"{hardware.name} cannot watch a CUDA stream or event; open the NVIDIA GPU for that"
        )
    # Every GPU's default stream has the same handle, so only the object tells them apart.
    ordinal = getattr(getattr(value, "device", None), "index", getattr(value, "device_id", None))
    if stream is not None and isinstance(ordinal, int) and ordinal not in (-1, gpu.ordinal):
        raise ValueError(f"the stream is of CUDA device {ordinal}, and this is {gpu.ordinal}")
    try:
        return gpu.mark_event(event or 0) if stream is None else gpu.mark(stream)
    except DriverError as error:
        if error.result == "ZE_RESULT_ERROR_INVALID_ARGUMENT":
            raise ValueError(f"cannot watch {value!r}: {error}") from None
        raise

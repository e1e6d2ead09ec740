"""The memory, streams and events of other CUDA libraries, through the bridge's own calls."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from .._discovery.drivers import bundled_path
from .._errors import DriverError, UnsupportedError, name_given
from .._native._binding import ffi, lib
from .._ze.context import Context, MemoryKind
from .._ze.hardware import Hardware
from .._ze.library import Handle, Library

DEFAULT_STREAM = 1
"""CUDA's handle for its legacy default stream, which is PyTorch's and CuPy's default."""

_NO_WAIT = -1
"""With this as its stream, a DLPack consumer says that it sees to the order itself."""

waiting_stream: ContextVar[tuple[Hardware, int] | None] = ContextVar("aioze stream", default=None)
"""Set inside a function that `enqueue` has called while its dependencies are still running: the
GPU, and aioze's stream. Only that stream waits for the dependencies, so a library that takes a
buffer on any other stream must be made to wait too."""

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
    """An event that fires when the work queued so far in another library's stream has ended."""

    def __init__(self, event: Handle, spare_events: deque[Handle]) -> None:
        self.event = event
        self._spare_events = spare_events

    def __del__(self) -> None:
        # The event can be reused even if it has not fired, since recording it again replaces what
        # it stands for.
        self._spare_events.append(self.event)


class Gpu:
    """One NVIDIA GPU, as other CUDA libraries see it. Any thread may use it.

    Its events and streams are reused and last as long as the process, because the thread that needs
    one cannot keep a device from closing meanwhile.
    """

    def __init__(self, hardware: Hardware) -> None:
        library = Library(bundled_path("cuda"))
        self._hardware = hardware
        self._functions = {
            name: library.function(f"aiozeCuda{name}", ctype) for name, ctype in _PROTOTYPES.items()
        }
        self.ordinal: int = self._functions["Ordinal"](hardware.device)
        self._lists = Context(hardware).lists
        self._spare_events: deque[Handle] = deque()
        self._helper_streams: deque[int] = deque()
        self._lock = threading.Lock()

    def _call(self, name: str, *args: object) -> None:
        if result := self._functions[name](*args):
            raise self._hardware.api.error(f"aiozeCuda{name}", result)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's current GPU, on which other libraries' current stream depends."""
        self._call("Enter", self._hardware.device, previous := ffi.new("uintptr_t *"))
        try:
            yield
        finally:
            self._call("Leave", previous[0])

    def locate(self, address: int) -> tuple[MemoryKind | None, int]:
        """The kind of memory at an address, or None if CUDA does not know it; and its GPU."""
        kind, ordinal = ffi.new("int *"), ffi.new("int *")
        self._call("Locate", self._hardware.device, address, kind, ordinal)
        return _KINDS.get(kind[0]), ordinal[0]

    def mark(self, stream: int) -> Mark:
        """A mark for the work that is in the stream now."""
        with self._lock:
            event = (
                self._spare_events.pop() if self._spare_events else self._lists.create_events(1)[0]
            )
        mark = Mark(event, self._spare_events)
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
        """Lend an empty stream, which the caller makes wait for other work and then marks.

        With a busy stream, the mark would wait for unrelated work too.
        """
        streams = self._helper_streams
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
        """A mark for the work that a CUDA event stands for now. The handle 0 is an event that was
        never recorded."""
        with self.idle_stream() as stream:
            if event:
                self._call("FollowEvent", self._hardware.device, stream, event)
            return self.mark(stream)


@cache
def gpu_of(hardware: Hardware) -> Gpu | None:
    """The hardware's one `Gpu`, or None if its driver is not the CUDA bridge."""
    return Gpu(hardware) if "AIOZE_driver_cuda" in hardware.extensions else None


def _stream_of(value: Any, cupy: Any) -> int | None:
    """The handle of a library's stream, or None if the value is no stream."""
    if (protocol := getattr(value, "__cuda_stream__", None)) is not None:
        version, stream = protocol() if callable(protocol) else protocol
        if version != 0:
            raise TypeError(f"aioze knows version 0 of __cuda_stream__, not {version}")
        return int(stream)
    if cupy is not None and isinstance(value, cupy.Stream | cupy.ExternalStream):
        return int(value.ptr)
    return getattr(value, "cuda_stream", None)


def _event_of(value: Any, cupy: Any) -> int | None:
    """The handle of a library's event, or None if the value is no event."""
    if cupy is not None and isinstance(value, cupy.Event):
        return int(value.ptr)
    return getattr(value, "cuda_event", None)


def mark_of(hardware: Hardware, value: Any) -> Mark:
    """A mark for another library's stream or event.

    Call it on the user's thread, which may have a default stream of its own.
    """
    if isinstance(value, Mark):
        return value
    cupy = sys.modules.get("cupy.cuda")
    stream = _stream_of(value, cupy)
    event = _event_of(value, cupy) if stream is None else None
    if stream is None and event is None:
        raise TypeError(
            "watch takes a CUDA stream or event of another library, or for Level Zero the "
            f"event's handle as an int; not {name_given(value)}"
        )
    if (gpu := gpu_of(hardware)) is None:
        raise UnsupportedError(
            f"{hardware.name} cannot watch a CUDA stream or event; open the NVIDIA GPU for that"
        )
    # Every GPU's default stream has the same handle, so only the object tells them apart.
    ordinal = getattr(getattr(value, "device", None), "index", getattr(value, "device_id", None))
    if stream is not None and isinstance(ordinal, int) and ordinal not in (-1, gpu.ordinal):
        raise ValueError(
            f"the stream is of CUDA device {ordinal}, and this is {gpu.ordinal}; "
            "watch it on that device"
        )
    try:
        return gpu.mark_event(event or 0) if stream is None else gpu.mark(stream)
    except DriverError as error:
        if error.result == "ZE_RESULT_ERROR_INVALID_ARGUMENT":
            raise ValueError(f"cannot watch {value!r}: {error}") from None
        raise


def stream_to_follow(hardware: Hardware) -> int | None:
    """The stream that the caller must follow to use the device's memory, or None if it need not."""
    waiting = waiting_stream.get()
    return waiting[1] if waiting is not None and waiting[0] is hardware else None


def order_consumer(hardware: Hardware, stream: int | None) -> None:
    """Make the stream that a consumer gave to `__dlpack__` wait for `waiting_stream`, if set."""
    waiting = stream_to_follow(hardware)
    if waiting is not None and stream not in (waiting, _NO_WAIT):
        gpu = gpu_of(hardware)
        assert gpu is not None
        mark = gpu.mark(waiting)
        gpu.follow(stream or DEFAULT_STREAM, mark.event)

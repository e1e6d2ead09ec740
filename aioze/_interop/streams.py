"""CUDA streams that PyTorch and CuPy queue their work on."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from .._errors import DriverError
from .._memory.cuda import DEFAULT_STREAM, Gpu, Mark
from .._native._binding import ffi

_FEW_STREAMS = 8
"""Past this many, a busy stream is used again: the libraries cache memory for each stream."""
_MOST_WAITING = 4
"""With this many busy, no stream is made to wait for a command. The rest are for other work."""


def imported(name: str) -> Any:
    """The module, if the program has imported it. An import in another thread is waited for."""
    return None if sys.modules.get(name) is None else importlib.import_module(name)


def mark_default_stream(gpu: Gpu) -> Mark | None:
    """A mark for the work that the program has queued in the default stream, such as new weights;
    or None if there is none."""
    if gpu.is_idle(DEFAULT_STREAM):
        return None
    try:
        return gpu.mark(DEFAULT_STREAM)
    except DriverError as error:
        # While a blocking stream is being captured, CUDA forbids any use of the default one.
        if error.result != "ZE_RESULT_ERROR_INVALID_ARGUMENT":
            raise
        return None


class Stream:
    """A stream of aioze's. It is never destroyed, since PyTorch may use it to free a tensor.

    Inside `with`, it is a worker thread's current stream for each library that is imported.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.handle = gpu.open_stream()
        self.last_mark: Mark | None = None
        """Marks the latest function's work, unless that has ended or another function has begun."""
        self._begin_work, self._end_work = gpu.work_calls()
        self._previous_context, self._was_idle = ffi.new("uintptr_t *"), True
        self._unmet = ["torch", "cupy"]
        # The libraries' wrappers are kept too: dropping one of CuPy's can destroy the stream.
        self._set_torch: Callable[[Any], None] | None = None
        self._of_torch = self._torch_default = self._of_cupy = None

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<aioze stream {self.handle:#x} of CUDA device {self.gpu.ordinal}>"

    def _follow_default_stream(self) -> None:
        if (mark := mark_default_stream(self.gpu)) is not None:
            self.gpu.follow(self.handle, mark.event)

    def _new_library(self) -> str | None:
        for name in self._unmet:
            if sys.modules.get(name):
                return name
        return None

    def _meet(self, name: str) -> None:
        cuda, ordinal = imported(name).cuda, self.gpu.ordinal
        if name == "torch":
            if cuda.is_available():
                self._of_torch = cuda.ExternalStream(self.handle, ordinal)
                self._torch_default, self._set_torch = cuda.default_stream(ordinal), cuda.set_stream
        elif hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates the other way.
            self._of_cupy = cuda.Stream.from_external(self)
        else:
            self._of_cupy = cuda.ExternalStream(self.handle, ordinal)
        self._unmet.remove(name)

    def __enter__(self) -> None:
        default_is_idle = self._begin_work(self._previous_context)
        try:
            while name := self._new_library():
                self._meet(name)
            if not default_is_idle:
                self._follow_default_stream()
        except BaseException:
            self._end_work(self._previous_context, self.handle)
            raise
        if self._set_torch is not None:
            self._set_torch(self._of_torch)
        if self._of_cupy is not None:
            self._of_cupy.__enter__()

    def __exit__(self, *exception: object) -> None:
        try:
            if self._of_cupy is not None:
                self._of_cupy.__exit__(None, None, None)
            if self._set_torch is not None:
                self._set_torch(self._torch_default)
            if self._new_library():  # One that came meanwhile has used the default stream.
                self._follow_default_stream()
        finally:
            self._was_idle = bool(self._end_work(self._previous_context, self.handle))

    def queue(self, work: Callable[[], Any]) -> tuple[Any, Mark | None]:
        """The result of `work`, and a mark for all that is in the stream, unless that has ended.

        An exception comes only once it has ended, since the caller then lets go of the memory.
        """
        try:
            with self:
                result = work()
            if not self._was_idle:
                self.last_mark = self.gpu.mark(self.handle)
            return result, self.last_mark
        except BaseException:
            self.wait()
            raise

    def is_idle(self) -> bool:
        """Whether the stream's work has ended. Ask only while the stream is free in its pool."""
        return self.last_mark is None or self.gpu.is_idle(self.handle)

    def wait(self) -> None:
        """Block until its work has ended."""
        self.gpu.wait(self.handle)


class StreamPool:
    """A stream that is taken is the taker's alone, until it is given back. Any thread may ask."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._lock = threading.Lock()
        self._count = 0
        self._free: list[Stream] = []
        """The streams that nobody has, the one used last at the end. They may still have work."""

    def take(self) -> Stream:
        with self._lock:
            free = self._free
            if free and free[-1].last_mark is None:
                return free.pop()
            for at in reversed(range(len(free))):
                if free[at].is_idle():
                    return self._take(at)
            if free and self._count >= _FEW_STREAMS:
                return self._take(0)
            stream = Stream(self.gpu)
            self._count += 1
            return stream

    def take_to_wait(self, marks: list[Mark]) -> Stream | None:
        """For work that has to wait: the stream that ends with one of the marks, or an idle one.

        It gives None, and does not block, if that would leave other work too few streams.
        """
        if not self._lock.acquire(blocking=False):
            return None
        try:
            free = self._free
            for at, stream in enumerate(free):
                if stream.last_mark in marks:
                    return self._take(at)
            idle = [at for at, stream in enumerate(free) if stream.is_idle()]
            if not idle or self._count - len(idle) >= _MOST_WAITING:
                return None
            return self._take(idle[-1])
        finally:
            self._lock.release()

    def _take(self, at: int) -> Stream:
        stream = self._free.pop(at)
        stream.last_mark = None
        return stream

    def give_back(self, stream: Stream) -> None:
        with self._lock:
            self._free.append(stream)


@cache
def streams_of(gpu: Gpu) -> StreamPool:
    return StreamPool(gpu)

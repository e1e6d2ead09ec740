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
"""Once this many streams are busy, none is made to wait for a command, so other work finds one."""


def mark_default_stream(gpu: Gpu) -> Mark | None:
    """Return a mark for the default stream's pending work, such as new weights, if it has any."""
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
        self._previous_context = ffi.new("uintptr_t *")
        self._was_idle = True
        """Whether its work had ended when the latest `with` block was left."""
        self._unwrapped = ["torch", "cupy"]
        """The libraries that have no object for this stream yet."""
        # The libraries' wrappers are kept too: dropping one of CuPy's can destroy the stream.
        self._set_torch_stream: Callable[[Any], None] | None = None
        self._torch_stream = self._torch_default = self._cupy_stream = None

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<aioze stream {self.handle:#x} of CUDA device {self.gpu.ordinal}>"

    def _follow_default_stream(self) -> None:
        if (mark := mark_default_stream(self.gpu)) is not None:
            self.gpu.follow(self.handle, mark.event)

    def _library_to_wrap(self) -> str | None:
        """Return the name of an imported library that has no object for this stream yet."""
        for name in self._unwrapped:
            if sys.modules.get(name):
                return name
        return None

    def _wrap_for(self, name: str) -> None:
        """Make the library's own object for this stream."""
        # Unlike a look into `sys.modules`, this waits for an import that another thread has begun.
        cuda = importlib.import_module(name).cuda
        ordinal = self.gpu.ordinal
        if name == "torch":
            if cuda.is_available():
                self._torch_stream = cuda.ExternalStream(self.handle, ordinal)
                self._torch_default = cuda.default_stream(ordinal)
                self._set_torch_stream = cuda.set_stream
        elif hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates the other way.
            self._cupy_stream = cuda.Stream.from_external(self)
        else:
            self._cupy_stream = cuda.ExternalStream(self.handle, ordinal)
        self._unwrapped.remove(name)

    def __enter__(self) -> None:
        default_is_idle = self._begin_work(self._previous_context)
        try:
            while name := self._library_to_wrap():
                self._wrap_for(name)
            if not default_is_idle:
                self._follow_default_stream()
        except BaseException:
            self._end_work(self._previous_context, self.handle)
            raise
        if self._set_torch_stream is not None:
            self._set_torch_stream(self._torch_stream)
        if self._cupy_stream is not None:
            self._cupy_stream.__enter__()

    def __exit__(self, *exception: object) -> None:
        try:
            if self._cupy_stream is not None:
                self._cupy_stream.__exit__(None, None, None)
            if self._set_torch_stream is not None:
                self._set_torch_stream(self._torch_default)
            # A library that was imported inside the block has used the default stream.
            if self._library_to_wrap():
                self._follow_default_stream()
        finally:
            self._was_idle = bool(self._end_work(self._previous_context, self.handle))

    def queue(self, work: Callable[[], Any]) -> tuple[Any, Mark | None]:
        """Call `work` on this stream. Return its result, and a mark unless the stream is idle.

        An exception is raised only once the stream's work has ended, since the caller then lets go
        of the memory.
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
    """One GPU's streams, for any thread. A stream is the taker's alone until it is given back."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._lock = threading.Lock()
        self._count = 0
        self._free: list[Stream] = []
        """The streams that nobody has, the one used last at the end. They may still have work."""

    def take(self) -> Stream:
        """Return an idle stream or a new one, or past `_FEW_STREAMS` the least recently used."""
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
        """Return a stream that may be made to wait: the one that a mark is in, or an idle one.

        It never blocks. It returns None if the pool is in use, or if other work would be left too
        few streams.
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

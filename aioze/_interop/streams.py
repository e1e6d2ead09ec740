"""CUDA streams that PyTorch and CuPy queue their work on. Worker threads use them."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from .._errors import DriverError
from .._memory.cuda import DEFAULT_STREAM, Gpu, Mark

_FEW_STREAMS = 8
"""Past this many, a busy stream is used again: the libraries cache memory for each stream."""


def imported(name: str) -> Any:
    """The module, if the program has imported it. An import in another thread is waited for."""
    return None if sys.modules.get(name) is None else importlib.import_module(name)


def _libraries() -> tuple[Any, Any]:
    torch = imported("torch")
    return torch if torch is not None and torch.cuda.is_available() else None, imported("cupy")


class Stream:
    """A stream of aioze's. It is never destroyed, since PyTorch may use it to free a tensor."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.handle = gpu.open_stream()
        # The libraries' wrappers are kept too: dropping one of CuPy's can destroy the stream.
        self._of_torch: Any = None
        self._of_cupy: Any = None

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<aioze stream {self.handle:#x} of CUDA device {self.gpu.ordinal}>"

    def follow_default_stream(self) -> None:
        """Its later work waits for what the program has queued so far, such as new weights."""
        try:
            self.gpu.follow(self.handle, DEFAULT_STREAM)
        except DriverError as error:
            # While a blocking stream is being captured, CUDA forbids any use of the default one.
            if error.result != "ZE_RESULT_ERROR_INVALID_ARGUMENT":
                raise

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make it this thread's stream, for each of the libraries that is imported."""
        torch, cupy = libraries = _libraries()
        with self.gpu.current(), ExitStack() as stack:
            if torch is not None:
                if self._of_torch is None:
                    self._of_torch = torch.cuda.ExternalStream(self.handle, self.gpu.ordinal)
                stack.enter_context(torch.cuda.stream(self._of_torch))
            if cupy is not None:
                if self._of_cupy is None:
                    self._of_cupy = self._wrap_for(cupy)
                stack.enter_context(self._of_cupy)
            self.follow_default_stream()
            try:
                yield
            finally:
                if (
                    _libraries() != libraries
                ):  # One that came meanwhile has used the default stream.
                    self.follow_default_stream()

    def _wrap_for(self, cupy: Any) -> Any:
        if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 deprecates the other way.
            return cupy.cuda.Stream.from_external(self)
        return cupy.cuda.ExternalStream(self.handle, self.gpu.ordinal)

    def queue(self, work: Callable[[], Any]) -> tuple[Any, Mark]:
        """The result of `work`, and a mark for all that it has queued.

        An exception comes only once that has ended, since the caller then lets go of the memory.
        """
        try:
            with self.current():
                result = work()
            return result, self.gpu.mark(self.handle)
        except BaseException:
            self.wait()
            raise

    def wait(self) -> None:
        """Block until its work has ended."""
        self.gpu.wait(self.handle)


class StreamPool:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._lock = threading.Lock()
        self._count = 0
        self._free: list[Stream] = []
        """Those that no function has, the one used last at the end. They may still have work."""

    @contextmanager
    def lend(self) -> Iterator[Stream]:
        """A stream that is the caller's alone during the block."""
        with self._lock:
            stream = self._take()
        try:
            yield stream
        finally:
            with self._lock:
                self._free.append(stream)

    def _take(self) -> Stream:
        free = self._free
        for at in reversed(range(len(free))):
            if self._gpu.is_idle(free[at].handle):
                return free.pop(at)
        if free and self._count >= _FEW_STREAMS:
            return free.pop(0)
        stream = Stream(self._gpu)
        self._count += 1
        return stream


@cache
def streams_of(gpu: Gpu) -> StreamPool:
    return StreamPool(gpu)

"""`enqueue`: a host task that ends only when the device work that it has queued has ended."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from .._errors import UnsupportedError
from .._order.command import Command
from .._ze.hardware import Hardware
from .events import watching
from .host_task import HostTask, is_async
from .runtime import Runtime

if TYPE_CHECKING:
    from .._interop.streams import Stream
    from .._memory.cuda import Mark

_NOT_ASYNC = "enqueue takes a plain function, which runs in a thread; give a coroutine to call"


class _Inside(threading.local):
    """Like the libraries' current streams, this belongs to a thread and not to a context."""

    hardware: Hardware | None = None
    stream: Stream | None = None


_inside = _Inside()


def current_stream() -> Any:
    """Inside a function given to `enqueue`: its CUDA stream, as an object with `__cuda_stream__`.

    It raises `UnsupportedError` off NVIDIA, and `RuntimeError` outside such a function.
    """
    if _inside.hardware is None:
        raise RuntimeError("current_stream works only inside a function that was given to enqueue")
    if _inside.stream is None:
        raise UnsupportedError(f"{_inside.hardware.name} has no CUDA stream")
    return _inside.stream


def _call_inside(hardware: Hardware, stream: Stream | None, work: Callable[[], Any]) -> Any:
    _inside.hardware, _inside.stream = hardware, stream
    try:
        result = work()
    finally:
        _inside.hardware = _inside.stream = None
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(_NOT_ASYNC)
    return result


def _queue(hardware: Hardware, work: Callable[[], Any]) -> tuple[Any, Mark | None]:
    """The result, and the mark of the device work if that may still be running."""
    # Few programs need these.
    from .._interop.streams import streams_of
    from .._interop.sycl import wait_for_sycl
    from .._memory.cuda import gpu_of

    if (gpu := gpu_of(hardware)) is not None:
        with streams_of(gpu).lend() as stream:
            return stream.queue(partial(_call_inside, hardware, stream, work))
    result = None
    try:
        result = _call_inside(hardware, None, work)
    finally:
        wait_for_sycl(result, hardware)
    return result, None


class Enqueue(HostTask):
    """Once its function has returned, the dispatcher watches the stream's work. Later commands are
    published behind that, so they need no help from the loop."""

    __slots__ = ("_hardware", "_mark")

    title = "enqueue"

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], runtime: Runtime
    ) -> None:
        super().__init__(function, args, runtime)
        if is_async(function):
            raise TypeError(_NOT_ASYNC)
        self.is_stamped = False
        self._hardware = runtime.context.hardware
        self._mark: Mark | None = None

    def work(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Callable[[], Any]:
        return partial(_queue, self._hardware, partial(function, *args))

    def conclude(self, value: Any, error: BaseException | None) -> None:
        if error is None:
            self.value, self._mark = value
        if self._mark is None:
            self.finish(error)
        elif self.scheduler.is_lost:
            self.finish(self.loss())
        else:
            self.publish(watching(self._mark.event), [])

    def finish(self, error: BaseException | None) -> None:
        self._mark = None
        super().finish(error)

    def end_stray(self) -> None:
        if self._mark is None:
            super().end_stray()
        else:  # Its function has returned.
            Command.end_stray(self)


def plan_enqueue(runtime: Runtime, function: Callable[..., Any], args: tuple[Any, ...]) -> Command:
    return Enqueue(function, args, runtime)

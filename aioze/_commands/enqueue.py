"""`enqueue`: a host task that ends only when the device work that it has queued has ended."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from .._engine.dispatcher import Report
from .._engine.holds import is_stalled
from .._errors import Error, UnsupportedError
from .._memory.buffer import Buffer
from .._native._binding import ffi, lib
from .._order.command import RUNNING, Command
from .._ze.hardware import Hardware
from .._ze.library import Handle
from .events import end_of, watching
from .host_task import HostTask
from .runtime import Runtime

if TYPE_CHECKING:
    from .._interop.streams import Stream, StreamPool
    from .._memory.cuda import Mark

_NOT_ASYNC = "enqueue takes a plain function, which runs in a thread; give a coroutine to call"


class _EnqueueThread(threading.local):
    """The device and the stream of the enqueued function that a thread is running, if any.

    Like the libraries' current streams, these belong to a thread and not to a context.
    """

    hardware: Hardware | None = None
    stream: Stream | None = None


_this_thread = _EnqueueThread()


def current_stream() -> Any:
    """Inside a function given to `enqueue`: its CUDA stream, as an object with `__cuda_stream__`.

    It raises `UnsupportedError` off NVIDIA, and `RuntimeError` outside such a function.
    """
    if _this_thread.hardware is None:
        raise RuntimeError("current_stream works only inside a function that was given to enqueue")
    if _this_thread.stream is None:
        raise UnsupportedError(f"{_this_thread.hardware.name} has no CUDA stream")
    return _this_thread.stream


def _call_as_enqueued(hardware: Hardware, stream: Stream | None, work: Callable[[], Any]) -> Any:
    """Call `work`, and have `current_stream` answer for it meanwhile."""
    _this_thread.hardware, _this_thread.stream = hardware, stream
    try:
        result = work()
    finally:
        _this_thread.hardware = _this_thread.stream = None
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(_NOT_ASYNC)
    return result


_stream_pools: dict[Hardware, StreamPool] = {}
"""The streams of each NVIDIA GPU that has run an enqueued function. Only a worker thread adds a
pool, since making one may block."""


def _run_function(
    hardware: Hardware, work: Callable[[], Any], stream: Stream | None
) -> tuple[Any, Mark | None]:
    """Run `work` in this worker thread; on NVIDIA, with `stream` or a free one as current.

    Return its result, and a mark for the device work that it has queued if that may still be
    running.
    """
    if (pool := _stream_pools.get(hardware)) is None:
        # Few programs need these.
        from .._interop.streams import streams_of
        from .._memory.cuda import gpu_of

        if (gpu := gpu_of(hardware)) is None:
            return _run_on_host(hardware, work), None
        pool = _stream_pools[hardware] = streams_of(gpu)
    stream = stream or pool.take()
    try:
        return stream.queue(partial(_call_as_enqueued, hardware, stream, work))
    finally:
        pool.give_back(stream)


def _run_function_early(
    hardware: Hardware, work: Callable[[], Any], stream: Stream
) -> tuple[Any, Mark | None]:
    """Do as `_run_function`, on a stream that still waits for the command's dependencies.

    `waiting_stream` tells exports of that wait. The context is the command's own, so nothing has to
    reset the variable.
    """
    from .._memory.cuda import waiting_stream

    waiting_stream.set((hardware, stream.handle))
    return _run_function(hardware, work, stream)


def _run_on_host(hardware: Hardware, work: Callable[[], Any]) -> Any:
    """Run `work` on a device without CUDA streams, and block until its SYCL work has ended."""
    from .._interop.sycl import wait_for_sycl

    result = None
    try:
        result = _call_as_enqueued(hardware, None, work)
    finally:
        wait_for_sycl(result, hardware)
    return result


def _is_own_device_memory(runtime: Runtime, value: object) -> bool:
    if not isinstance(value, Buffer):
        return False
    return value.kind == "device" and value._allocation.owner is runtime.allocator


class Enqueue(HostTask):
    """A host task that ends when the device work that its function has queued has ended.

    Once the function has returned, the command is published as a watch of the stream's mark. Later
    commands are published behind that, so they need no help from the loop.

    A function that is given only this GPU's memory is called early: as soon as a stream can be made
    to wait for the dependencies. Such a command has an empty program, so that `advance` calls
    `may_be_published` and `publish` once the dependencies are published.
    """

    __slots__ = ("_followed", "_hardware", "_mark", "_stream")

    title = "enqueue"

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], runtime: Runtime
    ) -> None:
        super().__init__(function, args, runtime)
        if self.is_async:
            raise TypeError(_NOT_ASYNC)
        self.events_time_work = False
        self._hardware = runtime.context.hardware
        self._mark: Mark | None = None
        self._stream: Stream | None = None
        """The stream that waits for the dependencies, if the function is called early."""
        self._followed: Sequence[Command] = ()
        """The dependencies that had not ended when the function was called."""
        is_own = partial(_is_own_device_memory, runtime)
        if args and self._hardware in _stream_pools and all(map(is_own, args)):
            self.program, self.prefers_begin = b"", True

    def may_be_published(self) -> bool:
        """Make a stream wait for all unfinished dependencies, and return whether one could."""
        scheduler, pool = self.scheduler, _stream_pools[self._hardware]
        if scheduler.one_at_a_time or self.thread_share.is_full() or is_stalled():
            return False
        followed = [
            each for each in (*self.earlier, *(self.published_needs or ())) if each.number >= 0
        ]
        marks = [each._mark for each in followed if isinstance(each, Enqueue) and each._mark]
        events = [self._event_of(each) for each in followed]
        if None in events or (stream := pool.take_to_wait(marks)) is None:
            return False
        try:
            for event in filter(None, events):
                pool.gpu.follow(stream.handle, event)
        except Error:  # The context is lost, which the dependencies will report.
            pool.give_back(stream)
            return False
        self._stream, self._followed = stream, followed
        return True

    def _event_of(self, other: Command) -> Handle | None:
        """Return the event that fires when a published command ends.

        The result is NULL if the command has already succeeded, and None if there is no such event.
        """
        if other.scheduler is not self.scheduler:
            return None
        if isinstance(other, Enqueue):
            return other._mark and other._mark.event
        event = ffi.new("ze_event_handle_t *")
        is_known = lib.aioze_event_of(self.scheduler.dispatcher.native, other.number, event)
        return event[0] if is_known else None

    def publish(self, program: bytes, after: list[int]) -> None:
        """Call the function early, in place of publishing the empty program."""
        self.state = RUNNING
        if self.times is not None:
            self.times.append(monotonic())
        self.begin()

    def work(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Callable[[], Any]:
        if self._stream is None:
            return partial(_run_function, self._hardware, partial(function, *args), None)
        return partial(_run_function_early, self._hardware, partial(function, *args), self._stream)

    def conclude(self, value: Any, error: BaseException | None) -> None:
        if error is None:
            self.value, self._mark = value
        if error is None and (self._mark or self._followed):
            self._publish_watch([end_of(each) for each in self._followed if each.number >= 0])
        else:
            self._stream, self._followed = None, ()
            Command.finish(self, error)

    def _publish_watch(self, after: list[int]) -> None:
        """Publish a wait for the stream's work and for `after`, or end now without either."""
        if self._mark is None and not after:
            self.finish(None)
        elif self.scheduler.is_lost:
            self.finish(self.loss())
        else:
            super().publish(watching(self._mark.event) if self._mark else b"", after)

    def reported(self, report: Report) -> None:
        if report.state == lib.AIOZE_RETURNED and not self.scheduler.is_lost:
            # A dependency has failed, but the stream's work may still be running.
            self._publish_watch([])
        else:
            super().reported(report)

    def finish(self, error: BaseException | None) -> None:
        failures = tuple(each.failure for each in self._followed if each.failure is not None)
        self._mark, self._stream, self._followed = None, None, ()
        if failures and error is None:
            self.skip(failures)
        else:
            super().finish(error)

    def end_stray(self) -> None:
        if self._mark is None and self.number < 0:
            super().end_stray()
        else:  # Its function has returned, so no thread is left to end it.
            Command.end_stray(self)


def plan_enqueue(runtime: Runtime, function: Callable[..., Any], args: tuple[Any, ...]) -> Command:
    return Enqueue(function, args, runtime)

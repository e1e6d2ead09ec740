"""The blocking `open_device`, and the classes that take commands: `Device`, `Queue` and `Graph`."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, ParamSpec, Self, SupportsIndex, TypeVar, overload

from .._commands import commands
from .._device import device, opening, queue
from .._discovery.info import DeviceInfo
from .._graphs import graph as graphs
from .._memory import budget
from .._memory.buffer import DEVICE_OF, Buffer
from .._order.deadlocks import enclosing_tasks
from .._order.operation import After
from .._settings import ErrorHandler
from .._ze.lists import Priority
from ._calls import LoopRequest, may_wait, on_loop, wait_for, when_done
from ._mirrors import (
    Proxy,
    bind,
    documented_as,
    mirror,
    recast,
    reporter_of,
    runs,
    runs_then,
    waits,
    waits_then,
)
from ._objects import Event, Module, Node, Operation
from ._pipe import Pipe
from ._reserving import Reservation
from ._thread import loop_thread

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound=commands.Commands)

_INTERRUPTED_CLOSE_SECONDS = 0.95
"""Keeps closing under Ctrl-C to a second. The caller times it, because the loop may be busy."""

_Async = commands.Commands
_as_operation: Callable[[Any], Operation[Any]] = recast(Operation)


class _Commands(Proxy[C]):
    """The commands that a device and a queue share. Each returns when it is done."""

    __slots__ = ()

    memcpy = waits(_Async.memcpy)
    to_host = waits(_Async.to_host)
    fill = waits(_Async.fill)
    read_file = waits(_Async.read_file)
    write_file = waits(_Async.write_file)
    launch = waits(_Async.launch)
    prefetch = waits(_Async.prefetch)
    advise = waits(_Async.advise)
    native = waits(_Async.native)
    wait_semaphore = waits(_Async.wait_semaphore)
    signal_semaphore = waits(_Async.signal_semaphore)
    enqueue = waits(_Async.enqueue)
    apply = waits(_Async.apply)

    @documented_as(_Async.barrier)
    def barrier(self, after: After = None) -> None:
        wait_for(bind(_Async.barrier, self, after=after), reporter_of(self))

    @overload
    def call(self, function: Callable[..., Awaitable[T]], *args: Any, after: After = None) -> T: ...
    @overload
    def call(self, function: Callable[..., T], *args: Any, after: After = None) -> T: ...
    def call(self, function: Callable[..., Any], *args: Any, after: After = None) -> Any:
        """Run `function(*args)` in dependency order, and return its result.

        A plain function runs in a worker thread, and may call the device. A coroutine function runs
        on aioze's own asyncio loop, and may not. Arguments that are buffers or arrays count as read
        and written, or as read if they are read-only.

        It raises what the function does, or `DependencyError` if the call was skipped. Ctrl-C ends
        only the wait.
        """
        return wait_for(bind(_Async.call, self, function, *args, after=after), reporter_of(self))


class Queue(_Commands[queue.Queue]):
    """A stream of commands, made by `Device.queue`. It needs no closing.

    With `discard=True` its commands return once they are submitted, and `drain` waits for them.
    """

    __slots__ = ()

    drain = waits(queue.Queue.drain)

    @property
    def idle(self) -> bool:
        """Whether all of its operations are done."""
        idle: bool = on_loop(lambda: self._inner.idle)
        return idle

    @property
    def last(self) -> Operation[Any] | None:
        """The latest of its operations that is not done, or None."""
        last: Operation[Any] | None = on_loop(lambda: self._inner.last)
        return last if last is None or isinstance(last, Node) else _as_operation(last)

    @property
    def ordered(self) -> bool:
        """Whether it runs its commands in the order given."""
        return self._inner.ordered

    @contextmanager
    @documented_as(queue.Queue.record)
    def record(self) -> Iterator[Graph]:
        recording, graph = on_loop(partial(self._inner._begin_recording, Node))
        try:
            with recording.binding():  # Each call runs in a copy of this thread's context.
                yield Graph(graph)
        finally:
            loop_thread().post(self._inner._end_recording)


def _returns_node(command: Callable[..., Any]) -> Callable[..., Node]:
    return runs_then(command, recast(Node))


class Graph(Proxy[graphs.Graph]):
    """Records commands for `replay`. It has those of an unordered queue; each returns a `Node`."""

    __slots__ = ()

    memcpy = _returns_node(_Async.memcpy)
    to_host = _returns_node(_Async.to_host)
    fill = _returns_node(_Async.fill)
    read_file = _returns_node(_Async.read_file)
    write_file = _returns_node(_Async.write_file)
    launch = _returns_node(_Async.launch)
    prefetch = _returns_node(_Async.prefetch)
    advise = _returns_node(_Async.advise)
    native = _returns_node(_Async.native)
    wait_semaphore = _returns_node(_Async.wait_semaphore)
    signal_semaphore = _returns_node(_Async.signal_semaphore)
    barrier = _returns_node(_Async.barrier)
    call = _returns_node(_Async.call)
    enqueue = _returns_node(_Async.enqueue)
    apply = _returns_node(_Async.apply)
    replay = waits(graphs.Graph.replay)
    to_dot = runs(graphs.Graph.to_dot)

    @documented_as(graphs.Graph.subgraph)
    def subgraph(self, graph: Graph, *, after: Iterable[Node] | None = None) -> Node:
        return recast(Node)(on_loop(bind(graphs.Graph.subgraph, self, graph, after=after)))


class Device(_Commands[device.Device]):
    """An open device, from `aioze.blocking.open_device`. Any number of threads may use it."""

    __slots__ = ()

    def __init__(self, inner: device.Device) -> None:
        super().__init__(inner)
        # This makes `buffer.device` the blocking device, without keeping that open.
        find = partial(_find_device, weakref.ref(self), weakref.ref(inner))
        DEVICE_OF[inner._runtime.allocator] = find

    empty = waits(device.Device.empty)
    zeros = waits(device.Device.zeros)
    empty_like = waits(device.Device.empty_like)
    zeros_like = waits(device.Device.zeros_like)
    from_host = waits(device.Device.from_host)
    image = waits(device.Device.image)
    pin = waits(device.Device.pin)
    pipe = waits_then(device.Device.pipe, Pipe)
    buffer_at = runs(device.Device.buffer_at)
    trim = waits(device.Device.trim)
    attach = waits(device.Device.attach)
    import_memory = waits(device.Device.import_memory)
    semaphore = waits(device.Device.semaphore)
    import_semaphore = waits(device.Device.import_semaphore)
    compile = waits_then(device.Device.compile, recast(Module))
    load = waits_then(device.Device.load, recast(Module))
    link = waits_then(device.Device.link, recast(Module))
    capture = waits(device.Device.capture)
    timestamps = waits(device.Device.timestamps)
    settled = waits(device.Device.settled)
    drain = waits(device.Device.drain)
    stats = runs(device.Device.stats)
    graph = runs_then(device.Device.graph, Graph)
    event = runs_then(device.Device.event, recast(Event))

    def _check_usable(self) -> None:
        on_loop(self._inner._scheduler.check_usable)

    # Another library's current stream belongs to a thread, so `from_dlpack` and `watch` ask for it
    # on the caller's thread, before they go to the loop.

    @documented_as(device.Device.from_dlpack)
    def from_dlpack(self, array: Any) -> Buffer:
        from .._device.interop import accept
        from .._memory.offers import take_offer

        lifetime = self._inner._lifetime
        self._check_usable()
        offer = take_offer(lifetime.context.hardware, array)
        buffer: Buffer = wait_for(partial(accept, lifetime, offer, sys._getframe(1)))
        return buffer

    @documented_as(device.Device.watch)
    def watch(self, event: Any) -> Operation[None]:
        if not isinstance(event, SupportsIndex):
            from .._memory.cuda import mark_of

            self._check_usable()
            event = mark_of(self._inner._lifetime.context.hardware, event)
        return _as_operation(on_loop(partial(self._inner.watch, event)))

    @property
    def info(self) -> DeviceInfo:
        """What the device is and can do. It can be read after closing too."""
        return self._inner.info

    @property
    def native_handles(self) -> device.NativeHandles:
        """Its Level Zero handles. They last until it is closed, and stay aioze's to destroy."""
        return self._inner.native_handles

    @documented_as(device.Device.queue)
    def queue(
        self,
        ordered: bool = True,
        *,
        priority: Priority = "normal",
        on_error: ErrorHandler = None,
        discard: bool = False,
        max_pending: int | None = None,
        fallback: Queue | None = None,
    ) -> Queue:
        make_queue = bind(
            device.Device.queue,
            self,
            ordered,
            priority=priority,
            on_error=on_error,
            discard=discard,
            max_pending=max_pending,
            fallback=fallback,
        )
        return Queue(on_loop(make_queue))

    def reserve(self, nbytes: int) -> AbstractContextManager[None]:
        """Wait, first come first served, until that much memory can be promised.

        Allocations inside the `with` block draw on the promise, and so do reservations inside it.

        Entering raises `OutOfMemoryError` for more than the device's limit, and `ClosedError` or
        `DeviceLostError` for the device. Ctrl-C gives up its place in the line.
        """
        inner: budget.Reservation = on_loop(partial(self._inner.reserve, nbytes))
        return Reservation(inner, self)

    def close(self) -> None:
        """Refuse new commands, wait for pending ones, and release everything.

        Under Ctrl-C, it withdraws what has not started and waits at most a second more. It
        raises, in an `ExceptionGroup`, the failures that nothing saw.
        """
        handled = sys.exception()  # A `finally` block may be closing the device under Ctrl-C.
        self._close(None if isinstance(handled, Exception | GeneratorExit) else handled)

    def _close(self, raised: BaseException | None) -> None:
        """Close the device. `raised` is the exception that is leaving the user's block, if any."""
        scheduler = self._inner._scheduler
        try:
            # A forked child's refusal must not replace the exception, such as its `SystemExit`.
            if loop_thread().parked.is_set() or (raised is not None and scheduler.poller.forked):
                return
            # From inside the device's own work, waiting for that work would never end.
            in_own_work = not may_wait() or any(t.scheduler is scheduler for t in enclosing_tasks())
            if raised is None or (isinstance(raised, Exception) and not in_own_work):
                wait_for(partial(self._inner._close, raised), reporter_of(self))
                return
        except BaseException as error:
            if not isinstance(error, Exception):  # Ctrl-C came during the wait.
                self._close_as_interrupted()
            raise
        self._close_as_interrupted()

    def _close_as_interrupted(self) -> None:
        """Withdraw what has not started, and wait only briefly. The loop goes on with the rest."""
        request = LoopRequest(partial(self._inner._close, KeyboardInterrupt()), when_done)
        request.start()
        if may_wait():
            request.wait(_INTERRUPTED_CLOSE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._close(error)


def _find_device(proxy: weakref.ref[Device], inner: weakref.ref[device.Device]) -> Device | None:
    """Return the proxy. If only a queue or a graph still keeps the device open, make a new one."""
    found, still_open = proxy(), inner()
    return Device(still_open) if found is None and still_open is not None else found


def _opens(original: Callable[P, Awaitable[device.Device]]) -> Callable[P, Device]:
    """Return the blocking form of `open_device`, whose docstring has its own first paragraph."""

    def open_device(*args: P.args, **options: P.kwargs) -> Device:
        return Device(wait_for(partial(original, *args, **options)))

    mirror(original, open_device).__doc__ = (
        "Open a device. Use it with `with`, or call `device.close()` later.\n\n"
        + (original.__doc__ or "").partition("\n\n")[2]
    )
    return open_device


open_device = _opens(opening.open_device)

"""`Device`: its queues, events and waits, and its closing."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self, SupportsIndex

from .._commands.events import Event, Foreign, Outside
from .._commands.host_task import footprint
from .._commands.model import Model
from .._engine.timing import Timestamps, read_clocks
from .._errors import outside_aioze
from .._graphs.graph import Graph
from .._loop.exiting import finalizer
from .._memory.buffer import DEVICE_OF, Buffer
from .._memory.image import Image
from .._native._binding import ffi
from .._order import failures
from .._order.deadlocks import refuse_deadlock
from .._order.operation import Operation, wait_for_ends
from .._settings import ErrorHandler, count
from .._ze.library import as_number
from .._ze.lists import PRIORITIES, Priority
from .lifetime import Lifetime
from .pipes import Piping
from .programs import Building
from .queue import Queue, wait_for_pending
from .sharing import Sharing

_GRACE = 1.0
"""The seconds for which a closing that was cut short still waits for running commands."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot from `Device.stats`."""

    pending: int
    """Operations that are not done."""
    bytes_in_use: int
    """The bytes of live buffers, and of freed ones that operations still hold."""
    bytes_cached: int
    """The bytes that are kept for later allocations."""
    lost: bool
    """Whether the device is lost, and so takes no more work."""


class NativeHandles(NamedTuple):
    """A device's Level Zero handles, from `Device.native_handles`."""

    library: str
    """The shared library whose `ze` functions take these handles."""
    driver: int
    device: int
    context: int


class Device(Piping, Building, Sharing):
    """An open device, from `aioze.open_device`. It belongs to the event loop that opened it.

    Its own commands are unordered: only hazards, barriers and `after` order them.

    A command checks its arguments, submits the work at once, and returns an `Operation`. Each one
    raises `TypeError` or `ValueError` for a wrong argument, `ClosedError` for a freed buffer or a
    closed device, `DeviceLostError` for a lost one, and `OverloadedError` past `max_pending`. Any
    later failure is raised by the await. Cancelling an await ends only that wait, and
    `Operation.withdraw` takes back a command that has not started.
    """

    __slots__ = ()

    def __init__(self, lifetime: Lifetime) -> None:
        super().__init__(lifetime)
        DEVICE_OF[self._runtime.allocator] = weakref.ref(self)
        if self._runtime.settings.guard:
            from .._commands.guard import Guard  # Few programs need it.

            self._runtime.guard = Guard()
            lifetime.context.adds_margins = True

    def stats(self) -> Stats:
        """Count pending operations and memory. Any thread may ask, and it raises nothing."""
        scheduler = self._scheduler
        allocator = self._runtime.allocator
        if scheduler.poller.on_loop():
            # The copy of a `from_host` that has returned must not count as pending.
            while self._runtime.arrival is not None and not scheduler.is_lost:
                self._runtime.await_arrival()
                scheduler.take_news(0)
            allocator.collect()
        return Stats(
            pending=scheduler.unfinished,
            bytes_in_use=0 if allocator.detached else allocator.budget.in_use,
            bytes_cached=0 if allocator.detached else allocator.pool.cached,
            lost=scheduler.engines.lost is not None,
        )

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
        """A new queue. An ordered one runs its commands in the order given.

        `priority` is that of its kernels. `on_error` replaces the device's. With `discard`, its
        commands return nothing that can be awaited. A submission that it refuses with an
        `aioze.Error`, as it does past `max_pending`, goes to the `fallback` queue.

        It raises `UnsupportedError` for a priority on a device that has none.
        """
        if isinstance(ordered, str) and ordered in PRIORITIES:
            message = f"{ordered!r} was taken as ordered=True; write priority={ordered!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=outside_aioze())
        return Queue(self, bool(ordered), priority, on_error, bool(discard), max_pending, fallback)

    def graph(self) -> Graph:
        """A new graph: it records commands, to be replayed. Making one raises nothing."""
        return Graph(self)

    async def capture(
        self,
        function: Callable[..., Any],
        *examples: Any,
        library: Literal["torch", "cupy", "numpy"] = "torch",
        batch_sizes: Iterable[int] | None = None,
    ) -> Model:
        """Make a `Model`, for `apply`, of a function that takes and returns the library's arrays.

        The examples are arrays or buffers with the inputs' shapes and dtypes. With `batch_sizes`,
        the first axis may be anything up to the largest. On NVIDIA the function is recorded as CUDA
        graphs, or else a warning says why not. Elsewhere it is called each time.

        It raises what the function does on the examples, and `UnsupportedError` for a library that
        is missing or does not suit the device. Cancelling ends only the wait.

        `library` is "torch", "cupy" on NVIDIA, or "numpy" elsewhere. There may be 256 batch sizes,
        of up to 1,048,576 rows. A recorded model pads a batch with zeros to the next size. During a
        recording, some releases of PyTorch refuse to draw random numbers on the GPU.
        """
        from .models import capture  # Few programs need it.

        return await capture(self, function, examples, library, batch_sizes)

    def event(self) -> Event:
        """An operation that ends when the host calls its `set` or `fail`.

        It raises `ClosedError` or `DeviceLostError` for the device, and `OverloadedError` past
        `max_pending`. Cancelling an await of the event ends only that wait.
        """
        command = Outside()
        self._scheduler.adopt(command, sys._getframe(1))
        return Event(command)

    def watch(self, event: Any) -> Operation[None]:
        """An operation that ends with other code's work.

        It takes a CUDA stream or event of PyTorch or CuPy, or any stream with `__cuda_stream__`,
        and stands for the work that is in it now. An int is a host-visible `ze_event_handle_t`,
        which must not be reset or destroyed until the operation is done or withdrawn.

        It raises `TypeError` for any other object, `ValueError` for a stream of another GPU or one
        that is capturing a graph, and `UnsupportedError` for a CUDA stream or event on a device
        that is no NVIDIA GPU. Cancelling an await of the operation ends only that wait.

        The stream may be destroyed after the call, and the CUDA event recorded again.
        """
        context, mark = self._lifetime.context, None
        if isinstance(event, SupportsIndex):
            handle = ffi.cast("ze_event_handle_t", count(event, "the event's handle", 1, 2**64 - 1))
        else:
            from .._memory.cuda import mark_of

            self._scheduler.admit()
            mark = mark_of(context.hardware, event)
            handle = mark.event
        command = Foreign(handle, mark)
        self._scheduler.adopt(command, sys._getframe(1))
        return Operation(command)

    @property
    def native_handles(self) -> NativeHandles:
        """Its Level Zero handles. They last until it is closed, and stay aioze's to destroy."""
        self._scheduler.check_usable()
        context = self._lifetime.context
        handles = context.hardware.driver, context.hardware.device, context.handle
        return NativeHandles(context.api.path, *(as_number(h) for h in handles))

    async def timestamps(self) -> Timestamps:
        """Read the host's clock and the device's at one moment.

        It raises `UnsupportedError` if the device has no timestamps. Cancelling ends only the wait.
        """
        scheduler = self._scheduler
        scheduler.poller.check_loop()
        scheduler.check_usable()
        return await self._runtime.threads.run(
            partial(read_clocks, self._lifetime.context.hardware)
        )

    async def settled(self, *buffers_or_arrays: Any) -> None:
        """Wait for every pending command that touches these.

        It raises none of their failures, and cancelling ends only the wait.
        """
        scheduler = self._scheduler
        scheduler.poller.check_loop()
        buffers_or_arrays = tuple(x._pixels if type(x) is Image else x for x in buffers_or_arrays)
        for each in buffers_or_arrays:
            if isinstance(each, Buffer) and each._allocation.owner.poller is not scheduler.poller:
                raise RuntimeError(
                    "the buffer belongs to a device of another event loop; wait for it there"
                )
        regions = [
            each._region if isinstance(each, Buffer) else footprint(each, scheduler.poller)[0]
            for each in buffers_or_arrays
        ]
        touched = [region.touched_by_host() for region in regions if region.nbytes]
        commands = scheduler.conflicts((), touched)
        refuse_deadlock(commands, "settled()")
        await scheduler.poller.checkpoint()
        await wait_for_ends(commands)

    async def drain(self) -> None:
        """Wait for the commands that are pending now, on the device and on its queues.

        Then raise, in an `ExceptionGroup`, the failures that were logged because nothing saw them.
        Cancelling ends only the wait.
        """
        await wait_for_pending(self._scheduler, self._scheduler.own_queue)
        self._scheduler.failures.flush()
        self._raise_logged_failures()

    def _raise_logged_failures(self) -> None:
        if kept := self._scheduler.failures.kept:
            raise failures.group("operations failed, and nothing awaited them", kept)

    async def aclose(self) -> None:
        """Refuse new commands, wait for pending ones, and release everything.

        Then it raises, in an `ExceptionGroup`, the failures that were logged because nothing saw
        them. If it is cancelled, it withdraws what has not started and waits at most a second
        more.
        """
        # In a `finally` block, asyncio's cancellation shows only as the exception being handled.
        handled = sys.exception()
        interrupted = (
            handled is not None
            and not isinstance(handled, Exception | GeneratorExit)
            and self._scheduler.poller.on_loop()
            and self._scheduler.poller.loop.is_ending_task(handled)
        )
        await self._close(handled if interrupted else None)

    async def _close(self, exception: BaseException | None) -> None:
        """Close the device. `exception` is the one that is ending the caller's block, if any.

        With an exception, commands that have not started are withdrawn, and no failure is raised in
        its place. After a cancellation or a `KeyboardInterrupt`, the wait is also cut short.
        """
        lifetime, scheduler = self._lifetime, self._scheduler
        if not lifetime.closed:
            if scheduler.poller.forked:
                # It may be the child's `sys.exit()`, which must get through.
                if exception is not None:
                    return
            elif not scheduler.poller.on_loop() and scheduler.poller.loop.is_closed():
                return  # The end of its loop has closed the device.
            scheduler.poller.check_loop()
            if exception is None:
                refuse_deadlock(list(scheduler.pending), "closing the device")
            lifetime.warns_if_dropped = False
            lifetime.begin_closing(abort=exception is not None)
            try:
                if isinstance(exception, Exception | None) and not scheduler.engines.interrupted:
                    await lifetime.wait_closed()
            except BaseException as interruption:
                if isinstance(interruption, GeneratorExit):
                    lifetime.outlive_loop()
                    raise
                await self._close_in_haste()
                if exception is None:
                    raise
            else:
                await self._close_in_haste()
        if exception is None:
            self._raise_logged_failures()

    async def _close_in_haste(self) -> None:
        """Unless the device is closed by now, withdraw what has not started and wait for a moment.

        The closing goes on in the background after that, even if the loop ends.
        """
        if self._lifetime.closed:
            return
        import anyio  # Opening the device has loaded it.

        try:
            self._lifetime.begin_closing(abort=True)
            with anyio.move_on_after(_GRACE, shield=True):
                await self._lifetime.wait_closed()
        finally:
            self._scheduler.failures.report_all()
            self._lifetime.outlive_loop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, GeneratorExit) and not self._scheduler.poller.on_loop():
            self._lifetime.outlive_loop()  # The collector is closing a coroutine of a dead loop.
        else:
            await self._close(error)

    @finalizer
    def __del__(self) -> None:
        lifetime = self._lifetime
        if self._scheduler.closing or lifetime.poller.forked:
            return
        lifetime.poller.post(partial(lifetime.begin_closing, abort=False))
        lifetime.outlive_loop()
        lifetime.warn_if_open(self)

    def __repr__(self) -> str:
        return (
            f"<aioze.Device {self.info.id} {self.info.name!r}{' closed' * self._scheduler.closing}>"
        )

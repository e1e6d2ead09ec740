"""Orders a buffer's commands with the other libraries that it is exported to."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .._engine.dispatcher import Report, Step
from .._errors import Error
from .._loop.exiting import delaying_exit
from .._loop.poller import Poller
from .._loop.workers import in_background
from .._memory.allocation import Allocation
from .._memory.region import Region
from .._order import validity
from .._order.deadlocks import enclosing_tasks
from .._order.hazards import Ledger
from .._order.scheduler import Scheduler
from .._ze.library import Handle
from .events import Outside, watching

if TYPE_CHECKING:
    from .._ze.sycl import QueuedWork

_PENDING = (
    "commands on the buffer are pending, and an export cannot wait; "
    "await device.settled(buffer) first"
)


def _is_held_by_caller(region: Region, writes: bool) -> bool:
    """Whether the caller is a host task whose turn it is to use these bytes."""
    return any(
        region.overlaps(held) and held.low <= region.low and region.high <= held.high
        for task in enclosing_tasks()
        for held in (*task.writes, *(() if writes else task.reads))
    )


def check_settled(scheduler: Scheduler, region: Region, writes: bool, arrived: object) -> None:
    """Raise unless the bytes may be used now. A reader need not wait for other readers.

    `arrived` is a command that has ended on the device, although the loop may not have heard.
    Any thread may ask. It only reads the loop's state.
    """
    if _is_held_by_caller(region, writes):
        return
    assert region.allocation is not None
    try:
        touched = [region.touched_by_host()]
        pending = scheduler.conflicts((), touched) if writes else scheduler.conflicts(touched, ())
        failure = validity.spoiler(region) if region.allocation.damage else None
    except (LookupError, RuntimeError, AttributeError):
        if scheduler.poller.on_loop():
            raise
        raise BufferError(_PENDING) from None  # The loop was changing that very record.
    if any(command is not arrived for command in pending):
        raise BufferError(_PENDING)
    if failure is not None:
        raise BufferError(
            "a failed command left the buffer's bytes invalid; overwrite them with memcpy or fill"
        ) from failure.root


def _wait_in_thread(
    poller: Poller, find: Callable[[], QueuedWork], ended: Callable[[Exception | None], None]
) -> None:
    """Each wait has a thread of its own, so that no host task and no other wait holds it up."""

    def work() -> None:
        outcome = partial(ended, None)
        try:
            with delaying_exit():
                queued = find()
            queued.wait(delaying_exit)  # An exit waits for one poll, and not for the work.
        except Exception as error:
            outcome = partial(ended, error)
        poller.post(outcome)

    if not in_background(work):
        work()  # That blocks the loop, which would otherwise wait for ever.


class AwaitedOnHost(Outside):
    """A command that ends with the work of a library that runs on SYCL."""

    __slots__ = ("_queued",)

    def __init__(self, queued: QueuedWork) -> None:
        super().__init__()
        self._queued = queued

    def begin(self) -> None:
        _wait_in_thread(self.scheduler.poller, lambda: self._queued, self.end)


def _hold(allocation: Allocation) -> None:
    if allocation.ledger is None:
        allocation.ledger = Ledger()
    allocation.holds += 1


def _let_go(allocation: Allocation) -> None:
    allocation.holds -= 1
    if allocation.dropped and not allocation.holds:
        allocation.owner.release(allocation)


class _Hold(Step):
    """Keeps memory from being reused until an event has fired. `owner` keeps that event."""

    def __init__(
        self, scheduler: Scheduler, allocation: Allocation, event: Handle, owner: object
    ) -> None:
        super().__init__()
        self._allocation, self._owner = allocation, owner
        _hold(allocation)
        scheduler.dispatcher.publish(self, scheduler.native, watching(event), [], False)

    def succeeded(self) -> None:
        _let_go(self._allocation)

    def reported(self, report: Report) -> None:
        # An error has ended the CUDA context, with all work in it. The next command reports that.
        self.succeeded()


def outlast_default_stream(scheduler: Scheduler, allocation: Allocation) -> None:
    """PyTorch and CuPy let go of an array as soon as the kernels that use it are in a stream.

    Only the default one can be waited for: any other may be destroyed by now.
    """
    from .._memory.cuda import DEFAULT_STREAM, gpu_of  # Few programs need these.
    from .._ze.sycl import QueuedWork

    if (gpu := gpu_of(allocation.owner.hardware)) is None:
        _hold(allocation)
        # A new thread has the default stream. The libraries report their own queues' failures.
        find = partial(QueuedWork, allocation.owner.hardware)
        _wait_in_thread(scheduler.poller, find, lambda _: _let_go(allocation))
        return
    try:
        mark = gpu.mark(DEFAULT_STREAM)
    except Error:
        return  # The context is lost, or the stream cannot be used while another is captured.
    _Hold(scheduler, allocation, mark.event, mark)

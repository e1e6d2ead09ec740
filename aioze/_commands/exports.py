"""Orders a buffer's commands with the other libraries that it is exported to."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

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
from .events import EventWatch, Outside

if TYPE_CHECKING:
    from .._ze.sycl import QueuedWork

_PENDING = (
    "commands on the buffer are pending, and an export cannot wait; "
    "await device.settled(buffer) first"
)


def _is_held_by_caller(region: Region, writes: bool) -> bool:
    """Whether the caller is a running host task that was given this access to these bytes."""
    return any(
        region.overlaps(held) and held.low <= region.low and region.high <= held.high
        for task in enclosing_tasks()
        for held in (*task.writes, *(() if writes else task.reads))
    )


def check_settled(scheduler: Scheduler, region: Region, writes: bool, arrived: object) -> None:
    """Raise `BufferError` unless another library may use the bytes now.

    A reader need not wait for other readers. `arrived` is a command that has ended on the device,
    although the loop may not have heard. Any thread may call this, as it only reads the loop's
    state.
    """
    if _is_held_by_caller(region, writes):
        return
    assert region.allocation is not None
    try:
        touched = [region.touched_by_host()]
        pending = scheduler.conflicts((), touched) if writes else scheduler.conflicts(touched, ())
        failure = validity.failure_in(region) if region.allocation.damage else None
    except (LookupError, RuntimeError, AttributeError):
        if scheduler.poller.on_loop():
            raise
        raise BufferError(_PENDING) from None  # The loop was changing that very ledger.
    if any(command is not arrived for command in pending):
        raise BufferError(_PENDING)
    if failure is not None:
        raise BufferError(
            "a failed command left the buffer's bytes invalid; overwrite them with memcpy or fill"
        ) from failure.root


def _wait_in_thread(
    poller: Poller, find_work: Callable[[], QueuedWork], ended: Callable[[Exception | None], None]
) -> None:
    """Wait for a SYCL library's queued work off the loop, and then call `ended` on the loop.

    Each wait has a thread of its own, so that no host task and no other wait holds it up.
    """

    def wait() -> None:
        outcome = partial(ended, None)
        try:
            with delaying_exit():
                queued = find_work()
            queued.wait(delaying_exit)  # An exit waits for one poll, and not for the work.
        except Exception as error:
            outcome = partial(ended, error)
        poller.post(outcome)

    if not in_background(wait):
        wait()  # There is no thread. Blocking the loop is better than a wait that never ends.


class AwaitedOnHost(Outside):
    """A command that ends with the work of a library that runs on SYCL."""

    __slots__ = ("_queued",)

    def __init__(self, queued: QueuedWork) -> None:
        super().__init__()
        self._queued = queued

    def begin(self) -> None:
        _wait_in_thread(self.scheduler.poller, lambda: self._queued, self.end)


def hold_memory(allocation: Allocation) -> None:
    """Keep an allocation from being reused or freed, as a pending command does."""
    if allocation.ledger is None:
        allocation.ledger = Ledger()
    allocation.uses += 1


def let_go_of_memory(allocation: Allocation) -> None:
    """Undo `hold_memory`, and release the allocation if the user has dropped it meanwhile."""
    allocation.uses -= 1
    if allocation.dropped and not allocation.uses:
        allocation.owner.release(allocation)


def outlast_default_stream(scheduler: Scheduler, allocation: Allocation) -> None:
    """Keep exported memory from being reused until the default stream's current work has ended.

    PyTorch and CuPy let go of an array as soon as the kernels that use it are in a stream. Only the
    default stream can be waited for: any other may have been destroyed by now.
    """
    from .._memory.cuda import DEFAULT_STREAM, gpu_of  # Few programs need these.
    from .._ze.sycl import QueuedWork

    if (gpu := gpu_of(allocation.owner.hardware)) is None:
        hold_memory(allocation)
        # In a new thread, the current stream is the default one. An error is ignored here, since
        # the libraries report the failures of their own queues.
        find_work = partial(QueuedWork, allocation.owner.hardware)
        _wait_in_thread(scheduler.poller, find_work, lambda _: let_go_of_memory(allocation))
        return
    try:
        mark = gpu.mark(DEFAULT_STREAM)
    except Error:
        return  # The context is lost, or the stream cannot be used while another is captured.
    hold_memory(allocation)
    EventWatch(scheduler, mark.event, mark, partial(let_go_of_memory, allocation))

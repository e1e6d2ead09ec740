"""What stands behind a `Pipe`: its memory, its launches, and the tasks that wait on it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from .._discovery.drivers import exit_hooks
from .._engine.holds import Hold
from .._errors import ClosedError, Error, UnsupportedError, copy_of
from .._loop.poller import Sleepers, wake
from .._memory import pipe_slots as protocol
from .._memory.buffer import Buffer
from .._memory.pipe_slots import PipeSlots
from .._order.command import Command
from .._order.deadlocks import refuse_deadlock
from .._order.operation import Operation
from .._order.scheduler import Scheduler

_POLL_EVERY_TURN_FOR = 300e-6
"""For this many seconds after the latest item, a waiting task polls in each turn of the loop."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-3, 5e-3
_PAUSE_PER_IDLE_SECOND = 1 / 16

_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


@exit_hooks.append
def _close_at_exit() -> None:
    """Let the kernels that wait on pipes end, since a driver may wait for them as it unloads."""
    for channel in list(_channels):
        if not channel.poller.forked:
            channel.release_kernels()


class _LaunchListener:
    """Tells a channel when a launch is done.

    It sits among the launch's sleepers, so it has the two methods of a future that `wake` calls.
    """

    def __init__(self, channel: Channel, launch: Command) -> None:
        self._channel: Channel | None = channel
        self._launch = launch

    def done(self) -> bool:
        """Return True to be passed over: the launch is not done, or the channel was told."""
        return self._channel is None or not self._launch.done

    def set_result(self, result: None) -> None:
        channel, self._channel = self._channel, None
        assert channel is not None
        channel.note_end(self._launch)
        del self._launch  # The launch holds this object, so this breaks a cycle.


class Channel:
    """The state that a `Pipe` shares with the launches that take it, which keep it alive.

    Only the loop touches it, except through `release_kernels`.
    """

    def __init__(
        self, scheduler: Scheduler, slots: PipeSlots, state: Buffer, words: Buffer, is_live: bool
    ) -> None:
        self.scheduler, self.poller = scheduler, scheduler.poller
        self.slots, self.state, self.words = slots, state, words
        """A kernel is given `state`, which points to `words`, the memory behind `slots`."""
        self.is_live = is_live
        """Whether the host sees items while a kernel runs, and not only once it has ended."""
        self.hold: Hold | None = None
        """On NVIDIA, this puts off the driver calls that would wait for a kernel which waits on the
        pipe. It is taken while the pipe is open and one of its launches is published."""
        self.closed = False
        self._launches: dict[Command, Operation[None]] = {}
        """The launches that are not done. Holding their operations keeps their failures from being
        reported as unseen."""
        self._failed_launch: Operation[None] | None = None
        """The first launch that failed, which has broken the pipe."""
        self._loss: Error | None = None
        self._has_ended_launch = False
        """Whether a launch has ended since `read` last found nothing."""
        self._sleepers: Sleepers = {}
        self._cancel_timer: Callable[[], object] | None = None
        self._active_at = 0.0
        """When an item or a launch last came, by `perf_counter`."""
        _channels.add(self)

    # Launches

    def enrol(self, launch: Command) -> None:
        """Keep track of a launch that has been submitted with the pipe, until it is done."""
        self._launches[launch] = Operation(launch)
        sleepers: dict[Any, None] = launch.sleepers if launch.sleepers is not None else {}
        sleepers[_LaunchListener(self, launch)] = None
        launch.sleepers = sleepers
        self.note_activity()
        wake(self._sleepers)

    def note_start(self) -> None:
        """Take the hold, since a launch is about to be published."""
        if self.hold is not None and not self.closed:
            self.hold.take()

    def note_end(self, launch: Command) -> None:
        operation = self._launches.pop(launch)
        self._has_ended_launch = True
        if launch.failure is not None and self._failed_launch is None:
            self._failed_launch = operation
            self.close()
        following = next(iter(self._launches), None)
        if self.hold is not None and (following is None or following.number < 0):
            self.hold.release()
        wake(self._sleepers)

    # Closing

    def release_kernels(self) -> None:
        """Let waiting kernels end. Once the loop has stopped, any thread may call this."""
        self.slots.close()
        if self.hold is not None:
            self.hold.release()

    def close(self, loss: Error | None = None) -> None:
        if not self.closed:
            self.closed, self._loss = True, loss
            self.release_kernels()
            wake(self._sleepers)

    def is_closed(self) -> bool:
        return self.closed or self.slots.is_closed_by_kernel()

    def misuse(self) -> Exception | None:
        """Return the error for what a kernel has done wrong with the pipe, or None."""
        fault, size = self.slots.fault()
        if fault == protocol.WRONG_SIZE:
            return TypeError(
                f"a kernel used the pipe for items of another size, {size} bytes; give the pipe "
                "the dtype of the kernel's items"
            )
        if fault == protocol.WRONG_WAY:
            return TypeError(
                "a kernel used the pipe the wrong way: it may write only to one that was made with "
                "to='host', and read only from one that was made with to='device'"
            )
        if fault == protocol.CANNOT_WAIT:
            name = self.scheduler.engines.context.hardware.name
            return UnsupportedError(
                f"a kernel was to wait for room in the pipe, and {name} lacks the capability "
                "'live_pipes'; use aioze_pipe_try_write, or a larger capacity"
            )
        return None

    def failure(self) -> BaseException | None:
        """Return why the pipe is broken, or None. A launch's failure then counts as seen."""
        if self._failed_launch is not None:
            return self._failed_launch.exception()
        return self.misuse() if self._loss is None else copy_of(self._loss)

    def closed_error(self) -> ClosedError:
        whose = "pipe's device" if self.scheduler.closing else "pipe"
        return ClosedError(f"the {whose} is closed")

    # Items

    def note_activity(self) -> None:
        self._active_at = perf_counter()

    def _may_read(self) -> bool:
        return self.is_live or self._has_ended_launch

    def read(self) -> NDArray[Any] | None:
        """Copy out the items that have arrived, or return None if there are none."""
        if self._may_read() and self.slots.has_arrivals() and len(items := self.slots.read()):
            self.note_activity()
            # This reader may leave items to other tasks, whose timer looks only in the pipe slots.
            wake(self._sleepers)
            return items
        self._has_ended_launch = False
        return None

    def is_exhausted(self) -> bool:
        """Whether no more items can come. Ask once `read` has found none."""
        if self._launches:
            return self.is_live and self.slots.is_read_to_end()
        return self.is_closed() or self.misuse() is not None

    # Waiting

    async def wait(self, has_changed: Callable[[], object]) -> None:
        """Return when the pipe may have changed.

        Nothing tells the host of a kernel's writes, so while a kernel may be running, a timer polls
        `has_changed`.
        """
        poller = self.poller
        if self._launches and self.scheduler.domain.host_tasks:
            refuse_deadlock([next(iter(self._launches))], "waiting on this pipe")
        if self.is_live and self._launches:
            if not self._sleepers and perf_counter() - self._active_at < _POLL_EVERY_TURN_FOR:
                await poller.loop.checkpoint()
                return
            if self._cancel_timer is None:
                self._set_timer(has_changed)
        try:
            await poller.suspend(self._sleepers)
        finally:
            if not self._sleepers and self._cancel_timer is not None:
                self._cancel_timer()
                self._cancel_timer = None

    def _set_timer(self, has_changed: Callable[[], object]) -> None:
        def check() -> None:
            self._cancel_timer = None
            if has_changed() or self.slots.is_closed_by_kernel() or not self._launches:
                wake(self._sleepers)
            else:
                self._set_timer(has_changed)

        pause = (perf_counter() - self._active_at) * _PAUSE_PER_IDLE_SECOND
        pause = min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._cancel_timer = self.poller.loop.call_later(pause, check)

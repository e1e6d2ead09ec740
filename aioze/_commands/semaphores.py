"""Waits for semaphores, and signals. The dispatcher does both on the host, with no lane."""

from __future__ import annotations

from typing import SupportsIndex

from .._engine.phases import pack_head
from .._errors import ClosedError, Error, name_given
from .._memory.semaphores import Counter, Semaphore
from .._native._binding import lib
from .._order.command import Command, QueueState
from .._order.failures import Failure
from .._settings import count
from .runtime import Runtime

_LARGEST_VALUE = 2**64 - 1


class _SemaphoreCommand(Command):
    __slots__ = ("_value",)

    action: int

    def __init__(self, runtime: Runtime, semaphore: Semaphore, value: SupportsIndex) -> None:
        if not isinstance(semaphore, Semaphore):
            raise TypeError(f"{self.title} takes a Semaphore, not {name_given(semaphore)}")
        self._value = count(value, "a semaphore's value", 0, _LARGEST_VALUE)
        counter = semaphore._open_counter()
        if semaphore._owner is not runtime.allocator:
            raise ValueError(
                f"{self.title} was given a semaphore of another device; attach its share()"
            )
        subject = counter.address, self.action, self._value
        super().__init__((), (), pack_head(lib.AIOZE_DO_WATCH, 0, 0, 0, *subject, 0), counter)
        self.events_time_work = False


class Signal(_SemaphoreCommand):
    __slots__ = ()

    title = "signal_semaphore"
    action = lib.AIOZE_SEMAPHORE_SIGNAL


class Wait(_SemaphoreCommand):
    """A wait for a semaphore.

    Something outside aioze ends it. So it is also listed with the scheduler's outside commands,
    which a closing device gives up.
    """

    __slots__ = ("_outside",)

    title = "wait_semaphore"
    action = lib.AIOZE_SEMAPHORE_WAIT

    def __init__(self, runtime: Runtime, semaphore: Semaphore, value: SupportsIndex) -> None:
        super().__init__(runtime, semaphore, value)
        self._outside: QueueState = runtime.scheduler.external_queue

    def advance(self) -> None:
        if not self.done:
            self._outside.pending[self] = None
        super().advance()

    def finish(self, error: BaseException | None) -> None:
        self._outside.pending.pop(self, None)
        super().finish(error)

    def abort(self, failure: Failure) -> None:
        self._outside.pending.pop(self, None)
        super().abort(failure)

    def give_up(self, error: Error) -> None:
        scheduler = self.scheduler
        if self.done or scheduler.is_lost:  # A loss ends it as it does any other command.
            return
        counter: Counter = self.keep_alive
        if counter.has_reached(self._value):
            return
        if self.number < 0 or scheduler.dispatcher.withdraw([self]):
            closed = ClosedError(f"the device was closed before the semaphore was at {self._value}")
            # Like a withdrawal, this failure is never reported. Unlike one, it halts an ordered
            # queue, whose next commands would use data that has not come, and signal that they had.
            self.abort(Failure(closed, scheduler.failures, self.queue))


def plan_wait_semaphore(runtime: Runtime, semaphore: Semaphore, value: SupportsIndex) -> Command:
    return Wait(runtime, semaphore, value)


def plan_signal_semaphore(runtime: Runtime, semaphore: Semaphore, value: SupportsIndex) -> Command:
    return Signal(runtime, semaphore, value)

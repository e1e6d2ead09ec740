"""Publishes steps to the native dispatcher, and tells each step how it ended.

`_native/host/dispatcher.h` has the states of a step, and says which thread does what.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeAlias

from .._cores import usable_cores
from .._loop.poller import Polled, Poller
from .._native._binding import ffi, lib
from .._ze.library import Handle

Report: TypeAlias = Any
"""A `struct aioze_report`. The next report overwrites it."""

SPARE_CORES = 4
"""With fewer cores, a thread that spins would take the core of the loop or of a kernel."""
_MOST_COPY_THREADS = 12
_SLICE = 300e-6  # One poll goes on delivering news for this many seconds.
_NEWS, _DEVICE_NEWS = lib.AIOZE_NEWS, lib.AIOZE_DEVICE_NEWS
_publish, _poll = lib.aioze_publish, lib.aioze_poll


class Step:
    """Work that the dispatcher can run. The dispatcher holds it from its publishing to its end."""

    def __init__(self) -> None:
        self.number = -1
        """The step's number in the dispatcher, or -1 while the step is not there."""

    def succeeded(self) -> None:
        """Hear that the step has succeeded, on a device that times nothing."""
        raise NotImplementedError

    def reported(self, report: Report) -> None:
        """Hear that the step was timed, has failed, was lost or was returned."""
        raise NotImplementedError


class Dispatcher(Polled):
    """Runs the steps of all of one loop's devices. Only that loop may call it, unless noted."""

    def __init__(self, poller: Poller) -> None:
        super().__init__()
        self.poller = poller
        self.devices: list[Callable[[], None]] = []
        """For each open device, what to call when some device was lost or wants a lane."""
        self.linger = 0
        """The nanoseconds for which the next publishing also waits for news. Beside a busy Python
        thread, that spares a second C call, which would wait a switch interval for the GIL."""
        self.has_lingered = False
        """Whether a publishing has waited and brought news."""
        self._steps: list[Step | None] = []
        """The published steps, by number."""
        self._unused_numbers: list[int] = []
        self._news = ffi.new("int32_t[]", _NEWS)
        self._delivered = self._collected = 0
        """How many items of `_news` have been dealt with, and how many it holds."""
        self._report = ffi.new("struct aioze_report *")
        cores = usable_cores()
        threads = min(_MOST_COPY_THREADS, max(1, cores - 1))
        self.native = lib.aioze_dispatcher_new(poller.fd, self._news, threads, cores >= SPARE_CORES)
        if not self.native:
            raise OSError("cannot start the threads of aioze's dispatcher")

    def publish(
        self, step: Step, device: Handle, program: bytes, after: list[int], may_be_recalled: bool
    ) -> bool:
        """Hand a step over, as `aioze_publish` does. Return False if memory is short."""
        if self._unused_numbers:
            number = self._unused_numbers.pop()
            self._steps[number] = step
        else:
            number = len(self._steps)
            self._steps.append(step)
        step.number = number
        self.unfinished += 1
        patience = self.linger if self._delivered == self._collected else 0
        self.linger = 0
        self.poller.watch()
        count: int = _publish(
            device, number, program, len(program), after, len(after), patience, may_be_recalled
        )
        if count < 0:
            self._forget(number)
        elif count:
            self._delivered = 0
            self._collected = count
            self.has_lingered = True
        return count >= 0

    def _forget(self, number: int) -> Step | None:
        """Free a number, and return its step unless that was disowned."""
        step, self._steps[number] = self._steps[number], None
        if step is not None:
            step.number = -1
        self._unused_numbers.append(number)
        self.unfinished -= 1
        return step

    def withdraw(self, steps: list[Any]) -> bool:
        """Take all of these published steps back unless one has started, and return if so.

        The steps hear nothing of that, so the caller ends them.
        """
        numbers = [step.number for step in steps]
        if not lib.aioze_withdraw(self.native, numbers, len(numbers)):
            return False
        for step in steps:
            self.disown(step)
        return True

    def disown(self, step: Step) -> None:
        """Tell the step nothing more. Its number stays in use until its news has come."""
        if step.number >= 0 and self._steps[step.number] is step:
            self._steps[step.number] = None
        step.number = -1

    def poll(self, patience: int) -> bool:
        """Deliver news, waiting for some as `aioze_poll` does. Return whether there was any."""
        if self._delivered == self._collected:
            self._delivered = self._collected = 0
            self._collected = _poll(self.native, patience)
            if not self._collected:
                return False
        deadline = perf_counter() + _SLICE
        while self._delivered < self._collected:
            item = self._news[self._delivered]
            self._delivered += 1
            self._deliver(item)
            is_full = self._delivered == self._collected == _NEWS
            # Only a report or a refill takes long enough to be worth a look at the clock.
            if (is_full or item & 1) and perf_counter() > deadline:
                break
            if is_full:
                self._delivered = self._collected = 0
                self._collected = _poll(self.native, 0)
        return True

    def _deliver(self, item: int) -> None:
        if item == _DEVICE_NEWS:
            for read_news in self.devices.copy():
                read_news()
            return
        number = item >> 1
        has_report = bool(item & 1)
        if has_report:
            lib.aioze_take_report(self.native, number, self._report)
        step = self._forget(number)
        if step is None:
            return
        if has_report:
            step.reported(self._report)
        else:
            step.succeeded()

    def hand_over(self) -> bool:
        return self._delivered == self._collected and bool(lib.aioze_hand_over(self.native))

    def stop(self, waits: bool) -> None:
        lib.aioze_dispatcher_stop(self.native, waits)

    def close(self) -> None:
        lib.aioze_dispatcher_end(self.native)
        # The C struct may be freed only now that its threads have ended.
        self.native = ffi.gc(self.native, lib.aioze_dispatcher_free)
        self._steps.clear()
        self._delivered = self._collected = self.unfinished = 0


def dispatcher_of(poller: Poller) -> Dispatcher:
    """Return the loop's dispatcher, started if this is its first use. Call it on the loop."""
    if not isinstance(poller.polled, Dispatcher):
        poller.polled = Dispatcher(poller)
    return poller.polled

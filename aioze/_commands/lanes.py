"""Lanes: command lists, each a bounded FIFO with a line on the host in front of it."""

from __future__ import annotations

from collections import deque
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from .._errors import DeviceLostError, Error, copy_of
from .._memory.staging import Strip
from .._native._binding import lib
from .._ze.hardware import QueueGroup
from .._ze.library import Api, Handle, text
from .._ze.lists import Route
from .feeder import Feeder, make_feeder
from .timing import Stopwatch

if TYPE_CHECKING:
    from .engines import Engines

WAITING, QUEUED, RUNNING, ENDED = range(4)

DEPTH = 256
"""The commands on one list. CUDA blocks an append at about 1,000, and Intel's driver never does."""
_SPARE_EVENTS = 4
_LOOK_EVERY = 16
_DOUBTED_AT_ONCE = 16  # Skipping is slow, and a long line must not hold up the loop.
_MAX_PATTERNS = 128
"""Fills between synchronizes, each of which leaves a pattern buffer behind in Intel's driver."""


class _UnresponsiveError(DeviceLostError):
    """aioze has given up on the device, although the driver has not."""


def ring_error(api: Api, ring: Handle, description: str | None = None) -> Error:
    """The exception for the ring's call that last failed."""
    call = text(lib.aioze_ring_failed_call(ring))
    return api.error(call, lib.aioze_ring_failure(ring), description)


class Job:
    """One append."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self.state = WAITING
        self.staged = 0
        """The bytes of staging that it needs."""
        self.migrates = False
        """Whether the append may block to move shared memory."""
        self.patterned = False
        self.executes = False
        """Whether it runs a recorded list."""
        self.stamped = True
        """Whether its event times the work itself, and not a barrier after it."""
        self.times: list[float] | None = None
        """While profiling: when it was submitted, was started and ended, as far as is known."""

    def append(self, ring: Handle, staging: int) -> int:
        """Return the driver's result."""
        raise NotImplementedError

    def offer(self, feeder: Feeder) -> bool:
        """Return whether the feeder has taken it."""
        feeder.end_run()
        return False

    def appended(self, lane: Lane) -> None:
        pass

    def taken_back(self) -> None:
        """It counted as appended, but the feeder never got it to the driver."""

    def reconsider(self) -> bool:
        """End without running if what it followed has failed since, and say so."""
        return False

    def fired(self, error: BaseException | None) -> None:
        """The device is done with it."""
        raise NotImplementedError


class _Refused(Job):
    """Stands in for a job whose append failed, until the device cannot be running part of it."""

    __slots__ = ("_error", "_job")

    def __init__(self, job: Job | None, error: Error) -> None:
        super().__init__()
        self.staged = 0 if job is None else job.staged
        self._job = job
        self._error = error

    def fired(self, error: BaseException | None) -> None:
        if self._job is not None:
            self._job.fired(error or self._error)


class Lane:
    def __init__(self, engines: Engines, group: QueueGroup, route: Route) -> None:
        self.ring: Handle = None
        self.linger: Handle = None
        self.feeder: Feeder | None = None
        self.route = route
        self.engine = route.ordinal, route.engine
        self.computes = group.computes
        self.max_pattern = group.max_pattern
        self.appends = 0
        self.running: deque[Job] = deque()
        self.backlog: deque[Job] = deque()
        self.lent = False
        """Whether a thread is using the list."""
        self.paused = False
        """Whether a thread is using the device's kernels."""
        self._api = engines.context.api
        self._engines = engines
        self._poller = engines.poller
        self._batched = route.batched
        self._stopwatch = None if engines.clock is None else Stopwatch(engines.clock)
        self._staged: deque[tuple[Job, int]] = deque()
        self._limit = 0
        """Zero while the list must take nothing: it is not open, lent, draining, or lost."""
        self._patterns = self._retired = self._passed = self._withdrawn = 0
        self._doubted = 0
        """How many at the front of the backlog may have followed a launch that was refused late."""
        self._unsent = False

    def open(self) -> None:
        """This blocks. A lane that is not opened with its device opens for its first job."""
        context = self._engines.context
        self._strip = Strip(context.allocate("host", Strip.SIZE))
        self._list, ring = context.lists.create(self.route, DEPTH + _SPARE_EVENTS)
        self.linger, self.ring = lib.aioze_ring_linger(ring), ring

    def allow_feeder(self) -> None:
        if not self._batched and self._stopwatch is None:
            self.feeder = make_feeder(self.ring, self._engines.context.hardware.driver)

    def opened(self, _: None, error: BaseException | None) -> None:
        self.lent = False
        if error is not None:
            self._fail_backlog(error)
        elif self._engines.lost is None:
            self._limit = DEPTH
            self.refill()

    def submit(self, job: Job) -> None:
        job.state = QUEUED
        # Losing the device on the way to the append ends a command.
        if (self.backlog or not self._start(job)) and job.state == QUEUED:
            self.backlog.append(job)
            if self._engines.lost is not None:
                self._poller.soon(self.abandon)
            elif self.ring is None and not self.lent:
                self.lent = True
                self._engines.threads.submit(self.open, self.opened)

    def note_withdrawal(self) -> None:
        """Such jobs are passed over when their turn comes, but that of a stuck list never does."""
        self._withdrawn += 1
        if 2 * self._withdrawn > len(self.backlog) and not self._doubted:
            self._withdrawn, queued = 0, [job for job in self.backlog if job.state == QUEUED]
            self.backlog.clear()
            self.backlog.extend(queued)

    def _start(self, job: Job) -> bool:
        if len(self.running) >= self._limit or self.paused:
            return False
        if self.feeder is not None:
            if not self.running:
                self.feeder.note_empty_list()
            elif job.offer(self.feeder):
                job.state = RUNNING
                self._record(job, None)
                self._send_soon()
                return True
            elif not self.feeder.is_idle():
                return False
        if self._batched and not self._make_room(job):
            return False
        staging = 0
        if job.staged:
            if not self._staged:
                self._strip.head = self._strip.tail = 0
            if not (staging := self._strip.take(job.staged)):
                return False
        job.state = RUNNING
        if job.times is not None:
            job.times.append(monotonic())
        if job.migrates:
            self.lent, self._limit, self.linger.patience = True, 0, 0
            lend = self._engines.lend_kernels if self.computes else self._engines.threads.submit
            lend(partial(self._append_and_send, job, staging), partial(self._returned, job))
        else:
            self._record(job, self._append(job, staging))
            if self._batched:
                self._send_soon()
        return True

    def _send_soon(self) -> None:
        if not self._unsent:
            self._unsent = True
            self._poller.soon(self.send)

    def _make_room(self, job: Job) -> bool:
        if job.executes or job.migrates:
            self.send()
        result = lib.aioze_ring_make_room(self.ring) if self._limit else lib.ZE_RESULT_NOT_READY
        if result and result != lib.ZE_RESULT_NOT_READY:
            self._engines.lose(self._last_error())
        elif result and not self.running:  # A fence fires a moment after its batch's last event.
            self._poller.soon(self.refill)
        return not result

    def send(self) -> None:
        """Pass on what was gathered, to the feeder or as a batch."""
        unsent, self._unsent = self._unsent, False
        if self.feeder is not None:
            self.feeder.send()
        elif unsent and self._engines.lost is None and (error := self._send_batch()):
            self._engines.lose(error)

    def _send_batch(self) -> Error | None:
        if not lib.aioze_ring_send(self.ring):
            return None
        # Later commands may already count on these, so they cannot fail alone.
        return _UnresponsiveError(f"a batch was refused: {self._last_error()}")

    def _append(self, job: Job, staging: int) -> Error | None:
        return self._refusal(self._last_error()) if job.append(self.ring, staging) else None

    def _append_and_send(self, job: Job, staging: int) -> Error | None:
        error = self._append(job, staging)
        return self._send_batch() or error

    def _refusal(self, error: Error) -> Error:
        if not isinstance(error, DeviceLostError) and lib.aioze_ring_fence(self.ring):
            # Nothing can tell any more when the device is done with that job's memory.
            return _UnresponsiveError(f"the device takes no commands: {self._last_error()}")
        return error

    def _last_error(self) -> Error:
        return ring_error(self._api, self.ring)

    def _returned(self, job: Job, refusal: Error | None, error: BaseException | None) -> None:
        """A thread has made an append, and gives the list back."""
        self.lent = False
        if (lost := self._engines.lost) is not None:
            job.fired(copy_of(lost))
            return
        self._limit = DEPTH
        if error is not None:
            job.fired(error)
        else:
            self._record(job, refusal)
        self.refill()

    def _record(self, job: Job, error: Error | None) -> None:
        running = self.running
        if not running:
            self._poller.watch(self)
        if error is None:
            running.append(job)
            job.appended(self)
        else:
            running.append(_Refused(None, error))
            running.append(job := _Refused(job, error))
            if isinstance(error, DeviceLostError):
                self._engines.lose(error)
                return
        if job.staged:
            self._staged.append((job, self._strip.head))
        if job.patterned and not self._batched:
            self._patterns += 1
            if self._patterns >= _MAX_PATTERNS:
                self._limit = 0

    def is_hungry(self) -> bool:
        """Whether a submission that found it full should retire now. Looking costs a call."""
        self._passed += 1
        return len(self.running) < DEPTH or not self._passed % _LOOK_EVERY

    def retire(self, patience: int = 0) -> bool:
        """End the jobs whose events have fired, waiting `patience` nanoseconds for the first."""
        running = self.running
        if self._unsent:
            self.send()
        if not running:
            return False
        if self.linger.retired:
            count, self.linger.retired = 1, 0
        else:
            count = lib.aioze_ring_retire(self.ring, len(running), patience)
        if not count:
            if self.feeder is not None and self.feeder.is_idle():  # The device is the slower side.
                self.feeder.end_run()
            return False
        if count < 0:
            if self.feeder is not None and self.feeder.was_refused():
                self._take_back(self.feeder)
            else:
                self._engines.lose(self._last_error())
            return True
        staged = self._staged
        for _ in range(count):
            job = running.popleft()
            self._retired += 1
            job.fired(None if job.times is None else self._time(job))
            if staged and staged[0][0] is job:
                self._strip.tail = staged.popleft()[1]
        if not running:
            del self._poller.busy[self]
        if self.backlog or self._patterns:
            self.refill()
        return True

    def _take_back(self, feeder: Feeder) -> None:
        """The feeder could not append the first running job, and has dropped the rest."""
        feeder.forget_refused()
        error = ring_error(self._api, self.ring, feeder.description())
        running = self.running
        for job in running:
            job.taken_back()
        refused = running.popleft()
        self.backlog.extendleft(reversed(running))
        running.clear()
        self._doubted = len(self.backlog)
        self._record(refused, self._refusal(error))

    def _start_doubted(self, job: Job) -> bool:
        """One at a time, so that each knows how all before it have ended."""
        if self.running or self.lent:
            return False
        if job.state == RUNNING:  # Nothing can count on it for an earlier one any more.
            job.state = QUEUED
        if job.state == QUEUED and not (job.reconsider() or self._start(job)):
            return False
        self._doubted -= 1
        return True

    def _time(self, job: Job) -> Error | None:
        assert self._stopwatch is not None and job.times is not None
        try:
            event = lib.aioze_ring_event(self.ring, self._retired - 1)
            self._stopwatch.read(event, job.times, job.stamped)
        except Error as error:
            return error
        return None

    def refill(self) -> None:
        if self._patterns and not self.running and not self.lent:
            self._release_patterns()
        backlog, weighed = self.backlog, 0
        while backlog:
            if weighed == _DOUBTED_AT_ONCE:
                self._poller.soon(self.refill)
                break
            job = backlog.popleft()
            if self._doubted:
                weighed += 1
                gone = self._start_doubted(job)
            else:
                gone = job.state != QUEUED or self._start(job)
            if not gone:
                backlog.appendleft(job)
                if self._engines.lost is not None:
                    self.abandon()
                break

    def _release_patterns(self) -> None:
        if self._api.has("zeCommandListHostSynchronize"):
            call, args = "zeCommandListHostSynchronize", (self._list, 0)
        elif self._patterns >= _MAX_PATTERNS:
            call, args = "zeCommandListReset", (self._list,)  # type: ignore[assignment]
        else:
            return
        self._patterns, self._limit = 0, DEPTH
        result = getattr(self._api.table, call)(*args)
        if result not in (lib.ZE_RESULT_SUCCESS, lib.ZE_RESULT_NOT_READY):
            self._engines.lose(self._api.error(call, result))

    def abandon(self) -> None:
        """Fail every job of a lost device."""
        lost = self._engines.lost
        assert lost is not None
        self._limit = self._patterns = self._doubted = 0
        if self.feeder is not None:
            self.feeder.stop()
        self._staged.clear()
        self._poller.busy.pop(self, None)
        while self.running:
            self.running.popleft().fired(copy_of(lost))
        self._fail_backlog(lost)

    def _fail_backlog(self, error: BaseException) -> None:
        for _ in range(len(self.backlog)):
            job = self.backlog.popleft()
            if QUEUED <= job.state <= RUNNING:  # It is running if it was taken back.
                job.fired(copy_of(error))

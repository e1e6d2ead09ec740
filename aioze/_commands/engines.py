"""Lanes: immediate lists, each a bounded FIFO with a line on the host in front of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from .._errors import DeviceLostError, Error, UnsupportedError
from .._loop.poller import Poller
from .._loop.workers import Workers
from .._memory.staging import Strip
from .._native._binding import lib
from .._ze.context import Context
from .._ze.hardware import QueueGroup
from .._ze.library import Handle, text

WAITING, QUEUED, RUNNING, ENDED = range(4)

DEPTH = 256
"""The commands on one list. CUDA blocks an append at about 1,000, and Intel's driver never does."""
_SPARE_EVENTS = 4
_MAX_PATTERNS = 128
"""Fills between synchronizes, each of which leaves a pattern buffer behind in Intel's driver."""


class _UnresponsiveError(DeviceLostError):
    """aioze has given up on the device, although the driver has not."""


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

    def append(self, ring: Handle, staging: int) -> int:
        """Return the driver's result."""
        raise NotImplementedError

    def appended(self, lane: Lane) -> None:
        pass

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
    def __init__(self, engines: Engines, group: QueueGroup, index: int) -> None:
        context = engines.context
        native = context.lists.create(group.ordinal, index, DEPTH + _SPARE_EVENTS)
        self.ring = native.ring
        self.linger = lib.aioze_ring_linger(native.ring)
        self.engine = group.ordinal, index
        self.max_pattern = group.max_pattern
        self.appends = 0
        self.running: deque[Job] = deque()
        self.backlog: deque[Job] = deque()
        self._list = native.handle
        self._api = context.api
        self._engines = engines
        self._poller = engines.poller
        self._strip = Strip(context.allocate("host", Strip.SIZE))
        self._staged: deque[tuple[Job, int]] = deque()
        self._limit = DEPTH
        """Zero while the list must take nothing: it is lent to a thread, draining, or lost."""
        self.lent = False
        self._patterns = 0

    def submit(self, job: Job) -> None:
        if self.backlog or not self._start(job):
            job.state = QUEUED
            self.backlog.append(job)
            if self._engines.lost is not None:
                self._poller.soon(self.abandon)

    def _start(self, job: Job) -> bool:
        if len(self.running) >= self._limit:
            return False
        staging = 0
        if job.staged:
            if not self._staged:
                self._strip.head = self._strip.tail = 0
            if not (staging := self._strip.take(job.staged)):
                return False
        job.state = RUNNING
        if job.migrates:
            self.lent, self._limit, self.linger.patience = True, 0, 0
            append = partial(self._append, job, staging)
            self._engines.threads.submit(append, partial(self._returned, job))
        else:
            self._record(job, self._append(job, staging))
        return True

    def _append(self, job: Job, staging: int) -> Error | None:
        return self._refusal() if job.append(self.ring, staging) else None

    def _refusal(self) -> Error:
        error = self._last_error()
        if not isinstance(error, DeviceLostError) and lib.aioze_ring_fence(self.ring):
            # Nothing can tell any more when the device is done with that job's memory.
            return _UnresponsiveError(f"the device takes no commands: {self._last_error()}")
        return error

    def _last_error(self) -> Error:
        call = text(lib.aioze_ring_failed_call(self.ring))
        return self._api.error(call, lib.aioze_ring_failure(self.ring))

    def _returned(self, job: Job, refusal: Error | None, error: BaseException | None) -> None:
        """A thread has made an append, and gives the list back."""
        self.lent = False
        if (lost := self._engines.lost) is not None:
            job.fired(DeviceLostError(*lost.args))
            return
        self._limit = DEPTH
        if error is not None:
            job.fired(error)
        else:
            self._record(job, refusal)
        self._refill()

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
        if job.patterned:
            self._patterns += 1
            if self._patterns >= _MAX_PATTERNS:
                self._limit = 0

    def retire(self, patience: int = 0) -> bool:
        """End the jobs whose events have fired, waiting `patience` nanoseconds for the first."""
        running = self.running
        if self.linger.retired and running:
            count, self.linger.retired = 1, 0
        else:
            count = lib.aioze_ring_retire(self.ring, len(running), patience)
        if not count:
            return False
        if count < 0:
            self._engines.lose(self._last_error())
            return True
        staged = self._staged
        for _ in range(count):
            job = running.popleft()
            job.fired(None)
            if staged and staged[0][0] is job:
                self._strip.tail = staged.popleft()[1]
        if not running:
            del self._poller.busy[self]
        if self.backlog or self._patterns:
            self._refill()
        return True

    def _refill(self) -> None:
        if self._patterns and not self.running and not self.lent:
            self._release_patterns()
        backlog = self.backlog
        while backlog:
            job = backlog.popleft()
            if job.state == QUEUED and not self._start(job):
                backlog.appendleft(job)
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
        self._limit = self._patterns = 0
        self._staged.clear()
        self._poller.busy.pop(self, None)
        while self.running:
            self.running.popleft().fired(DeviceLostError(*lost.args))
        while self.backlog:
            if (job := self.backlog.popleft()).state == QUEUED:
                job.fired(DeviceLostError(*lost.args))


class Engines:
    """A device's lanes. Where it has no copy engine, they are all the compute lane."""

    def __init__(
        self, context: Context, poller: Poller, threads: Workers, on_lost: Callable[[], None]
    ) -> None:
        self.context = context
        self.poller = poller
        self.threads = threads
        self.lost: DeviceLostError | None = None
        self.stopped = False
        """Whether the driver itself said that the device is lost, so that nothing runs on it."""
        self._on_lost = on_lost
        groups = [group for group in context.hardware.groups if group.engines]
        compute = next((group for group in groups if group.computes), None)
        if compute is None:
            raise UnsupportedError(f"{context.hardware.name} has no compute engine")
        # The copy group with one queue is the main engine; one with several holds the link engines.
        copying = [group for group in groups if group.copies and not group.computes]
        copiers = [
            (group, index)
            for group in sorted(copying, key=lambda group: group.engines > 1)
            for index in range(group.engines)
        ]
        self.compute = Lane(self, compute, compute.first_index)
        self.up, self.down, self.across = (
            Lane(self, *copiers[i % len(copiers)]) if copiers else self.compute for i in range(3)
        )

    def lose(self, cause: Error) -> None:
        if self.lost is not None:
            return
        lost = isinstance(cause, DeviceLostError)
        self.stopped = type(cause) is DeviceLostError
        self.lost = DeviceLostError(str(cause) if lost else f"the device is lost: {cause}")
        self.poller.disarm()
        for lane in (self.compute, self.up, self.down, self.across):
            lane.abandon()
        self._on_lost()
        self.poller.kick()

"""Makes sure that every failure reaches the user: by an await, by a drain, or by a report."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from .._log import logger
from .._loop.exiting import finalizer
from .._loop.poller import Poller
from .._settings import ErrorHandler
from .hazards import Domain

_KEPT = 100
"""How many reported failures a device keeps for its close, and a queue for its drain."""
_ABSENT = object()


class QueueFailures:
    """The failures of one queue. A drain raises them, and the first halts an ordered queue."""

    def __init__(self, drains_failures: bool) -> None:
        self.drains_failures = drains_failures
        self.on_error: ErrorHandler = None
        self.pending: dict[Any, None] = {}
        """The queue's commands that have not ended, in the order of submission."""
        self.unseen: dict[Failure, None] = {}
        """The failures that the next drain raises."""
        self.draining = 0
        """How many drains are waiting. Meanwhile failures are kept for them, and not reported."""
        self.halt: Failure | None = None
        """The failure that makes an ordered queue skip its commands."""
        self.latest_skip: Failure | None = None
        """The failure of the latest command that `halt` has skipped."""

    def halted_for(self, sequence: int) -> tuple[Failure, ...]:
        """Return the failures that skip the command with this sequence number.

        The halt is over for a command that was submitted after the user saw its failure.
        """
        halt, latest = self.halt, self.latest_skip
        if halt is None or halt.seen_at < sequence:
            self.halt = self.latest_skip = None
            return ()
        return (halt,) if latest is None else (halt, latest)

    def forget_seen_halt(self) -> None:
        """Drop a halt that the user has seen, once no command is left for it to skip.

        Its traceback holds the user's frames, and with them their buffers.
        """
        if self.halt is not None and self.halt.seen_at != math.inf and not self.pending:
            self.halt = self.latest_skip = None

    def note_failure(self, failure: Failure, sequence: int) -> None:
        if self.halted_for(sequence):
            self.latest_skip = failure
        else:
            self.halt = failure


class Failure:
    """One command's error, and whether the user has been given it.

    A failure does not refer to its operation, so that the operation can be dropped.
    """

    __slots__ = (
        "error",
        "holders",
        "is_operation_gone",
        "log",
        "parents",
        "queue",
        "reported",
        "root",
        "seen_at",
        "traceback",
    )

    def __init__(
        self,
        error: BaseException,
        log: FailureLog,
        queue: QueueFailures | None,
        parents: tuple[Failure, ...] = (),
    ) -> None:
        self.error = error
        self.traceback = error.__traceback__
        self.log = log
        self.queue = queue
        self.parents: tuple[Failure, ...] = _remembered(parents)
        """The failures that this one was skipped for. Seeing it counts as seeing them."""
        self.root: BaseException = parents[0].root if parents else error
        self.seen_at = math.inf
        """The sequence number of the last command before the user saw the failure, or infinity."""
        self.holders = 1
        """In how many ways the user can still see it: by its operation, and by each child's."""
        self.is_operation_gone = False
        self.reported = False
        for parent in self.parents:
            parent.holders += 1

    def is_forgotten(self) -> bool:
        """Whether no report, drain, close or halted queue has any use for the failure now."""
        queue = self.queue
        if self in self.log.kept or self.is_untold():
            return False
        return queue is None or not (self in queue.unseen or self is queue.halt)

    def is_untold(self) -> bool:
        """Whether the user has yet to be given the error, by an await or a report."""
        return self in self.log._unreported

    def drop_tracebacks(self) -> bool:
        """Let go of the frames that the error holds, and return whether it held any."""
        had = bool(self.traceback or self.error.__traceback__ or self.root.__traceback__)
        self.traceback = self.error.__traceback__ = self.root.__traceback__ = None
        return had

    def see(self) -> BaseException:
        """Note that the user is being given the error, and return it."""
        chain = [self]
        while chain:
            failure = chain.pop()
            if failure.seen_at == math.inf:
                failure.log.forget(failure)
                chain += failure.parents
                failure.parents = ()
        return self.error.with_traceback(self.traceback)


def _remembered(failures: tuple[Failure, ...]) -> tuple[Failure, ...]:
    """Return the failures, with each forgotten one replaced by its parents.

    Otherwise a halted queue, or bytes that stay invalid, would keep a chain of every command that
    was ever skipped for them.
    """
    remembered: list[Failure] = []
    for failure in failures:
        remembered += failure.parents if failure.is_forgotten() else (failure,)
    return tuple(dict.fromkeys(remembered))


def group(message: str, failures: Iterable[Failure]) -> BaseExceptionGroup[BaseException]:
    """Return the errors as one group. The failures then count as seen."""
    return BaseExceptionGroup(message, [failure.see() for failure in list(failures)])


class FailureLog:
    """One device's failures that have not been seen."""

    def __init__(
        self, poller: Poller, domain: Domain, on_error: Callable[[BaseException], object] | None
    ) -> None:
        self._poller = poller
        self._domain = domain
        self.on_error = on_error
        self._unreported: dict[Failure, None] = {}
        self._dropped: deque[Failure] = deque()
        """The failures whose operations are gone, until the next `flush`."""
        self._flush_due = False
        self.kept: dict[Failure, None] = {}
        """The failures that were only logged, and that closing the device raises."""

    def add(
        self, error: BaseException, queue: QueueFailures | None, parents: tuple[Failure, ...] = ()
    ) -> Failure:
        failure = Failure(error, self, queue, parents)
        self._unreported[failure] = None
        if queue is not None and queue.drains_failures:
            queue.unseen[failure] = None
        return failure

    def add_withdrawal(self, error: BaseException) -> Failure:
        """Return a failure that is never reported, and that halts no queue."""
        return Failure(error, self, None)

    def excuse(self, failure: Failure) -> None:
        """Never report this failure, because another one tells the same."""
        self._unreported.pop(failure, None)

    def forget(self, failure: Failure) -> None:
        """Strike a failure that the user has seen from every record.

        Any thread may see a failure. So each change here is atomic, and the loop copies these dicts
        before it walks them.
        """
        failure.seen_at = self._domain.sequence
        self._unreported.pop(failure, None)
        self.kept.pop(failure, None)
        if failure.queue is not None:
            failure.queue.unseen.pop(failure, None)
            if self._poller.on_loop():
                failure.queue.forget_seen_halt()
            elif failure.queue.halt is not None:
                self._poller.post(failure.queue.forget_seen_halt)

    @finalizer
    def drop(self, failure: Failure) -> None:
        """Note that a failure's operation is gone. A finalizer calls this, on any thread."""
        if failure.seen_at == math.inf:
            self._dropped.append(failure)
            if not self._flush_due:
                self._flush_due = True
                self._poller.post(self._flush_when_quiet)

    def _flush_when_quiet(self) -> None:
        # A command that is about to be skipped for the failure is one more way to see it.
        if self._poller.ready:
            self._poller.post(self._flush_when_quiet)
        else:
            self._flush_due = False
            self.flush()

    def flush(self) -> None:
        """Report the failures that can no longer be seen, causes first."""
        while self._dropped:
            failure = self._dropped.popleft()
            if failure.is_operation_gone:
                continue
            failure.is_operation_gone = True
            chain = [failure]
            unreachable = []
            while chain:
                failure = chain.pop()
                failure.holders -= 1
                if not failure.holders and not failure.reported:
                    unreachable.append(failure)
                    chain += failure.parents
            for failure in reversed(unreachable):
                if failure.queue is None or not failure.queue.draining:
                    failure.log.report(failure)
                failure.parents = _remembered(failure.parents)

    def report_left_by(self, queue: QueueFailures) -> None:
        """Report what was held back for a drain that did not finish."""
        for failure in [unseen for unseen in queue.unseen.copy() if not unseen.holders]:
            self.report(failure)

    def report_all(self) -> None:
        for failure in list(self._unreported):
            self.report(failure)

    def report_error(self, error: BaseException) -> None:
        """Report something that went wrong outside any operation."""
        self.report(self.add(error, None))

    def report(self, failure: Failure) -> None:
        """Give a failure to `on_error`, or else log it. No failure is reported twice."""
        if self._unreported.pop(failure, _ABSENT) is _ABSENT:
            return
        failure.reported = True
        queue = failure.queue
        if queue is not None and len(queue.unseen) > _KEPT and failure is not queue.halt:
            queue.unseen.pop(failure, None)
        on_error = self.on_error
        if queue is not None and queue.on_error is not None and self._poller.on_loop():
            on_error = queue.on_error
        if on_error is None:
            logger().error("an operation failed, and nothing awaited it", exc_info=failure.error)
            if len(self.kept) < _KEPT:
                self.kept[failure] = None
            return
        try:
            on_error(failure.error)
        except Exception:
            logger().exception("on_error raised an exception while it was given %r", failure.error)

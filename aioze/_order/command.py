"""A command's life, and the records of its queue and its device that it keeps up to date.

    submitted --> WAITING <--> PUBLISHED --> ENDED
                   |   '-----> RUNNING ------^
                   '--- withdrawn or skipped-'

WAITING    Python holds it, behind something that the dispatcher does not have.
PUBLISHED  The dispatcher has it and all that it still waits for, and runs it with no help from the
           loop. If one of those does not succeed, it comes back.
RUNNING    The loop has started it, as it does a host task.
ENDED      It touches nothing any more. Only `_end` leads here.

A command that is withdrawn or skipped is `done` for its awaiters at once. But later commands were
ordered behind it in place of earlier ones, so it stays WAITING, empty, until those have ended.
"""

from __future__ import annotations

from enum import Enum, auto
from functools import partial
from time import monotonic
from types import CodeType
from typing import Any

from .._engine.dispatcher import Report, Step
from .._engine.engines import Engines
from .._engine.resources import Lane, Resource, Route
from .._errors import DependencyError, Error, OutOfMemoryError, WithdrawnError, copy_of
from .._loop.poller import Poller, Sleepers, wake
from .._memory.region import Region
from .._native._binding import lib
from .._settings import Settings
from . import validity
from .failures import Failure, FailureLog, QueueFailures
from .hazards import Domain


class State(Enum):
    WAITING = auto()
    PUBLISHED = auto()
    RUNNING = auto()
    ENDED = auto()


WAITING, PUBLISHED, RUNNING, ENDED = State

CLOSING = " as the device closed"
_WOKEN_AT_ONCE = 16
_REPUBLISHED_AT_ONCE = 256


class QueueState(QueueFailures):
    """The order within one queue."""

    def __init__(self, ordered: bool, drains_failures: bool = True) -> None:
        super().__init__(drains_failures)
        self.ordered = ordered
        self.route: Route | None = None
        """Where its kernels run, if it has a priority of its own."""
        self.last: Command | None = None
        """What the next command follows: the latest one if ordered, else the latest barrier."""
        self.unfinished = 0
        """Those of `pending` that are not done."""


class DeviceState:
    """The part of a device's scheduler that its commands keep up to date."""

    def __init__(self, engines: Engines, settings: Settings) -> None:
        self.engines = engines
        self.dispatcher = engines.dispatcher
        self.poller = poller = engines.dispatcher.poller
        self.native = engines.native
        self.domain = poller.shared(Domain)
        self.failures = FailureLog(poller, self.domain, settings.on_error)
        self.pending: dict[Command, None] = {}
        """In the order of submission, with the empty ones that were withdrawn or skipped."""
        self.unfinished = 0
        self.is_lost = self.withdraws_all = False
        self.observers: list[Any] = []
        """Each has `submitted(command)` and `finished(command)`, for commands that are profiled."""
        self.one_at_a_time = settings.serial
        self.latest: Command | None = None
        """While commands run one at a time, the one that the next waits for."""

    def poll_in_place(self, command: Command) -> None:
        """Give a command that is being awaited a moment to end."""

    def loss(self) -> Error:
        assert self.engines.lost is not None
        return copy_of(self.engines.lost)


class Command(Step):
    """Work that takes its place in a device's order. Subclasses say what the work is.

    One with a `program` is published as soon as all that it waits for is. One without waits until
    those have ended, and then the loop calls its `begin`.
    """

    title = "command"

    scheduler: DeviceState
    queue: QueueState
    serial: int
    code: CodeType
    instruction: int

    def __init__(
        self,
        reads: tuple[Region, ...],
        writes: tuple[Region, ...],
        program: bytes | None,
        keep_alive: Any,
    ) -> None:
        """The regions are not empty. `keep_alive` is held until the command is done."""
        self._set_up(reads, writes, program, keep_alive)

    def _set_up(
        self,
        reads: tuple[Region, ...],
        writes: tuple[Region, ...],
        program: bytes | None,
        keep_alive: Any,
    ) -> None:
        """Compiled subclasses call this, which costs far less than calling `__init__`."""
        self.number = -1
        self.state = WAITING
        self.reads = reads
        self.writes = writes
        self.program = program
        self.keep_alive = keep_alive
        self.resources: tuple[Resource, ...] = ()
        """What must be ready before its program is published."""
        self.is_instant = False
        """Whether `begin` is better than its program when there is nothing to wait for."""
        self.is_stamped = True
        """Whether its events time the work itself, and not a barrier after it."""
        self.overwrites = True
        """Whether it replaces what it writes, without reading it."""
        self.is_barrier = False
        """Whether the later commands of its queue wait for it."""
        self.holds_order = False
        """Whether later commands count on it to have waited for all that it names."""
        self.done = False
        self.handles = 0
        """How many `Operation` objects stand for it."""
        self.earlier: list[Command] = []
        """What must end first."""
        self.needs: list[Command] | None = None
        """What must also succeed, and has not been looked at."""
        self.trusted: list[Command] | None = None
        """What must also succeed, and was published when it was looked at."""
        self._unchecked = -1
        """How many at the front of `earlier` may still hold it up; -1 for all."""
        self._chain = -1
        """Once it has come back: how many in a row before it have, and are published again."""
        self.clear_of: set[int] | None = None
        """The serial numbers of the host tasks that it is known not to wait for."""
        self.dependents: list[Command] | None = None
        self.sleepers: Sleepers | None = None
        self.times: list[float] | None = None
        """While profiling: when it was submitted, was started and ended, as far as is known."""
        self.lane: Lane | None = None
        """While profiling: the lane whose events timed it."""
        self.failure: Failure | None = None
        self.value: Any = None

    # What subclasses override

    def begin(self) -> None:
        """Run it on the loop. All that it waited for has ended. `finish` must follow."""
        self.finish(None)

    def may_be_published(self) -> bool:
        """Whether its program is still the way to run it, given how its predecessors ended."""
        return True

    def may_follow(self, earlier: Command) -> bool:
        """Whether being behind `earlier` on a list is as good as its having ended."""
        return True

    def take_priority(self, route: Route) -> None:
        """Its queue's kernels run on this route."""

    def cover(self, queue: QueueState) -> None:
        """Add to `earlier` what a barrier waits for."""

    def cancel(self) -> None:
        """Stop it if it is running and can be stopped, since the device is closing in haste."""

    def give_up(self, error: Error) -> None:
        """End an operation that something outside was to end."""
        raise NotImplementedError

    def loss(self) -> Error:
        """The error for a step that the loss of a device has cut short."""
        return self.scheduler.loss()

    # Getting started

    def writes_to(self, region: Region) -> bool:
        return any(map(region.overlaps, self.writes))

    def advance(self) -> None:
        """Start if nothing stands in the way, or else wait for one thing that does."""
        if self.state is not WAITING:
            return
        scheduler = self.scheduler
        if scheduler.is_lost and not self.done and self.lose():
            return
        after = None
        while after is None:
            if self._is_held_up():
                return
            after = self._published_predecessors()
        if self.done:
            wake(self.sleepers or {})
            self._end()
        elif after and self._must_see_ends():
            others = (*self.earlier, *(self.trusted or ()))
            self._wait_for(next(filter(_is_published, others)))
        elif (self.queue.halt is not None or scheduler.domain.checks_first) and self._is_skipped():
            pass
        elif self.program is None or (self.is_instant and not after):
            self.state = RUNNING
            if self.times is not None:
                self.times.append(monotonic())
            self.begin()
        elif not self.may_be_published():
            self.program, self._unchecked = None, -1
            self.advance()
        elif not (self.resources and self._awaits_resource()):
            self.state = PUBLISHED
            if self._chain > 0 and not after:
                self._chain = 0
            self.publish(self.program, after)

    def _is_held_up(self) -> bool:
        """Whether it waits for a command now, or has been skipped for one."""
        chains = self.program is not None
        needs = self.needs
        while needs:
            other = needs[-1]
            if other.failure is not None:
                self.skip((other.failure,))
                return True
            if not other.done:
                if not chains or other.number < 0:
                    self._wait_for(other)
                    return True
                if self.trusted is None:
                    self.trusted = []
                self.trusted.append(other)
            needs.pop()
        # Latest first: by the time that one is out of the way, most of the others are too.
        earlier = self.earlier
        at = len(earlier) if self._unchecked < 0 else self._unchecked
        while at:
            other = earlier[at - 1]
            if other.state is not ENDED and (not chains or other.number < 0):
                self._unchecked = at
                self._wait_for(other)
                return True
            at -= 1
        self._unchecked = 0
        return False

    def _published_predecessors(self) -> list[int] | None:
        """They as `aioze_publish` takes them, or None if one has come back since it was checked."""
        after: list[int] = []
        if self.trusted is not None:
            for other in self.trusted:
                if other.number >= 0 and self.program is not None:
                    after.append(self._edge_from(other))
                elif other.failure is not None or not other.done:
                    self.needs, self.trusted = self.trusted, None
                    return None
        for other in self.earlier:
            if other.number >= 0:
                after.append(self._edge_from(other))
            elif other.state is not ENDED:
                self._unchecked = -1
                return None
        return after

    def _must_see_ends(self) -> bool:
        """Whether it waits in Python for its published predecessors, and does not follow them."""
        if self._chain >= 0:
            # It has come back once. If a whole backlog went in again, each withdrawal from that
            # would cost as much as the backlog is long.
            self._chain = 0
            for other in self.earlier:
                if other.number >= 0 and other._chain >= self._chain:
                    self._chain = other._chain + 1
            if self._chain > _REPUBLISHED_AT_ONCE:
                return True
        # A predecessor may be on its way back. Halts and invalid bytes are dealt with in order.
        if self.queue.halt is not None:
            return True
        if self.scheduler.domain.checks_first:
            for region in (*self.reads, *self.writes):
                if _spoiler(region) is not None:
                    return True
        return False

    def _edge_from(self, other: Command) -> int:
        return 2 * other.number + (self.scheduler.one_at_a_time or not self.may_follow(other))

    def _wait_for(self, other: Command) -> None:
        if other.dependents is None:
            other.dependents = [self]
        else:
            other.dependents.append(self)

    def _awaits_resource(self) -> bool:
        for resource in self.resources:
            if not resource.is_ready:
                resource.request(self._resource_made)
                return True
        return False

    def _resource_made(self, _: None, error: BaseException | None) -> None:
        if error is None or self.scheduler.is_lost:
            self.advance()
        elif not self.done and self.state is WAITING:
            self.abort(self.scheduler.failures.add(copy_of(error), self.queue))

    def _is_skipped(self) -> bool:
        if self.scheduler.withdraws_all:
            return self.withdraw(CLOSING)
        if parents := self.queue.halted_for(self.serial):
            self.skip(parents)
            return True
        for region in self.reads if self.overwrites else (*self.reads, *self.writes):
            if failure := _spoiler(region):
                self.skip((failure,))
                return True
        if self.overwrites:
            for region in self.writes:
                if region.allocation is not None and region.allocation.damage:
                    validity.repair(region)
        return False

    # In the dispatcher

    def publish(self, program: bytes, after: list[int]) -> None:
        """A command that is RUNNING may call this too, for the device's part of its work."""
        scheduler = self.scheduler
        may_be_recalled = self.state is PUBLISHED
        if not scheduler.dispatcher.publish(
            self, scheduler.native, program, after, may_be_recalled
        ):
            self._fail_unstarted(OutOfMemoryError("the host has no memory for another command"))
        elif self.dependents is not None:
            self._wake_dependents()

    def _fail_unstarted(self, error: BaseException) -> None:
        if self.state is RUNNING:
            self.finish(error)
        else:
            self.abort(self.scheduler.failures.add(error, self.queue))

    def succeeded(self) -> None:
        self.finish(None)

    def reported(self, report: Report) -> None:
        outcome, engines = report.state, self.scheduler.engines
        if outcome == lib.AIOZE_RETURNED and self.state is PUBLISHED:
            self.state, self._unchecked, self._chain = WAITING, -1, 0
            self.advance()
            return
        if self.times is not None and report.started:
            assert engines.clock is not None
            is_first_start = self.state is PUBLISHED
            engines.clock.complete(self.times, report, is_first_start, self.is_stamped)
            self.lane = engines.lanes.get(report.lane)
        if outcome == lib.AIOZE_SUCCEEDED:
            self.finish(None)
        else:
            self.finish(engines.error_in(report) if outcome == lib.AIOZE_FAILED else self.loss())

    # Ending

    def finish(self, error: BaseException | None) -> None:
        """Its work is over."""
        if error is not None:
            self._fail(self._failure_of(error))
        self._announce()
        self._end()

    def _failure_of(self, error: BaseException) -> Failure:
        failures = self.scheduler.failures
        failure = failures.add(error, self.queue)
        if self.scheduler.engines.interrupted and type(error) is type(self.scheduler.engines.lost):
            failures.excuse(failure)  # The interruption itself has told the user.
        return failure

    def skip(self, parents: tuple[Failure, ...]) -> None:
        import traceback  # It is slow to import.

        root = parents[0].root
        if self.scheduler.withdraws_all and self.withdraw(CLOSING):
            return
        cause = "".join(traceback.format_exception_only(root)[:1]).strip()
        error = DependencyError(f"{self.title} was skipped after an earlier failure ({cause})")
        error.__cause__ = root
        if self.holds_order:
            self.earlier += (*(self.needs or ()), *(self.trusted or ()))
        self.abort(self.scheduler.failures.add(error, self.queue, parents))

    def withdraw(self, reason: str) -> bool:
        if self.done or self.state is RUNNING:
            return False
        if self.number >= 0 and not self.scheduler.dispatcher.withdraw([self]):
            return False
        error = WithdrawnError(f"{self.title} was withdrawn{reason}")
        self.abort(self.scheduler.failures.add_withdrawal(error))
        return True

    def lose(self) -> bool:
        """Fail, as the device is lost and the command has not started. Return whether it did."""
        self.abort(self._failure_of(self.scheduler.loss()))
        return True

    def end_stray(self) -> None:
        """Go on from wherever an interruption left it. Nothing is at work on it any more."""
        scheduler = self.scheduler
        scheduler.dispatcher.disown(self)
        if self.state is ENDED:
            self.queue.pending.pop(self, None)
            scheduler.pending.pop(self, None)
            self._wake_dependents()
        elif self.state is WAITING:
            self._unchecked = -1
            if self.done:
                self.program = self.needs = self.trusted = None
            self.advance()
        else:
            if not self.done:
                # Only its awaiters hear of it, since the interruption has told the rest.
                self._fail(scheduler.failures.add_withdrawal(scheduler.loss()))
                self._announce()
            self._end()
        if self.done:
            wake(self.sleepers or {})

    def abort(self, failure: Failure) -> None:
        """Fail without having started."""
        self.state, self._unchecked = WAITING, -1
        self.program = self.needs = self.trusted = None
        self._fail(failure)
        self._announce()
        self.earlier = [other for other in self.earlier if self._stands_in_for(other)]
        self.advance()

    def _stands_in_for(self, other: Command) -> bool:
        if (
            self.holds_order
            or self.scheduler.one_at_a_time
            or other.holds_order
            or (other.queue is self.queue and self.queue.ordered)
        ):
            return True
        return any(
            mine.overlaps(theirs)
            for mine in (*self.writes, *(region for region in self.reads if region.exclusive))
            for theirs in (*other.reads, *other.writes)
        )

    def place(self) -> str:
        """Where in the user's code it was submitted."""
        line = next((n for _, end, n in self.code.co_lines() if self.instruction < end), None)
        return f"{self.code.co_filename}:{line}, in {self.code.co_name}"

    def _fail(self, failure: Failure) -> None:
        self.failure, self.value = failure, None
        # Not add_note, which an exception that is a frozen dataclass refuses.
        notes = vars(failure.error)
        notes["__notes__"] = [
            *notes.get("__notes__", ()),
            f"The {self.title} was submitted at {self.place()}",
        ]
        if not self.handles:
            failure.log.drop(failure)

    def _announce(self) -> None:
        """Make it done for its awaiters."""
        if self.times is not None:
            if len(self.times) < 3:
                self.times.append(monotonic())
            for observer in self.scheduler.observers:
                observer.finished(self)
        self.keep_alive = None
        self.done = True
        self.scheduler.unfinished -= 1
        self.queue.unfinished -= 1
        if self.sleepers is not None:
            wake(self.sleepers)
        if self.dependents is not None:
            self._wake_dependents()

    def _wake_dependents(self) -> None:
        dependents, self.dependents = self.dependents or [], None
        dependents.reverse()
        self.scheduler.poller.soon(partial(advance_all, self.scheduler.poller, dependents))

    def _end(self) -> None:
        self.state = ENDED
        self.program = self.trusted = self.clear_of = None
        self.resources = ()
        self.earlier.clear()
        scheduler, queue, failure = self.scheduler, self.queue, self.failure
        if failure is not None:
            self._leave_damage(failure)
        for region in self.writes:
            self._let_go(region)
        for region in self.reads:
            self._let_go(region)
        self.reads = self.writes = ()
        if queue.last is self:
            queue.last = None
        if self.dependents is not None:
            self._wake_dependents()
        if scheduler.latest is self:
            scheduler.latest = None
        del queue.pending[self]
        if queue.pending is not scheduler.pending:
            scheduler.pending.pop(self, None)
        if queue.halt is not None:
            queue.forget_seen_halt()

    def _let_go(self, region: Region) -> None:
        allocation = region.allocation
        ledger = self.scheduler.domain.host if allocation is None else allocation.ledger
        ledger.remove(self, region.low, region.high)
        if allocation is not None:
            allocation.holds -= 1
            if allocation.dropped and not allocation.holds:
                allocation.owner.release(allocation)

    def _leave_damage(self, failure: Failure) -> None:
        if self.queue.ordered and failure.queue is not None:  # not for a withdrawal
            self.queue.note_failure(failure, self.serial)
        for region in self.writes:
            if region.allocation is not None:
                self.scheduler.domain.checks_first = True
                validity.spoil(region, failure)
                region.allocation.owner.note_spoiled(region.allocation)


def _is_published(command: Command) -> bool:
    return command.number >= 0


def _spoiler(region: Region) -> Failure | None:
    is_damaged = region.allocation is not None and region.allocation.damage
    return validity.spoiler(region) if is_damaged else None


def advance_all(poller: Poller, commands: list[Command]) -> None:
    """From the end of the list, a few at a time, so that a long one does not hold up the loop."""
    for _ in range(min(len(commands), _WOKEN_AT_ONCE)):
        command = commands.pop()
        command.advance()
    if commands:
        poller.ready.appendleft(partial(advance_all, poller, commands))

"""A command's life, and the records of its queue and its device that it keeps up to date.

    submitted --> WAITING <--> PUBLISHED --> ENDED
                   |   '-----> RUNNING ------^
                   '--- withdrawn or skipped-'

WAITING    Python holds the command, because it waits for something that is not in the dispatcher.
PUBLISHED  The dispatcher has the command and its unfinished predecessors, and runs them with no
           help from the loop. If a predecessor does not succeed, the dispatcher returns the
           command, which is then WAITING again.
RUNNING    The loop has started the command itself, as it does a host task.
ENDED      The command touches no memory any more. Only `_end` leads here.

A command that is withdrawn or skipped is `done` for its awaiters at once. But later commands wait
for it in place of its predecessors, so it stays WAITING, with no work, until those have ended.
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
    """Where a command is in its life. The module's docstring draws the transitions."""

    WAITING = auto()
    PUBLISHED = auto()
    RUNNING = auto()
    ENDED = auto()


WAITING, PUBLISHED, RUNNING, ENDED = State

CLOSING = " as the device closed"
"""The end of the message of a command that a hasty close withdraws."""
_ADVANCED_AT_ONCE = 16
_LONGEST_REPUBLISHED_CHAIN = 256


class QueueState(QueueFailures):
    """One queue's pending commands, and the order among them."""

    def __init__(self, ordered: bool, drains_failures: bool = True) -> None:
        super().__init__(drains_failures)
        self.ordered = ordered
        self.route: Route | None = None
        """Where the queue's kernels run, if it has a priority of its own."""
        self.last: Command | None = None
        """What the next command follows: the latest command if ordered, or the latest barrier."""
        self.unfinished = 0
        """How many commands of `pending` are not done."""


class SchedulerState:
    """The part of a device's scheduler that its commands keep up to date."""

    def __init__(self, engines: Engines, settings: Settings) -> None:
        self.engines = engines
        self.dispatcher = engines.dispatcher
        self.poller = poller = engines.dispatcher.poller
        self.native = engines.native
        self.domain = poller.shared(Domain)
        self.failures = FailureLog(poller, self.domain, settings.on_error)
        self.pending: dict[Command, None] = {}
        """The commands that have not ended, in the order of submission."""
        self.unfinished = 0
        """How many of those are not done. The rest were withdrawn or skipped."""
        self.is_lost = False
        self.withdraws_all = False
        """Whether the device is closing in haste, so that no further command may start."""
        self.observers: list[Any] = []
        """Each has `submitted(command)` and `finished(command)`, for commands that are profiled."""
        self.one_at_a_time = settings.serial
        self.latest: Command | None = None
        """While commands run one at a time, the one that the next waits for."""

    def poll_in_place(self, command: Command) -> None:
        """Give a command that is being awaited a moment to end."""

    def loss(self) -> Error:
        """Return a fresh copy of the error that says why the device is lost."""
        assert self.engines.lost is not None
        return copy_of(self.engines.lost)


class Command(Step):
    """Work that takes its place in a device's order. Subclasses say what the work is.

    A command with a `program` is published as soon as all its predecessors are. A command without
    one waits until its predecessors have ended, and then the loop calls its `begin`.
    """

    title = "command"

    # The scheduler sets these when it takes the command. The last two are the user's call site.
    scheduler: SchedulerState
    queue: QueueState
    sequence: int
    code: CodeType
    instruction: int

    def __init__(
        self,
        reads: tuple[Region, ...],
        writes: tuple[Region, ...],
        program: bytes | None,
        keep_alive: Any,
    ) -> None:
        """No region may be empty. The command holds `keep_alive` until it is done."""
        self._set_up(reads, writes, program, keep_alive)

    def _set_up(
        self,
        reads: tuple[Region, ...],
        writes: tuple[Region, ...],
        program: bytes | None,
        keep_alive: Any,
    ) -> None:
        """Do the work of `__init__`. Compiled subclasses call this, which costs far less."""
        self.number = -1
        self.state = WAITING
        self.reads = reads
        self.writes = writes
        self.program = program
        self.keep_alive = keep_alive
        self.resources: tuple[Resource, ...] = ()
        """What must be ready before the program is published."""
        self.prefers_begin = False
        """Whether to call `begin`, and not publish the program, if no predecessor is left."""
        self.events_time_work = True
        """Whether the step's events time the work itself, and not a barrier after the work."""
        self.overwrites = True
        """Whether the command replaces the bytes that it writes, without reading them."""
        self.is_barrier = False
        """Whether the later commands of its queue wait for it."""
        self.outlasts_predecessors = False
        """Whether the command, even if it is skipped, ends only after all its predecessors."""
        self.done = False
        self.handles = 0
        """How many `Operation` objects stand for the command."""
        self.earlier: list[Command] = []
        """The predecessors that must end first, whether or not they succeed."""
        self.needs: list[Command] | None = None
        """The predecessors that must succeed, and that `advance` has not yet looked at."""
        self.published_needs: list[Command] | None = None
        """The predecessors that must succeed, and that `advance` found in the dispatcher."""
        self._unchecked = -1
        """How many commands at the front of `earlier` may still hold this one up; -1 for all."""
        self._republished = -1
        """-1 until the dispatcher has returned the command. After that, the length of the chain of
        returned and republished commands that leads up to it."""
        self.clear_of: set[int] | None = None
        """The sequence numbers of the host tasks that the command is known not to wait for."""
        self.dependents: list[Command] | None = None
        """The commands to advance when this one is published, is done or ends."""
        self.sleepers: Sleepers | None = None
        self.times: list[float] | None = None
        """While profiling: when the command was submitted, was started and ended, so far."""
        self.lane: Lane | None = None
        """While profiling: the lane whose events timed the command."""
        self.failure: Failure | None = None
        self.value: Any = None

    # What subclasses override

    def begin(self) -> None:
        """Start the work on the loop, after all predecessors have ended. `finish` must follow."""
        self.finish(None)

    def may_be_published(self) -> bool:
        """Whether the program is still the way to do the work. If not, `begin` is called."""
        return True

    def may_follow(self, earlier: Command) -> bool:
        """Whether the step may be appended behind `earlier`, before `earlier` has ended."""
        return True

    def take_priority(self, route: Route) -> None:
        """Move any kernel to `route`, which has the priority of the command's queue."""

    def add_barrier_waits(self, queue: QueueState) -> None:
        """Add to `earlier` what a barrier waits for."""

    def cancel(self) -> None:
        """Stop the work if it is running and can be stopped. The device is closing in haste."""

    def give_up(self, error: Error) -> None:
        """Fail a command that waits for something outside aioze, such as a user's event."""
        raise NotImplementedError

    def loss(self) -> Error:
        """Return the error for a step that the loss of a device has cut short."""
        return self.scheduler.loss()

    # Getting started

    def writes_to(self, region: Region) -> bool:
        return any(map(region.overlaps, self.writes))

    def advance(self) -> None:
        """Start the command if nothing stands in its way, or else wait for one thing that does.

        That thing calls `advance` again once it has changed.
        """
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
            # The command was withdrawn or skipped, and has now outlived its predecessors.
            wake(self.sleepers or {})
            self._end()
        elif after and self._must_wait_in_python():
            others = (*self.earlier, *(self.published_needs or ()))
            self._wait_for(next(filter(_is_published, others)))
        elif (
            self.queue.halt is not None or scheduler.domain.has_cause_to_skip
        ) and self._is_skipped():
            return
        elif self.program is None or (self.prefers_begin and not after):
            self.state = RUNNING
            if self.times is not None:
                self.times.append(monotonic())
            self.begin()
        elif not self.may_be_published():
            self.program = None
            self._unchecked = -1
            self.advance()
        elif not (self.resources and self._awaits_resource()):
            self.state = PUBLISHED
            if self._republished > 0 and not after:
                self._republished = 0
            self.publish(self.program, after)

    def _is_held_up(self) -> bool:
        """Wait for a predecessor that is in the way, or be skipped for one. Return if so."""
        has_program = self.program is not None
        needs = self.needs
        while needs:
            other = needs[-1]
            if other.failure is not None:
                self.skip((other.failure,))
                return True
            if not other.done:
                if not has_program or other.number < 0:
                    self._wait_for(other)
                    return True
                if self.published_needs is None:
                    self.published_needs = []
                self.published_needs.append(other)
            needs.pop()
        # By the time that the latest predecessor is out of the way, most of the others are too.
        earlier = self.earlier
        at = len(earlier) if self._unchecked < 0 else self._unchecked
        while at:
            other = earlier[at - 1]
            if other.state is not ENDED and (not has_program or other.number < 0):
                self._unchecked = at
                self._wait_for(other)
                return True
            at -= 1
        self._unchecked = 0
        return False

    def _published_predecessors(self) -> list[int] | None:
        """Return the predecessors in the dispatcher, encoded as `aioze_publish` takes them.

        Return None if the dispatcher has returned a predecessor since `_is_held_up` checked it.
        """
        after: list[int] = []
        if self.published_needs is not None:
            for other in self.published_needs:
                if other.number >= 0 and self.program is not None:
                    after.append(self._edge_from(other))
                elif other.failure is not None or not other.done:
                    self.needs, self.published_needs = self.published_needs, None
                    return None
        for other in self.earlier:
            if other.number >= 0:
                after.append(self._edge_from(other))
            elif other.state is not ENDED:
                self._unchecked = -1
                return None
        return after

    def _must_wait_in_python(self) -> bool:
        """Whether to wait in Python until the published predecessors end, and not publish now."""
        if self._republished >= 0:
            # The dispatcher has returned this command before. If a whole returned backlog were
            # published again, each withdrawal from it would cost as much as the backlog is long.
            self._republished = 0
            for other in self.earlier:
                if other.number >= 0 and other._republished >= self._republished:
                    self._republished = other._republished + 1
            if self._republished > _LONGEST_REPUBLISHED_CHAIN:
                return True
        # Whether a halted queue or invalid bytes skip this command depends on how its
        # predecessors end, and the dispatcher may be about to return one of them.
        if self.queue.halt is not None:
            return True
        if self.scheduler.domain.has_cause_to_skip:
            for region in (*self.reads, *self.writes):
                if _failure_in(region) is not None:
                    return True
        return False

    def _edge_from(self, other: Command) -> int:
        """Encode a predecessor: twice its number, plus one if it must have ended first."""
        return 2 * other.number + (self.scheduler.one_at_a_time or not self.may_follow(other))

    def _wait_for(self, other: Command) -> None:
        if other.dependents is None:
            other.dependents = [self]
        else:
            other.dependents.append(self)

    def _awaits_resource(self) -> bool:
        """Request the first resource that is not ready, and return whether there was one."""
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
        """Abort the command for a hasty close, a halted queue or invalid input. Return if so.

        A command that will run makes the bytes that it overwrites valid again.
        """
        if self.scheduler.withdraws_all:
            return self.withdraw(CLOSING)
        if parents := self.queue.halted_for(self.sequence):
            self.skip(parents)
            return True
        for region in self.reads if self.overwrites else (*self.reads, *self.writes):
            if failure := _failure_in(region):
                self.skip((failure,))
                return True
        if self.overwrites:
            for region in self.writes:
                if region.allocation is not None and region.allocation.damage:
                    validity.repair(region)
        return False

    # In the dispatcher

    def publish(self, program: bytes, after: list[int]) -> None:
        """Hand a program to the dispatcher.

        A command that is RUNNING may call this too, for the device's part of its work.
        """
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
            self.state = WAITING
            self._unchecked = -1
            self._republished = 0
            self.advance()
            return
        if self.times is not None and report.started:
            assert engines.clock is not None
            is_first_start = self.state is PUBLISHED
            engines.clock.complete(self.times, report, is_first_start, self.events_time_work)
            self.lane = engines.lanes.get(report.lane)
        if outcome == lib.AIOZE_SUCCEEDED:
            self.finish(None)
        else:
            self.finish(engines.error_in(report) if outcome == lib.AIOZE_FAILED else self.loss())

    # Ending

    def finish(self, error: BaseException | None) -> None:
        """End a command whose work is over, with the error if the work failed."""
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
        """Abort the command with a `DependencyError`, because of these earlier failures."""
        import traceback  # Importing this with aioze would slow every start.

        root = parents[0].root
        if self.scheduler.withdraws_all and self.withdraw(CLOSING):
            return
        cause = "".join(traceback.format_exception_only(root)[:1]).strip()
        error = DependencyError(f"{self.title} was skipped after an earlier failure ({cause})")
        error.__cause__ = root
        if self.outlasts_predecessors:
            self.earlier += (*(self.needs or ()), *(self.published_needs or ()))
        self.abort(self.scheduler.failures.add(error, self.queue, parents))

    def withdraw(self, reason: str) -> bool:
        """Abort the command unless it has started, and return whether it was aborted."""
        if self.done or self.state is RUNNING:
            return False
        if self.number >= 0 and not self.scheduler.dispatcher.withdraw([self]):
            return False
        error = WithdrawnError(f"{self.title} was withdrawn{reason}")
        self.abort(self.scheduler.failures.add_withdrawal(error))
        return True

    def lose(self) -> bool:
        """Abort a waiting command because its device is lost. Return whether it was aborted."""
        self.abort(self._failure_of(self.scheduler.loss()))
        return True

    def wait_again(self) -> None:
        """Take back a start that did no work: the command is WAITING, and has no starting time."""
        self.state = WAITING
        if self.times is not None:
            del self.times[1:]

    def end_stray(self) -> None:
        """Take the command on from wherever an exception in the bookkeeping left it.

        The device is lost by then, and no thread is at work on the command any more.
        """
        scheduler = self.scheduler
        scheduler.dispatcher.disown(self)
        if self.state is ENDED:
            self.queue.pending.pop(self, None)
            scheduler.pending.pop(self, None)
            self._wake_dependents()
        elif self.state is WAITING:
            self._unchecked = -1
            if self.done:
                self.program = self.needs = self.published_needs = None
            self.advance()
        else:
            if not self.done:
                # This failure is not reported, because the user has seen the interruption.
                self._fail(scheduler.failures.add_withdrawal(scheduler.loss()))
                self._announce()
            self._end()
        if self.done:
            wake(self.sleepers or {})

    def abort(self, failure: Failure) -> None:
        """Fail a command that has not started. It ends once its predecessors have."""
        self.state = WAITING
        self._unchecked = -1
        self.program = self.needs = self.published_needs = None
        self._fail(failure)
        self._announce()
        self.earlier = [other for other in self.earlier if self._stands_in_for(other)]
        self.advance()

    def _stands_in_for(self, other: Command) -> bool:
        """Whether later commands may be waiting for this one in place of `other`."""
        if (
            self.outlasts_predecessors
            or self.scheduler.one_at_a_time
            or other.outlasts_predecessors
            or (other.queue is self.queue and self.queue.ordered)
        ):
            return True
        return any(
            mine.overlaps(theirs)
            for mine in (*self.writes, *(region for region in self.reads if region.exclusive))
            for theirs in (*other.reads, *other.writes)
        )

    def call_site(self) -> str:
        """Describe where in the user's code the command was submitted."""
        line = next((n for _, end, n in self.code.co_lines() if self.instruction < end), None)
        return f"{self.code.co_filename}:{line}, in {self.code.co_name}"

    def _fail(self, failure: Failure) -> None:
        self.failure = failure
        self.value = None
        # An exception that is a frozen dataclass refuses `add_note`.
        notes = vars(failure.error)
        notes["__notes__"] = [
            *notes.get("__notes__", ()),
            f"The {self.title} was submitted at {self.call_site()}",
        ]
        if not self.handles:
            failure.log.drop(failure)

    def _announce(self) -> None:
        """Mark the command as done, and tell its awaiters, observers and dependents."""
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
        """Take the command out of the order, and release the memory that it touched."""
        self.state = ENDED
        self.program = self.published_needs = self.clear_of = None
        self.resources = ()
        self.earlier.clear()
        scheduler, queue, failure = self.scheduler, self.queue, self.failure
        if failure is not None:
            self._leave_damage(failure)
        for region in self.writes:
            self._release_region(region)
        for region in self.reads:
            self._release_region(region)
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

    def _release_region(self, region: Region) -> None:
        allocation = region.allocation
        ledger = self.scheduler.domain.host if allocation is None else allocation.ledger
        ledger.remove(self, region.low, region.high)
        if allocation is not None:
            allocation.uses -= 1
            if allocation.dropped and not allocation.uses:
                allocation.owner.release(allocation)

    def _leave_damage(self, failure: Failure) -> None:
        """Halt an ordered queue, and mark the bytes that the command was to write as invalid."""
        if self.queue.ordered and failure.queue is not None:  # A withdrawal halts no queue.
            self.queue.note_failure(failure, self.sequence)
        for region in self.writes:
            if region.allocation is not None:
                self.scheduler.domain.has_cause_to_skip = True
                validity.spoil(region, failure)
                region.allocation.owner.note_spoiled(region.allocation)


def _is_published(command: Command) -> bool:
    return command.number >= 0


def _failure_in(region: Region) -> Failure | None:
    is_damaged = region.allocation is not None and region.allocation.damage
    return validity.failure_in(region) if is_damaged else None


def advance_all(poller: Poller, commands: list[Command]) -> None:
    """Advance the commands from the list's end, a few in each call, so the loop stays free."""
    for _ in range(min(len(commands), _ADVANCED_AT_ONCE)):
        command = commands.pop()
        command.advance()
    if commands:
        poller.ready.appendleft(partial(advance_all, poller, commands))

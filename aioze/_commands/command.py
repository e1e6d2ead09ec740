"""A command's life: it waits for others, starts, and ends.

The device never waits for another engine or for the host. A command is appended early only to the
list that holds all that it still waits for; otherwise it is held here until those have ended.

A command that is withdrawn or skipped is done for its awaiters at once. But later commands were
ordered behind it in place of earlier ones, so it stays on as an empty node until those have ended.
"""

from __future__ import annotations

from functools import partial
from time import monotonic
from types import CodeType
from typing import TYPE_CHECKING, Any

from .._errors import DependencyError, DeviceLostError, WithdrawnError, copy_of
from .._loop.poller import Poller, Sleepers, wake
from .._memory.region import Region
from . import validity
from .failures import Failure
from .lanes import ENDED, QUEUED, RUNNING, WAITING, Job, Lane
from .order import QueueState

if TYPE_CHECKING:
    from .scheduler import Scheduler

CLOSING = " as the device closed"


class Command(Job):
    title = "command"

    scheduler: Scheduler
    queue: QueueState
    serial: int
    position: int
    code: CodeType
    instruction: int

    def __init__(
        self, reads: tuple[Region, ...], writes: tuple[Region, ...], home: Lane | None, keep: Any
    ) -> None:
        """`home` is the lane of a command that is one append. The regions are not empty."""
        self._set_up(reads, writes, home, keep)

    def _set_up(
        self, reads: tuple[Region, ...], writes: tuple[Region, ...], home: Lane | None, keep: Any
    ) -> None:
        """Compiled subclasses call this, which costs far less than calling `__init__`."""
        self._reset()
        self.overwrites = True
        """Whether it replaces what it writes, without reading it."""
        self.is_barrier = False
        """Whether the later commands of its queue wait for it."""
        self.holds_order = False
        """Whether later commands count on it to have waited for all that it names."""
        self.reads = reads
        self.writes = writes
        self.home = home
        self.keep = keep
        self.done = False
        self.handles = 0
        """How many `Operation` objects stand for it."""
        self.earlier: list[Command] = []
        """What must end first."""
        self.needs: list[Command] | None = None
        """What must also succeed."""
        self.trusted: list[Command] | None = None
        """Those of them that it does not wait for, because they are on a lane."""
        self.ahead: Command | None = None
        """The latest that it waits for on a lane, and that it may follow there."""
        self.dependents: list[Command] | None = None
        self.sleepers: Sleepers | None = None
        self.lane: Lane | None = None
        self.failure: Failure | None = None
        self.value: Any = None

    def begin(self) -> None:
        """Start a command that is not one append. All that it waited for has ended."""
        self.fired(None)

    def cover(self, queue: QueueState) -> None:
        """Add to `earlier` what a barrier waits for."""

    def may_follow(self, earlier: Command) -> bool:
        """Whether being behind `earlier` on a lane is as good as its having ended."""
        return self.home is not None

    def suits(self, lane: Lane) -> bool:
        """Whether it is short enough to run on a lane that is not its own."""
        return False

    def writes_to(self, region: Region) -> bool:
        return any(map(region.overlaps, self.writes))

    def advance(self) -> None:
        """Start if nothing stands in the way, or else wait for one thing that does."""
        if self.state != WAITING:
            return
        needs = self.needs
        while needs:
            other = needs[-1]
            if other.failure is not None:
                self.skip((other.failure,))
                return
            if not other.done:
                if not self._get_behind(other):
                    return
                if self.trusted is None:
                    self.trusted = []
                self.trusted.append(other)
            needs.pop()
        earlier = self.earlier
        if earlier:
            for at in range(len(earlier) - 1, -1, -1):
                other = earlier[at]
                if other.state != ENDED and not self._get_behind(other):
                    del earlier[at + 1 :]
                    return
            earlier.clear()
        lane, ahead = self.home, self.ahead
        if ahead is not None and ahead.state != ENDED and (lane is None or ahead.lane is not lane):
            lane = ahead.lane
            if self.done or lane is None or not self._may_borrow(lane):
                self._wait_for(ahead)
                return
        if self.done:
            wake(self.sleepers or {})
            self._end()
        elif (self.queue.halt is not None or self.scheduler.domain.wary) and self._is_skipped():
            pass
        elif lane is not None:
            lane.submit(self)
        else:
            self.state = RUNNING
            if self.times is not None:
                self.times.append(monotonic())
            self.begin()

    def _may_borrow(self, lane: Lane) -> bool:
        # Anything between it and the one ahead would be unrelated work to wait for.
        return lane.running[-1] is self.ahead and not lane.backlog and self.suits(lane)

    def _get_behind(self, other: Command) -> bool:
        ahead = self.ahead
        scheduler = self.scheduler
        beside = other.lane is not None and other.scheduler is scheduler and not scheduler.serial
        if beside and self.may_follow(other):
            if ahead is None or ahead.state == ENDED:
                self.ahead = other
                return True
            if ahead.lane is other.lane:
                if other.position > ahead.position:
                    self.ahead = other
                return True
        self._wait_for(other)
        return False

    def _wait_for(self, other: Command) -> None:
        if other.dependents is None:
            other.dependents = [self]
        else:
            other.dependents.append(self)

    def _is_skipped(self) -> bool:
        if self.scheduler.withdrawing:
            return self.withdraw(CLOSING)
        for other in self.trusted or ():
            if other.failure is not None:
                self.skip((other.failure,))
                return True
        if parents := self.queue.halted_for(self.serial):
            self.skip(parents)
            return True
        for region in self.reads if self.overwrites else (*self.reads, *self.writes):
            damaged = region.allocation is not None and region.allocation.damage
            if damaged and (failure := validity.spoiler(region)):
                self.skip((failure,))
                return True
        if self.overwrites:
            for region in self.writes:
                if region.allocation is not None and region.allocation.damage:
                    validity.repair(region)
        return False

    def appended(self, lane: Lane) -> None:
        self.lane = lane
        self.position = lane.appends = lane.appends + 1
        if self.dependents is not None:
            self._wake_dependents()

    def taken_back(self) -> None:
        self.lane = None
        self.scheduler.domain.wary = True

    def reconsider(self) -> bool:
        return self._is_skipped()

    def fired(self, error: BaseException | None) -> None:
        if error is not None:
            self._fail(self.scheduler.failures.add(error, self.queue))
        self._announce()
        self._end()

    def skip(self, parents: tuple[Failure, ...]) -> None:
        import traceback  # It is slow to import.

        root = parents[0].root
        if self.scheduler.withdrawing and self.withdraw(CLOSING):
            return
        if self.holds_order:
            self.earlier += self.needs or ()
        cause = "".join(traceback.format_exception_only(root)[:1]).strip()
        error = DependencyError(f"{self.title} was skipped after an earlier failure ({cause})")
        error.__cause__ = root
        self.abort(self.scheduler.failures.add(error, self.queue, parents))

    def withdraw(self, reason: str) -> bool:
        if self.done or self.state > QUEUED:
            return False
        error = WithdrawnError(f"{self.title} was withdrawn{reason}")
        self.abort(self.scheduler.failures.add_withdrawal(error))
        return True

    def lose(self, error: DeviceLostError) -> None:
        """The device is lost, and it has not been started."""
        self.abort(self.scheduler.failures.add(error, self.queue))

    def end_stray(self) -> None:
        """Go on from wherever an interruption left it. Nothing is at work on it any more."""
        scheduler = self.scheduler
        assert scheduler.engines.lost is not None
        lost = copy_of(scheduler.engines.lost)
        if self.state == ENDED:
            self.queue.pending.pop(self, None)
            scheduler.pending.pop(self, None)
            self._wake_dependents()
        elif self.state != RUNNING:
            self.state = WAITING
            if not self.done:  # A second interruption can cut the losing short.
                self.lose(lost)
            self.advance()
        else:
            if not self.done:
                # Only its awaiters hear of it, since the interruption has told the rest.
                self._fail(scheduler.failures.add_withdrawal(lost))
                self._announce()
            self._end()
        if self.done:
            wake(self.sleepers or {})

    def abort(self, failure: Failure) -> None:
        """Fail without having started."""
        self._fail(failure)
        self._announce()
        queued, self.state = self.state == QUEUED, WAITING
        if queued and self.home is not None:
            self.home.note_withdrawal()
        self.home = self.needs = None
        self.earlier = [other for other in self.earlier if self._stands_in_for(other)]
        self.advance()

    def _stands_in_for(self, other: Command) -> bool:
        if (
            self.holds_order
            or self.scheduler.serial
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
        if self.times is not None:
            if len(self.times) < 3:
                self.times.append(monotonic())
            for observer in self.scheduler.observers:
                observer.finished(self)
        self.keep = None
        self.done = True
        self.scheduler.unfinished -= 1
        if self.sleepers is not None:
            wake(self.sleepers)
        if self.dependents is not None:
            self._wake_dependents()

    def _wake_dependents(self) -> None:
        dependents, self.dependents = self.dependents or [], None
        dependents.reverse()
        self.scheduler.poller.soon(partial(_advance_some, self.scheduler.poller, dependents))

    def _end(self) -> None:
        self.state = ENDED
        self.ahead = self.lane = self.trusted = None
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
        if scheduler.series is self:
            scheduler.series = None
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
                self.scheduler.domain.wary = True
                validity.spoil(region, failure)
                region.allocation.owner.note_spoiled(region.allocation)


def _advance_some(poller: Poller, commands: list[Command]) -> None:
    """Last first, and a few at a time, so that a long line does not hold up the loop."""
    for _ in range(min(len(commands), 16)):
        command = commands.pop()
        command.advance()
    if commands:
        poller.ready.appendleft(partial(_advance_some, poller, commands))


class Nothing(Command):
    """An empty copy, fill or launch. It only waits its turn."""

    __slots__ = ("title",)

    def __init__(self, title: str) -> None:
        super().__init__((), (), None, None)
        self.title = title


class Barrier(Command):
    __slots__ = ("covers_earlier",)

    title = "barrier"

    def __init__(self, covers_earlier: bool) -> None:
        """Wait for all that is pending on the queue, or else for nothing but `after`."""
        super().__init__((), (), None, None)
        self.is_barrier = self.holds_order = True
        self.covers_earlier = covers_earlier

    def cover(self, queue: QueueState) -> None:
        for other in reversed(queue.pending) if self.covers_earlier else ():
            self.earlier.append(other)
            if isinstance(other, Barrier) and other.covers_earlier and other.queue is queue:
                break


def plan_barrier(scheduler: Scheduler, covers_earlier: bool) -> Command:
    return Barrier(covers_earlier)

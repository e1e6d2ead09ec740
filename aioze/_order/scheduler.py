"""Takes one device's commands, and finds what each must wait for."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial
from time import perf_counter
from types import CodeType
from typing import Any, Protocol

from .._engine.engines import Engines
from .._errors import ClosedError, Error, OverloadedError, copy_of
from .._memory.region import Region
from .._settings import Settings
from .command import CLOSING, Command, QueueState, SchedulerState, advance_all
from .deadlocks import enclosing_tasks, refuse_deadlock
from .hazards import Ledger
from .operation import After, Operation, not_an_operation

# Polling in place.
_PATIENCE_NS = 30_000  # It gives up when nothing has happened for this long.
_FEW_COMMANDS = 4  # With more commands pending, an await suspends at once.
_RESTS = 8  # This many awaits suspend at once after one that polled in vain.
_CONTENDED = 1e-3  # A poll that takes more seconds than this was waiting for the GIL.
_MAX_LINGERINGS = 16  # After this many publish calls that waited for news, one call does not.

# With more steps in the dispatcher than `_LONG_BACKLOG`, every so many submissions take its news.
_LONG_BACKLOG = 256
_LOOK_EVERY = 32

_WITHDRAWN_AT_ONCE = 200


class CallSite(Protocol):
    """Where in the user's code a command comes from. A frame is one."""

    @property
    def f_code(self) -> CodeType: ...
    @property
    def f_lasti(self) -> int: ...


class Scheduler(SchedulerState):
    """Orders one device's commands. Built in a worker thread; after that only its loop uses it."""

    def __init__(self, engines: Engines, settings: Settings) -> None:
        super().__init__(engines, settings)
        self.closing = False
        self.own_queue = QueueState(ordered=False, drains_failures=False)
        """The queue of the commands that are given to the `Device` itself."""
        self.own_queue.pending = self.pending  # The device's barrier and drain cover every queue.
        self.external_queue = QueueState(ordered=False, drains_failures=False)
        """The queue of the commands that end outside aioze. No barrier or drain waits for them."""
        self._clock = engines.clock
        self._pending_limit = min(settings.max_pending, sys.maxsize)
        """`max_pending`, or zero once every command is refused."""
        self._rests_left = 0
        self._lingerings = 0

    def check_usable(self) -> None:
        """Raise if the device is closed or lost."""
        if self.closing:
            raise ClosedError("the device is closed")
        if self.engines.lost is not None:
            raise copy_of(self.engines.lost)

    def admit(self, more: int = 0) -> None:
        """Raise unless a command, and `more` after it, may be submitted now."""
        poller = self.poller
        if poller.current() is not poller.identity or self.unfinished + more >= self._pending_limit:
            poller.check_loop()
            self.check_usable()
            if more >= self._pending_limit:
                raise OverloadedError(
                    f"this call takes {more + 1} operations at once, and the device's max_pending "
                    f"is {self._pending_limit}; open the device with a larger one"
                )
            raise OverloadedError(
                f"{self.unfinished} operations are pending, and the device's max_pending is "
                f"{self._pending_limit}; await some before submitting more"
            )
        if len(self.pending) - self.unfinished > self._pending_limit:
            raise OverloadedError(
                "too many withdrawn or skipped commands still keep their place behind earlier "
                f"ones, and the device's max_pending is {self._pending_limit}; await those first"
            )

    def submit(
        self, command: Command, queue: QueueState, after: After, frame: CallSite
    ) -> Operation[Any]:
        """Enter a command, start it if it may start, and return the user's handle on it."""
        self.enter(command, queue, after, frame)
        operation: Operation[Any] = Operation(command)
        self.start(command)
        return operation

    def enter(self, command: Command, queue: QueueState, after: After, frame: CallSite) -> None:
        """Find the command's predecessors, and record what it touches. `start` must follow."""
        domain, earlier = self.domain, command.earlier
        if after is not None:
            command.needs = self.commands_of(after)
            self.admit()  # The iterable may have run user code, which may have freed a buffer too.
            for region in (*command.reads, *command.writes):
                if region.allocation is not None and region.allocation.dropped:
                    raise ClosedError("the buffer was freed")
        if command.is_barrier:
            command.add_barrier_waits(queue)
        if queue.last is not None:
            earlier.append(queue.last)
        if (barrier := self.own_queue.last) is not None and queue is not self.own_queue:
            earlier.append(barrier)
        if domain.host_tasks and enclosing_tasks():
            conflicts = self.conflicts(command.reads, command.writes)
            refuse_deadlock([*earlier, *(command.needs or ()), *conflicts], command.title)
        if self.one_at_a_time and not enclosing_tasks():
            earlier += [] if self.latest is None else [self.latest]
            self.latest = command
        if queue.route is not None:
            command.take_priority(queue.route)
        self._enrol(command, queue, frame)
        # Reads go first, or the command's own write would hide the earlier writer of its source.
        for region in command.reads:
            self._record(command, region, region.exclusive, True)
        for region in command.writes:
            self._record(command, region, True, not command.overwrites)
        if queue.ordered or command.is_barrier:
            queue.last = command
        self.pending[command] = None

    def _enrol(self, command: Command, queue: QueueState, frame: CallSite) -> None:
        """Number the command, and count it as pending in its queue."""
        command.code, command.instruction = frame.f_code, frame.f_lasti
        command.scheduler, command.queue = self, queue
        command.sequence = self.domain.sequence = self.domain.sequence + 1
        if self._clock is not None:
            command.times = [self._clock.now()]
        if queue is not self.own_queue:
            queue.pending[command] = None
        self.unfinished += 1
        queue.unfinished += 1

    def start(self, command: Command) -> None:
        """Advance a new command for the first time."""
        completed = False
        try:  # In compiled code `finally` costs nothing, and `except` does.
            if command.times is not None:
                for observer in self.observers:
                    observer.submitted(command)
            command.advance()
            completed = True
        finally:
            if not completed:
                self.poller.loop.interrupted(self.poller.loop)
        if self.dispatcher.unfinished > _LONG_BACKLOG and not command.sequence % _LOOK_EVERY:
            # A long run of submissions ends its finished commands as it goes, to keep memory low.
            self.take_news(0)

    def adopt(self, command: Command, frame: CallSite) -> None:
        """Take a command that has no predecessors, and that something outside aioze ends."""
        self.admit()
        self._enrol(command, self.external_queue, frame)
        self.start(command)

    def commands_of(self, after: Iterable[Operation[Any]]) -> list[Command]:
        """Check a user's `after`, and return its commands with the first one last."""
        if isinstance(after, Operation):
            raise TypeError("after takes an iterable of operations: write after=[operation]")
        commands = []
        for operation in after:
            if not isinstance(operation, Operation):
                raise not_an_operation("after", operation)
            if operation._command.scheduler.poller.identity is not self.poller.identity:
                raise RuntimeError(
                    "after names an operation of another event loop; await it in that loop first"
                )
            commands.append(operation._command)
        commands.reverse()
        return commands

    def _record(self, command: Command, region: Region, writes: bool, reads: bool) -> None:
        """Enter one access in its ledger, which adds to the command's predecessors."""
        allocation = region.allocation
        if allocation is not None:
            ledger = allocation.ledger
            if ledger is None:
                ledger = allocation.ledger = Ledger()
            allocation.uses += 1
            if allocation.user_memory is None:  # A pinned array is in the host's ledger.
                ledger.add(command, region.low, region.high, writes, command.earlier)
                return
        earlier, count = command.earlier, len(command.earlier)
        self.domain.host.add(command, region.low, region.high, writes, earlier)
        if reads and len(earlier) > count:
            # A host array keeps no record of a failed write, so a reader needs its writers.
            added = earlier[count:]
            sources = [other for other in added if not other.done and other.writes_to(region)]
            command.needs = (command.needs or []) + sources

    def conflicts(self, reads: Iterable[Region], writes: Iterable[Region]) -> list[Command]:
        """Return the commands that a command with these accesses would wait for."""
        found: list[Command] = []
        for regions, written in ((reads, False), (writes, True)):
            for region in regions:
                allocation = region.allocation
                ledger = self.domain.host if allocation is None else allocation.ledger
                if ledger is not None:
                    found += ledger.conflicts(region.low, region.high, written or region.exclusive)
        return found

    def take_news(self, patience: int) -> bool:
        """Take the dispatcher's news outside the poller's turn. Return whether there was any."""
        poller = self.poller
        completed = False
        try:
            poller.kick()  # A poll stands the watcher down, so the loop must poll again.
            progress = self.dispatcher.poll(patience)
            if poller.ready:
                poller.run_ready()
            completed = True
        finally:
            if not completed:
                poller.loop.interrupted(poller.loop)
        return progress

    def poll_in_place(self, command: Command) -> None:
        """Poll for a command that may be microseconds from its end, and do not suspend.

        Suspending costs two turns of the loop, which is more than a small kernel takes. Only a task
        that is alone in aioze polls in place. Where that was in vain, the next few awaits do not.
        """
        if command.number < 0 or self.unfinished > _FEW_COMMANDS or self.poller.is_crowded():
            return
        if self._rests_left:
            self._rests_left -= 1
            return
        dispatcher = self.dispatcher
        began = perf_counter()
        lingered, dispatcher.has_lingered = dispatcher.has_lingered, False
        while not command.done and self.take_news(_PATIENCE_NS):
            pass
        if not command.done:
            self._rests_left = _RESTS
        # A slow poll spent its time on getting the GIL back. The next call that publishes a step
        # then also waits for news ("lingers"), so a round trip gives up the GIL once and not twice.
        contended = command.done and (lingered or perf_counter() - began > _CONTENDED)
        self._lingerings = self._lingerings + 1 if contended else 0
        if self._lingerings % _MAX_LINGERINGS:
            dispatcher.linger = _PATIENCE_NS

    def refuse_commands(self) -> None:
        """Admit no more commands, because the device is closing."""
        self.closing = True
        self._pending_limit = 0
        self._give_up_external(ClosedError("the device was closed before the event was set"))

    def _give_up_external(self, error: Error) -> None:
        for command in list(self.external_queue.pending):
            command.give_up(copy_of(error))

    def withdraw_all(self) -> None:
        """Stop all new starts in one act, and then withdraw or cancel each command."""
        if self.withdraws_all:
            return
        self.withdraws_all = self.domain.has_cause_to_skip = True
        self.engines.recall()
        if self.domain.host_tasks:
            for command in self.pending:
                command.cancel()
        self._withdraw_some(list(self.pending))

    def _withdraw_some(self, commands: list[Command]) -> None:
        # Going from the latest command wakes few dependents. Going in slices lets a deadline pass.
        for _ in range(min(len(commands), _WITHDRAWN_AT_ONCE)):
            commands.pop().withdraw(CLOSING)
        if commands:
            self.poller.soon(partial(self._withdraw_some, commands))

    def note_loss(self) -> None:
        """Fail the commands that wait in Python. The dispatcher returns the others."""
        assert self.engines.lost is not None
        self.is_lost = True
        self._pending_limit = 0
        self._give_up_external(self.engines.lost)
        self.poller.soon(partial(advance_all, self.poller, list(reversed(self.pending))))

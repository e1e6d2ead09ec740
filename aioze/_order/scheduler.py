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
from .command import CLOSING, Command, DeviceState, QueueState, advance_all
from .deadlocks import enclosing_tasks, refuse_deadlock
from .hazards import Ledger
from .operation import After, Operation, not_an_operation

_PATIENCE_NS = 30_000
_FEW_COMMANDS = 4
_RESTS = 8
_CONTENDED = 1e-3
_MAX_LINGERINGS = 16
_LONG_BACKLOG = 256
_LOOK_EVERY = 32
_WITHDRAWN_AT_ONCE = 200


class CallSite(Protocol):
    """Where in the user's code a command comes from. A frame is one."""

    @property
    def f_code(self) -> CodeType: ...
    @property
    def f_lasti(self) -> int: ...


class Scheduler(DeviceState):
    """Orders one device's commands. Built in a worker thread; after that only its loop uses it."""

    def __init__(self, engines: Engines, settings: Settings) -> None:
        super().__init__(engines, settings)
        self.closing = False
        self.own_queue = QueueState(ordered=False, drains_failures=False)
        self.own_queue.pending = self.pending
        self.outside = QueueState(ordered=False, drains_failures=False)
        """Of the operations that something else ends. No barrier or drain waits for one."""
        self._clock = engines.clock
        self._admitted = min(settings.max_pending, sys.maxsize)
        """`max_pending`, or zero once every command is refused."""
        self._resting = self._lingerings = 0

    def check_usable(self) -> None:
        if self.closing:
            raise ClosedError("the device is closed")
        if self.engines.lost is not None:
            raise copy_of(self.engines.lost)

    def admit(self, more: int = 0) -> None:
        """Raise unless a command, and `more` after it, may be submitted now."""
        poller = self.poller
        if poller.current() is not poller.identity or self.unfinished + more >= self._admitted:
            poller.check_loop()
            self.check_usable()
            if more >= self._admitted:
                raise OverloadedError(
                    f"this takes {more + 1} operations, and max_pending is {self._admitted}"
                )
            raise OverloadedError(
                f"{self.unfinished} operations are pending, and the device's max_pending is "
                f"{self._admitted}; await some before submitting more"
            )
        if len(self.pending) - self.unfinished > self._admitted:
            raise OverloadedError(
                "too many withdrawn or skipped commands still keep their place behind earlier "
                f"ones, and the device's max_pending is {self._admitted}; await those first"
            )

    def submit(
        self, command: Command, queue: QueueState, after: After, frame: CallSite
    ) -> Operation[Any]:
        """`frame` is the user's code."""
        self.enter(command, queue, after, frame)
        operation: Operation[Any] = Operation(command)
        self.start(command)
        return operation

    def enter(self, command: Command, queue: QueueState, after: After, frame: CallSite) -> None:
        """Give it its place in the order. Then `start` must follow."""
        domain, earlier = self.domain, command.earlier
        if after is not None:
            command.needs = self.commands_of(after)
            self.admit()  # The iterable may have run user code, which may have freed a buffer too.
            for region in (*command.reads, *command.writes):
                if region.allocation is not None and region.allocation.dropped:
                    raise ClosedError("the buffer was freed")
        if command.is_barrier:
            command.cover(queue)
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
        for region in command.reads:  # First, or its own write would hide a source's writer.
            self._record(command, region, region.exclusive, True)
        for region in command.writes:
            self._record(command, region, True, not command.overwrites)
        if queue.ordered or command.is_barrier:
            queue.last = command
        self.pending[command] = None

    def _enrol(self, command: Command, queue: QueueState, frame: CallSite) -> None:
        command.code, command.instruction = frame.f_code, frame.f_lasti
        command.scheduler, command.queue = self, queue
        command.serial = self.domain.serial = self.domain.serial + 1
        if self._clock is not None:
            command.times = [self._clock.now()]
        if queue is not self.own_queue:
            queue.pending[command] = None
        self.unfinished += 1
        queue.unfinished += 1

    def start(self, command: Command) -> None:
        whole = False
        try:  # Compiled, `finally` costs nothing, and `except` does.
            if command.times is not None:
                for observer in self.observers:
                    observer.submitted(command)
            command.advance()
            whole = True
        finally:
            if not whole:
                self.poller.loop.interrupted(self.poller.loop)
        if self.dispatcher.unfinished > _LONG_BACKLOG and not command.serial % _LOOK_EVERY:
            # A long run of submissions ends its finished commands as it goes, to keep memory low.
            self.take_news(0)

    def adopt(self, command: Command, frame: CallSite) -> None:
        """Count an operation that waits for nothing here."""
        self.admit()
        self._enrol(command, self.outside, frame)
        self.start(command)

    def commands_of(self, after: Iterable[Operation[Any]]) -> list[Command]:
        if isinstance(after, Operation):
            raise TypeError("after takes an iterable of operations: write after=[operation]")
        commands = []
        for operation in after:
            if not isinstance(operation, Operation):
                raise not_an_operation("after", operation)
            if operation._command.scheduler.poller.identity is not self.poller.identity:
                raise RuntimeError("after names an operation of another event loop")
            commands.append(operation._command)
        commands.reverse()
        return commands

    def _record(self, command: Command, region: Region, writes: bool, reads: bool) -> None:
        allocation = region.allocation
        if allocation is not None:
            ledger = allocation.ledger
            if ledger is None:
                ledger = allocation.ledger = Ledger()
            allocation.holds += 1
            if allocation.pages is None:  # A pinned array is in the host's ledger.
                ledger.add(command, region.low, region.high, writes, command.earlier)
                return
        earlier, count = command.earlier, len(command.earlier)
        self.domain.host.add(command, region.low, region.high, writes, earlier)
        if reads and len(earlier) > count:
            # A host array keeps no record of a failed write, so only its waiting readers are told.
            sources = [each for each in earlier[count:] if not each.done and each.writes_to(region)]
            command.needs = (command.needs or []) + sources

    def conflicts(self, reads: Iterable[Region], writes: Iterable[Region]) -> list[Command]:
        """What a command with these accesses would wait for."""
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
        poller, whole = self.poller, False
        try:
            poller.kick()  # Whoever has polled must see to it that polling goes on.
            progress = self.dispatcher.poll(patience)
            if poller.ready:
                poller.run_ready()
            whole = True
        finally:
            if not whole:
                poller.loop.interrupted(poller.loop)
        return progress

    def poll_in_place(self, command: Command) -> None:
        """Poll for a command that may be microseconds from its end, and do not suspend.

        Suspending costs two turns of the loop, which is more than a small kernel takes. This is for
        a task that is alone in aioze, and it rests for a while each time that it does not pay.
        """
        if command.number < 0 or self.unfinished > _FEW_COMMANDS or self.poller.is_crowded():
            return
        if self._resting:
            self._resting -= 1
            return
        dispatcher, began = self.dispatcher, perf_counter()
        lingered, dispatcher.has_lingered = dispatcher.has_lingered, False
        while not command.done and self.take_news(_PATIENCE_NS):
            pass
        if not command.done:
            self._resting = _RESTS
        # A long time here went into getting the GIL back, which lingering in the publishing spares.
        contended = command.done and (lingered or perf_counter() - began > _CONTENDED)
        self._lingerings = self._lingerings + 1 if contended else 0
        if self._lingerings % _MAX_LINGERINGS:  # Every so often, it finds out anew.
            dispatcher.linger = _PATIENCE_NS

    def refuse_commands(self) -> None:
        self.closing = True
        self._admitted = 0
        self._give_up_outside(ClosedError("the device was closed before the event was set"))

    def _give_up_outside(self, error: Error) -> None:
        for command in list(self.outside.pending):
            command.give_up(copy_of(error))

    def withdraw_all(self) -> None:
        """Stop all new starts in one act, and then tell each command."""
        if self.withdraws_all:
            return
        self.withdraws_all = self.domain.checks_first = True
        self.engines.recall()
        if self.domain.host_tasks:
            for command in self.pending:
                command.cancel()
        self._withdraw_some(list(self.pending))

    def _withdraw_some(self, commands: list[Command]) -> None:
        # Latest first, so that few are woken; and in slices, so that a deadline can pass.
        for _ in range(min(len(commands), _WITHDRAWN_AT_ONCE)):
            commands.pop().withdraw(CLOSING)
        if commands:
            self.poller.soon(partial(self._withdraw_some, commands))

    def note_loss(self) -> None:
        """Fail the commands that wait in Python. The dispatcher sends the others back."""
        assert self.engines.lost is not None
        self.is_lost, self._admitted = True, 0
        self._give_up_outside(self.engines.lost)
        self.poller.soon(partial(advance_all, self.poller, list(reversed(self.pending))))

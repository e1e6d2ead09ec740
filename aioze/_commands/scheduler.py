"""Takes one device's commands, and finds what each must wait for."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial
from time import perf_counter
from types import CodeType
from typing import Any, Protocol, cast

from .._errors import ClosedError, Error, OverloadedError, copy_of
from .._loop.poller import Poller
from .._loop.workers import Workers
from .._memory.allocation import Allocation
from .._memory.allocator import Allocator
from .._memory.copier import Copier
from .._memory.region import Region
from .._memory.staging import Ring
from .._ze.context import Context
from .command import CLOSING, Command
from .engines import Engines
from .events import Outside
from .hazards import Ledger
from .host_task import HostTask, enclosing_tasks
from .lanes import ENDED, QUEUED, Lane
from .operation import After, Operation
from .order import DeviceState, QueueState
from .settings import Settings

_HOST_TASK_THREADS = 256
_PATIENCE_NS = 30_000
_HURRIED_BACKLOG = 4
_CONTENDED = 1e-3
_MAX_LINGERINGS = 16


class Place(Protocol):
    """Where in the user's code a command comes from. A frame is one."""

    @property
    def f_code(self) -> CodeType: ...
    @property
    def f_lasti(self) -> int: ...


def _reaches(commands: list[Command], tasks: list[HostTask]) -> bool:
    """Whether one of the commands is one of the tasks, or waits for one."""
    if not tasks:
        return False
    oldest, visited, unread = min(task.serial for task in tasks), set(), commands.copy()
    while unread:
        command = unread.pop()
        if command in tasks:
            return True
        if command.serial > oldest and command.state != ENDED and command not in visited:
            visited.add(command)
            unread += *command.earlier, *(command.needs or ())
    return False


class Scheduler(DeviceState):
    """It is made in a worker thread, and from then on touched only by its loop."""

    def __init__(self, context: Context, poller: Poller, settings: Settings) -> None:
        super().__init__(poller, settings)
        self.settings = settings
        self.threads = Workers(poller, "aioze-driver", 8)
        self.task_threads = Workers(poller, "aioze-host-task", _HOST_TASK_THREADS)
        self.engines = Engines(context, poller, self.threads, settings, self._lost)
        self.allocator = Allocator(
            context,
            poller,
            settings.memory_limit,
            self.check_usable,
            self.failures.report_error,
            self._stuck_bytes,
        )
        chunks = settings.staging_chunk, settings.staging_chunks
        self.upload_ring = Ring(self.allocator.pool, poller, *chunks)
        self.download_ring = Ring(self.allocator.pool, poller, *chunks)
        self.copier = Copier(poller)
        self.own_queue = QueueState(ordered=False, drains_failures=False)
        self.own_queue.pending = self.pending
        self.outside = QueueState(ordered=False, drains_failures=False)
        """Of the operations that something else ends. No barrier or drain waits for one."""
        self._clock = self.engines.clock
        self._admitted = min(settings.max_pending, sys.maxsize)
        """`max_pending`, or zero once every command is refused."""
        self._unhurried = self._lingerings = 0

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
        self, command: Command, queue: QueueState, after: After, frame: Place
    ) -> Operation[Any]:
        """`frame` is the user's code."""
        self.enter(command, queue, after, frame)
        operation: Operation[Any] = Operation(command)
        self.start(command)
        return operation

    def enter(self, command: Command, queue: QueueState, after: After, frame: Place) -> None:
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
            self.refuse_deadlock([*earlier, *(command.needs or ()), *conflicts], command.title)
        if self.serial and not enclosing_tasks():
            earlier += [] if self.series is None else [self.series]
            self.series = command
        if queue.lane is not None and command.home is self.engines.compute:
            command.home = queue.lane
        self._enrol(command, queue, frame)
        for region in command.reads:  # First, or its own write would hide a source's writer.
            self._record(command, region, region.exclusive, True)
        for region in command.writes:
            self._record(command, region, True, not command.overwrites)
        if queue.ordered or command.is_barrier:
            queue.last = command
        self.pending[command] = None

    def _enrol(self, command: Command, queue: QueueState, frame: Place) -> None:
        command.code, command.instruction = frame.f_code, frame.f_lasti
        command.scheduler, command.queue = self, queue
        command.serial = self.domain.serial = self.domain.serial + 1
        if self._clock is not None:
            command.times = [self._clock.now()]
        if queue is not self.own_queue:
            queue.pending[command] = None
        self.unfinished += 1

    def start(self, command: Command) -> None:
        lane, whole = command.home, False
        try:  # Compiled, `finally` costs nothing, and `except` does.
            if command.times is not None:
                for observer in self.observers:
                    observer.submitted(command)
            command.advance()
            whole = True
        finally:
            if not whole:
                self.poller.loop.interrupted(self.poller.loop)
        if lane is not None and lane.backlog and lane.is_hungry():
            # A long run of submissions must not leave the device idle until the loop's next turn.
            self._retire(lane, 0)

    def adopt(self, command: Command, frame: Place) -> None:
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
                raise TypeError(f"after takes operations, not {type(operation).__name__}")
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

    def refuse_deadlock(self, awaited: list[Command], what: str) -> None:
        """Raise if the caller is inside a host task that one of these commands waits for."""
        if _reaches(awaited, enclosing_tasks()):
            raise RuntimeError(
                f"{what} would wait for the host task that it is called from; "
                "do it after that task, or do not give the task those buffers or that queue"
            )

    def _stuck_bytes(self, allocations: Iterable[Allocation]) -> int:
        """Of these, the bytes that commands hold until the caller's host task has ended."""
        if not (tasks := enclosing_tasks()):
            return 0
        return sum(
            each.nbytes
            for each in allocations
            if _reaches(each.ledger.conflicts(0, 1 << 64, True), tasks)
        )

    def _retire(self, lane: Lane, patience: int) -> bool:
        """Retire from one lane outside the poller's turn."""
        poller = self.poller
        if poller.armed is not None:
            poller.disarm()
            poller.kick()
        whole = False
        try:
            progress = lane.retire(patience)
            if poller.ready:
                poller.run_ready()
            whole = True
        finally:
            if not whole:
                poller.loop.interrupted(poller.loop)
        return progress

    def hurry(self, command: Command) -> None:
        """Poll in place for a command that may be microseconds from its end.

        Suspending costs two turns of the loop, which is more than a small kernel takes. This is for
        a task that is alone in aioze, and it rests for a while each time that it does not pay.
        """
        if command.lane is None or self.unfinished > _HURRIED_BACKLOG or self.poller.is_crowded():
            return
        if self._unhurried:
            self._unhurried -= 1
            return
        lane, began = command.lane, perf_counter()
        lingered = lane.linger.retired
        while not command.done and self._retire(lane, _PATIENCE_NS):
            pass
        if not command.done:
            self._unhurried = 8
        # A long time here went into getting the GIL back, which lingering in the append spares.
        contended = command.done and (lingered or perf_counter() - began > _CONTENDED)
        self._lingerings = self._lingerings + 1 if contended else 0
        # Now and then it looks again. A closing device's rings may be gone by now.
        if self._lingerings % _MAX_LINGERINGS and not (lane.lent or self.closing):
            lane.linger.patience = _PATIENCE_NS

    def refuse_commands(self) -> None:
        self.closing = True
        self._admitted = 0
        self.allocator.interrupt()
        self._give_up_outside(ClosedError("the device was closed before the event was set"))

    def _give_up_outside(self, error: Error) -> None:
        for command in list(self.outside.pending):
            cast(Outside, command).give_up(copy_of(error))

    def withdraw_all(self) -> None:
        if self.withdrawing:
            return
        self.withdrawing = self.domain.wary = True
        for command in self.pending:
            if isinstance(command, HostTask):
                command.cancel()
        self._withdraw_some(list(self.pending))

    def _withdraw_some(self, commands: list[Command]) -> None:
        # Latest first, so that few are woken; and in slices, so that a deadline can pass.
        for _ in range(min(len(commands), 200)):
            commands.pop().withdraw(CLOSING)
        if commands:
            self.poller.soon(partial(self._withdraw_some, commands))

    def _lost(self) -> None:
        lost = self.engines.lost
        assert lost is not None
        self._admitted = 0
        self.allocator.pool.frozen = True
        self.allocator.interrupt()
        self._give_up_outside(lost)
        for command in reversed(list(self.pending)):
            if not command.done and command.state <= QUEUED:
                command.lose(copy_of(lost))

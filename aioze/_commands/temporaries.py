"""The device memory that a fused function needs while it runs.

A command takes all of it at once, and only when the dispatcher has everything that the command
follows. So a holder needs nothing more to end, and no two commands wait for each other. The
allocator's own way to wait would not do: it counts on freed buffers that the waiter itself holds.

The dispatcher also has waits for semaphores and kernels that wait for a pipe, and those may end
only after a later command has had the memory. So while there may be one, and memory has a limit,
a command takes none until all that it follows has ended.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial

from .._engine.resources import Resource
from .._errors import OutOfMemoryError
from .._memory.allocation import Allocation
from .._order.command import RUNNING, Command
from .._order.operation import wait_for_ends
from .copy.transfer import Transfer
from .runtime import Runtime

_SMALL = 1 << 20
"""More than this is not allocated before the command can start, or a backlog would fill memory."""


def _running_before(command: Command) -> list[Command]:
    return [each for each in (*command.earlier, *(command.trusted or ())) if each.number >= 0]


class Temporary(Resource):
    """One command's memory."""

    def __init__(self, lender: Lender, nbytes: int) -> None:
        super().__init__()
        self.lender, self.nbytes = lender, nbytes
        self.command: Command | None = None
        """For as long as it wants the memory."""
        self.memory: Allocation | None = None

    def take_cached(self, command: Command) -> bool:
        """Return whether it has the memory now. If not, `request` may follow."""
        self.command, lender = command, self.lender
        if not (self.is_ready or self._waiting or lender.line or lender.may_stall(command)):
            self.memory = lender.runtime.allocator.take_cached_scratch(self.nbytes)
            self.is_ready = self.memory is not None
            lender.holders += self.is_ready
        return self.is_ready

    def _make(self) -> None:
        assert self.command is not None
        running = _running_before(self.command)
        if running and (self.nbytes > _SMALL or self.lender.may_stall(self.command)):
            self.lender.after(running, partial(self.lender.line_up, self))
        else:
            self.lender.line_up(self)

    def receive(self, memory: Allocation | None, error: BaseException | None) -> None:
        self.memory = memory
        self.lender.holders += memory is not None
        if self.command is None:
            self.give_back()
        else:
            self._answer(error, self.lender.runtime.poller.soon)

    def give_back(self) -> None:
        lender, memory = self.lender, self.memory
        self.command = self.memory = None
        self._waiting.clear()
        if memory is not None:
            lender.holders -= 1
            memory.owner.take_back(memory)
        if lender.line:
            lender.runtime.poller.soon(lender.serve)


class Lender:
    """Serves one device's commands in the order in which they ask."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.line: deque[Temporary] = deque()
        self.holders = 0
        self._is_asking = False

    def may_stall(self, command: Command) -> bool:
        """Whether the command might hold scarce memory until something outside the device acts."""
        runtime = self.runtime
        if runtime.settings.memory_limit is None or not _running_before(command):
            return False
        has_wait = any(each.number >= 0 for each in runtime.scheduler.outside.pending)
        return has_wait or any(each.is_live and not each.closed for each in runtime.pipes)

    def after(self, commands: list[Command], then: Callable[[], None]) -> None:
        self.runtime.poller.loop.spawn(wait_for_ends(commands), Context(), lambda *_: then())

    def line_up(self, temporary: Temporary) -> None:
        self.line.append(temporary)
        self.serve()

    def serve(self) -> None:
        line, allocator = self.line, self.runtime.allocator
        while line and line[0].command is None and not self._is_asking:
            line.popleft()
        if line and not self._is_asking:
            self._is_asking = True
            allocator.collect()
            answered = partial(self._answered, self.holders, allocator.budget.in_use)
            allocator.take_scratch(line[0].nbytes, answered, is_optional=False)

    def _answered(
        self, holders: int, in_use: int, memory: Allocation | None, error: BaseException | None
    ) -> None:
        """`holders` and `in_use` are as they were when it asked."""
        self._is_asking, runtime, first = False, self.runtime, self.line[0]
        if memory is None and error is None and first.command is not None:
            if self.holders < holders or runtime.allocator.budget.in_use < in_use:
                self.serve()
                return
            if self.holders or self._awaits_other_memory():
                return
            error = OutOfMemoryError(
                f"apply needs {first.nbytes} bytes of temporary device memory, "
                "and that much is not free"
            )
        self.line.popleft().receive(memory, error)
        self.serve()

    def _awaits_other_memory(self) -> bool:
        """That of freed buffers, or a copy's own temporary memory.

        It waits only for commands that are under way, since none of those waits for this line.
        """
        for command in self.runtime.scheduler.pending:
            regions = (*command.reads, *command.writes) if command.number >= 0 else ()
            if (isinstance(command, Transfer) and command.state is RUNNING) or any(
                each.allocation is not None and each.allocation.dropped for each in regions
            ):
                self.after([command], self.serve)
                return True
        return False

"""The device memory that a fused function needs while it runs.

A command takes all of its memory at once, and only when every command that it follows is in the
dispatcher or has ended. So a command that holds memory needs nothing more in order to end, and no
two commands wait for each other. The allocator's own way to wait would not do, because it counts
on freed buffers coming back, and the waiting command may itself be holding those.

The dispatcher also holds waits for semaphores, and kernels that wait for a pipe. Those may end
only after a later command has had the memory. So while there may be such a wait, and memory has a
limit, a command takes none until every command that it follows has ended.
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

_MOST_ALLOCATED_AHEAD = 1 << 20
"""More than this is not allocated before the command can start, or a backlog would fill memory."""


def _is_in_dispatcher(command: Command) -> bool:
    return command.number >= 0


def _predecessors_in_dispatcher(command: Command) -> list[Command]:
    return list(filter(_is_in_dispatcher, (*command.earlier, *(command.published_needs or ()))))


class Temporary(Resource):
    """The temporary memory of one command, which must call `give_back` however it ends."""

    def __init__(self, lender: Lender, nbytes: int) -> None:
        super().__init__()
        self._lender = lender
        self.nbytes = nbytes
        self.command: Command | None = None
        """The command, from when it first asks until it no longer wants the memory."""
        self.memory: Allocation | None = None

    @property
    def address(self) -> int:
        return 0 if self.memory is None else self.memory.block.address

    def take_cached(self, command: Command) -> bool:
        """Take a cached block, if one fits and no other command is waiting for memory.

        Return whether the command has its memory now. If not, it can wait for that with `request`.
        """
        self.command = command
        lender = self._lender
        if not (self.is_ready or self._waiting or lender.line or lender.may_stall(command)):
            self.memory = lender.runtime.allocator.take_cached_scratch(self.nbytes)
            self.is_ready = self.memory is not None
            lender.holder_count += self.is_ready
        return self.is_ready

    def _make(self) -> None:
        assert self.command is not None
        lender = self._lender
        ahead = _predecessors_in_dispatcher(self.command)
        if ahead and (self.nbytes > _MOST_ALLOCATED_AHEAD or lender.may_stall(self.command)):
            lender.call_after(ahead, partial(lender.line_up, self))
        else:
            lender.line_up(self)

    def receive(self, memory: Allocation | None, error: BaseException | None) -> None:
        """Take the lender's answer, and give the memory straight back if the command has ended."""
        self.memory = memory
        self._lender.holder_count += memory is not None
        if self.command is None:
            self.give_back()
        else:
            self._answer(error, self._lender.runtime.poller.soon)

    def give_back(self) -> None:
        """Return the memory, or stop waiting for it."""
        lender, memory = self._lender, self.memory
        self.command = self.memory = None
        self._waiting.clear()
        if memory is not None:
            lender.holder_count -= 1
            memory.owner.take_back(memory)
        if lender.line:
            lender.runtime.poller.soon(lender.serve)


class Lender:
    """Gives one device's commands their temporary memory, in the order in which they ask."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.line: deque[Temporary] = deque()
        """The requests that are waiting. The allocator is asked only for the first."""
        self.holder_count = 0
        self._awaits_allocator = False

    def may_stall(self, command: Command) -> bool:
        """Whether the command might hold scarce memory until something outside the device acts."""
        runtime = self.runtime
        if runtime.settings.memory_limit is None or not _predecessors_in_dispatcher(command):
            return False
        has_wait = any(map(_is_in_dispatcher, runtime.scheduler.external_queue.pending))
        return has_wait or any(pipe.is_live and not pipe.closed for pipe in runtime.pipes)

    def call_after(self, commands: list[Command], then: Callable[[], None]) -> None:
        self.runtime.poller.loop.spawn(wait_for_ends(commands), Context(), lambda *_: then())

    def line_up(self, temporary: Temporary) -> None:
        self.line.append(temporary)
        self.serve()

    def serve(self) -> None:
        """Ask the allocator for the first request whose command still wants its memory."""
        if self._awaits_allocator:
            return
        line, allocator = self.line, self.runtime.allocator
        while line and line[0].command is None:
            line.popleft()
        if line:
            self._awaits_allocator = True
            allocator.collect()
            answered = partial(self._answered, self.holder_count, allocator.budget.in_use)
            allocator.take_scratch(line[0].nbytes, answered, is_optional=False)

    def _answered(
        self,
        holders_before: int,
        in_use_before: int,
        memory: Allocation | None,
        error: BaseException | None,
    ) -> None:
        """Pass the allocator's answer on. If it had no room, wait as long as any may come free."""
        self._awaits_allocator = False
        first = self.line[0]
        if memory is None and error is None and first.command is not None:
            in_use = self.runtime.allocator.budget.in_use
            if self.holder_count < holders_before or in_use < in_use_before:
                self.serve()  # Memory has come free since the allocator looked.
                return
            if self.holder_count:  # Each holder serves the line when it gives its memory back.
                return
            if (command := self._command_that_frees_memory()) is not None:
                self.call_after([command], self.serve)
                return
            error = OutOfMemoryError(
                f"apply needs {first.nbytes} bytes of temporary device memory, and that much is "
                "not free; free some buffers, or apply the function to smaller parts"
            )
        self.line.popleft().receive(memory, error)
        self.serve()

    def _command_that_frees_memory(self) -> Command | None:
        """A command that holds a freed buffer, or a copy's own temporary memory, until it ends.

        Only commands that are under way count, since none of those waits for this line.
        """
        for command in self.runtime.scheduler.pending:
            if isinstance(command, Transfer) and command.state is RUNNING:
                return command
            regions = (*command.reads, *command.writes) if _is_in_dispatcher(command) else ()
            if any(x.allocation is not None and x.allocation.dropped for x in regions):
                return command
        return None

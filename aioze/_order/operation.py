"""`Operation`, the user's handle on a command, and waiting for several commands."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeAlias, TypeVar

from .._engine.timing import Profile
from .command import ENDED, Command
from .waiting import Completion, Outcome

T_co = TypeVar("T_co", covariant=True)

_FUTURE_METHODS = "add_done_callback", "remove_done_callback", "cancel", "cancelled"


class Operation(Outcome, Generic[T_co]):
    """A submitted command. It finishes whether it is awaited once, many times or never.

    Cancelling an await ends only that wait: the work goes on, and keeps its memory alive.
    """

    __slots__ = ("__weakref__",)

    if TYPE_CHECKING:

        def __await__(self) -> Generator[Any, Any, T_co]: ...

    else:

        def __getattr__(self, name: str) -> NoReturn:
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            if name in _FUTURE_METHODS:
                message += (
                    ": an operation is not a future. Give asyncio.wait a task, "
                    "asyncio.create_task(operation.wait()), or await aioze.gather(*operations); "
                    "operation.withdraw() takes back one that has not started"
                )
            raise AttributeError(message, name=name, obj=self)

    async def wait(self) -> T_co:
        """Wait as `await operation` does, as a coroutine for task groups and `create_task`.

        It raises the command's failure, `DependencyError` if the command was skipped, or
        `WithdrawnError`. On another loop, or inside a host task that the command waits for, it
        raises `RuntimeError`. Cancelling ends only the wait.
        """
        return await self

    def done(self) -> bool:
        """Whether it has finished, failed or been withdrawn.

        Any thread may ask, and it raises nothing.
        """
        return self._command.done

    def result(self) -> T_co:
        """Return or raise what awaiting it would. While it is pending, raise `RuntimeError`."""
        if (error := self.exception()) is not None:
            raise error
        value: T_co = self._command.value
        return value

    def exception(self) -> BaseException | None:
        """Return its failure, which then counts as seen, or None.

        While it is pending, raise `RuntimeError`.
        """
        command = self._command
        if not command.done:
            raise RuntimeError(f"the {command.title} is still pending; await it first")
        return None if command.failure is None else command.failure.see()

    def withdraw(self) -> bool:
        """Take the command back if it has not been started, and return whether it was.

        Awaiting it then raises `WithdrawnError`, and the commands that need its result are
        skipped. Outside the device's loop, this raises `RuntimeError`.
        """
        self._command.scheduler.poller.check_loop()
        return self._command.withdraw("")

    def profile(self) -> Profile:
        """When it was submitted, was started and ended.

        It raises `RuntimeError` if the device was opened without `profile=True`, or if the command
        is pending or was never started.

        The times are seconds of `time.monotonic()`. The device times a launch, and a copy or a fill
        that one engine makes in one pass. The host times the rest.
        """
        command = self._command
        if command.times is None:
            raise RuntimeError("the device was opened without profile=True, so it times no command")
        if not command.done:
            raise RuntimeError(f"the {command.title} is still pending; await it first")
        if len(command.times) < 3:
            raise RuntimeError(f"the {command.title} was never started, so it has no times")
        return Profile(*command.times)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and other._command is self._command

    def __hash__(self) -> int:
        return hash(self._command)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Operation cannot be pickled or copied")

    def __repr__(self) -> str:
        command = self._command
        state = "pending" if not command.done else "failed" if command.failure else "done"
        return f"<aioze.{type(self).__name__} {command.title} {state}>"


After: TypeAlias = Iterable[Operation[Any]] | None


class Unsubmitted:
    """What a command returns in place of an operation when it is recorded into a graph."""

    __slots__ = ()


def not_an_operation(taker: str, value: object) -> TypeError:
    """Return the error for a value that was given to `taker` in place of an operation."""
    why = ": that command was recorded and has not run" if isinstance(value, Unsubmitted) else ""
    if isinstance(value, list | tuple):
        why = "; unpack it with *"
    return TypeError(f"{taker} takes operations, not {type(value).__name__}{why}")


async def wait_for_all(commands: list[Command]) -> None:
    """Wait until the commands are done, and empty the list."""
    # By the time that the latest command is done, most of the others are too.
    while commands:
        await Completion(commands.pop())


async def wait_for_ends(commands: list[Command]) -> None:
    """Wait until the commands have ended. An aborted one ends only after its predecessors."""
    for command in reversed(commands):
        await Completion(command)
        while command.state != ENDED:
            if command.sleepers is None:
                command.sleepers = {}
            await command.scheduler.poller.suspend(command.sleepers)


async def gather(*operations: Operation[Any]) -> list[Any]:
    """Wait for all the operations, then raise the first failure or return the results in order.

    It works on every loop, and starts no task. Cancelling ends only the wait. It raises
    `TypeError` for what is not an operation, and `RuntimeError` for one of another loop.
    """
    for operation in operations:
        if not isinstance(operation, Operation):
            raise not_an_operation("aioze.gather", operation)
        operation._command.scheduler.poller.check_loop()
    if not operations:
        import anyio.lowlevel

        await anyio.lowlevel.checkpoint()
    await wait_for_all([operation._command for operation in operations])
    return [operation.result() for operation in operations]

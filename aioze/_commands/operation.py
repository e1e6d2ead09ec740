from __future__ import annotations

import types
from collections.abc import Generator
from typing import Any, Generic, NoReturn, TypeVar

from .command import Command
from .engines import ENDED

T_co = TypeVar("T_co", covariant=True)


class Operation(Generic[T_co]):
    """A submitted command. It finishes whether it is awaited once, many times or never.

    Cancelling an await ends only that wait: the work goes on, and keeps its memory alive.
    """

    __slots__ = ("__weakref__", "_command")

    def __init__(self, command: Command) -> None:
        self._command = command

    def __del__(self) -> None:
        command = self._command
        command.dropped = True
        if command.failure is not None:
            command.failure.log.drop(command.failure)

    def __await__(self) -> Generator[Any, Any, T_co]:
        command = self._command
        yield from _begin_wait(command)
        if command.failure is not None:
            raise command.failure.see()
        value: T_co = command.value
        return value

    async def wait(self) -> T_co:
        """The same as awaiting it, as a coroutine for task groups and `create_task`."""
        return await self

    def done(self) -> bool:
        """Whether it has finished, failed or been withdrawn. Any thread may ask."""
        return self._command.done

    def result(self) -> T_co:
        """What awaiting it gives or raises. While it is pending, raise `RuntimeError`."""
        if (error := self.exception()) is not None:
            raise error
        value: T_co = self._command.value
        return value

    def exception(self) -> BaseException | None:
        """Its failure, or None. While it is pending, raise `RuntimeError`."""
        command = self._command
        if not command.done:
            raise RuntimeError(f"the {command.title} is still pending; await it first")
        return None if command.failure is None else command.failure.see()

    def withdraw(self) -> bool:
        """Take the command back if it has not been started, and return whether it was."""
        self._command.scheduler.poller.check_loop()
        return self._command.withdraw("")

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Operation cannot be pickled or copied")

    def __repr__(self) -> str:
        command = self._command
        state = "pending" if not command.done else "failed" if command.failure else "done"
        return f"<aioze.Operation {command.title} {state}>"


def _begin_wait(command: Command) -> Generator[Any, Any, None] | tuple[()]:
    """What to `yield from` until the command is done. Each generator in between would cost time."""
    scheduler = command.scheduler
    poller = scheduler.poller
    if poller.current() is not poller.identity:
        poller.check_loop()
    if not command.done:
        if scheduler.domain.host_tasks:
            scheduler.refuse_deadlock([command], "awaiting this operation")
        if not poller.sleeping:
            scheduler.hurry(command)
    if command.done:
        return poller.checkpoint() if poller.must_yield() else ()
    if command.sleepers is None:
        command.sleepers = {}
    return poller.suspend(command.sleepers)


@types.coroutine
def wait_for(command: Command) -> Generator[Any, Any, None]:
    """Wait until the command is done, without looking at how."""
    yield from _begin_wait(command)


async def wait_for_all(commands: list[Command]) -> None:
    # Latest first: by the time that one is done, most of the others are too.
    while commands:
        await wait_for(commands.pop())


async def wait_for_ends(commands: list[Command]) -> None:
    """Also wait for the commands that an aborted one stands in for."""
    for command in reversed(commands):
        await wait_for(command)
        while command.state != ENDED:
            if command.sleepers is None:
                command.sleepers = {}
            await command.scheduler.poller.suspend(command.sleepers)


async def gather(*operations: Operation[Any]) -> list[Any]:
    """Wait for all the operations, then raise the first failure or return the results in order.

    It works on every loop, and starts no task.
    """
    for operation in operations:
        if not isinstance(operation, Operation):
            raise TypeError(f"aioze.gather takes operations, not {type(operation).__name__}")
        operation._command.scheduler.poller.check_loop()
    if not operations:
        import anyio.lowlevel

        await anyio.lowlevel.checkpoint()
    await wait_for_all([operation._command for operation in operations])
    return [operation.result() for operation in operations]

"""Awaiting a command."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from .command import Command
from .deadlocks import refuse_deadlock


class Completion:
    """An awaitable that waits until a command is done, and ignores how it ended."""

    __slots__ = ("_command",)

    def __init__(self, command: Command) -> None:
        self._command = command

    def __await__(self) -> Generator[Any, Any, Any]:
        command = self._command
        scheduler = command.scheduler
        poller = scheduler.poller
        poller.check_loop()
        if not command.done:
            if scheduler.domain.host_tasks:
                refuse_deadlock([command], "awaiting this operation")
            if not poller.sleeping:
                scheduler.poll_in_place(command)
        if not command.done:
            if command.sleepers is None:
                command.sleepers = {}
            wakeup = poller.fall_asleep(command.sleepers)
            try:
                yield from wakeup.__await__()
            finally:
                poller.get_up(command.sleepers, wakeup)
        elif poller.must_yield():
            yield from poller.checkpoint().__await__()
        return self._outcome()

    def _outcome(self) -> Any:
        return None


class Outcome(Completion):
    """The compiled part of `Operation`, which returns a command's value or raises its failure.

    When the last `Outcome` of a failed command is dropped, the failure is reported.
    """

    __slots__ = ()

    def __init__(self, command: Command) -> None:
        self._command = command
        self._command.handles += 1

    def __del__(self) -> None:
        try:
            command: Command | None = self._command
        except AttributeError:
            command = None
        if command is None:  # A user called the class without a command, so `__init__` failed.
            return
        command.handles -= 1
        if command.failure is not None and not command.handles:
            command.failure.log.drop(command.failure)

    def _outcome(self) -> Any:
        if self._command.failure is not None:
            raise self._command.failure.see()
        return self._command.value

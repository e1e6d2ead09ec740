"""Takes a queue's commands to its device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias, cast

from .command import Command
from .copy import plan_to_host
from .operation import After, Operation
from .order import QueueState
from .scheduler import Place, Scheduler

Plan: TypeAlias = Callable[..., Command]
"""Given a scheduler and a call's arguments, it checks those and makes the command. It changes
nothing, so a graph may call it again for each replay, and a fallback queue for another device."""


class Submitter:
    def __init__(self, scheduler: Scheduler, queue: QueueState) -> None:
        self.scheduler = scheduler
        self.queue = queue

    def submit(
        self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: Place
    ) -> Operation[Any]:
        """`frame` is the user's code."""
        scheduler = self.scheduler
        scheduler.admit()
        return scheduler.submit(plan(scheduler, *arguments), self.queue, after, frame)


class Discarded:
    """What a discarding queue returns in place of an operation."""

    def __await__(self) -> NoReturn:
        raise RuntimeError("this queue discards its operations; await queue.drain() instead")

    def __repr__(self) -> str:
        return "<aioze.Operation discarded>"


_DISCARDED = cast(Operation[Any], Discarded())


class Discarding(Submitter):
    def submit(
        self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: Place
    ) -> Operation[Any]:
        scheduler = self.scheduler
        scheduler.admit()
        if plan is plan_to_host:
            raise TypeError("this queue would discard the array; use memcpy, or another queue")
        command = plan(scheduler, *arguments)
        scheduler.enter(command, self.queue, after, frame)
        scheduler.start(command)
        return _DISCARDED

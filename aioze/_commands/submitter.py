"""Takes a queue's commands to its device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias, cast

from .._order.command import Command, QueueState
from .._order.operation import After, Operation
from .._order.scheduler import CallSite
from .copy.choose import plan_to_host
from .runtime import Runtime

Plan: TypeAlias = Callable[..., Command]
"""A function that checks a method's arguments, and makes the command for a runtime. It changes
nothing, so a graph may call it again for each replay, and a fallback queue for another device."""


class Submitter:
    """Admits, plans and submits the commands of one queue."""

    def __init__(self, runtime: Runtime, queue: QueueState) -> None:
        self.runtime = runtime
        self.scheduler = runtime.scheduler
        self.queue = queue

    def submit(
        self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: CallSite
    ) -> Operation[Any]:
        """Submit the command that `plan` makes of the arguments. `frame` is the user's code."""
        scheduler = self.scheduler
        scheduler.admit()
        return scheduler.submit(plan(self.runtime, *arguments), self.queue, after, frame)


class Discarded:
    """What a discarding queue returns in place of an operation."""

    def __await__(self) -> NoReturn:
        raise RuntimeError("this queue discards its operations; await queue.drain() instead")

    def __repr__(self) -> str:
        return "<aioze.Operation discarded>"


_DISCARDED = cast(Operation[Any], Discarded())


class Discarding(Submitter):
    """The submitter of a queue with `discard=True`, which makes no operations."""

    def submit(
        self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: CallSite
    ) -> Operation[Any]:
        scheduler = self.scheduler
        scheduler.admit()
        if plan is plan_to_host:
            raise TypeError("this queue would discard the array; use memcpy, or another queue")
        command = plan(self.runtime, *arguments)
        scheduler.enter(command, self.queue, after, frame)
        scheduler.start(command)
        return _DISCARDED

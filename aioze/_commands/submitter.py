"""Takes a queue's commands to its device."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias

from .command import Command
from .operation import After, Operation
from .order import QueueState
from .scheduler import Scheduler

Plan: TypeAlias = Callable[..., Command]
"""Given a scheduler and a call's arguments, it checks those and makes the command. It changes
nothing, so a graph may call it again for each replay, and a fallback queue for another device."""


class Submitter:
    def __init__(self, scheduler: Scheduler, queue: QueueState) -> None:
        self.scheduler = scheduler
        self.queue = queue

    def submit(
        self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: FrameType
    ) -> Operation[Any]:
        """`frame` is the user's code."""
        scheduler = self.scheduler
        scheduler.admit()
        return scheduler.submit(plan(scheduler, *arguments), self.queue, after, frame)

"""What a graph keeps of each recorded command."""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from .._commands.appends import EngineCopy, EngineFill
from .._commands.command import Command, Nothing
from .._commands.launch import Launch
from .._commands.scheduler import Scheduler
from .._commands.submitter import Plan
from .._memory.buffer import Buffer


class Site(NamedTuple):
    """The place of a frame, without its variables."""

    f_code: CodeType
    f_lasti: int


def plan_nothing(scheduler: Scheduler, title: str) -> Command:
    return Nothing(title)


def _captured(value: Any) -> Any:
    """A copy that later changes to the value do not reach."""
    if isinstance(value, np.ndarray | np.void):
        return value.copy()
    if type(value) in (tuple, list):
        return type(value)(map(_captured, value))
    return value


def buffers_in(value: object) -> Iterator[Buffer]:
    if isinstance(value, Buffer):
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from buffers_in(each)


class Step:
    def __init__(
        self, scheduler: Scheduler, plan: Plan, arguments: tuple[Any, ...], site: Site
    ) -> None:
        self.site = site
        self.needs: list[Step] = []
        """What must succeed first."""
        self.follows: list[Step] = []
        """What must end first, because of a barrier."""
        self.within: tuple[Step, ...] = ()
        """The steps that close the subgraphs which it came from, outermost first."""
        self.results: list[Any] = []
        """Its result in the latest replay that succeeded, if there was one."""
        self.set(scheduler, plan, arguments)

    def set(self, scheduler: Scheduler, plan: Plan, arguments: tuple[Any, ...]) -> None:
        name = plan.__name__.removeprefix("plan_").removeprefix("special_")
        if name == "launch":
            arguments = _captured(arguments)
        elif name == "fill":
            arguments = arguments[0], _captured(arguments[1])
        command = plan(scheduler, *arguments)
        self.name: str = arguments[0] if plan is plan_nothing else name
        """The method that recorded it."""
        self.plan, self.arguments = plan, arguments
        self.template = command if _is_recordable(scheduler, command) else None
        """A command that is never submitted, for a step that can go into a regular list."""


def _is_recordable(scheduler: Scheduler, command: Command) -> bool:
    if isinstance(command, Launch):
        return command.recordable()
    # A long copy is better off on its own engine.
    short = isinstance(command, EngineCopy | EngineFill) and command.suits(
        scheduler.engines.compute
    )
    return short and not command.migrates

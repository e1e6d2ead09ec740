"""What a graph keeps of each recorded command."""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from .._commands.apply import FusedLaunch, plan_apply
from .._commands.barrier import Nothing
from .._commands.copy.choose import EngineCopy, plan_memcpy, plan_to_host
from .._commands.enqueue import plan_enqueue
from .._commands.files import plan_read_file, plan_write_file
from .._commands.fill import EngineFill, plan_fill
from .._commands.hints import plan_advise, plan_prefetch
from .._commands.host_task import plan_call
from .._commands.launch import Launch, PipeLaunch, plan_launch, plan_special_launch
from .._commands.native import plan_native
from .._commands.runtime import Runtime
from .._commands.semaphores import plan_signal_semaphore, plan_wait_semaphore
from .._commands.submitter import Plan
from .._memory.buffer import Buffer
from .._memory.image import Image, Texture
from .._order.command import Command


def plan_wait(runtime: Runtime, outside: list[Command]) -> Command:
    """Plan a wait for the operations that a recorded queue's command named in `after`."""
    command = Nothing("wait")
    command.needs = outside.copy()
    return command


_METHODS: dict[Plan, str] = {
    plan_memcpy: "memcpy",
    plan_to_host: "to_host",
    plan_fill: "fill",
    plan_read_file: "read_file",
    plan_write_file: "write_file",
    plan_launch: "launch",
    plan_special_launch: "launch",
    plan_prefetch: "prefetch",
    plan_advise: "advise",
    plan_call: "call",
    plan_apply: "apply",
    plan_enqueue: "enqueue",
    plan_native: "native",
    plan_wait_semaphore: "wait_semaphore",
    plan_signal_semaphore: "signal_semaphore",
    plan_wait: "wait",
}


class SavedCallSite(NamedTuple):
    """A `CallSite` that has a frame's place in the code, and does not keep its variables alive."""

    f_code: CodeType
    f_lasti: int


def plan_nothing(runtime: Runtime, title: str) -> Command:
    return Nothing(title)


def _copied(value: Any) -> Any:
    """Return a copy that later changes to the value do not reach."""
    if isinstance(value, np.ndarray | np.void):
        return value.copy()
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return value


def buffers_in(value: object) -> Iterator[Buffer]:
    if isinstance(value, Buffer):
        yield value
    elif isinstance(value, Image):
        yield from value._buffers()
    elif isinstance(value, Texture):
        yield from value.image._buffers()
    elif isinstance(value, tuple):
        for each in value:
            yield from buffers_in(each)


class Call:
    """One recorded command: how to plan it again, and what it follows."""

    def __init__(
        self, runtime: Runtime, plan: Plan, arguments: tuple[Any, ...], site: SavedCallSite
    ) -> None:
        self.site = site
        self.needs: list[Call] = []
        """The calls that must succeed first."""
        self.follows: list[Call] = []
        """The calls that must end first, because of a barrier."""
        self.subgraphs: tuple[Call, ...] = ()
        """The subgraphs that it was copied from, outermost first, each as the call that closes
        it."""
        self.results: list[Any] = []
        """Its result in the latest replay that succeeded, as the only item; or else empty."""
        self.waits_ahead = 0
        """One bit for each open-ended wait that must end before this call can. See `Waits`."""
        self.assign(runtime, plan, arguments)

    def assign(self, runtime: Runtime, plan: Plan, arguments: tuple[Any, ...]) -> None:
        """Give the call its plan and arguments. If the plan refuses those, nothing has changed."""
        name = arguments[0] if plan is plan_nothing else _METHODS[plan]
        if name == "launch":
            arguments = _copied(arguments)
        elif name == "fill":
            arguments = arguments[0], _copied(arguments[1])
        command = plan(runtime, *arguments)
        self.name: str = name
        """The method that recorded it."""
        self.plan, self.arguments = plan, arguments
        self.template = command if _is_encodable(command) else None
        """If the call can go into a regular list: its command, which is never submitted."""
        self.is_open_ended = name in ("wait", "wait_semaphore") or isinstance(command, PipeLaunch)
        """Whether it waits for something outside the graph."""
        self._reads = command.reads
        self._writes = () if _makes_array(name, arguments) else command.writes

    def accesses(self) -> list[tuple[object, int, int, bool]]:
        """Return each region's allocation and bounds, and whether it counts as written."""
        return [
            (each.allocation, each.low, each.high, writes or each.exclusive)
            for regions, writes in ((self._writes, True), (self._reads, False))
            for each in regions
        ]


def _makes_array(name: str, arguments: tuple[Any, ...]) -> bool:
    """Whether a call writes only arrays that are new in each replay, which no other call names."""
    if name == "apply":
        _, _, out = arguments
        return out is None
    return name == "to_host"


def _is_encodable(command: Command) -> bool:
    """Whether a command may go into a regular list. A long copy or fill stays on its own engine."""
    if isinstance(command, Launch):
        return command.is_encodable()
    if isinstance(command, EngineFill):
        return command.is_encodable
    return type(command) in (EngineCopy, FusedLaunch)

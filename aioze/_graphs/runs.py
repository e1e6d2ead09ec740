"""Runs: neighbouring calls that share one regular list, and so take one append together."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict

from .._commands.exports import hold_memory, let_go_of_memory
from .._commands.launch import Launch
from .._commands.native import RegularList
from .._commands.runtime import Runtime
from .._engine.resources import Resource
from .._memory.region import Region
from .._native._binding import lib
from .._order.command import Command
from .._ze.library import text
from .._ze.lists import NativeList
from .calls import Call, buffers_in

_RETRY_AFTER = 100
"""After encoding has failed, this many replays go call by call before it is tried again."""


def _distinct(regions: list[Region]) -> tuple[Region, ...]:
    keys = (
        (each.allocation, each.address, each.shape, each.strides, each.dtype) for each in regions
    )
    return tuple(dict(zip(keys, regions, strict=True)).values())


def _footprint(commands: list[Command]) -> tuple[tuple[Region, ...], tuple[Region, ...]]:
    """Return the regions that must be valid before the commands run, and those that they write."""
    reads: list[Region] = []
    # What has been overwritten in each allocation, as starts and ends that alternate. So an
    # address lies in such a span if an odd number of edges come before it.
    replaced: defaultdict[object, list[int]] = defaultdict(list)
    for command in commands:
        for region in command.reads if command.overwrites else (*command.reads, *command.writes):
            edges = replaced[region.allocation]
            at = bisect_right(edges, region.low)
            if not at % 2 or edges[at] < region.high:
                reads.append(region)
        for region in command.writes if command.overwrites else ():
            if region.contiguous:
                edges = replaced[region.allocation]
                first, last = bisect_left(edges, region.low), bisect_right(edges, region.high)
                edges[first:last] = [region.low] * (1 - first % 2) + [region.high] * (1 - last % 2)
    return _distinct(reads), _distinct([each for command in commands for each in command.writes])


class Run(Resource):
    """Neighbouring calls that share one regular list. It is ready once that list is encoded."""

    def __init__(self, runtime: Runtime, calls: list[Call], replays_before_encoding: int) -> None:
        super().__init__()
        self.runtime = runtime
        self.templates = [call.template for call in calls if call.template is not None]
        self.buffers = tuple({each: None for call in calls for each in buffers_in(call.arguments)})
        self.kernels = {call.arguments[0] for call in calls if call.name == "launch"}
        self.reads, self.writes = _footprint(self.templates)
        self.flags = 0
        for template in self.templates:
            if isinstance(template, Launch):
                self.flags |= template.flags
        self.replays_before_encoding = replays_before_encoding
        """Each replay counts this down, and the one that finds it at zero has the list encoded."""
        self.regular_list: RegularList | None = None
        self.latest: ExecuteRun | None = None
        """The latest execution of the list, which the next one waits for."""

    def has_valid_inputs(self) -> bool:
        """Whether no failure has spoiled what it reads. If one has, each call decides alone."""
        return not any(each.allocation and each.allocation.damage for each in self.reads)

    def claims(self) -> list[object]:
        """Return what keeps its memory from going back to the driver, if the user frees that."""
        return [each._lease.claim for each in self.buffers]

    def _make(self) -> None:
        runtime, regular_list = self.runtime, RegularList(self.runtime)
        allocations = {each.allocation for each in (*self.reads, *self.writes)}
        held = [each for each in allocations if each is not None]
        for allocation in held:  # The command that asked for this may be withdrawn meanwhile.
            hold_memory(allocation)

        def write(native: NativeList) -> None:
            for template in self.templates:
                if result := lib.aioze_encode(native.ring, template.program):
                    call = text(lib.aioze_ring_failed_call(native.ring))
                    raise runtime.context.api.error(call, result)

        def encoded(_: None, error: BaseException | None) -> None:
            if error is None:
                self.regular_list = regular_list
            else:
                self.replays_before_encoding = _RETRY_AFTER
            for allocation in held:
                let_go_of_memory(allocation)
            self._answer(error, runtime.poller.soon)

        regular_list.encode(write, encoded)


class EncodeRun(Command):
    """A command that has a run's list encoded, while a replay submits the calls one by one."""

    __slots__ = ()

    title = "recording of a graph"

    def __init__(self, run: Run) -> None:
        super().__init__((), (), None, (run, run.claims()))

    def begin(self) -> None:
        run, _ = self.keep_alive
        run.request(self._encoded)

    def _encoded(self, _: None, error: BaseException | None) -> None:
        if not self.done:
            self.finish(error)


class ExecuteRun(Command):
    """A command that executes a run's list.

    A list must not be submitted while it runs, so each execution waits for the end of the one
    before.
    """

    __slots__ = ("_route", "_run_id")

    title = "replay"

    def __init__(self, run: Run) -> None:
        for buffer in run.buffers:
            buffer._open_region()  # This raises if the buffer was freed.
        for kernel in run.kernels:
            if kernel._entry is None:
                raise kernel._unloaded()
        # Its program is written when it is published, since the list may not exist before.
        super().__init__(run.reads, run.writes, b"", run)
        self._route = run.runtime.engines.computing("normal", executes=True)
        self.resources = self._route, run
        self.events_time_work = False
        self._run_id = id(run)  # Unlike `keep_alive`, this stays when the command is withdrawn.
        if run.latest is not None:
            self.earlier.append(run.latest)

    def _shares_list(self, other: Command) -> bool:
        return isinstance(other, ExecuteRun) and other._run_id == self._run_id

    def may_follow(self, earlier: Command) -> bool:
        return not self._shares_list(earlier)

    def _stands_in_for(self, other: Command) -> bool:
        return self._shares_list(other) or super()._stands_in_for(other)

    def publish(self, program: bytes, after: list[int]) -> None:
        run = self.keep_alive
        super().publish(run.regular_list.program(self._route, run.flags), after)

"""Runs: neighbouring steps that share one regular list, and so take one append together."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict

from .._commands.command import Command
from .._commands.lanes import ring_error
from .._commands.recorded import Recording
from .._commands.scheduler import Scheduler
from .._memory.region import Region
from .._ze.library import Handle
from .._ze.lists import NativeList
from .steps import Step, buffers_in

_RETRY_AFTER = 100  # replays, when recording has failed


def _distinct(regions: list[Region]) -> tuple[Region, ...]:
    keys = (
        (each.allocation, each.address, each.shape, each.strides, each.dtype) for each in regions
    )
    return tuple(dict(zip(keys, regions, strict=True)).values())


def _footprint(commands: list[Command]) -> tuple[tuple[Region, ...], tuple[Region, ...]]:
    """What must be valid before the commands run, and what they write."""
    reads: list[Region] = []
    replaced: defaultdict[object, list[int]] = defaultdict(list)
    """The starts and ends, alternating, of what has been overwritten in each allocation."""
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


class Run:
    def __init__(self, steps: list[Step], patience: int) -> None:
        """It is replayed step by step `patience` times before it is recorded."""
        self.templates = [step.template for step in steps if step.template is not None]
        self.buffers = tuple({each: None for step in steps for each in buffers_in(step.arguments)})
        self.kernels = {step.arguments[0] for step in steps if step.name == "launch"}
        self.reads, self.writes = _footprint(self.templates)
        self.patience = patience
        self.recording: Recording | None = None
        self.latest: Execute | None = None

    def is_sound(self) -> bool:
        """Whether no failure has spoiled its memory. If one has, each step must decide alone."""
        return not any(each.allocation and each.allocation.damage for each in self.reads)


class Record(Command):
    """Records a run, while a replay takes its steps one by one."""

    __slots__ = ()

    title = "recording of a graph"

    def __init__(self, run: Run) -> None:
        # The claims keep memory that is freed meanwhile from going back to the driver.
        super().__init__((), (), None, (run, [each._lease.claim for each in run.buffers]))

    def begin(self) -> None:
        run, recording = self.keep[0], Recording(self.scheduler)
        api = self.scheduler.engines.context.api

        def write(native: NativeList) -> None:
            for template in run.templates:
                if template.append(native.ring, 0):
                    raise ring_error(api, native.ring)

        def recorded(_: None, error: BaseException | None) -> None:
            if error is None:
                run.recording = recording
            else:
                run.patience = _RETRY_AFTER
            self.fired(error)

        recording.record(write, recorded)


class Execute(Command):
    """A list must not be submitted while it runs, so each execution awaits the end of the last."""

    __slots__ = ("_list",)

    title = "replay"

    def __init__(self, scheduler: Scheduler, run: Run) -> None:
        for buffer in run.buffers:
            buffer._open_region()
        for kernel in run.kernels:
            if kernel._entry is None:
                raise kernel._unloaded()
        lane = scheduler.engines.computing("normal", executes=True)
        super().__init__(run.reads, run.writes, lane, run)
        self.executes, self.stamped = True, False
        self._list = id(run.recording)
        if run.latest is not None:
            self.earlier.append(run.latest)

    def _shares_list(self, other: Command) -> bool:
        return isinstance(other, Execute) and other._list == self._list

    def may_follow(self, earlier: Command) -> bool:
        return self.home is not None and not self._shares_list(earlier)

    def _stands_in_for(self, other: Command) -> bool:
        return self._shares_list(other) or super()._stands_in_for(other)

    def append(self, ring: Handle, staging: int) -> int:
        result: int = self.keep.recording.append(ring)
        return result

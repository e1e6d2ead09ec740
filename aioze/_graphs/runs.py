"""Runs: neighbouring calls that share one regular list, and so take one append together."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict

from .._commands.launch import Launch
from .._commands.native import RecordedList
from .._commands.runtime import Runtime
from .._engine.resources import Resource
from .._memory.region import Region
from .._native._binding import lib
from .._order.command import Command
from .._ze.library import text
from .._ze.lists import NativeList
from .calls import Call, buffers_in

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


class Run(Resource):
    """Neighbouring calls that share one regular list. It is ready once that list is recorded."""

    def __init__(self, runtime: Runtime, calls: list[Call], patience: int) -> None:
        """It is replayed call by call `patience` times before it is recorded."""
        super().__init__()
        self.runtime = runtime
        self.templates = [call.template for call in calls if call.template is not None]
        self.buffers = tuple({each: None for call in calls for each in buffers_in(call.arguments)})
        self.kernels = {call.arguments[0] for call in calls if call.name == "launch"}
        self.reads, self.writes = _footprint(self.templates)
        self.flags = 0
        for template in self.templates:
            self.flags |= template.flags if isinstance(template, Launch) else 0
        self.patience = patience
        self.recording: RecordedList | None = None
        self.latest: Execute | None = None

    def is_sound(self) -> bool:
        """Whether no failure has spoiled its memory. If one has, each call must decide alone."""
        return not any(each.allocation and each.allocation.damage for each in self.reads)

    def claims(self) -> list[object]:
        """What keeps its memory from going back to the driver, if the user frees that."""
        return [each._lease.claim for each in self.buffers]

    def _make(self) -> None:
        runtime, recording = self.runtime, RecordedList(self.runtime)
        allocations = {each.allocation for each in (*self.reads, *self.writes)}
        held = [each for each in allocations if each is not None]
        for allocation in held:  # The command that asked for this may be withdrawn meanwhile.
            allocation.holds += 1

        def write(native: NativeList) -> None:
            for template in self.templates:
                if result := lib.aioze_record(native.ring, template.program):
                    call = text(lib.aioze_ring_failed_call(native.ring))
                    raise runtime.context.api.error(call, result)

        def recorded(_: None, error: BaseException | None) -> None:
            if error is None:
                self.recording = recording
            else:
                self.patience = _RETRY_AFTER
            for allocation in held:
                allocation.holds -= 1
                if allocation.dropped and not allocation.holds:
                    allocation.owner.release(allocation)
            self._answer(error, runtime.poller.soon)

        recording.record(write, recorded)


class Record(Command):
    """Has a run recorded, while a replay takes its calls one by one."""

    __slots__ = ()

    title = "recording of a graph"

    def __init__(self, run: Run) -> None:
        super().__init__((), (), None, (run, run.claims()))

    def begin(self) -> None:
        self.keep_alive[0].request(self._recorded)

    def _recorded(self, _: None, error: BaseException | None) -> None:
        if not self.done:
            self.finish(error)


class Execute(Command):
    """A list must not be submitted while it runs, so each execution awaits the end of the last."""

    __slots__ = ("_route", "_run_id")

    title = "replay"

    def __init__(self, run: Run) -> None:
        for buffer in run.buffers:
            buffer._open_region()
        for kernel in run.kernels:
            if kernel._entry is None:
                raise kernel._unloaded()
        # Its program is written when it is published, since the list may not exist before.
        super().__init__(run.reads, run.writes, b"", run)
        self._route = run.runtime.engines.computing("normal", executes=True)
        self.resources, self.is_stamped = (self._route, run), False
        self._run_id = id(run)
        if run.latest is not None:
            self.earlier.append(run.latest)

    def _shares_list(self, other: Command) -> bool:
        return isinstance(other, Execute) and other._run_id == self._run_id

    def may_follow(self, earlier: Command) -> bool:
        return not self._shares_list(earlier)

    def _stands_in_for(self, other: Command) -> bool:
        return self._shares_list(other) or super()._stands_in_for(other)

    def publish(self, program: bytes, after: list[int]) -> None:
        run = self.keep_alive
        super().publish(run.recording.program(self._route, run.flags), after)

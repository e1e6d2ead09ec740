"""Replays a graph's calls. Each becomes a command of the device, so hazards order them as usual."""

from __future__ import annotations

from itertools import groupby
from typing import Any, NamedTuple

from .._commands.barrier import Nothing
from .._commands.runtime import Runtime
from .._commands.semaphores import Wait
from .._errors import ClosedError, DeviceLostError
from .._order.command import RUNNING, Command
from .._order.deadlocks import enclosing_tasks, refuse_deadlock
from .._order.failures import Failure
from .._order.operation import After, Operation
from .._order.scheduler import CallSite
from .calls import Call, plan_nothing
from .runs import EncodeRun, ExecuteRun, Run

SEGMENT_SIZE = 512
"""The most calls in one segment. A graph with more is encoded before its first replay, since
submitting its calls one by one would hold up the loop."""


class _Stretch(NamedTuple):
    """Neighbouring calls of a segment, with their run if two or more fit a regular list."""

    calls: list[Call]
    run: Run | None
    needs: tuple[Call, ...]
    """What its calls need outside it."""
    follows: tuple[Call, ...]
    """What its calls follow outside it."""


class _ReplayPart(NamedTuple):
    """One command of a replay, which stands for one call or for a whole stretch."""

    command: Command
    calls: list[Call]
    needs: tuple[Call, ...] | list[Call]
    follows: tuple[Call, ...] | list[Call]
    site: CallSite


class Replay(Command):
    """One replay of a graph. It ends after its parts, and fails as the first of them that did."""

    __slots__ = ()

    title = "replay"

    def __init__(self, parts: list[_ReplayPart], operations: list[Operation[Any]]) -> None:
        """Holding the parts' operations keeps their failures from being reported as unseen."""
        super().__init__((), (), b"", (parts, operations))
        self.prefers_begin = True

    def _parts(self) -> list[_ReplayPart]:
        parts: list[_ReplayPart] = self.keep_alive[0]
        return parts

    def may_be_published(self) -> bool:
        return not (self.scheduler.is_lost or any(part.command.failure for part in self._parts()))

    def finish(self, error: BaseException | None) -> None:
        parts = self._parts()
        commands = [part.command for part in parts]
        self._take_times(commands)
        if failed := [(each, each.failure) for each in commands if each.failure is not None]:
            self._fail_as_first(failed)
        else:
            for part in parts:
                for call in part.calls:
                    call.results[:] = [part.command.value]
        super().finish(error if self.failure is None else None)

    def _take_times(self, commands: list[Command]) -> None:
        """Count as submitted with the first part, and as started with the earliest one."""
        timed = [each.times for each in commands if each.times is not None]
        if self.times is not None and timed:
            starts = (each[1] for each in timed if len(each) > 2)
            self.times[:] = timed[0][0], min(starts, default=self.times[1])

    def _fail_as_first(self, failed: list[tuple[Command, Failure]]) -> None:
        """Take over the first failure. Only those with another cause are reported on their own."""
        (culprit, first), *others = failed
        # Closing gives each wait an error of its own, and those count as one cause.
        waits = (failure.root for command, failure in failed if isinstance(command, Wait))
        causes = {id(first.root), *(id(root) for root in waits if type(root) is ClosedError)}
        for _, failure in others:
            lost = all(isinstance(each.root, DeviceLostError) for each in (first, failure))
            if lost or id(failure.root) in causes:
                failure.log.excuse(failure)
        culprit.handles += 1  # From here on, the replay's operation stands for that failure.
        self._fail(first)

    def lose(self) -> bool:
        """Go on waiting for the parts. They fail, but a host task among them may still run."""
        return False

    def withdraw(self, reason: str) -> bool:
        if self.done:
            return False
        parts = self._parts()
        working = [part.command for part in parts if not isinstance(part.command, Nothing)]
        if any(command.state is RUNNING or command.done for command in working):
            return False
        published = [command for command in (*working, self) if command.number >= 0]
        if published and not self.scheduler.dispatcher.withdraw(published):
            return False
        for part in reversed(parts):
            part.command.withdraw(reason)
        return super().withdraw(reason)


class Segment:
    """Up to `SEGMENT_SIZE` neighbouring calls of a graph. A change to one regroups only these."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.stretches: list[_Stretch] | None = None
        """None from a change until the next `group`."""
        self._runs: dict[object, Run] | None = None
        """The runs of the latest grouping, by their calls and templates."""

    def group(self, runtime: Runtime) -> list[_Stretch]:
        """Return the stretches, and find them anew after a change. Unchanged runs are kept."""
        if self.stretches is not None:
            return self.stretches
        # A segment that has changed once may change before each replay, and then encoding is waste.
        delay = 0 if self._runs is None else 1
        old_runs = self._runs or {}
        self.stretches, self._runs = [], {}
        for _, group in groupby(self.calls, _grouping_key):
            calls = list(group)
            run = None
            key = tuple((call, call.template) for call in calls if call.template is not None)
            if len(key) > 1:
                run = self._runs[key] = old_runs.get(key) or Run(runtime, calls, delay)
            inside = set(calls)
            needs = {each: None for call in calls for each in call.needs if each not in inside}
            follows = {each: None for call in calls for each in call.follows if each not in inside}
            self.stretches.append(_Stretch(calls, run, tuple(needs), tuple(follows)))
        return self.stretches


def _grouping_key(call: Call) -> int | None:
    """Return what neighbours must agree in to share a run, or None if the call fits none."""
    return None if call.template is None and call.plan is not plan_nothing else call.waits_ahead


class Snapshot:
    """A graph's stretches as they were at one moment, ready to be replayed."""

    def __init__(self, runtime: Runtime, segments: list[Segment]) -> None:
        self._runtime = runtime
        self._stretches = [stretch for segment in segments for stretch in segment.group(runtime)]
        self._runs = [each.run for each in self._stretches if each.run is not None]
        self._encodes_first = len(segments) > 1

    def _plan(self, frame: CallSite) -> list[_ReplayPart]:
        parts = []
        for calls, run, needs, follows in self._stretches:
            if run is not None and self._executes_whole(run):
                parts.append(_ReplayPart(ExecuteRun(run), calls, needs, follows, frame))
                continue
            for call in calls:
                command = call.plan(self._runtime, *call.arguments)
                parts.append(_ReplayPart(command, [call], call.needs, call.follows, call.site))
        return parts

    def _executes_whole(self, run: Run) -> bool:
        """Whether this replay takes the run as one regular list, and not call by call."""
        scheduler = self._runtime.scheduler
        if scheduler.one_at_a_time:
            return False
        has_list = run.is_ready or (self._encodes_first and run.replays_before_encoding <= 0)
        return has_list and (not scheduler.domain.has_cause_to_skip or run.has_valid_inputs())

    def replay(self, after: After, frame: CallSite, previous: Command | None) -> Operation[Any]:
        """Submit one replay, which needs `previous` to succeed as it does `after`.

        All that can refuse the replay comes first, so that it is submitted whole or not at all.
        """
        scheduler = self._runtime.scheduler
        scheduler.admit()
        needs = [] if after is None else scheduler.commands_of(after)
        if previous is not None:
            needs.append(previous)
        parts, queue = self._plan(frame), scheduler.own_queue
        if len(parts) == 1 and isinstance(only := parts[0].command, ExecuteRun):
            scheduler.admit()  # Iterating over `after` may have run user code.
            only.needs = needs
            run = only.keep_alive
            operation = scheduler.submit(only, queue, None, frame)
            run.latest = only
            return operation
        to_encode = []
        if not self._encodes_first:
            to_encode = [run for run in self._runs if run.replays_before_encoding == 0]
        scheduler.admit(len(parts) + len(to_encode))
        if enclosing_tasks():
            refuse_deadlock(self._awaited_by(parts, needs), "replay")
        replay = Replay(parts, self._submit_parts(parts, needs))
        replay.needs = None if parts else needs
        replay.earlier.extend(part.command for part in parts)
        for run in self._runs:
            run.replays_before_encoding -= 1
        for run in to_encode:
            replay.earlier.append(encoding := EncodeRun(run))
            scheduler.submit(encoding, queue, None, frame)
        return scheduler.submit(replay, queue, None, frame)

    def _awaited_by(self, parts: list[_ReplayPart], needs: list[Command]) -> list[Command]:
        """Return the commands outside the replay that its parts would wait for."""
        scheduler = self._runtime.scheduler
        awaited = [*needs, *filter(None, [scheduler.own_queue.last])]
        for command, *_ in parts:
            awaited += command.needs or ()
            awaited += *command.earlier, *scheduler.conflicts(command.reads, command.writes)
        return awaited

    def _submit_parts(self, parts: list[_ReplayPart], needs: list[Command]) -> list[Operation[Any]]:
        """Submit the parts in the graph's order. Each also needs `needs` to succeed."""
        scheduler = self._runtime.scheduler
        operations = []
        command_of: dict[Call, Command] = {}
        for part in parts:
            command = part.command
            own_needs = command.needs or ()
            command.needs = [*(command_of[call] for call in part.needs), *needs, *own_needs]
            command.outlasts_predecessors = any(call.plan is plan_nothing for call in part.calls)
            command.earlier.extend(command_of[call] for call in part.follows)
            if isinstance(command, ExecuteRun):
                command.keep_alive.latest = command
            operations.append(scheduler.submit(command, scheduler.own_queue, None, part.site))
            command_of.update(dict.fromkeys(part.calls, command))
        return operations

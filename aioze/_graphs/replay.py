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
from .._order.operation import After, Operation
from .._order.scheduler import CallSite
from .calls import Call, plan_nothing
from .runs import Execute, Record, Run

BLOCK = 512
"""The calls that are grouped at once. A graph with more is recorded before its first replay, since
submitting them one by one would hold up the loop."""


class _Stretch(NamedTuple):
    calls: list[Call]
    run: Run | None
    needs: tuple[Call, ...]
    """Those of its calls' that lie outside it; and so for `follows`."""
    follows: tuple[Call, ...]


class _Part(NamedTuple):
    """A command that stands for some calls in one replay."""

    command: Command
    calls: list[Call]
    needs: tuple[Call, ...] | list[Call]
    follows: tuple[Call, ...] | list[Call]
    place: CallSite


class Replay(Command):
    """One replay of a graph. It ends after its parts, and fails as the first of them that did."""

    __slots__ = ()

    title = "replay"

    def may_be_published(self) -> bool:
        parts: list[_Part] = self.keep_alive[0]
        return not (self.scheduler.is_lost or any(part.command.failure for part in parts))

    def finish(self, error: BaseException | None) -> None:
        parts: list[_Part] = self.keep_alive[0]
        timed = [part.command.times for part in parts if part.command.times is not None]
        if self.times is not None and timed:
            starts = (each[1] for each in timed if len(each) > 2)
            self.times[:] = timed[0][0], min(starts, default=self.times[1])
        failed = [(each, each.failure) for each, *_ in parts if each.failure is not None]
        if failed:
            (culprit, first), *others = failed
            # Closing gives each wait an error of its own, and those count as one cause.
            waits = (failure.root for command, failure in failed if isinstance(command, Wait))
            causes = {id(first.root), *(id(root) for root in waits if type(root) is ClosedError)}
            for _, failure in others:  # Those with another cause are reported on their own.
                lost = all(isinstance(each.root, DeviceLostError) for each in (first, failure))
                if lost or id(failure.root) in causes:
                    failure.log.excuse(failure)
            culprit.handles += 1  # From here on, the replay's operation stands for that failure.
            self._fail(first)
        else:
            for part in parts:
                for call in part.calls:
                    call.results[:] = [part.command.value]
        super().finish(error if self.failure is None else None)

    def lose(self) -> bool:
        """Its parts fail, and a host task among them may still be running."""
        return False

    def withdraw(self, reason: str) -> bool:
        if self.done:
            return False
        parts: list[_Part] = self.keep_alive[0]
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
    """Neighbouring calls of a graph, grouped for replaying."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.stretches: list[_Stretch] | None = None
        """None while a change has not been taken in."""
        self._runs: dict[object, Run] | None = None

    def group(self, runtime: Runtime) -> list[_Stretch]:
        if self.stretches is not None:
            return self.stretches
        # What has been changed once may change before each replay: then recording is waste.
        known, patience = self._runs or {}, int(self._runs is not None)
        self.stretches, self._runs = [], {}
        for _, group in groupby(self.calls, _company):
            members, run = list(group), None
            key = tuple((call, call.template) for call in members if call.template is not None)
            if len(key) > 1:
                run = self._runs[key] = known.get(key) or Run(runtime, members, patience)
            inside = set(members)
            needs = {other: None for call in members for other in call.needs if other not in inside}
            follows = {o: None for call in members for o in call.follows if o not in inside}
            self.stretches.append(_Stretch(members, run, tuple(needs), tuple(follows)))
        return self.stretches


def _company(call: Call) -> int | None:
    """What neighbours must agree in to share a run. It is None for a call that goes alone."""
    return None if call.template is None and call.plan is not plan_nothing else call.behind


class Snapshot:
    """A graph as it was at one moment."""

    def __init__(self, runtime: Runtime, blocks: list[Segment]) -> None:
        self._runtime = runtime
        self._stretches = [stretch for block in blocks for stretch in block.group(runtime)]
        self._runs = [each.run for each in self._stretches if each.run is not None]
        self._records_first = len(blocks) > 1

    def _plan(self, frame: CallSite) -> list[_Part]:
        parts, scheduler = [], self._runtime.scheduler
        for calls, run, needs, follows in self._stretches:
            if run is not None and not scheduler.one_at_a_time:
                whole = run.is_ready or (self._records_first and run.patience <= 0)
                if whole and (not scheduler.domain.checks_first or run.is_sound()):
                    parts.append(_Part(Execute(run), calls, needs, follows, frame))
                    continue
            for call in calls:
                command = call.plan(self._runtime, *call.arguments)
                parts.append(_Part(command, [call], call.needs, call.follows, call.site))
        return parts

    def replay(self, after: After, frame: CallSite, previous: Command | None) -> Operation[Any]:
        """All that can refuse it comes first, so that it is submitted whole or not at all.

        It needs `previous` to succeed, as it does `after`.
        """
        scheduler = self._runtime.scheduler
        scheduler.admit()
        needs = [] if after is None else scheduler.commands_of(after)
        if previous is not None:
            needs.append(previous)
        parts, queue = self._plan(frame), scheduler.own_queue
        if len(parts) == 1 and isinstance(only := parts[0].command, Execute):
            scheduler.admit()
            only.needs, run = needs, only.keep_alive
            operation = scheduler.submit(only, queue, None, frame)
            run.latest = only
            return operation
        due = [] if self._records_first else [run for run in self._runs if run.patience == 0]
        scheduler.admit(len(parts) + len(due))
        if enclosing_tasks():
            awaited = [*needs, *filter(None, [queue.last])]
            for command, *_ in parts:
                awaited += command.needs or ()
                awaited += *command.earlier, *scheduler.conflicts(command.reads, command.writes)
            refuse_deadlock(awaited, "replay")
        handles: list[Operation[Any]] = []
        replay = Replay((), (), b"", (parts, handles))
        replay.is_instant = True
        replay.needs = None if parts else needs
        standing_for: dict[Call, Command] = {}
        for part in parts:
            command = part.command
            planned = command.needs or ()
            command.needs = [*(standing_for[call] for call in part.needs), *needs, *planned]
            command.holds_order = any(call.plan is plan_nothing for call in part.calls)
            command.earlier.extend(standing_for[call] for call in part.follows)
            if isinstance(command, Execute):
                command.keep_alive.latest = command
            handles.append(scheduler.submit(command, queue, None, part.place))
            standing_for.update(dict.fromkeys(part.calls, command))
            replay.earlier.append(command)
        for run in self._runs:
            run.patience -= 1
        for run in due:
            replay.earlier.append(record := Record(run))
            scheduler.submit(record, queue, None, frame)
        return scheduler.submit(replay, queue, None, frame)

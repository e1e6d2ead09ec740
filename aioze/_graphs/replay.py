"""Replays a graph's steps. Each becomes a command of the device, so hazards order them as usual."""

from __future__ import annotations

from itertools import groupby
from typing import Any, NamedTuple

from .._commands.command import Command
from .._commands.host_task import enclosing_tasks
from .._commands.lanes import QUEUED
from .._commands.operation import After, Operation
from .._commands.scheduler import Place, Scheduler
from .._errors import DeviceLostError
from .runs import Execute, Record, Run
from .steps import Step, plan_nothing


class _Stretch(NamedTuple):
    steps: list[Step]
    run: Run | None
    needs: tuple[Step, ...]
    """Those of its steps' that lie outside it; and so for `follows`."""
    follows: tuple[Step, ...]


class _Part(NamedTuple):
    """A command that stands for some steps in one replay."""

    command: Command
    steps: list[Step]
    needs: tuple[Step, ...] | list[Step]
    follows: tuple[Step, ...] | list[Step]
    place: Place


class Replay(Command):
    """It ends after its parts, and fails as the first of them that did."""

    __slots__ = ()

    title = "replay"

    def begin(self) -> None:
        parts: list[_Part] = self.keep[0]
        timed = [part.command.times for part in parts if part.command.times is not None]
        if self.times is not None and timed:
            starts = (each[1] for each in timed if len(each) > 2)
            self.times[:] = timed[0][0], min(starts, default=self.times[1])
        failed = [(each, each.failure) for each, *_ in parts if each.failure is not None]
        if failed:
            (culprit, first), *others = failed
            for _, failure in others:  # Those with another cause are reported on their own.
                lost = all(isinstance(each.root, DeviceLostError) for each in (first, failure))
                if lost or failure.root is first.root:
                    failure.log.excuse(failure)
            culprit.handles += 1  # From here on, the replay's operation stands for that failure.
            self._fail(first)
        else:
            for part in parts:
                for step in part.steps:
                    step.results[:] = [part.command.value]
        self.fired(None)

    def lose(self, error: DeviceLostError) -> None:
        """Its parts fail, and a host task among them may still be running."""

    def withdraw(self, reason: str) -> bool:
        if self.done:
            return False
        parts: list[_Part] = self.keep[0]
        working = [part.command for part in parts if part.steps[0].plan is not plan_nothing]
        if any(command.state > QUEUED or command.done for command in working):
            return False
        for part in reversed(parts):
            part.command.withdraw(reason)
        return super().withdraw(reason)


class Program:
    """Steps, grouped for replaying."""

    def __init__(self, steps: list[Step], previous: Program | None) -> None:
        self._runs: dict[object, Run] = {}
        self._stretches: list[_Stretch] = []
        known = {} if previous is None else previous._runs
        for _, group in groupby(steps, lambda s: s.template is None and s.plan is not plan_nothing):
            members, run = list(group), None
            key = tuple((step, step.template) for step in members if step.template is not None)
            if len(key) > 1:
                # What has been changed once may change before each replay: then recording is waste.
                run = self._runs[key] = known.get(key) or Run(members, int(previous is not None))
            inside = set(members)
            needs = {other: None for step in members for other in step.needs if other not in inside}
            follows = {o: None for step in members for o in step.follows if o not in inside}
            self._stretches.append(_Stretch(members, run, tuple(needs), tuple(follows)))

    def _plan(self, scheduler: Scheduler, frame: Place) -> list[_Part]:
        parts = []
        for steps, run, needs, follows in self._stretches:
            whole = run is not None and run.recording is not None and not scheduler.serial
            if run and whole and (not scheduler.domain.wary or run.is_sound()):
                parts.append(_Part(Execute(scheduler, run), steps, needs, follows, frame))
                continue
            for step in steps:
                command = step.plan(scheduler, *step.arguments)
                parts.append(_Part(command, [step], step.needs, step.follows, step.site))
        return parts

    def replay(self, scheduler: Scheduler, after: After, frame: Place) -> Operation[Any]:
        """All that can refuse it comes first, so that it is submitted whole or not at all."""
        scheduler.admit()
        needs = [] if after is None else scheduler.commands_of(after)
        parts, queue = self._plan(scheduler, frame), scheduler.own_queue
        if len(parts) == 1 and isinstance(only := parts[0].command, Execute):
            scheduler.admit()
            only.needs, run = needs, only.keep
            operation = scheduler.submit(only, queue, None, frame)
            run.latest = only
            return operation
        due = [run for run in self._runs.values() if run.patience == 0]
        scheduler.admit(len(parts) + len(due))
        if enclosing_tasks():
            awaited = [*needs, *filter(None, [queue.last])]
            for command, *_ in parts:
                awaited += *command.earlier, *scheduler.conflicts(command.reads, command.writes)
            scheduler.refuse_deadlock(awaited, "replay")
        handles: list[Operation[Any]] = []
        replay = Replay((), (), None, (parts, handles))
        replay.needs = None if parts else needs
        standing_for: dict[Step, Command] = {}
        for part in parts:
            command = part.command
            command.needs = [*(standing_for[step] for step in part.needs), *needs]
            command.holds_order = any(step.plan is plan_nothing for step in part.steps)
            command.earlier.extend(standing_for[step] for step in part.follows)
            if isinstance(command, Execute):
                command.keep.latest = command
            handles.append(scheduler.submit(command, queue, None, part.place))
            standing_for.update(dict.fromkeys(part.steps, command))
            replay.earlier.append(command)
        for run in self._runs.values():
            run.patience -= 1
        for run in due:
            replay.earlier.append(record := Record(run))
            scheduler.submit(record, queue, None, frame)
        return scheduler.submit(replay, queue, None, frame)

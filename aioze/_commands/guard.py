"""`open_device(guard=True)`: finds kernels that write just outside the memory of an argument.

Each allocation then has a margin on both sides. A guarded launch waits in Python until all that it
follows has ended, and runs three stages: it paints the margins, runs the kernel, and reads the
margins back. The dispatcher knows those steps and never the launch itself, so no later command can
start before the margins have been checked.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from .._engine.dispatcher import Report, Step
from .._errors import Error, OutOfMemoryError
from .._memory.allocation import Allocation
from .._memory.buffer import Buffer
from .._memory.host import address_of
from .._memory.region import BYTE, Region
from .._native._binding import lib
from .._order.command import CLOSING, RUNNING, WAITING, Command
from .._programs.arguments import Binder
from .._ze.context import MARGIN
from .copy.choose import choose
from .launch import PipeLaunch
from .runtime import Runtime

_FIRST_PAINT = 0x42
"""Each further margin of a launch has the next lower byte, so that copying one margin to another
shows. As floats of any width these bytes are small, so that adding to them shows too."""


class _Margin:
    """The bytes just before or just after an allocation, and the host's copy of them."""

    def __init__(self, allocation: Allocation, label: str, is_before: bool, paint: int) -> None:
        """`label` names the arguments that lie in the allocation, for the error's message."""
        self._label, self._is_before, self._paint = label, is_before, paint
        self._nbytes = allocation.nbytes
        start = allocation.block.address + (-MARGIN if is_before else allocation.nbytes)
        self._on_device = Region(start, (MARGIN,), None, BYTE, allocation)
        self._host_copy = np.full(MARGIN, paint, BYTE)

    def program(self, runtime: Runtime, paints: bool) -> bytes:
        """Return the program that paints the margin, or else the one that reads it back."""
        on_host = Region(address_of(self._host_copy), (MARGIN,), None, BYTE)
        dst, src = (self._on_device, on_host) if paints else (on_host, self._on_device)
        program = choose(runtime, dst, src, (), (None, None)).program
        assert program is not None
        return program

    def damage(self) -> str | None:
        """Describe what the kernel did to the margin, once that is read back; or return None."""
        changed = np.flatnonzero(self._host_copy != self._paint)
        if not changed.size:
            return None
        first = int(changed[0]) + (-MARGIN if self._is_before else self._nbytes)
        last = first + int(changed[-1] - changed[0])
        where = "before the start" if self._is_before else "past the end"
        return (
            f"{self._label} was written {where}: its allocation has {self._nbytes} bytes, and "
            f"the kernel changed bytes {first} to {last}"
        )


class _GuardStep(Step):
    """One step of a guarded launch. It keeps the launch, and so the margins' copies, alive."""

    def __init__(self, launch: GuardedLaunch, is_kernel: bool) -> None:
        super().__init__()
        self._launch, self._is_kernel = launch, is_kernel

    def succeeded(self) -> None:
        self._launch.step_ended(None)

    def reported(self, report: Report) -> None:
        launch = self._launch
        if self._is_kernel:
            launch.note_times(report)
        if report.state == lib.AIOZE_SUCCEEDED:
            launch.step_ended(None)
        elif report.state == lib.AIOZE_FAILED:
            launch.step_ended(launch.scheduler.engines.error_in(report))
        else:
            launch.step_ended(launch.loss())


class GuardedLaunch(PipeLaunch):
    """A launch whose arguments' margins are checked. It may have pipes and options, or none."""

    _may_run = False
    """Whether all the commands that it follows have ended."""
    _error: Error | None = None
    """The first error among the steps of the current stage."""
    _steps_left = 0
    _next_stage: Callable[[GuardedLaunch], None]
    _kernel_program: bytes
    _margins: tuple[_Margin, ...] = ()
    """Empty unless it has its turn at its allocations."""

    def set_up(self, runtime: Runtime, labels: dict[Allocation, str]) -> None:
        self._runtime, self._labels = runtime, labels

    def advance(self) -> None:
        if self.done:
            self._labels = {}
        request = self.keep_alive
        if self._may_run or request is None or request.entry is None:
            super().advance()
        else:
            self.enrol_with_pipes()
            self.program = None  # A command without one waits for its predecessors to end.
            Command.advance(self)

    def begin(self) -> None:
        """Continue as an ordinary launch up to `publish`, now that its predecessors have ended."""
        self._may_run = True
        self.wait_again()
        self.write_program()
        self.advance()

    def publish(self, program: bytes, after: list[int]) -> None:
        """Begin the three stages, or wait if another launch is using one of its allocations."""
        if not self._runtime.guard.take_turn(self, self._labels):
            self.state = WAITING
            return
        self.state, self._kernel_program = RUNNING, program
        if self.times is not None:
            self.times.append(monotonic())
        sides = [(*each, is_before) for each in self._labels.items() for is_before in (True, False)]
        self._margins = tuple(
            _Margin(allocation, label, is_before, (_FIRST_PAINT - at) % 256)
            for at, (allocation, label, is_before) in enumerate(sides)
        )
        self._run_stage(self._margin_programs(paints=True), GuardedLaunch._run_kernel)

    def _run_kernel(self) -> None:
        if self.scheduler.withdraws_all:
            self._end_turn()
            self.state = WAITING
            self.withdraw(CLOSING)
        else:
            self._run_stage([self._kernel_program], GuardedLaunch._read_back, is_kernel=True)

    def _read_back(self) -> None:
        self._run_stage(self._margin_programs(paints=False), GuardedLaunch._check)

    def _check(self) -> None:
        found = "; ".join(filter(None, (margin.damage() for margin in self._margins)))
        advice = "Check the kernel's indices against the launch's size"
        self.finish(Error(f"the guard caught a stray write: {found}. {advice}") if found else None)

    def _margin_programs(self, paints: bool) -> list[bytes]:
        return [margin.program(self._runtime, paints) for margin in self._margins]

    def _run_stage(
        self, programs: list[bytes], then: Callable[[GuardedLaunch], None], is_kernel: bool = False
    ) -> None:
        """Run the programs side by side, and call `then` once all of them have succeeded."""
        scheduler = self.scheduler
        if scheduler.is_lost:
            self.finish(self.loss())
            return
        self._steps_left, self._next_stage = len(programs), then
        for program in programs:
            step = _GuardStep(self, is_kernel)
            if not scheduler.dispatcher.publish(step, scheduler.native, program, [], False):
                self.step_ended(OutOfMemoryError("the host has no memory for another command"))

    def note_times(self, report: Report) -> None:
        """Give the launch the times of its kernel alone, without those of the margins' copies."""
        engines = self.scheduler.engines
        if self.times is not None and engines.clock is not None and report.started:
            engines.clock.complete(self.times, report, True, True)
            self._note_lane(engines.lanes.get(report.lane))

    def step_ended(self, error: Error | None) -> None:
        self._error = self._error or error
        self._steps_left -= 1
        # After an interruption, the launch is ended along with the other strays.
        if self._steps_left or self.done or self.scheduler.engines.interrupted:
            return
        error, self._error = self._error, None
        if error is None:
            self._next_stage(self)
        else:
            self.finish(error)

    def _end_turn(self) -> None:
        if self._margins:
            self._runtime.guard.end_turn(self._labels)
        self._margins, self._labels = (), {}

    def finish(self, error: BaseException | None) -> None:
        self._end_turn()
        super().finish(error)


class Guard:
    """Makes one device's guarded launches.

    Those that share an allocation take turns, since they share its margins, and a stray write must
    be blamed on the right one.
    """

    def __init__(self) -> None:
        self._in_use: set[Allocation] = set()
        self._waiting: dict[Allocation, deque[GuardedLaunch]] = {}

    def new_launch(
        self, runtime: Runtime, binder: Binder, args: tuple[Any, ...], reaches: tuple[Buffer, ...]
    ) -> GuardedLaunch | None:
        """Return a launch that is not yet prepared, or None if it names no memory with margins."""
        names: dict[Allocation, list[str]] = {}
        with_margins = runtime.context.with_margins
        for at, value in enumerate((*args, *reaches)):
            if not (isinstance(value, Buffer) and value.nbytes):
                continue
            allocation = value._allocation
            if allocation.user_memory is None and allocation.block.address in with_margins:
                reached = f"reaches[{at - len(args)}] of {binder._kernel}"
                name = binder._label(at) if at < len(args) else reached
                names.setdefault(allocation, []).append(name)
        if not names:
            return None
        launch = GuardedLaunch.__new__(GuardedLaunch)
        launch.set_up(runtime, {each: " or ".join(names[each]) for each in names})
        return launch

    def take_turn(self, launch: GuardedLaunch, allocations: Collection[Allocation]) -> bool:
        """Give the launch all the allocations and return True, or make it wait for a busy one."""
        for allocation in allocations:
            if allocation in self._in_use:
                self._waiting.setdefault(allocation, deque()).append(launch)
                return False
        self._in_use.update(allocations)
        return True

    def end_turn(self, allocations: Collection[Allocation]) -> None:
        self._in_use.difference_update(allocations)
        for allocation in self._waiting.keys() & allocations:
            allocation.owner.poller.soon(partial(self._wake_waiting, allocation))

    def _wake_waiting(self, allocation: Allocation) -> None:
        waiting = self._waiting.get(allocation)
        while waiting and allocation not in self._in_use:
            waiting.popleft().advance()
        if not waiting:
            self._waiting.pop(allocation, None)

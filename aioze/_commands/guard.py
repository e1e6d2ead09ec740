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

    def __init__(self, allocation: Allocation, user: str, is_before: bool, paint: int) -> None:
        """`user` names the arguments that lie in the allocation."""
        self._user, self._is_before, self._paint = user, is_before, paint
        self._nbytes = allocation.nbytes
        start = allocation.block.address + (-MARGIN if is_before else allocation.nbytes)
        self._on_device = Region(start, (MARGIN,), None, BYTE, allocation)
        self._copy = np.full(MARGIN, paint, BYTE)

    def program(self, runtime: Runtime, paints: bool) -> bytes:
        """The program of the copy that paints the margin, or else of the one that reads it back."""
        on_host = Region(address_of(self._copy), (MARGIN,), None, BYTE)
        dst, src = (self._on_device, on_host) if paints else (on_host, self._on_device)
        program = choose(runtime, dst, src, (), (None, None)).program
        assert program is not None
        return program

    def damage(self) -> str | None:
        """What the kernel did to the margin, or None. Ask once the margin has been read back."""
        changed = np.flatnonzero(self._copy != self._paint)
        if not changed.size:
            return None
        first = int(changed[0]) + (-MARGIN if self._is_before else self._nbytes)
        last = first + int(changed[-1] - changed[0])
        where = "before the start" if self._is_before else "past the end"
        return (
            f"{self._user} was written {where}: its allocation has {self._nbytes} bytes, and "
            f"the kernel changed bytes {first} to {last}"
        )


class _Part(Step):
    """One step of a guarded launch. It keeps the launch, and so the margins' copies, alive."""

    def __init__(self, launch: GuardedLaunch, is_kernel: bool) -> None:
        super().__init__()
        self._launch, self._is_kernel = launch, is_kernel

    def succeeded(self) -> None:
        self._launch.part_ended(None)

    def reported(self, report: Report) -> None:
        launch = self._launch
        if self._is_kernel:
            launch.note_times(report)
        if report.state == lib.AIOZE_SUCCEEDED:
            launch.part_ended(None)
        elif report.state == lib.AIOZE_FAILED:
            launch.part_ended(launch.scheduler.engines.error_in(report))
        else:
            launch.part_ended(launch.loss())


class GuardedLaunch(PipeLaunch):
    """A launch whose arguments' margins are checked. It may have pipes and options, or none."""

    _is_due = False
    """Whether all that it follows has ended."""
    _error: Error | None = None
    _parts_left = 0
    _next_stage: Callable[[GuardedLaunch], None]
    _kernel_program: bytes
    _margins: tuple[_Margin, ...] = ()

    def watch(self, runtime: Runtime, users: dict[Allocation, str]) -> None:
        self._runtime, self._users = runtime, users

    def advance(self) -> None:
        if self.done:
            self._users = {}
        request = self.keep_alive
        if self._is_due or request is None or request.entry is None:
            super().advance()
        else:
            self.enrol_with_pipes()
            self.program = None  # A command without one waits for its predecessors to end.
            Command.advance(self)

    def begin(self) -> None:
        """Go the way of any other launch from here, up to `publish`."""
        self._is_due, self.state = True, WAITING
        if self.times is not None:
            del self.times[1:]
        self.write_program()
        self.advance()

    def publish(self, program: bytes, after: list[int]) -> None:
        if not self._runtime.guard.take_turn(self, self._users):
            self.state = WAITING
            return
        self.state, self._kernel_program = RUNNING, program
        if self.times is not None:
            self.times.append(monotonic())
        sides = [(*each, is_before) for each in self._users.items() for is_before in (True, False)]
        self._margins = tuple(
            _Margin(allocation, user, is_before, (_FIRST_PAINT - at) % 256)
            for at, (allocation, user, is_before) in enumerate(sides)
        )
        self._run(self._copies(paints=True), GuardedLaunch._run_kernel)

    def _run_kernel(self) -> None:
        if self.scheduler.withdraws_all:
            self._let_others_run()
            self.state = WAITING
            self.withdraw(CLOSING)
        else:
            self._run([self._kernel_program], GuardedLaunch._read_back, is_kernel=True)

    def _read_back(self) -> None:
        self._run(self._copies(paints=False), GuardedLaunch._check)

    def _check(self) -> None:
        found = "; ".join(filter(None, (margin.damage() for margin in self._margins)))
        advice = "Check the kernel's indices against the launch's size"
        self.finish(Error(f"the guard caught a stray write: {found}. {advice}") if found else None)

    def _copies(self, paints: bool) -> list[bytes]:
        return [margin.program(self._runtime, paints) for margin in self._margins]

    def _run(
        self, programs: list[bytes], then: Callable[[GuardedLaunch], None], is_kernel: bool = False
    ) -> None:
        """Run the programs side by side, and go on once all of them have succeeded."""
        scheduler = self.scheduler
        if scheduler.is_lost:
            self.finish(self.loss())
            return
        self._parts_left, self._next_stage = len(programs), then
        for program in programs:
            part = _Part(self, is_kernel)
            if not scheduler.dispatcher.publish(part, scheduler.native, program, [], False):
                self.part_ended(OutOfMemoryError("the host has no memory for another command"))

    def note_times(self, report: Report) -> None:
        """Give the launch the times of its kernel alone, without those of the margins' copies."""
        engines = self.scheduler.engines
        if self.times is not None and engines.clock is not None and report.started:
            engines.clock.complete(self.times, report, True, True)
            self._note_lane(engines.lanes.get(report.lane))

    def part_ended(self, error: Error | None) -> None:
        self._error = self._error or error
        self._parts_left -= 1
        # After an interruption, the launch is ended along with the other strays.
        if self._parts_left or self.done or self.scheduler.engines.interrupted:
            return
        error, self._error = self._error, None
        if error is None:
            self._next_stage(self)
        else:
            self.finish(error)

    def _let_others_run(self) -> None:
        if self._margins:
            self._runtime.guard.end_turn(self._users)
        self._margins, self._users = (), {}

    def finish(self, error: BaseException | None) -> None:
        self._let_others_run()
        super().finish(error)


class Guard:
    """Makes one device's guarded launches. Those that share an allocation take turns, since they
    share its margins, and a stray write must be blamed on the right one."""

    def __init__(self) -> None:
        self._in_use: set[Allocation] = set()
        self._lines: dict[Allocation, deque[GuardedLaunch]] = {}

    def new_launch(
        self, runtime: Runtime, binder: Binder, args: tuple[Any, ...], reaches: tuple[Buffer, ...]
    ) -> GuardedLaunch | None:
        """A launch that has yet to be prepared, or None if it names no memory with margins."""
        names: dict[Allocation, list[str]] = {}
        with_margins = runtime.context.with_margins
        for at, value in enumerate((*args, *reaches)):
            if not (isinstance(value, Buffer) and value.nbytes):
                continue
            allocation = value._allocation
            if allocation.pages is None and allocation.block.address in with_margins:
                reached = f"reaches[{at - len(args)}] of {binder._kernel}"
                name = binder._label(at) if at < len(args) else reached
                names.setdefault(allocation, []).append(name)
        if not names:
            return None
        launch = GuardedLaunch.__new__(GuardedLaunch)
        launch.watch(runtime, {each: " or ".join(names[each]) for each in names})
        return launch

    def take_turn(self, launch: GuardedLaunch, allocations: Collection[Allocation]) -> bool:
        """Give the launch all of these, or else put it in line for one that is in use."""
        for allocation in allocations:
            if allocation in self._in_use:
                self._lines.setdefault(allocation, deque()).append(launch)
                return False
        self._in_use.update(allocations)
        return True

    def end_turn(self, allocations: Collection[Allocation]) -> None:
        self._in_use.difference_update(allocations)
        for allocation in self._lines.keys() & allocations:
            allocation.owner.poller.soon(partial(self._call_next, allocation))

    def _call_next(self, allocation: Allocation) -> None:
        line = self._lines.get(allocation)
        while line and allocation not in self._in_use:
            line.popleft().advance()
        if not line:
            self._lines.pop(allocation, None)

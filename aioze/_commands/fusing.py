"""Plans the command for a fused function. Its copies and launches are the phases of one step."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any

import numpy as np

from .._engine.phases import Phase, program_of
from .._engine.resources import Resource, Route
from .._errors import DeviceLostError, OutOfMemoryError, UnsupportedError, copy_of
from .._fusion.function import Traces, constants_of, remember, words_of
from .._fusion.numbers import PLAIN_NUMBERS
from .._fusion.planner import Program
from .._fusion.schedule import Schedule
from .._loop.adapter import Finished
from .._memory.allocation import Allocation
from .._memory.buffer import Buffer
from .._memory.host import as_array
from .._memory.layout import element_parts
from .._memory.region import Region
from .._native._binding import lib
from .._order.command import Command
from .._order.operation import wait_for_ends
from .._programs.arguments import narrow_limit
from .._programs.module import Module
from .._programs.program import WIDE
from .._ze.context import ALIGNMENT
from .apply import FusedLaunch
from .copy.planner import Planner
from .copy.sides import side
from .copy.transfer import Transfer
from .copy.within import copy_within
from .runtime import Runtime

_EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"


def described(value: Any) -> Any:
    """A number as it is, or a region with the shape and the dtype of a packed copy."""
    if isinstance(value, PLAIN_NUMBERS):
        return value
    array = value if isinstance(value, Buffer | Region) else as_array(value, "an input")
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return Region(0, array.shape, None, dtype)


class _Build(Resource):
    """One program's module on one device."""

    module: Module

    def __init__(self, runtime: Runtime, source: str, wide: bool) -> None:
        super().__init__()
        self._runtime, self._source = runtime, source
        self._options = [_EXACT_DIVISION, *[WIDE] * wide]

    def _make(self) -> None:
        self._runtime.home.builders.submit(self._compile, self._compiled)

    def _compile(self) -> Module:
        from .._programs import build  # It is slow to import, and this is off the loop.

        home = self._runtime.home
        built = build.from_source(home.context, self._source, "opencl", self._options, False)
        return Module(*built, home)

    def _compiled(self, module: Module, error: BaseException | None) -> None:
        if isinstance(error, DeviceLostError):
            self._runtime.engines.lose(error)
        if error is None:
            self.module = module
        self._answer(error, self._runtime.poller.soon)

    def launches(
        self, schedule: Schedule, words: list[list[int]], slots: list[int], route: Route
    ) -> list[Phase]:
        """`slots` are the addresses of the inputs, the results and the temporaries."""
        phases: list[Phase] = []
        for launch, relative in zip(schedule.launches, words, strict=True):
            entry, values = self.module[launch.name]._open()[0], relative.copy()
            for at, slot in launch.pointers:
                values[at] = (values[at] + slots[slot]) % (1 << 64)
            grid = entry.grid(launch.groups * launch.group, launch.group)
            tail = grid + launch.layout + struct.pack(f"={len(values)}Q", *values)
            flags = lib.AIOZE_IN_LIST_ORDER if phases else 0
            phases.append(
                Phase(lib.AIOZE_DO_LAUNCH, flags, route.address, entry.address, 0, 0, 0, tail)
            )
        return phases


class Fusions:
    """One device's modules for fused functions, and the line for their temporary memory."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._hardware = hardware = runtime.context.hardware
        self._on_cpu = hardware.type == lib.ZE_DEVICE_TYPE_CPU
        self._narrow_limit = narrow_limit(hardware)
        self._builds: dict[tuple[str, bool], _Build] = {}
        self._holders = 0
        self._line: deque[tuple[int, Finished]] = deque()
        self._is_asking = False

    def plan(
        self, traces: Traces, inputs: tuple[Any, ...], outs: tuple[Any, ...] | None
    ) -> Command:
        arguments, sources, owners = [], [], []
        for value in inputs:
            if not isinstance(value, PLAIN_NUMBERS):
                region, owner = self._operand(value, "source")
                sources.append(region)
                owners.append(owner)
                value = region if self._is_reachable(region) else described(region)
            arguments.append(value)
        program, schedule = traces.schedule(arguments, self._on_cpu)
        if program.uses_doubles and not self._hardware.has_fp64:
            raise UnsupportedError(
                f"in NumPy this function computes in float64, and {self._hardware.name} has no "
                "fp64; convert integers with astype(np.float32) first"
            )
        words, result = words_of(schedule, arguments), None
        if outs is None:
            outs = tuple(np.empty(*each) for each in schedule.results)
            result = outs if program.trace.gives_tuple else outs[0]
        targets, keepers = zip(*self._targets(outs, schedule), strict=True)
        reads = tuple(each for each in sources if each.nbytes)
        writes = tuple(each for each in targets if each.nbytes)
        sources += constants_of(program.trace)
        detours = [not self._is_reachable(each) for each in sources]
        detours += [not self._is_direct(at, targets, reads, program) for at in range(len(targets))]
        operands = [*sources, *targets]
        scratch = [each.nbytes * far for each, far in zip(operands, detours, strict=True)]
        scratch += schedule.temporaries
        build = self._build(program, operands, sum(map(_padded, scratch)))
        if build.is_ready and len(schedule.launches) == 1 and not any(scratch) and result is None:
            slots = [each.address for each in operands]
            launches = build.launches(schedule, words, slots, self.runtime.engines.compute)
            return FusedLaunch(reads, writes, program_of(*launches), (build, owners, keepers))
        launches_for = partial(build.launches, schedule, words)
        keep = build, program, owners, keepers
        command = _Application(self, build, launches_for, sources, targets, scratch, keep)
        command.reads, command.writes, command.value = reads, writes, result
        return command

    def _operand(self, value: Any, role: str) -> tuple[Region, object]:
        if isinstance(value, Buffer):
            if value.kind == "device":
                value._own_region(self.runtime.allocator, "apply")
        else:
            value = as_array(value, "an input")
        return side(self.runtime, value, role)

    def _targets(self, outs: tuple[Any, ...], schedule: Schedule) -> list[tuple[Region, object]]:
        if len(outs) != len(schedule.results):
            raise ValueError(
                f"the function has {len(schedule.results)} results, and out has {len(outs)}"
            )
        for out, (shape, dtype) in zip(outs, schedule.results, strict=True):
            if out.shape != shape:
                raise ValueError(f"out has shape {out.shape}, and the result's is {shape}")
            if out.dtype != dtype:
                raise TypeError(f"out has dtype {out.dtype}, and the result's is {dtype}")
        return [self._operand(out, "destination") for out in outs]

    def _is_reachable(self, region: Region) -> bool:
        """Whether kernels take it where it lies. Anything else is copied."""
        allocation, size = region.allocation, region.dtype.itemsize
        if allocation is None or allocation.kind != "device" or not region.dtype.isnative:
            return False
        return not any(each % size for each in (region.address, *(region.strides or ())))

    def _is_direct(
        self, at: int, targets: Sequence[Region], reads: Sequence[Region], program: Program
    ) -> bool:
        """Whether kernels can write a result where it belongs."""
        target = targets[at]
        if not (self._is_reachable(target) and target.contiguous):
            return False
        if any(target.overlaps(other) for index, other in enumerate(targets) if index != at):
            return False
        # A work-item may replace an element that it alone reads.
        in_place = len(targets) == 1 and not program.trace.has_views
        own = target.low, target.high, target.shape, None
        return all(
            not target.overlaps(each)
            or (in_place and (each.low, each.high, each.shape, each.strides) == own)
            for each in reads
        )

    def _build(self, program: Program, operands: list[Region], scratch: int) -> _Build:
        wide = False
        if self._narrow_limit is not None:
            sizes = [each.allocation.block.size for each in operands if each.allocation is not None]
            wide = max([scratch, *sizes]) > self._narrow_limit
        key = program.source, wide
        return self._builds.get(key) or remember(self._builds, key, _Build(self.runtime, *key))

    # An application takes all of its temporary memory at once, when nothing else holds it up. So
    # one that waits here waits only for commands that are running, and no two wait for each other.

    def borrow(self, nbytes: int, finished: Finished) -> None:
        self._line.append((nbytes, finished))
        self._serve()

    def give_back(self) -> None:
        self._holders -= 1
        self.runtime.poller.soon(self._serve)

    def _serve(self) -> None:
        if self._line and not self._is_asking:
            self._is_asking, allocator = True, self.runtime.allocator
            allocator.collect()
            answered = partial(self._answered, self._holders, allocator.budget.in_use)
            allocator.take_scratch(self._line[0][0], answered, is_optional=False)

    def _answered(
        self, holders: int, in_use: int, memory: Allocation | None, error: BaseException | None
    ) -> None:
        """`holders` and `in_use` are as they were when it asked."""
        self._is_asking, runtime = False, self.runtime
        if memory is not None:
            self._holders += 1
        elif runtime.scheduler.is_lost:
            error = runtime.scheduler.loss()
        elif error is None:
            if self._holders < holders or runtime.allocator.budget.in_use < in_use:
                self._serve()
                return
            if self._holders or self._awaits_freed_buffers():
                return
            error = OutOfMemoryError(
                f"apply needs {self._line[0][0]} bytes of temporary device memory, "
                "and that much is not free"
            )
        self._line.popleft()[1](memory, error)
        self._serve()

    def _awaits_freed_buffers(self) -> bool:
        """Only for commands that the dispatcher has, since none of those waits for this line."""
        for command in self.runtime.scheduler.pending:
            regions = (*command.reads, *command.writes) if command.number >= 0 else ()
            if any(each.allocation is not None and each.allocation.dropped for each in regions):
                ended = wait_for_ends([command])
                self.runtime.poller.loop.spawn(ended, Context(), lambda *_: self._serve())
                return True
        return False


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


class _Application(Transfer):
    """A fused function that needs a build, temporary memory or several launches."""

    __slots__ = ("_build", "_fusions", "_has_asked", "_holds_memory", "_route")

    def __init__(
        self,
        fusions: Fusions,
        build: _Build,
        launches_for: Callable[[list[int], Route], list[Phase]],
        sources: Sequence[Region],
        targets: Sequence[Region],
        scratch: list[int],
        keep_alive: object,
    ) -> None:
        """`scratch` has the bytes that each slot takes of the temporary memory."""
        runtime = fusions.runtime
        self._fusions, self._build = fusions, build
        self._has_asked = self._holds_memory = False
        self._route = runtime.engines.compute

        def plan(planner: Planner) -> None:
            if not build.is_ready:
                planner.learn(self._await_build)
            total = sum(map(_padded, scratch))
            memory = planner.answer(partial(self._borrow, total)) if total else None
            slots, address = [], memory.block.address if memory else 0
            operands = [*sources, *targets]
            for slot, nbytes in enumerate(scratch):
                slots.append(
                    operands[slot].address if slot < len(operands) and not nbytes else address
                )
                address += _padded(nbytes)

            def packed(slot: int) -> Region:
                like = described(operands[slot])
                return Region(slots[slot], like.shape, None, like.dtype, memory)

            def copy(dst: Region, src: Region) -> None:
                copy_within(runtime, dst, src, element_parts(dst.dtype, src.dtype, False), planner)

            for slot, source in enumerate(sources):
                if scratch[slot]:
                    copy(packed(slot), source)
            planner.phases += launches_for(slots, self._route)
            planner.resources[self._route] = None
            for slot, target in enumerate(targets, len(sources)):
                if scratch[slot]:
                    copy(target, packed(slot))

        super().__init__(runtime, "apply", (), targets[0], plan, (plan, keep_alive))

    def take_priority(self, route: Route) -> None:
        self._route = route
        if self.program:
            plan, _ = self.keep_alive
            plan(planner := Planner([]))
            self.program, self.resources = planner.program(), tuple(planner.resources)

    def advance(self) -> None:
        # The first call is the submission. The build goes on while this waits for other commands,
        # and if it fails, `begin` asks again and gets the error.
        if not self._has_asked and not self._build.is_ready:
            self._build.request(lambda *_: None)
        self._has_asked = True
        super().advance()

    def _await_build(self, finished: Finished) -> None:
        self._build.request(lambda _, error: finished(None, error and copy_of(error)))

    def _borrow(self, nbytes: int, finished: Finished) -> None:
        def borrowed(memory: Allocation | None, error: BaseException | None) -> None:
            self._holds_memory = memory is not None
            finished(memory, error)

        self._fusions.borrow(nbytes, borrowed)

    def finish(self, error: BaseException | None) -> None:
        if self._holds_memory:
            self._holds_memory = False
            self._fusions.give_back()
        super().finish(error)

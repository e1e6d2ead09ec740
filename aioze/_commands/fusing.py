"""Plans the command for a fused function. Its copies and launches are the phases of one step."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np

from .._engine.phases import Phase, program_of
from .._engine.resources import Resource, Route
from .._errors import DeviceLostError, UnsupportedError
from .._fusion.function import Traces, constants_of, numbers_of, remember
from .._fusion.numbers import PLAIN_NUMBERS
from .._fusion.planner import KernelSet
from .._fusion.schedule import Launch, Schedule
from .._memory.buffer import Buffer
from .._memory.host import as_array
from .._memory.layout import element_parts
from .._memory.region import Region
from .._native._binding import lib
from .._order.command import Command
from .._order.failures import Failure
from .._programs.arguments import narrow_limit
from .._programs.blueprint import WIDE
from .._programs.module import Module
from .._ze.context import ALIGNMENT
from .apply import FusedLaunch
from .copy.planner import Planner, UnansweredError
from .copy.sides import SHORT, side
from .copy.transfer import Transfer
from .copy.within import copy_within
from .repeating import Repeats
from .runtime import Runtime
from .temporaries import Lender, Temporary

_EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"
_ON_THE_LIST = lib.AIOZE_DO_LAUNCH, lib.AIOZE_DO_SMALL_UPLOAD, lib.AIOZE_DO_SMALL_DOWNLOAD


def described(value: Any) -> Any:
    """A number as it is, or a region with the shape and the dtype of a packed copy."""
    if isinstance(value, PLAIN_NUMBERS):
        return value
    array = value if isinstance(value, Buffer | Region) else as_array(value, "an input")
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return Region(0, array.shape, None, dtype)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def _is_short_array(region: Region) -> bool:
    is_plain = region.contiguous and region.dtype.isnative and not region.slow
    return is_plain and region.allocation is None and region.nbytes <= SHORT


def _chained(phases: list[Phase]) -> list[Phase]:
    """Lets each phase on the kernels' list be appended before the one ahead of it has ended."""
    return phases[:1] + [
        phase._replace(flags=lib.AIOZE_IN_LIST_ORDER)
        if ahead.kind in _ON_THE_LIST and phase.kind in _ON_THE_LIST
        else phase
        for ahead, phase in pairwise(phases)
    ]


class _Build(Resource):
    """One program's module on one device."""

    module: Module

    def __init__(self, runtime: Runtime, source: str, wide: bool) -> None:
        super().__init__()
        self._runtime, self._source = runtime, source
        self._options = [_EXACT_DIVISION, *[WIDE] * wide]
        self._bound: dict[int, tuple[Launch, int, bytes, bytes]] = {}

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

    def bind(self, launch: Launch) -> tuple[int, bytes, bytes]:
        """The kernel's address, and its phase's bytes before and after the pointers and numbers."""
        if (found := self._bound.get(id(launch))) is None:
            entry, (x, y) = self.module[launch.name]._open()[0], launch.group
            blanks = *[None] * len(launch.pointers), *[0] * len(launch.numbers)
            bound = entry.binder.bind((*blanks, *launch.sizes))
            before = entry.grid((launch.groups * x, y), (x, y)) + bound.layout
            found = launch, entry.address, before, bound.values[8 * len(blanks) :]
            remember(self._bound, id(launch), found)
        return found[1:]


class _Launches:
    """A schedule's launches at given addresses. It holds no memory, so it may be kept for long."""

    def __init__(
        self, schedule: Schedule, build: _Build, addresses: list[int], scratch: list[int]
    ) -> None:
        """`scratch` has the bytes that each slot takes of the temporary memory."""
        self.schedule, self.build, self.scratch = schedule, build, scratch
        self.nbytes = sum(map(_padded, scratch))
        self._addresses = addresses
        self._latest: tuple[object, bytes] = None, b""

    def slots(self, temporary: int) -> list[int]:
        slots = self._addresses + [0] * len(self.schedule.temporaries)
        for slot, nbytes in enumerate(self.scratch):
            if nbytes:
                slots[slot], temporary = temporary, temporary + _padded(nbytes)
        return slots

    def phases(self, numbers: list[int], temporary: int, route: Route) -> list[Phase]:
        phases: list[Phase] = []
        slots, unused = self.slots(temporary), iter(numbers)
        for launch in self.schedule.launches:
            kernel, before, after = self.build.bind(launch)
            words = [0 if each is None else slots[each[0]] + each[1] for each in launch.pointers]
            words += islice(unused, len(launch.numbers))
            tail = before + struct.pack(f"={len(words)}Q", *words) + after
            phases.append(Phase(lib.AIOZE_DO_LAUNCH, 0, route.address, kernel, 0, 0, 0, tail))
        return phases

    def program(self, numbers: list[int], temporary: int, route: Route) -> bytes:
        if self._latest[0] != (key := (numbers, temporary, route)):
            self._latest = key, program_of(*_chained(self.phases(*key)))
        return self._latest[1]


class Fusions:
    """One device's side of fused functions."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.lender = runtime, Lender(runtime)
        self._hardware = hardware = runtime.context.hardware
        self._on_cpu = hardware.type == lib.ZE_DEVICE_TYPE_CPU
        self._narrow_limit = narrow_limit(hardware)
        self._builds: dict[tuple[str, bool], _Build] = {}
        self.repeats = Repeats(runtime, self._plan, self._command)

    def _plan(
        self, traces: Traces, inputs: tuple[Any, ...], outs: tuple[Any, ...] | None, key: object
    ) -> Command:
        """`key` stands for all calls like this one, if it is between buffers of device memory."""
        arguments, sources, owners = [], [], []
        for value in inputs:
            if not isinstance(value, PLAIN_NUMBERS):
                region, owner = self._operand(value, "source")
                sources.append(region)
                owners.append(owner)
                value = region if self._is_reachable(region) else described(region)
            arguments.append(value)
        schedule = traces.schedule(arguments, self._on_cpu)
        program, result = schedule.program, None
        if program.uses_doubles and not self._hardware.has_fp64:
            raise UnsupportedError(
                f"in NumPy this function computes in float64, and {self._hardware.name} has no "
                "fp64; convert integers with astype(np.float32) first"
            )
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
        is_direct = not any(scratch) and result is None
        scratch += schedule.temporaries
        build = self._build(program, operands, sum(map(_padded, scratch)))
        launches = _Launches(schedule, build, [each.address for each in operands], scratch)
        if is_direct and build.is_ready:
            command = self._command(launches, inputs, reads, writes)
            has_numbers = any(isinstance(each, PLAIN_NUMBERS) for each in inputs)
            if key is not None and not (has_numbers and program.trace.has_reshape):
                is_fixed = type(command) is FusedLaunch and not has_numbers
                self.repeats.note(key, command.program if is_fixed else None, launches)
            return command
        command = _Application(self, launches, inputs, reads, writes, operands)
        command.keep_alive, command.value = (owners, keepers), result
        return command

    def _command(
        self,
        launches: _Launches,
        inputs: tuple[Any, ...],
        reads: tuple[Region, ...],
        writes: tuple[Region, ...],
    ) -> Command:
        """For kernels that have been built, and that reach all operands where they lie."""
        if launches.nbytes or len(launches.schedule.launches) != 1:
            return _Application(self, launches, inputs, reads, writes, ())
        numbers = numbers_of(launches.schedule, inputs)
        program = launches.program(numbers, 0, self.runtime.engines.compute)
        return FusedLaunch(reads, writes, program, launches)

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
        self, at: int, targets: Sequence[Region], reads: Sequence[Region], program: KernelSet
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

    def _build(self, program: KernelSet, operands: list[Region], scratch: int) -> _Build:
        wide = False
        if self._narrow_limit is not None:
            sizes = [each.allocation.block.size for each in operands if each.allocation is not None]
            wide = max([scratch, *sizes]) > self._narrow_limit
        key = program.source, wide
        return self._builds.get(key) or remember(self._builds, key, _Build(self.runtime, *key))


class _Application(Transfer):
    """A fused function that needs a build, copies, temporary memory or several launches.

    It waits for the first three as for any resource, so it can be withdrawn meanwhile. Its program
    is written when it has them.
    """

    __slots__ = ("_launches", "_numbers", "_operands", "_route", "_temporary", "_wants_build")

    def __init__(
        self,
        fusions: Fusions,
        launches: _Launches,
        inputs: tuple[Any, ...],
        reads: tuple[Region, ...],
        writes: tuple[Region, ...],
        operands: Sequence[Region],
    ) -> None:
        """`operands` has the sources and the results, if some of them may need a copy."""
        Command.__init__(self, reads, writes, b"", None)
        self.title, self.hosts, self._runtime = "apply", (), fusions.runtime
        self._answers, self._plan = [], None
        self._launches, self._operands = launches, operands
        self._numbers = numbers_of(launches.schedule, inputs)
        self._route = fusions.runtime.engines.compute
        self._temporary = Temporary(fusions.lender, launches.nbytes)
        self._wants_build = not launches.build.is_ready

    def take_priority(self, route: Route) -> None:
        self._route = route

    def advance(self) -> None:
        # The first call is the submission. The build goes on while this waits for other commands,
        # and if it fails, it is asked for again and gives the error then.
        if self._wants_build:
            self._wants_build = False
            if not self._launches.build.is_ready:
                self._launches.build.request(lambda *_: None)
        super().advance()

    def may_be_published(self) -> bool:
        launches, temporary = self._launches, self._temporary
        if self.program:
            pass
        elif not launches.build.is_ready:
            self.resources = (launches.build,)
        elif launches.nbytes and not temporary.take_cached(self):
            self.resources = (temporary,)
        elif launches.schedule.launches and not self._operands:
            self.program = launches.program(self._numbers, self._address(), self._route)
            self.resources = (self._route,)
        else:
            try:
                self._write_with_copies(planner := Planner([]))
            except (UnansweredError, ValueError):  # `begin` gets the answer, or reports the error.
                self._plan = self._write_with_copies
                return False
            self.program, self.resources = planner.program(), tuple(planner.resources)
            return bool(self.program)
        return True

    def _address(self) -> int:
        memory = self._temporary.memory
        return 0 if memory is None else memory.block.address

    def _write_with_copies(self, planner: Planner) -> None:
        launches, memory, route = self._launches, self._temporary.memory, self._route
        slots, phases = launches.slots(self._address()), planner.phases
        first_result = len(self._operands) - len(launches.schedule.results)
        planner.resources[route] = None
        for slot, operand in enumerate(self._operands):
            if slot == first_result:
                phases += launches.phases(self._numbers, self._address(), route)
            if not launches.scratch[slot]:
                continue
            packed = Region(slots[slot], operand.shape, None, described(operand).dtype, memory)
            dst, src = (packed, operand) if slot < first_result else (operand, packed)
            if _is_short_array(operand):  # It goes by the kernels' own list.
                kind = lib.AIOZE_DO_SMALL_UPLOAD if dst is packed else lib.AIOZE_DO_SMALL_DOWNLOAD
                phases.append(Phase(kind, 0, route.address, dst.address, src.address, dst.nbytes))
            else:
                parts = element_parts(dst.dtype, src.dtype, False)
                copy_within(self._runtime, dst, src, parts, planner)
        planner.phases = _chained(phases)

    def abort(self, failure: Failure) -> None:
        self._operands = ()
        self._temporary.give_back()
        super().abort(failure)

    def finish(self, error: BaseException | None) -> None:
        self._temporary.give_back()
        if self._operands:
            self._operands = ()
            super().finish(error)
        else:  # It had no copies, and this is quicker.
            Command.finish(self, error)

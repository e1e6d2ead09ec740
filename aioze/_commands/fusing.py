"""Plans the command for a fused function. Its copies and launches are the phases of one step."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from .._engine.phases import Phase, program_of
from .._engine.resources import Resource, Route
from .._errors import DeviceLostError, UnsupportedError
from .._fusion.cache import TraceCache, remember
from .._fusion.numbers import PLAIN_NUMBERS
from .._fusion.schedule import Schedule, ScheduledLaunch
from .._memory.buffer import Buffer
from .._memory.host import as_source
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
_ON_KERNEL_LANE = lib.AIOZE_DO_LAUNCH, lib.AIOZE_DO_SMALL_UPLOAD, lib.AIOZE_DO_SMALL_DOWNLOAD
_WORD = 8
"""The bytes of a pointer or a number among a kernel's arguments."""


def described(value: Any) -> Any:
    """An input as the tracer takes it: a number as it is, or the region of a packed copy."""
    if isinstance(value, PLAIN_NUMBERS):
        return value
    array = value if isinstance(value, Buffer | Region) else as_source(value, "an example")
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return Region(0, array.shape, None, dtype)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def _is_reachable(region: Region) -> bool:
    """Whether kernels can use the region where it lies. Any other region has to be copied."""
    allocation, itemsize = region.allocation, region.dtype.itemsize
    if allocation is None or allocation.kind != "device" or not region.dtype.isnative:
        return False
    return not any(offset % itemsize for offset in (region.address, *(region.strides or ())))


def _is_written_directly(
    at: int, targets: Sequence[Region], reads: Sequence[Region], is_element_wise: bool
) -> bool:
    """Whether kernels can write one of the targets where it lies, without spoiling an input."""
    target = targets[at]
    if not (_is_reachable(target) and target.contiguous):
        return False
    if any(target.overlaps(other) for index, other in enumerate(targets) if index != at):
        return False
    # A work-item may replace an element that it alone reads.
    may_replace = len(targets) == 1 and is_element_wise
    same_elements = target.low, target.high, target.shape, None
    return all(
        not target.overlaps(read)
        or (may_replace and (read.low, read.high, read.shape, read.strides) == same_elements)
        for read in reads
    )


def _check_outs(outs: tuple[Any, ...], schedule: Schedule) -> None:
    if len(outs) != len(schedule.results):
        raise ValueError(
            f"out has {len(outs)} arrays, and the function returns {len(schedule.results)}; "
            "give a tuple with one for each result"
        )
    for out, (shape, dtype) in zip(outs, schedule.results, strict=True):
        if out.shape != shape:
            raise ValueError(f"out has shape {out.shape}, and the result has shape {shape}")
        if out.dtype != dtype:
            raise TypeError(
                f"out has dtype {out.dtype}, and the result has dtype {dtype}; "
                "convert the result with astype in the function"
            )


def _fits_a_strip(region: Region) -> bool:
    """Whether it is a pageable array that one small copy on the kernels' own lane can move."""
    is_plain = region.contiguous and region.dtype.isnative and not region.slow
    return is_plain and region.allocation is None and region.nbytes <= SHORT


def _chained(phases: list[Phase]) -> list[Phase]:
    """Let each phase on the kernels' lane be appended before the one ahead of it has ended."""
    return phases[:1] + [
        phase._replace(flags=lib.AIOZE_IN_LIST_ORDER)
        if ahead.kind in _ON_KERNEL_LANE and phase.kind in _ON_KERNEL_LANE
        else phase
        for ahead, phase in pairwise(phases)
    ]


class _LaunchTemplate(NamedTuple):
    """The tail of a launch's phase, with a gap for the pointers and the numbers."""

    launch: ScheduledLaunch
    """It is kept alive, so that no other launch gets its `id`."""
    kernel_address: int
    before: bytes
    after: bytes


class _FusedModule(Resource):
    """The module of one kernel set on one device. A thread builds it when it is first needed."""

    _module: Module

    def __init__(self, runtime: Runtime, source: str, wide: bool) -> None:
        """A `wide` module can address allocations beyond the device's usual limit."""
        super().__init__()
        self._runtime, self._source = runtime, source
        self._options = [_EXACT_DIVISION, WIDE] if wide else [_EXACT_DIVISION]
        self._templates: dict[int, _LaunchTemplate] = {}
        """By the `id` of their launch."""

    def _make(self) -> None:
        self._runtime.services.builders.submit(self._compile, self._compiled)

    def _compile(self) -> Module:
        from .._programs import build  # It is slow to import, and this is off the loop.

        services = self._runtime.services
        built = build.from_source(services.context, self._source, "opencl", self._options, False)
        return Module(*built, services)

    def _compiled(self, module: Module, error: BaseException | None) -> None:
        if isinstance(error, DeviceLostError):
            self._runtime.engines.lose(error)
        if error is None:
            self._module = module
        self._answer(error, self._runtime.poller.soon)

    def template(self, launch: ScheduledLaunch) -> _LaunchTemplate:
        if template := self._templates.get(id(launch)):
            return template
        entry = self._module[launch.name]._open()[0]
        blanks = *[None] * len(launch.pointers), *[0] * len(launch.numbers)
        bound = entry.binder.bind((*blanks, *launch.sizes))
        width, height = launch.group
        before = entry.grid((launch.groups * width, height), launch.group) + bound.layout
        after = bound.values[_WORD * len(blanks) :]
        template = _LaunchTemplate(launch, entry.address, before, after)
        return remember(self._templates, id(launch), template)


class _Launches:
    """A schedule's launches for operands at given addresses, which writes their phases.

    It keeps no memory alive, so `Repeats` may hold it for long.
    """

    def __init__(
        self, schedule: Schedule, module: _FusedModule, addresses: list[int], scratch: list[int]
    ) -> None:
        """`addresses` are those of the schedule's inputs and results."""
        self.schedule, self.module = schedule, module
        self._addresses = addresses
        self.scratch = scratch
        """For each of the schedule's arrays, the bytes that it takes of the temporary memory. An
        operand takes none if kernels use it where it lies."""
        self.temporary_bytes = sum(map(_padded, scratch))
        self._latest_key: object = None
        self._latest_program = b""

    def array_addresses(self, temporary: int) -> list[int]:
        """Where kernels find the schedule's arrays, given the address of the temporary memory."""
        addresses = self._addresses + [0] * len(self.schedule.temporaries)
        for array, nbytes in enumerate(self.scratch):
            if nbytes:
                addresses[array] = temporary
                temporary += _padded(nbytes)
        return addresses

    def phases(self, numbers: list[int], temporary: int, route: Route) -> list[Phase]:
        phases: list[Phase] = []
        addresses = self.array_addresses(temporary)
        unused_numbers = iter(numbers)
        for launch in self.schedule.launches:
            _, kernel, before, after = self.module.template(launch)
            words = [0 if p is None else addresses[p.array] + p.offset for p in launch.pointers]
            words += islice(unused_numbers, len(launch.numbers))
            tail = before + struct.pack(f"={len(words)}Q", *words) + after
            phases.append(Phase(lib.AIOZE_DO_LAUNCH, 0, route.address, kernel, 0, 0, 0, tail))
        return phases

    def program(self, numbers: list[int], temporary: int, route: Route) -> bytes:
        """The launches alone, as a program. A call like the previous one gets the same bytes."""
        key = numbers, temporary, route
        if key != self._latest_key:
            self._latest_program = program_of(*_chained(self.phases(*key)))
            self._latest_key = key
        return self._latest_program


class Fusions:
    """Plans the fused functions of one device, and keeps their modules."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.lender = Lender(runtime)
        self._hardware = hardware = runtime.context.hardware
        self._on_cpu = hardware.type == lib.ZE_DEVICE_TYPE_CPU
        self._narrow_limit = narrow_limit(hardware)
        self._modules: dict[tuple[str, bool], _FusedModule] = {}
        self.repeats = Repeats(runtime, self._plan, self._direct_command)

    def _plan(
        self, traces: TraceCache, inputs: tuple[Any, ...], outs: tuple[Any, ...] | None, key: object
    ) -> Command:
        """Plan a call that `Repeats` does not know. With a `key`, it would know the next one."""
        arguments, sources, keep_alive = [], [], []
        for at, value in enumerate(inputs):
            if not isinstance(value, PLAIN_NUMBERS):
                if not isinstance(value, Buffer):
                    value = as_source(value, f"input {at}")
                region, owner = self._operand(value, "source")
                sources.append(region)
                keep_alive.append(owner)
                value = region if _is_reachable(region) else described(region)
            arguments.append(value)
        schedule = traces.schedule(arguments, self._on_cpu)
        trace = schedule.kernel_set.trace
        if schedule.kernel_set.uses_doubles and not self._hardware.has_fp64:
            raise UnsupportedError(
                f"in NumPy this function computes in float64, and {self._hardware.name} has no "
                "fp64; convert integers and float64 inputs with astype(np.float32) first"
            )

        result = None
        if outs is None:
            outs = tuple(np.empty(shape, dtype) for shape, dtype in schedule.results)
            result = outs if trace.gives_tuple else outs[0]
        _check_outs(outs, schedule)
        targets, owners = zip(*[self._operand(out, "destination") for out in outs], strict=True)
        keep_alive += owners
        reads = tuple(region for region in sources if region.nbytes)
        writes = tuple(region for region in targets if region.nbytes)

        # An operand that kernels cannot use where it lies gets a packed copy in temporary memory.
        sources += trace.constant_regions()
        operands = [*sources, *targets]
        copies = [0 if _is_reachable(source) else source.nbytes for source in sources]
        copies += [
            0 if _is_written_directly(at, targets, reads, trace.is_element_wise) else target.nbytes
            for at, target in enumerate(targets)
        ]
        scratch = copies + schedule.temporaries
        module = self._module_for(schedule, operands, sum(map(_padded, scratch)))
        launches = _Launches(schedule, module, [region.address for region in operands], scratch)
        if any(copies) or result is not None or not module.is_ready:
            command: Command = _FusedSequence(self, launches, inputs, reads, writes, operands)
            command.keep_alive, command.value = keep_alive, result
            return command

        command = self._direct_command(launches, inputs, reads, writes)
        # The key has only the types of the numbers, so their values must not change the schedule.
        has_numbers = any(isinstance(value, PLAIN_NUMBERS) for value in inputs)
        if key is not None and not (has_numbers and trace.numbers_decide_shapes):
            has_fixed_program = type(command) is FusedLaunch and not has_numbers
            self.repeats.note(key, command.program if has_fixed_program else None, launches)
        return command

    def _direct_command(
        self,
        launches: _Launches,
        inputs: tuple[Any, ...],
        reads: tuple[Region, ...],
        writes: tuple[Region, ...],
    ) -> Command:
        """The command for kernels that have been built, and use all operands where they lie."""
        if launches.temporary_bytes or len(launches.schedule.launches) != 1:
            return _FusedSequence(self, launches, inputs, reads, writes, ())
        numbers = launches.schedule.number_bits(inputs)
        program = launches.program(numbers, 0, self.runtime.engines.compute)
        return FusedLaunch(reads, writes, program, launches)

    def _operand(self, value: Any, role: str) -> tuple[Region, object]:
        """The region of an input or an out, and what must be kept alive for it."""
        if isinstance(value, Buffer) and value.kind == "device":
            value._own_region(self.runtime.allocator, "apply")  # This refuses another device's.
        return side(self.runtime, value, role)

    def _module_for(
        self, schedule: Schedule, operands: list[Region], temporary_bytes: int
    ) -> _FusedModule:
        wide = False
        if self._narrow_limit is not None:
            sizes = [x.allocation.block.size for x in operands if x.allocation is not None]
            wide = max([temporary_bytes, *sizes]) > self._narrow_limit
        key = schedule.kernel_set.source, wide
        module = self._modules.get(key)
        return module or remember(self._modules, key, _FusedModule(self.runtime, *key))


class _FusedSequence(Transfer):
    """A fused function that needs a build, temporary memory, copies or several launches.

    It waits for the module and the memory as for any resource, so it can be withdrawn meanwhile.
    Its program stays empty until it has both.
    """

    __slots__ = ("_launches", "_numbers", "_operands", "_route", "_starts_build", "_temporary")

    def __init__(
        self,
        fusions: Fusions,
        launches: _Launches,
        inputs: tuple[Any, ...],
        reads: tuple[Region, ...],
        writes: tuple[Region, ...],
        operands: Sequence[Region],
    ) -> None:
        """`operands` has the schedule's inputs and results, or is empty if none needs a copy."""
        # A `Transfer` would write its program at once.
        Command.__init__(self, reads, writes, b"", None)
        self.title = "apply"
        self.other_devices = ()
        self._runtime = fusions.runtime
        self._answers = []
        self._plan = None
        self._launches = launches
        self._operands = operands
        self._numbers = launches.schedule.number_bits(inputs)
        self._route = fusions.runtime.engines.compute
        self._temporary = Temporary(fusions.lender, launches.temporary_bytes)
        self._starts_build = not launches.module.is_ready

    def take_priority(self, route: Route) -> None:
        self._route = route

    def advance(self) -> None:
        # The build starts at the submission, and goes on while this waits for other commands. If
        # it fails, `may_be_published` asks for it again, and that request gets the error.
        if self._starts_build:
            self._starts_build = False
            if not self._launches.module.is_ready:
                self._launches.module.request(lambda *_: None)
        super().advance()

    def may_be_published(self) -> bool:
        """Make the next missing thing its resource, or write the program if nothing is missing."""
        if self.program:
            return True
        launches = self._launches
        if not launches.module.is_ready:
            self.resources = (launches.module,)
        elif launches.temporary_bytes and not self._temporary.take_cached(self):
            self.resources = (self._temporary,)
        elif launches.schedule.launches and not self._operands:
            self.program = launches.program(self._numbers, self._temporary.address, self._route)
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

    def _write_with_copies(self, planner: Planner) -> None:
        """Write the copies of inputs into temporary memory, the launches, and the copies out."""
        launches, temporary = self._launches, self._temporary
        addresses = launches.array_addresses(temporary.address)
        first_result = len(self._operands) - len(launches.schedule.results)
        planner.resources[self._route] = None
        for array, operand in enumerate(self._operands):
            if array == first_result:
                planner.phases += launches.phases(self._numbers, temporary.address, self._route)
            if not launches.scratch[array]:
                continue
            dtype = described(operand).dtype
            packed = Region(addresses[array], operand.shape, None, dtype, temporary.memory)
            is_input = array < first_result
            dst, src = (packed, operand) if is_input else (operand, packed)
            if _fits_a_strip(operand):
                kind = lib.AIOZE_DO_SMALL_UPLOAD if is_input else lib.AIOZE_DO_SMALL_DOWNLOAD
                phase = Phase(kind, 0, self._route.address, dst.address, src.address, dst.nbytes)
                planner.phases.append(phase)
            else:
                parts = element_parts(dst.dtype, src.dtype, False)
                copy_within(self._runtime, dst, src, parts, planner)
        planner.phases = _chained(planner.phases)

    def abort(self, failure: Failure) -> None:
        self._operands = ()
        self._temporary.give_back()
        super().abort(failure)

    def finish(self, error: BaseException | None) -> None:
        self._temporary.give_back()
        if self._operands:
            self._operands = ()
            super().finish(error)
        else:  # Without copies, a `Transfer` has nothing to give back, and skipping it is quicker.
            Command.finish(self, error)

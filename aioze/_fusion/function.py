"""Keeps what a fused function has been traced and planned into. It belongs to no device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._memory.host import address_of
from .._memory.region import Region
from . import functions, scalars  # noqa: F401  The first registers itself with the tracer.
from .nodes import Invocation, Node
from .numbers import Number
from .planner import KernelSet
from .schedule import Schedule
from .tracer import Trace

T = TypeVar("T")
_REMEMBERED = 256


def remember(cache: dict[Any, T], key: object, value: T) -> T:
    """A full cache starts again, which threads can do without a lock."""
    if len(cache) >= _REMEMBERED:
        cache.clear()
    cache[key] = value
    return value


class Traces:
    """An argument here is a `Region` for an array, or else a number."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traces: dict[object, tuple[Trace, dict[bool, KernelSet]]] = {}
        self._schedules: dict[object, Schedule] = {}
        self.numbers_shape = False
        """Whether a number may decide a shape, as it does in a reshape."""

    def program(self, arguments: Sequence[Any], on_cpu: bool) -> KernelSet:
        key = tuple((x.dtype, len(x.shape)) if type(x) is Region else type(x) for x in arguments)
        found = self._traces.get(key)
        if found is None or not _has_its_lengths(found[0], arguments):
            found = self._traces[key] = Trace(self._function, arguments), {}
        trace, programs = found
        self.numbers_shape |= trace.has_reshape
        return programs.get(on_cpu) or programs.setdefault(on_cpu, KernelSet(trace, on_cpu))

    def schedule(self, arguments: Sequence[Any], on_cpu: bool) -> Schedule:
        if found := self._schedules.get(self._key(arguments, on_cpu)):
            return found
        program = self.program(arguments, on_cpu)
        inputs = _inputs(program.trace, arguments)
        schedule = Schedule(program, _call(program.trace, arguments), inputs)
        return remember(self._schedules, self._key(arguments, on_cpu), schedule)

    def _key(self, arguments: Sequence[Any], on_cpu: bool) -> object:
        return on_cpu, *[
            (x.dtype, x.shape, x.strides)
            if type(x) is Region
            else (type(x), x if self.numbers_shape else None)
            for x in arguments
        ]


def constants_of(trace: Trace) -> list[Region]:
    return [Region(address_of(x), x.shape, None, x.dtype) for x in trace.constants]


def _inputs(trace: Trace, arguments: Sequence[Any]) -> list[Region]:
    return [*(each for each in arguments if type(each) is Region), *constants_of(trace)]


def _call(trace: Trace, arguments: Sequence[Any]) -> Invocation:
    shapes = (each.shape for each in _inputs(trace, arguments))
    return Invocation(arguments, dict(zip(trace.inputs, shapes, strict=True)))


def _has_its_lengths(trace: Trace, arguments: Sequence[Any]) -> bool:
    call = _call(trace, arguments)
    return all(call.shape(node)[0] == length for node, length in trace.lengths.items())


def numbers_of(schedule: Schedule, arguments: Sequence[Any]) -> list[int]:
    """The bits of the schedule's numbers in this call."""
    if not schedule.numbers:
        return []
    call = Invocation(arguments, schedule.shapes)
    return [_bits(node, call) for node in schedule.numbers]


def _bits(node: Node, call: Invocation) -> int:
    value = node.detail.evaluate(call) if isinstance(node.detail, Number) else node.detail
    return scalars.bits_of(value, node.dtype)

"""Keeps what a fused function has been traced and planned into. It belongs to no device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._memory.host import address_of
from .._memory.region import Region
from . import functions, scalars  # noqa: F401  The first registers itself with the tracer.
from .nodes import Call, Node
from .numbers import Number
from .planner import Program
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
        self._programs: dict[object, Program] = {}
        self._schedules: dict[object, tuple[Program, Schedule]] = {}
        self._numbers_shape = False
        """Whether a number may decide a shape, as it does in a reshape."""

    def program(self, arguments: Sequence[Any]) -> Program:
        key = tuple((x.dtype, len(x.shape)) if type(x) is Region else type(x) for x in arguments)
        program = self._programs.get(key)
        if program is None or not _has_its_lengths(program.trace, arguments):
            program = self._programs[key] = Program(Trace(self._function, arguments))
            self._numbers_shape |= program.trace.has_reshape
        return program

    def schedule(self, arguments: Sequence[Any], on_cpu: bool) -> tuple[Program, Schedule]:
        if found := self._schedules.get(self._key(arguments, on_cpu)):
            return found
        program = self.program(arguments)
        inputs = _inputs(program.trace, arguments)
        schedule = Schedule(program, _call(program.trace, arguments), inputs, on_cpu)
        return remember(self._schedules, self._key(arguments, on_cpu), (program, schedule))

    def _key(self, arguments: Sequence[Any], on_cpu: bool) -> object:
        return on_cpu, *[
            (x.dtype, x.shape, x.strides)
            if type(x) is Region
            else (type(x), x if self._numbers_shape else None)
            for x in arguments
        ]


def constants_of(trace: Trace) -> list[Region]:
    return [Region(address_of(x), x.shape, None, x.dtype) for x in trace.constants]


def _inputs(trace: Trace, arguments: Sequence[Any]) -> list[Region]:
    return [*(each for each in arguments if type(each) is Region), *constants_of(trace)]


def _call(trace: Trace, arguments: Sequence[Any]) -> Call:
    shapes = (each.shape for each in _inputs(trace, arguments))
    return Call(arguments, dict(zip(trace.inputs, shapes, strict=True)))


def _has_its_lengths(trace: Trace, arguments: Sequence[Any]) -> bool:
    call = _call(trace, arguments)
    return all(call.shape(node)[0] == length for node, length in trace.lengths.items())


def words_of(schedule: Schedule, arguments: Sequence[Any]) -> list[list[int]]:
    """Each launch's arguments, with this call's numbers, and as if every slot began at zero."""
    call, launches = Call(arguments, schedule.shapes), []
    for launch in schedule.launches:
        launches.append(words := launch.words.copy())
        for at, node in launch.numbers:
            words[at] = _bits(node, call)
    return launches


def _bits(node: Node, call: Call) -> int:
    value = node.detail.evaluate(call) if isinstance(node.detail, Number) else node.detail
    return scalars.bits_of(value, node.dtype)

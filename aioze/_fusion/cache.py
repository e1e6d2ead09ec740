"""Keeps the traces, kernel sets and schedules of one fused function. They belong to no device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._memory.region import Region
from . import stand_ins  # noqa: F401  Importing it fills the tracer's table.
from .kernel_set import KernelSet
from .schedule import Schedule
from .tracer import FunctionTrace

T = TypeVar("T")
_MOST_REMEMBERED = 256


def remember(cache: dict[Any, T], key: object, value: T) -> T:
    """Store the value and return it. A full cache is emptied, which needs no lock among threads."""
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
    return value


class TraceCache:
    """What one function has been turned into. In `arguments`, a `Region` stands for each array."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traces: dict[object, tuple[FunctionTrace, dict[bool, KernelSet]]] = {}
        """By the arguments' types and ranks: the trace, and its kernel sets by `on_cpu`."""
        self._schedules: dict[object, Schedule] = {}
        self._numbers_decide_shapes = False

    def kernel_set(self, arguments: Sequence[Any], on_cpu: bool) -> KernelSet:
        key = tuple((x.dtype, len(x.shape)) if type(x) is Region else type(x) for x in arguments)
        trace, kernel_sets = self._traces.get(key, (None, {}))
        if trace is None or not trace.holds_for(arguments):
            trace, kernel_sets = self._traces[key] = FunctionTrace(self._function, arguments), {}
        self._numbers_decide_shapes |= trace.numbers_decide_shapes
        if on_cpu not in kernel_sets:
            kernel_sets[on_cpu] = KernelSet(trace, on_cpu)
        return kernel_sets[on_cpu]

    def schedule(self, arguments: Sequence[Any], on_cpu: bool) -> Schedule:
        if found := self._schedules.get(self._schedule_key(arguments, on_cpu)):
            return found
        schedule = Schedule(self.kernel_set(arguments, on_cpu), arguments)
        # The key is made again, since tracing may have shown that the numbers belong in it.
        return remember(self._schedules, self._schedule_key(arguments, on_cpu), schedule)

    def _schedule_key(self, arguments: Sequence[Any], on_cpu: bool) -> object:
        return on_cpu, *[
            (x.dtype, x.shape, x.strides)
            if type(x) is Region
            else (type(x), x if self._numbers_decide_shapes else None)
            for x in arguments
        ]

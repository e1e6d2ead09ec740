"""Hints about shared memory. They count as reads, and change no value."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias

from .._errors import UnsupportedError
from .._memory.buffer import Buffer
from .._memory.region import Region
from .._native._binding import lib
from .._ze.library import Handle
from .command import Command, Nothing
from .lanes import Lane

if TYPE_CHECKING:
    from .scheduler import Scheduler

Advice: TypeAlias = Literal[
    "read_mostly",
    "clear_read_mostly",
    "prefer_device",
    "clear_prefer_device",
    "prefer_host",
    "clear_prefer_host",
    "non_atomic_mostly",
    "clear_non_atomic_mostly",
    "cached",
    "uncached",
]

_ADVICE = {
    "read_mostly": lib.ZE_MEMORY_ADVICE_SET_READ_MOSTLY,
    "clear_read_mostly": lib.ZE_MEMORY_ADVICE_CLEAR_READ_MOSTLY,
    "prefer_device": lib.ZE_MEMORY_ADVICE_SET_PREFERRED_LOCATION,
    "clear_prefer_device": lib.ZE_MEMORY_ADVICE_CLEAR_PREFERRED_LOCATION,
    "prefer_host": lib.ZE_MEMORY_ADVICE_SET_SYSTEM_MEMORY_PREFERRED_LOCATION,
    "clear_prefer_host": lib.ZE_MEMORY_ADVICE_CLEAR_SYSTEM_MEMORY_PREFERRED_LOCATION,
    "non_atomic_mostly": lib.ZE_MEMORY_ADVICE_SET_NON_ATOMIC_MOSTLY,
    "clear_non_atomic_mostly": lib.ZE_MEMORY_ADVICE_CLEAR_NON_ATOMIC_MOSTLY,
    "cached": lib.ZE_MEMORY_ADVICE_BIAS_CACHED,
    "uncached": lib.ZE_MEMORY_ADVICE_BIAS_UNCACHED,
}


class Hint(Command):
    __slots__ = ("_advice", "title")

    def __init__(self, title: str, region: Region, advice: int | None, lane: Lane) -> None:
        super().__init__((region,), (), lane, None)
        assert region.allocation is not None
        self.title = title
        self.migrates = region.allocation.migrates
        self.stamped = False
        self._advice = advice

    def append(self, ring: Handle, staging: int) -> int:
        low, high = self.reads[0].low, self.reads[0].high
        if self._advice is None:
            return lib.aioze_ring_prefetch(ring, low, high - low)
        return lib.aioze_ring_advise(ring, low, high - low, self._advice)


def _plan(scheduler: Scheduler, title: str, buffer: Buffer, advice: int | None) -> Command:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"{title} takes a Buffer, not {type(buffer).__name__}")
    region = buffer._own_region(scheduler.allocator, title)
    if buffer.kind != "shared":
        raise ValueError(f"{title} takes shared memory; {buffer.kind} memory never moves")
    return Hint(title, region, advice, scheduler.engines.up) if region.nbytes else Nothing(title)


def plan_prefetch(scheduler: Scheduler, buffer: Buffer) -> Command:
    return _plan(scheduler, "prefetch", buffer, None)


def plan_advise(scheduler: Scheduler, buffer: Buffer, advice: Advice) -> Command:
    if advice not in tuple(_ADVICE):
        raise ValueError(f"advice is one of {', '.join(_ADVICE)}; not {advice!r}")
    hardware = scheduler.allocator.hardware
    if advice.endswith("prefer_host") and hardware.version < (1, 7):
        raise UnsupportedError(f"{advice} needs Level Zero 1.7, which {hardware.name} lacks")
    if advice == "read_mostly" and not hardware.concurrent_shared:
        # Where Intel's driver moves memory itself, this advice does nothing alone. Together with
        # "prefer_device" it stops the moves, and the host and the device see different values.
        advice = "clear_read_mostly"
    return _plan(scheduler, "advise", buffer, _ADVICE[advice])

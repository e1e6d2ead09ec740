"""Hints about shared memory. They count as reads, and change no value."""

from __future__ import annotations

from typing import Literal, TypeAlias

from .._engine.phases import pack_head
from .._errors import UnsupportedError, name_given
from .._memory.buffer import Buffer
from .._memory.region import Region
from .._native._binding import lib
from .._order.command import Command
from .barrier import Nothing
from .copy.sides import blocking_flag
from .runtime import Runtime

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
    """A prefetch if `advice` is None, and else an advice."""

    __slots__ = ("title",)

    def __init__(self, runtime: Runtime, title: str, region: Region, advice: int | None) -> None:
        kind = lib.AIOZE_DO_PREFETCH if advice is None else lib.AIOZE_DO_ADVISE
        words = runtime.engines.up.address, region.low, 0, region.high - region.low, advice or 0
        super().__init__((region,), (), pack_head(kind, blocking_flag(region), 0, *words), None)
        self.title, self.events_time_work = title, False


def _plan_hint(runtime: Runtime, title: str, buffer: Buffer, advice: int | None) -> Command:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"{title} takes a Buffer, not {name_given(buffer)}")
    region = buffer._own_region(runtime.allocator, title)
    if buffer.kind != "shared":
        raise ValueError(f"{title} takes shared memory; {buffer.kind} memory never moves")
    return Hint(runtime, title, region, advice) if region.nbytes else Nothing(title)


def plan_prefetch(runtime: Runtime, buffer: Buffer) -> Command:
    return _plan_hint(runtime, "prefetch", buffer, None)


def plan_advise(runtime: Runtime, buffer: Buffer, advice: Advice) -> Command:
    if not isinstance(advice, str) or advice not in _ADVICE:
        raise ValueError(f"advice is one of {', '.join(_ADVICE)}; not {advice!r}")
    hardware = runtime.allocator.hardware
    if advice.endswith("prefer_host") and hardware.version < (1, 7):
        raise UnsupportedError(f"{advice} needs Level Zero 1.7, which {hardware.name} lacks")
    if advice == "read_mostly" and not hardware.concurrent_shared:
        # Where Intel's driver moves memory itself, this advice does nothing alone. Together with
        # "prefer_device" it stops the moves, and the host and the device see different values.
        advice = "clear_read_mostly"
    return _plan_hint(runtime, "advise", buffer, _ADVICE[advice])

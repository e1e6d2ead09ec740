"""A loaded program: its globals, and the variants of its kernels that launches have asked for.

A plain launch uses a kernel's first handle, on which nothing but arguments and group size is ever
set. Any other state lives on a handle of its own, so that it cannot leak into a later launch.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from .._errors import UnsupportedError
from .._loop.workers import Workers
from .._memory.allocation import Allocation, Block, Claim
from .._memory.allocator import Allocator
from .._memory.region import Region
from .._ze.context import Context
from .._ze.modules import NativeModule
from .arguments import narrow_limit
from .blueprint import WIDE, Blueprint, pack_constants
from .entry import EntryPoint, Resident

Waiter: TypeAlias = Callable[[EntryPoint | None, BaseException | None], None]


class Home(NamedTuple):
    """What a module needs of its device."""

    context: Context
    allocator: Allocator
    builders: Workers
    unload: Callable[[NativeModule], None]
    check_usable: Callable[[], None]


class Build(NamedTuple):
    """How a variant of the module differs from the one that was loaded."""

    constants: tuple[tuple[int, bytes], ...] = ()
    wide: bool = False
    offsets: bool = False


class Variant(NamedTuple):
    symbol: str
    build: Build
    indirect: int
    cache: int
    moved: bool
    """Whether each of its launches sets an offset."""


class _ModuleBlock(Block):
    """A global's memory, which goes with the driver's module."""

    resident: Resident


class VariableClaim(Claim):
    __slots__ = ()

    def __del__(self) -> None:
        """The allocator never hears of it, so no pool can get its block."""


class Loaded:
    def __init__(self, native: NativeModule, program: Blueprint, home: Home) -> None:
        self.program = program
        self.home = home
        self.resident = Resident(native, home.context.modules, home.unload)
        self.variables = {name: self._adopt(*place) for name, place in native.variables.items()}
        self.entries: dict[Variant, EntryPoint] = {}
        self._waiters: dict[Variant, list[Waiter]] = {}
        self._builds = {Build(): self.resident}
        self._locks: dict[Build, threading.Lock] = {}

    def _adopt(self, address: int, size: int) -> Region:
        block = _ModuleBlock("device", size, address)
        block.resident = self.resident
        allocation = Allocation(self.home.allocator, block, size)
        return Region(address, (size,), None, np.dtype(np.uint8), allocation)

    def build_for(self, constants: Mapping[int, object], wide: bool, moved: bool) -> Build:
        """Raises if the module cannot have the variant that such a launch needs."""
        program, facts, hardware = self.program, self.program.facts, self.home.context.hardware
        packed = pack_constants(facts, constants, hardware)
        if packed and facts.stateful:
            raise UnsupportedError(
                "a module with global variables takes no constants at a launch, since a second "
                "build would have its own globals; give them to device.load()"
            )
        wide = wide and not program.wide
        if wide and (facts.opaque or facts.stateful):
            raise UnsupportedError(
                f"a buffer is over the {narrow_limit(hardware)} bytes that this native binary can "
                f"address; if it was built with {WIDE}, load it with that option"
            )
        if moved and "ZE_experimental_global_offset" not in hardware.extensions:
            raise UnsupportedError(f"{hardware.name} lacks the capability 'global_offset'")
        if moved and facts.offsets == "never":
            raise UnsupportedError(
                f"on {hardware.name}, the capability 'global_offset' is for OpenCL C alone"
            )
        return Build(tuple(sorted(packed.items())), wide, moved and not program.offsets)

    def request(self, variant: Variant, first: EntryPoint, waiter: Waiter) -> None:
        """Make the variant off the loop, once for all that wait for it. A failure is not kept."""
        waiters = self._waiters.setdefault(variant, [])
        waiters.append(waiter)
        if len(waiters) == 1:
            work = partial(self._make, variant, first)
            self.home.builders.submit(work, partial(self._made, variant))

    def _make(self, variant: Variant, first: EntryPoint) -> EntryPoint:
        from . import build  # It is slow to import, and this is off the loop.

        context, wanted = self.home.context, variant.build
        with self._locks.setdefault(wanted, threading.Lock()):
            if wanted not in self._builds:
                options = dict(wanted.constants), wanted.wide, wanted.offsets
                module = build.variant(context, self.program, *options)
                self._builds[wanted] = Resident(module, context.modules, self.home.unload)
        resident = self._builds[wanted]
        native = resident.native.kernels[variant.symbol]
        if variant.indirect or variant.cache or variant.moved:
            state = variant.symbol, variant.indirect, variant.cache
            native = native._replace(handle=context.modules.new_handle(resident.native, *state))
        return first.like(native, resident)

    def _made(
        self, variant: Variant, entry: EntryPoint | None, error: BaseException | None
    ) -> None:
        if entry is not None:
            self.entries[variant] = entry
        for waiter in self._waiters.pop(variant):
            waiter(entry, error)

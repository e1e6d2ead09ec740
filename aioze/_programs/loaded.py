"""A loaded module: its globals, and the variants of its kernels that launches have asked for.

A plain launch uses a kernel's first handle, on which nothing but arguments and group size is ever
set. A launch with options uses a *variant*. That is a further handle, so that its state cannot leak
into a plain launch, or it is the same kernel in another build of the module.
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
"""Called on the loop with a variant's entry point, or with the error that making it raised."""


class DeviceServices(NamedTuple):
    """What a module needs of its device."""

    context: Context
    allocator: Allocator
    builders: Workers
    unload: Callable[[NativeModule], None]
    check_usable: Callable[[], None]


class BuildSettings(NamedTuple):
    """How another build of a module differs from the loaded one. The default is no difference."""

    constants: tuple[tuple[int, bytes], ...] = ()
    wide: bool = False
    offsets: bool = False


class Variant(NamedTuple):
    """Identifies a kernel's handle by the build that it is from and the state that it holds."""

    symbol: str
    settings: BuildSettings
    indirect: int
    """The flags for `zeKernelSetIndirectAccess`."""
    cache: int
    """The flags for `zeKernelSetCacheConfig`."""
    sets_offset: bool
    """Whether each of its launches sets a global offset."""


class _ModuleBlock(Block):
    """A global's memory. It is a part of the driver's module, and so keeps that loaded."""

    resident: Resident


class VariableClaim(Claim):
    """A buffer's claim on the memory of a global, which belongs to the module and to no pool."""

    __slots__ = ()

    def __del__(self) -> None:
        """Do not give the block back to the allocator, which never handed it out."""


class Loaded:
    """The driver's side of a whole `Module`. Only the loop touches `entries` and the waiters."""

    def __init__(
        self, native: NativeModule, blueprint: Blueprint, services: DeviceServices
    ) -> None:
        self.blueprint = blueprint
        self.services = services
        self.resident = Resident(native, services.context.modules, services.unload)
        self.variables = {
            name: self._region_of_global(address, size)
            for name, (address, size) in native.variables.items()
        }
        self.entries: dict[Variant, EntryPoint] = {}
        self._waiters: dict[Variant, list[Waiter]] = {}
        self._builds = {BuildSettings(): self.resident}
        self._build_locks: dict[BuildSettings, threading.Lock] = {}
        """Two workers may make variants that need the same build, and only one may build it."""

    def _region_of_global(self, address: int, size: int) -> Region:
        block = _ModuleBlock("device", size, address)
        block.resident = self.resident
        allocation = Allocation(self.services.allocator, block, size)
        return Region(address, (size,), None, np.dtype(np.uint8), allocation)

    def settings_for(
        self, constants: Mapping[int, object], wide: bool, sets_offset: bool
    ) -> BuildSettings:
        """Return the build that such a launch needs, or raise if the module cannot have it."""
        blueprint, hardware = self.blueprint, self.services.context.hardware
        facts = blueprint.facts
        packed = pack_constants(facts, constants, hardware)
        if packed and facts.has_globals:
            raise UnsupportedError(
                "a module with global variables takes no constants at a launch, since a second "
                "build would have its own globals; give them to device.load()"
            )
        wide = wide and not blueprint.wide
        if wide and (facts.is_machine_code or facts.has_globals):
            raise UnsupportedError(
                f"a buffer is over the {narrow_limit(hardware)} bytes that this native binary can "
                f"address; if it was built with {WIDE}, load it with that option"
            )
        if sets_offset and "ZE_experimental_global_offset" not in hardware.extensions:
            raise UnsupportedError(
                f"{hardware.name} lacks the capability 'global_offset'; "
                "pass the offset to the kernel as an argument"
            )
        if sets_offset and facts.offsets == "never":
            raise UnsupportedError(
                f"on {hardware.name}, the capability 'global_offset' is for OpenCL C alone; "
                "pass the offset to the kernel as an argument"
            )
        needs_offsets = sets_offset and not blueprint.offsets
        return BuildSettings(tuple(sorted(packed.items())), wide, needs_offsets)

    def request(self, variant: Variant, first: EntryPoint, waiter: Waiter) -> None:
        """Make a variant of the kernel `first` in a worker thread, and then call the waiter.

        Requests that overlap share the work. After a failure, the next request tries again.
        """
        waiters = self._waiters.setdefault(variant, [])
        waiters.append(waiter)
        if len(waiters) == 1:
            work = partial(self._make_variant, variant, first)
            self.services.builders.submit(work, partial(self._answer_waiters, variant))

    def _make_variant(self, variant: Variant, first: EntryPoint) -> EntryPoint:
        from . import build  # It is slow to import, and this is off the loop.

        context, settings = self.services.context, variant.settings
        with self._build_locks.setdefault(settings, threading.Lock()):
            if settings not in self._builds:
                module = build.variant(
                    context,
                    self.blueprint,
                    dict(settings.constants),
                    settings.wide,
                    settings.offsets,
                )
                self._builds[settings] = Resident(module, context.modules, self.services.unload)
        resident = self._builds[settings]
        native = resident.native.kernels[variant.symbol]
        if variant.indirect or variant.cache or variant.sets_offset:
            handle = context.modules.new_handle(
                resident.native, variant.symbol, variant.indirect, variant.cache
            )
            native = native._replace(handle=handle)
        return first.with_handle(native, resident)

    def _answer_waiters(
        self, variant: Variant, entry: EntryPoint | None, error: BaseException | None
    ) -> None:
        if entry is not None:
            self.entries[variant] = entry
        for waiter in self._waiters.pop(variant):
            waiter(entry, error)

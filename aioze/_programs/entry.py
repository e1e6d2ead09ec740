"""One handle of a kernel, with all that a launch on it needs."""

from __future__ import annotations

import math
import struct
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from .._errors import UnsupportedError, outside_aioze
from .._native._binding import ffi
from .._ze.modules import Modules, NativeKernel, NativeModule
from .arguments import Binder
from .grid import TINY, Triple, as_triple, count_groups, pick_group

_REMEMBERED_GRIDS = 1024


def _has_only_ints(value: Any) -> bool:
    if type(value) is not tuple:
        return False
    for each in value:  # noqa: SIM110 (Compiled, this is many times as fast as `all`.)
        if type(each) is not int:
            return False
    return True


class Resident:
    """A driver's module. Its entries and globals hold it, and pending commands hold those."""

    __slots__ = ("_unload", "modules", "native")

    def __init__(
        self, native: NativeModule, modules: Modules, unload: Callable[[NativeModule], None]
    ) -> None:
        self.native = native
        self.modules = modules
        self._unload = unload

    def __del__(self) -> None:
        self._unload(self.native)


class EntryPoint:
    def __init__(
        self,
        name: str,
        native: NativeKernel,
        resident: Resident,
        binder: Binder,
        required_group: tuple[int, int, int] | None,
        shares_state: bool,
    ) -> None:
        self.name = name
        self.native = native
        self.handle = native.handle
        self.address = int(ffi.cast("uintptr_t", native.handle))
        self.resident = resident
        self.hardware = resident.modules.hardware
        self.binder = binder
        self.required_group = required_group or native.required_group
        self.shares_state = shares_state
        """Whether its module has a variable that kernels can write, or does not tell."""
        self.prints = binder._prints
        """Whether its module may print or fail an assertion, or does not tell."""
        self.grids: dict[object, bytes] = {}
        self._warned = False

    def grid(self, size: Any, group: Any) -> bytes:
        """The grid for a launch's program; empty if there are no work-items."""
        if type(size) is int and (group is None or type(group) is int):
            key: object = size if group is None else (size, group)
        else:
            # 8.0 equals 8 as a key, and must be refused all the same.
            size = size if _has_only_ints(size) else as_triple(size, "size")
            if not (group is None or _has_only_ints(group)):
                group = as_triple(group, "group")
            key = size, group
        grid = self.grids.get(key)
        if grid is None:
            if len(self.grids) >= _REMEMBERED_GRIDS:
                self.grids.clear()
            grid = self.grids[key] = self._make_grid(size, group)
        return grid

    def _make_grid(self, size: Any, group: Any) -> bytes:
        hardware, required = self.hardware, self.required_group
        size = as_triple(size, "size")
        chosen = required if group is None else as_triple(group, "group")
        if required and chosen != required:
            raise ValueError(f"{self.name} requires the group {required}, not {chosen}")
        picked = chosen is None
        if chosen is None:
            chosen = pick_group(size, self.native.max_group, hardware) if all(size) else (1, 1, 1)
        counts = count_groups(size, chosen, self.native.max_group, hardware)
        if picked and math.prod(chosen) < TINY < math.prod(counts) and not self._warned:
            self._warned = True
            warnings.warn(
                f"the size {size} of {self.name} allows only groups of {chosen}, which is slow; "
                "round the size up to a multiple of 64 and check the bound in the kernel",
                RuntimeWarning,
                stacklevel=outside_aioze(),
            )
        return struct.pack("=6I", *chosen, *counts) if all(counts) else b""

    def like(self, native: NativeKernel, resident: Resident) -> EntryPoint:
        """The same kernel on another handle."""
        entry = EntryPoint(
            self.name, native, resident, self.binder, self.required_group, self.shares_state
        )
        entry._warned = True  # Every launch is planned on the first entry, which warns.
        return entry

    def cooperative_groups(self, group: Triple, local: Mapping[int, int]) -> int:
        if not self.hardware.cooperative:
            raise UnsupportedError(
                f"{self.hardware.name} lacks the capability 'cooperative_launch'"
            )
        return self.resident.modules.cooperative_groups(self.native, group, local)

    def check_cooperative(self, grid: bytes, local: Mapping[int, int]) -> None:
        words = struct.unpack("=6I", grid)
        group, count = words[:3], math.prod(words[3:])
        if count > (most := self.cooperative_groups(group, local)):
            raise ValueError(
                f"a cooperative launch of {self.name} takes at most {most} groups of {group}, "
                f"not {count}"
            )

"""A kernel's handle with all that a launch needs, and the driver's module that it belongs to."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from .._errors import UnsupportedError, outside_aioze
from .._ze.library import as_number
from .._ze.modules import Modules, NativeKernel, NativeModule
from .arguments import Binder
from .grid import Triple, as_triple, count_groups, pack_grid, pick_group, unpack_grid

_REMEMBERED_GRIDS = 1024
_TINY_GROUP = 16  # Groups of fewer work-items than this leave most of a GPU idle.


def _has_only_ints(value: Any) -> bool:
    if type(value) is not tuple:
        return False
    for each in value:  # noqa: SIM110 (Compiled, this is many times as fast as `all`.)
        if type(each) is not int:
            return False
    return True


class Resident:
    """Keeps a driver's module loaded, and unloads it when the last reference is dropped.

    Entry points and the memory of globals refer to it, and pending commands refer to those.
    """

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
    """One handle of a kernel, with its binder and the grids that its launches have used."""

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
        self.address = as_number(native.handle)
        self.resident = resident
        self.hardware = resident.modules.hardware
        self.binder = binder
        self.required_group = required_group or native.required_group
        self.shares_state = shares_state
        """Whether kernels may write a global of the module, or the binary does not tell."""
        self.prints = binder._prints
        """Whether the module may print or fail an assertion, or the binary does not tell."""
        self.grids: dict[object, bytes] = {}
        """Packed grids by size and group. `cluster_tail` keeps its results here too."""
        self._warns_of_tiny_groups = True

    def grid(self, size: Any, group: Any) -> bytes:
        """Check a launch's size and group, and return its packed grid: empty for no work-items."""
        if type(size) is int and (group is None or type(group) is int):
            key: object = size if group is None else (size, group)
        else:
            # 8.0 must be refused, but as a key it would find the grid of 8. So only ints are keys.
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
        is_slow = picked and math.prod(chosen) < _TINY_GROUP < math.prod(counts)
        if is_slow and self._warns_of_tiny_groups:
            self._warns_of_tiny_groups = False
            warnings.warn(
                f"the size {size} of {self.name} allows only groups of {chosen}, which is slow; "
                "round the size up to a multiple of 64 and check the bound in the kernel",
                RuntimeWarning,
                stacklevel=outside_aioze(),
            )
        return pack_grid(chosen, counts) if all(counts) else b""

    def with_handle(self, native: NativeKernel, resident: Resident) -> EntryPoint:
        """Return an entry point for the same kernel on another handle."""
        entry = EntryPoint(
            self.name, native, resident, self.binder, self.required_group, self.shares_state
        )
        # Every launch is first planned on the kernel's own entry point, which gives the warning.
        entry._warns_of_tiny_groups = False
        return entry

    def cooperative_groups(self, group: Triple, local: Mapping[int, int]) -> int:
        """Return the most groups in a cooperative launch. `local` has bytes by argument index."""
        if not self.hardware.cooperative:
            raise UnsupportedError(
                f"{self.hardware.name} lacks the capability 'cooperative_launch'"
            )
        return self.resident.modules.cooperative_groups(self.native, group, local)

    def check_cooperative(self, grid: bytes, local: Mapping[int, int]) -> None:
        group, counts = unpack_grid(grid)
        count = math.prod(counts)
        if count > (most := self.cooperative_groups(group, local)):
            raise ValueError(
                f"a cooperative launch of {self.name} takes at most {most} groups of {group}, "
                f"not {count}; launch fewer groups, and loop over the work in the kernel"
            )

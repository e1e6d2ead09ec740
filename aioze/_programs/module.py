from __future__ import annotations

import math
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from .._errors import outside_aioze
from .._memory.allocator import Allocator
from .._ze.modules import NativeKernel, NativeModule
from .arguments import Binder, LooseBinder
from .grid import TINY, as_triple, count_groups, pick_group
from .signature import Binary, Parameter, Signature

_REMEMBERED_GRIDS = 1024


class Loaded:
    """A driver's module. Its kernels hold it, and pending launches hold those."""

    def __init__(
        self, native: NativeModule, binary: Binary, unload: Callable[[NativeModule], None]
    ) -> None:
        self.native = native
        self.binary = binary
        self._unload = unload

    def __del__(self) -> None:
        self._unload(self.native)


class Kernel:
    """A kernel of a `Module`. Any number of tasks may launch it."""

    __slots__ = (
        "__weakref__",
        "_allocator",
        "_binder",
        "_grids",
        "_handle",
        "_loaded",
        "_max_group",
        "_name",
        "_required_group",
        "_warned",
    )

    def __init__(
        self,
        name: str,
        native: NativeKernel,
        signature: Signature | None,
        loaded: Loaded,
        allocator: Allocator,
    ) -> None:
        if signature is None or len(signature.parameters) != native.argument_count:
            signature = Signature((Parameter("", "unknown"),) * native.argument_count)
        loose = any(each.kind in ("word", "unknown") for each in signature.parameters)
        local_room = allocator.hardware.max_local - native.static_local
        self._binder = (LooseBinder if loose else Binder)(
            name, signature.parameters, loaded.binary.prints, allocator, local_room
        )
        self._name = name
        self._handle = native.handle
        self._loaded = loaded
        self._allocator = allocator
        self._max_group = native.max_group
        self._required_group = signature.required_group or native.required_group
        self._grids: dict[object, bytes] = {}
        self._warned = False

    @property
    def name(self) -> str:
        return self._name

    def _grid(self, size: Any, group: Any) -> bytes:
        """The grid for `aioze_ring_launch`; empty if there are no work-items."""
        if type(size) is not int or not (group is None or type(group) is int):
            # 8.0 equals 8 as a key, and must be refused all the same.
            size = as_triple(size, "size")
            group = None if group is None else as_triple(group, "group")
        key = size if group is None else (size, group)
        grid = self._grids.get(key)
        if grid is None:
            if len(self._grids) >= _REMEMBERED_GRIDS:
                self._grids.clear()
            grid = self._grids[key] = self._make_grid(size, group)
        return grid

    def _make_grid(self, size: Any, group: Any) -> bytes:
        hardware, required = self._allocator.hardware, self._required_group
        size = as_triple(size, "size")
        chosen = required if group is None else as_triple(group, "group")
        if required and chosen != required:
            raise ValueError(f"{self._name} requires the group {required}, not {chosen}")
        picked = chosen is None
        if chosen is None:
            chosen = pick_group(size, self._max_group, hardware) if all(size) else (1, 1, 1)
        counts = count_groups(size, chosen, self._max_group, hardware)
        if picked and math.prod(chosen) < TINY < math.prod(counts) and not self._warned:
            self._warned = True
            warnings.warn(
                f"the size {size} of {self._name} allows only groups of {chosen}, which is slow; "
                "round the size up to a multiple of 64 and check the bound in the kernel",
                RuntimeWarning,
                stacklevel=outside_aioze(),
            )
        return struct.pack("=6I", *chosen, *counts) if all(counts) else b""

    def __repr__(self) -> str:
        return f"<aioze.Kernel {self._name}>"


def _plain_name(symbol: str) -> str:
    """The name of a C++ function that is in no namespace."""
    match = re.match(r"_Z(\d+)", symbol)
    return symbol[match.end() : match.end() + int(match[1])] if match else symbol


class Module:
    """A built program. Index it by a kernel's name, or iterate over the names."""

    __slots__ = ("__weakref__", "_kernels")

    def __init__(self, loaded: Loaded, allocator: Allocator) -> None:
        natives = loaded.native.kernels
        plain = [_plain_name(symbol) for symbol in natives]
        self._kernels: dict[str, Kernel] = {}
        for symbol, short in zip(natives, plain, strict=True):
            name = short if short == symbol or plain.count(short) == 1 else symbol
            signature = loaded.binary.signatures.get(symbol)
            self._kernels[name] = Kernel(name, natives[symbol], signature, loaded, allocator)

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            raise KeyError(f"no kernel is named {name!r}; the module has {sorted(self._kernels)}")
        return self._kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __repr__(self) -> str:
        return f"<aioze.Module {sorted(self._kernels)}>"

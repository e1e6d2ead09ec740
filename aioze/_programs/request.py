"""What a launch with options asks for, and the variant of its kernel that can do it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._native._binding import lib
from .arguments import Local
from .entry import EntryPoint
from .grid import Triple, as_triple
from .loaded import Build, Variant
from .module import Kernel

_CACHES = {
    None: 0,
    "local": lib.ZE_CACHE_CONFIG_FLAG_LARGE_SLM,
    "data": lib.ZE_CACHE_CONFIG_FLAG_LARGE_DATA,
}


def _checked_offset(offset: Triple | None, size: Triple) -> Triple | None:
    if offset is None or not any(offset):
        return None
    if any(start + max(extent, 1) > 1 << 32 for start, extent in zip(offset, size, strict=True)):
        raise OverflowError(f"the offset {offset} takes the ids of the size {size} past 32 bits")
    return offset


class Request:
    """`entry` is None until the variant has been made."""

    def __init__(
        self,
        kernel: Kernel,
        size: Any,
        group: Any,
        args: tuple[Any, ...],
        offset: Triple | None,
        cooperative: bool,
    ) -> None:
        if type(cooperative) is not bool:
            raise TypeError(f"cooperative is True or False, not {cooperative!r}")
        self.first, self.loaded = kernel._open()
        self.entry: EntryPoint | None = None
        self.cooperative = cooperative
        self.name, self._symbol = kernel.name, kernel._symbol
        self._size = as_triple(size, "size")
        self._group = None if group is None else as_triple(group, "group")
        self._local = {at: each.nbytes for at, each in enumerate(args) if isinstance(each, Local)}
        self.grid = self.first.grid(self._size, self._group)
        self.offset = _checked_offset(offset, self._size)

    def choose(
        self, constants: Mapping[int, object], wide: bool, indirect: int, cache: Any
    ) -> None:
        if not (cache is None or isinstance(cache, str)) or cache not in _CACHES:
            raise ValueError(f"cache is 'local', 'data' or None, not {cache!r}")
        moved = bool(self.offset)
        build = self.loaded.build_for(constants, wide, moved)
        self.variant = Variant(self._symbol, build, indirect, _CACHES[cache], moved)
        same_code = build == Build()
        plain = same_code and not (indirect or cache or moved)
        if entry := self.first if plain else self.loaded.entries.get(self.variant):
            self.settle(entry)
        elif same_code or not self.first.hardware.cooperative:
            self._check_limit(self.first)

    def settle(self, entry: EntryPoint) -> None:
        """Another build of the kernel may have other limits."""
        self.grid = entry.grid(self._size, self._group)
        self._check_limit(entry)
        self.entry = entry

    def _check_limit(self, entry: EntryPoint) -> None:
        if self.cooperative and self.grid:
            entry.check_cooperative(self.grid, self._local)

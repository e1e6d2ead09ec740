"""What a launch with options asks for, and the variant of its kernel that can do it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._native._binding import lib
from .arguments import Local
from .entry import EntryPoint
from .grid import Triple, as_triple
from .loaded import BuildSettings, Variant
from .module import Kernel

_CACHES = {
    None: 0,
    "local": lib.ZE_CACHE_CONFIG_FLAG_LARGE_SLM,
    "data": lib.ZE_CACHE_CONFIG_FLAG_LARGE_DATA,
}


def _checked_offset(offset: Triple | None, size: Triple) -> Triple | None:
    """Return the offset, or None if it is all zeros. Raise if it takes an id past 32 bits."""
    if offset is None or not any(offset):
        return None
    if any(start + max(extent, 1) > 1 << 32 for start, extent in zip(offset, size, strict=True)):
        raise OverflowError(f"the offset {offset} takes the ids of the size {size} past 32 bits")
    return offset


class Request:
    """The options of one launch, checked, and the entry point that can serve them.

    `first` is the kernel's own entry point. `entry` is the variant's, and is None until that has
    been made.
    """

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
        self.name = kernel.name
        """For the command's label, which takes the `name` of whatever the command keeps alive."""
        self._symbol = kernel._symbol
        self._size = as_triple(size, "size")
        self._group = None if group is None else as_triple(group, "group")
        self._local = {at: arg.nbytes for at, arg in enumerate(args) if isinstance(arg, Local)}
        self.grid = self.first.grid(self._size, self._group)
        self.offset = _checked_offset(offset, self._size)

    def choose(
        self, constants: Mapping[int, object], wide: bool, indirect: int, cache: Any
    ) -> None:
        """Work out the launch's `variant`, and settle on its entry point if that exists already."""
        if not (cache is None or isinstance(cache, str)) or cache not in _CACHES:
            raise ValueError(f"cache is 'local', 'data' or None, not {cache!r}")
        sets_offset = bool(self.offset)
        settings = self.loaded.settings_for(constants, wide, sets_offset)
        self.variant = Variant(self._symbol, settings, indirect, _CACHES[cache], sets_offset)
        same_code = settings == BuildSettings()
        is_plain = same_code and not (indirect or cache or sets_offset)
        entry = self.first if is_plain else self.loaded.entries.get(self.variant)
        if entry is not None:
            self.settle(entry)
        elif same_code or not self.first.hardware.cooperative:
            # The variant would give the same answer, so the caller can have the error at once.
            self._check_cooperative(self.first)

    def settle(self, entry: EntryPoint) -> None:
        """Take this entry point, and check the launch again: another build has its own limits."""
        self.grid = entry.grid(self._size, self._group)
        self._check_cooperative(entry)
        self.entry = entry

    def _check_cooperative(self, entry: EntryPoint) -> None:
        if self.cooperative and self.grid:
            entry.check_cooperative(self.grid, self._local)

"""Pages of the application's own host memory that a driver has pinned where they lie."""

from __future__ import annotations

import mmap
import threading

from .._native._binding import ffi
from .library import Api, Handle, structure

# No two imports may overlap, whichever contexts make them, and Intel's driver does not check.
_lock = threading.RLock()
_registered: set[Import] = set()


class Import:
    """The whole pages around a range of host addresses, which `make` pins and `undo` releases.

    Both of those methods block.
    """

    def __init__(self, api: Api, context: Handle, low: int, high: int, owner: object) -> None:
        """Describe the pages, without pinning them yet.

        `owner` is the object that keeps them mapped. It is held for as long as the driver has them.
        """
        self.start = low - low % mmap.PAGESIZE
        self.end = high + -high % mmap.PAGESIZE
        self.in_service = False
        """Whether commands may hand its addresses to the driver."""
        self.unwanted = False
        """Whether no command uses it or ever will, so that an overlapping import may undo it."""
        self._api = api
        self._context = context
        self._owner = owner

    def overlaps(self, other: Import) -> bool:
        return self.start < other.end and other.start < self.end

    def make(self) -> None:
        """Pin the pages, or raise `ValueError` if another import still needs one of them."""
        size = self.end - self.start
        start = ffi.cast("void *", self.start)
        pages = structure("external_memmap_sysmem_ext_desc", pSystemMemory=start, size=size)
        desc = structure("host_mem_alloc_desc", pNext=pages)
        with _lock:
            for other in list(filter(self.overlaps, _registered)):
                if not other.unwanted:
                    raise ValueError(
                        "the array shares a page with one that is pinned already; pin one array "
                        "that holds both and slice that, or allocate with kind='host'"
                    )
                other.undo()
            self._api.call(
                "zeMemAllocHost", self._context, desc, size, mmap.PAGESIZE, ffi.new("void **")
            )
            _registered.add(self)

    def undo(self) -> None:
        """Release the pages and their owner. A second call does nothing.

        If the driver refuses, the owner is kept, so that the pages stay mapped.
        """
        with _lock:
            if self in _registered:
                self._api.call("zeMemFree", self._context, ffi.cast("void *", self.start))
                _registered.remove(self)
        self._owner = None


def all_imports() -> tuple[Import, ...]:
    """Return the imports of all contexts.

    The loop calls this, so it does not take the lock, which is held while the driver pins.
    """
    return tuple(_registered)


def imports_of(context: Handle) -> list[Import]:
    """Return the imports of one `Context`, given its `handle`.

    Handles are compared by identity, because several contexts may share the driver's handle.
    """
    with _lock:
        return [each for each in _registered if each._context is context]

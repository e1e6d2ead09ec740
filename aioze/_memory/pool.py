"""Keeps blocks that buffers gave back, because the driver's allocations and frees are slow."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial

from .._errors import OutOfMemoryError
from .._loop.adapter import Finished
from .._ze.context import ALIGNMENT, Context, MemoryKind
from .._ze.external import allocate_for_export
from .allocation import Block
from .threads import MemoryThreads

_SMALLEST = 512
_LEAST_CACHE = 16 << 20
# One call evicts at most this many blocks, so that it never holds up the loop.
_MOST_EVICTIONS = 256


def block_size(nbytes: int) -> int:
    """Round up to one of 16 sizes in each doubling, so that similar requests share blocks."""
    step = _SMALLEST
    while nbytes >= 32 * step:
        step *= 2
    return (nbytes + step - 1) & -step


def _free_all(context: Context, addresses: Iterable[int], emptied: object) -> list[Exception]:
    """Free the blocks, and return the errors. This blocks, and runs on the freeing thread.

    `emptied` is a large container. It is passed only so that it is destroyed here, off the loop.
    """
    errors = []
    for address in addresses:
        try:
            context.free(address)
        except Exception as error:
            errors.append(error)
    return errors


class Pool:
    """A device's cached blocks. Only its loop touches it.

    Before it asks the driver for a block, it evicts what the cache holds beyond twice the peak of
    use. That bound grows by each block that was evicted and then wanted again, so that a steady mix
    of sizes ends up cached.
    """

    def __init__(
        self,
        context: Context,
        threads: MemoryThreads,
        ceiling: int,
        report: Callable[[BaseException], None],
    ) -> None:
        self._context = context
        self._threads = threads
        self._ceiling = ceiling
        self._most_cached = context.hardware.total_memory // 4
        self._report = report
        self._by_size: dict[tuple[MemoryKind, int], dict[int, Block]] = {}
        self._by_age: OrderedDict[int, Block] = OrderedDict()
        self._evicted: dict[tuple[MemoryKind, int], int] = {}
        """How many blocks of each kind and size were evicted, and have not been wanted since."""
        self._external: dict[int, int] = {}
        """The blocks that another process or API may still use when they come back, and that are
        therefore never cached. For each address, the bytes that `held` counts."""
        self._peak = 0
        """The most bytes that were in use at once."""
        self._regretted = 0
        """The bytes of the blocks that were evicted and then wanted again."""
        self.cached = 0
        self.held = 0
        """The bytes of all blocks: in use, cached, or being allocated."""
        self.freeing = 0
        """The bytes that are no longer held, but that the driver has yet to get back."""
        self.frozen = False
        """Set once the device is lost or being released. The pool then frees nothing any more."""

    def take(self, kind: MemoryKind, size: int, alignment: int) -> Block | None:
        """The most recently cached block of that kind, size and alignment, or None."""
        blocks = self._by_size.get((kind, size))
        if not blocks:
            return None
        if alignment == ALIGNMENT:
            address, block = blocks.popitem()
        else:
            for address in reversed(blocks):
                if not address % alignment:
                    break
            else:
                return None
            block = blocks.pop(address)
        # Keep the empty dict of a rounded size, since those sizes are few and come again.
        if not blocks and size != block_size(size):
            del self._by_size[kind, size]
        del self._by_age[address]
        self.cached -= size
        return block

    def give(self, block: Block) -> None:
        """Cache a block that nothing uses any more, or free it if it is external."""
        kind, size, address = block.kind, block.size, block.address
        if self._external and address in self._external:
            self._free_external(address)
            return
        self._peak = max(self._peak, self.held - self.cached)
        blocks = self._by_size.get((kind, size))
        if blocks is None:
            blocks = self._by_size[kind, size] = {}
        blocks[address] = self._by_age[address] = block
        self.cached += size
        if self.held > self._ceiling or self.cached > self._most_cached:
            self.trim(max(self.held - self._ceiling, self.cached - self._most_cached))

    def _free_external(self, address: int) -> None:
        nbytes = self._external.pop(address)
        if not self.frozen:
            self.cached += nbytes  # `_give_to_driver` subtracts these bytes again.
            self._give_to_driver([address], nbytes, None)

    def trim(self, nbytes: int) -> None:
        """Free at least that many cached bytes if there are, oldest first."""
        if nbytes <= 0 or self.frozen:
            return
        left = self.cached - nbytes
        if left > 0:
            self._evict(nbytes)
        # Either all must go, or eviction stopped at its limit. Giving up the whole cache takes the
        # loop the same time for any number of blocks.
        if self.cached > max(left, 0):
            by_age, by_size = self._by_age, self._by_size
            self._by_age, self._by_size = OrderedDict(), {}
            self._give_to_driver(by_age, self.cached, by_size)

    def forget_history(self) -> None:
        """Forget the peak and the evictions, from which the bound of the cache is found."""
        self._peak = self._regretted = 0
        self._evicted.clear()

    def _evict(self, nbytes: int) -> list[Block]:
        """Free and return the oldest blocks, up to that many bytes or `_MOST_EVICTIONS` blocks."""
        evicted: list[Block] = []
        total = 0
        while total < nbytes and self._by_age and len(evicted) < _MOST_EVICTIONS:
            address, block = self._by_age.popitem(last=False)
            blocks = self._by_size[block.kind, block.size]
            del blocks[address]
            if not blocks:
                del self._by_size[block.kind, block.size]
            evicted.append(block)
            total += block.size
        if evicted:
            self._give_to_driver([each.address for each in evicted], total, None)
        return evicted

    def _give_to_driver(self, addresses: Iterable[int], nbytes: int, emptied: object) -> None:
        self.cached -= nbytes
        self.held -= nbytes
        self.freeing += nbytes
        free = partial(_free_all, self._context, addresses, emptied)
        self._threads.submit_after_frees(free, partial(self._freed, nbytes))

    def _freed(self, nbytes: int, errors: list[Exception], error: BaseException | None) -> None:
        self.freeing -= nbytes
        for each in errors if error is None else [error]:
            self._report(each)

    def _drop_surplus(self, kind: MemoryKind, size: int) -> None:
        """Evict what the cache holds beyond its bound, after a request that it could not serve."""
        wanted = kind, block_size(size)
        if self._evicted.get(wanted):
            self._evicted[wanted] -= 1
            self._regretted += size
        peak = max(self._peak, self.held - self.cached + size)
        surplus = self.cached - max(2 * peak, _LEAST_CACHE) - self._regretted
        for block in () if self.frozen else self._evict(surplus):
            key = block.kind, block_size(block.size)
            self._evicted[key] = self._evicted.get(key, 0) + 1

    def create_staging(self, size: int, done: Finished) -> None:
        """Ask the driver for pinned memory that no limit counts, and that lasts until closing.

        If the driver is full, it is asked again after the cache has been freed.
        """
        allocate = partial(self._context.allocate, "host", size)
        was_freeing = self.freeing

        def finished(address: int, error: BaseException | None) -> None:
            may_fit = self.cached or self.freeing or was_freeing
            if isinstance(error, OutOfMemoryError) and may_fit and not self.frozen:
                self.trim(self.cached)
                self._threads.submit_after_frees(allocate, done)
            else:
                done(address, error)

        self._threads.submit(allocate, finished)

    def create(
        self,
        kind: MemoryKind,
        size: int,
        done: Callable[[Block | None, BaseException | None], None],
        alignment: int = ALIGNMENT,
        shareable: bool = False,
    ) -> None:
        """Ask the driver for a block, after making room for it under the ceiling.

        If the driver is full while frees are under way, it is asked again after those.
        """
        self._drop_surplus(kind, size)
        self.trim(self.held + size - self._ceiling)
        self.held += size
        if shareable:
            allocate = partial(allocate_for_export, self._context, kind, size, alignment)
        else:
            allocate = partial(self._context.allocate, kind, size, alignment)
        was_freeing = self.freeing

        def finished(address: int, error: BaseException | None) -> None:
            if error is not None:
                self.held -= size
            elif shareable:
                self._external[address] = size
            done(Block(kind, size, address) if error is None else None, error)

        def first_try_finished(address: int, error: BaseException | None) -> None:
            may_fit = was_freeing or self.freeing
            if isinstance(error, OutOfMemoryError) and may_fit and not self.frozen:
                self._threads.submit_after_frees(allocate, finished)
            else:
                finished(address, error)

        if self.freeing and self.held + self.freeing > self._ceiling:
            self._threads.submit_after_frees(allocate, finished)
        else:
            self._threads.submit(allocate, first_try_finished)

    def open(self, kind: MemoryKind, size: int, opening: Callable[[], int], done: Finished) -> None:
        """Make a block of another process's or API's memory. `opening` runs on the allocating
        thread, and returns the address."""

        def finished(address: int, error: BaseException | None) -> None:
            if error is None:
                self._external[address] = 0
            done(Block(kind, size, address) if error is None else None, error)

        self._threads.submit(opening, finished)

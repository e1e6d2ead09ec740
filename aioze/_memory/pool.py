"""Keeps blocks that buffers gave back, because the driver's allocations and frees are slow."""

from collections.abc import Callable
from functools import partial

from .._errors import OutOfMemoryError
from .._loop.adapter import Finished
from .._loop.workers import Workers
from .._ze.context import ALIGNMENT, Context, MemoryKind
from .allocation import Block

_SMALLEST = 512


def block_size(nbytes: int) -> int:
    """Round up to one of 16 sizes in each doubling, so that similar requests share blocks."""
    step = max(_SMALLEST, 1 << max(nbytes.bit_length() - 5, 0))
    return -(-nbytes // step) * step


class Pool:
    def __init__(
        self,
        context: Context,
        thread: Workers,
        ceiling: int,
        report: Callable[[BaseException], None],
    ) -> None:
        self._context = context
        # A single thread, so a free that was asked for first makes room before the next allocation.
        self._thread = thread
        self._ceiling = ceiling
        self._report = report
        self._by_size: dict[tuple[MemoryKind, int], dict[Block, None]] = {}
        self._by_age: dict[Block, None] = {}
        self.cached = 0
        self.held = 0
        """The bytes of all blocks: in use, cached, or being allocated."""
        self.frozen = False
        """Set once the device is lost or being released: nothing is freed from here any more."""

    def take(self, kind: MemoryKind, size: int, alignment: int = ALIGNMENT) -> Block | None:
        for block in reversed(self._by_size.get((kind, size), {})):
            if not block.address % alignment:
                self._remove(block)
                return block
        return None

    def _remove(self, block: Block) -> None:
        blocks = self._by_size[block.kind, block.size]
        del blocks[block], self._by_age[block]
        if not blocks:
            del self._by_size[block.kind, block.size]
        self.cached -= block.size

    def give(self, block: Block) -> None:
        self._by_size.setdefault((block.kind, block.size), {})[block] = None
        self._by_age[block] = None
        self.cached += block.size
        self.trim(
            max(self.held - self._ceiling, self.cached - self._context.hardware.total_memory // 4)
        )

    def trim(self, nbytes: int) -> None:
        """Free at least that many cached bytes if there are, oldest first."""
        while nbytes > 0 and self._by_age and not self.frozen:
            block = next(iter(self._by_age))
            self._remove(block)
            self.held -= block.size
            nbytes -= block.size
            self._thread.submit(partial(self._context.free, block.address), self._freed)

    def _freed(self, _: object, error: BaseException | None) -> None:
        if error is not None:
            self._report(error)

    def create_staging(self, size: int, done: Finished) -> None:
        """Ask the driver for pinned memory that no limit counts, and that lasts until closing."""
        allocate = partial(self._context.allocate, "host", size)

        def finished(address: int, error: BaseException | None) -> None:
            if isinstance(error, OutOfMemoryError) and self.cached and not self.frozen:
                self.trim(self.cached)
                self._thread.submit(allocate, done)
            else:
                done(address, error)

        self._thread.submit(allocate, finished)

    def create(
        self,
        kind: MemoryKind,
        size: int,
        done: Callable[[Block | None, BaseException | None], None],
        alignment: int = ALIGNMENT,
    ) -> None:
        """Ask the driver for a block, after making room for it under the ceiling."""
        self.trim(self.held + size - self._ceiling)
        self.held += size

        def finished(address: int, error: BaseException | None) -> None:
            if error is not None:
                self.held -= size
            done(Block(kind, size, address) if error is None else None, error)

        self._thread.submit(partial(self._context.allocate, kind, size, alignment), finished)

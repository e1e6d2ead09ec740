"""Pinned memory that pageable data passes through. Drivers block, or copy slowly, without it."""

from collections import deque
from functools import partial

from .._loop.adapter import Finished
from .._loop.poller import Poller
from .pool import Pool

SMALL = 256 << 10
"""The largest copy that the loop stages itself."""


class Strip:
    """One list's staging for small copies. Pieces come back in the order that they were taken."""

    SIZE = 4 * SMALL

    def __init__(self, address: int) -> None:
        self._address = address
        self.head = 0
        self.tail = 0
        """Set it to the `head` that followed a piece, to give that piece back."""

    def take(self, nbytes: int) -> int:
        """The address of a piece, or zero if there is no room."""
        start, size = self.head, self.SIZE
        if start % size + nbytes > size:
            start += -start % size
        end = start + (nbytes + 127 & -128)
        if end - self.tail > size:
            return 0
        self.head = end
        return self._address + start % size


class Ring:
    """One direction's chunks for large copies, first come first served. Allocated on first use."""

    def __init__(self, pool: Pool, poller: Poller, chunk: int, chunks: int) -> None:
        self._chunk, self._chunks = chunk, chunks
        self._pool = pool
        self._poller = poller
        self._free: list[int] = []
        self._waiting: deque[Finished] = deque()
        self._asked = False

    def take(self, finished: Finished) -> None:
        """Call back with the address of a chunk."""
        if self._free:
            self._poller.soon(partial(finished, self._free.pop(), None))
            return
        self._waiting.append(finished)
        if not self._asked:
            self._asked = True
            self._pool.create_staging(self._chunk * self._chunks, self._allocated)

    def _allocated(self, address: int, error: BaseException | None) -> None:
        if error is None:
            for i in range(self._chunks):
                self.give(address + i * self._chunk)
            return
        self._asked = False
        while self._waiting:
            self._poller.soon(partial(self._waiting.popleft(), None, error))

    def give(self, address: int) -> None:
        if self._waiting:
            self._poller.soon(partial(self._waiting.popleft(), address, None))
        else:
            self._free.append(address)

"""The memory of a pipe, and the host's half of the protocol in `include/aioze/pipe.h`.

Items lie in a circle of slots in pinned memory. Each item has a *ticket*, its number in the pipe's
order. Work-items draw tickets from counters in device memory, up to a *limit* that only the host
writes. So no word needs an atomic that both the host and the device take part in.

Each 64-bit word of a slot holds four bytes of the item, and its ticket as a *stamp*. Whoever sees
the stamp has those bytes too, so neither side needs a fence. A kernel that has read an item clears
the slot's first word, which gives the slot back.

In memory a ticket is doubled and has 32 bits. The lowest bit is set in a stamp, and in a limit or
a counter it says that the pipe is closed.
"""

from __future__ import annotations

import re
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

WRONG_SIZE, WRONG_WAY, CANNOT_WAIT = 1, 2, 3
"""What a kernel can do wrong."""

# The host writes the first word, and kernels the next two. They lie on different cache lines.
_LIMIT, _END, _FAULT, _SLOTS = 0, 16, 17, 32
_LOW = (1 << 32) - 1
_FIRST_TICKET = (1 << 31) - 100  # Every pipe wraps around early, so that the wrap is well tried.
_WORDS_AT_ONCE = 1 << 15  # what one call moves, so that it does not hold up the loop
_FEW_WORDS = 16  # Up to this size, a lone item costs less in plain Python than through NumPy.


class PipeArgument:
    """What the arguments of a launch know of a `Pipe`."""

    __slots__ = ()

    _C_TYPE = re.compile(r"(?:struct )?aioze_pipe(?:_state)?\b")

    def _bind(self, parameter: Any, allocator: object, label: str) -> tuple[int, Any]:
        """Check it as an argument. Return the pointer for the kernel, and the pipe's channel."""
        raise NotImplementedError


def _geometry(dtype: np.dtype[Any], capacity: int) -> tuple[int, int]:
    """The number of slots, which divides the number of stamps, and the words of each."""
    return 1 << (capacity - 1).bit_length(), (dtype.itemsize + 3) // 4


def words_for(dtype: np.dtype[Any], capacity: int) -> int:
    count, width = _geometry(dtype, capacity)
    return _SLOTS + count * width


def _leading(matches: NDArray[np.bool_]) -> int:
    """How many rows at the front are true throughout."""
    first = int(matches.argmin())
    return len(matches) if matches.flat[first] else first // matches.shape[1]


class PipeSlots:
    """The host's view of one pipe's circle of slots, which it either reads or writes."""

    def __init__(
        self, words: NDArray[np.uint64], dtype: np.dtype[Any], capacity: int, to_device: bool
    ) -> None:
        """The words are all zero, and as many as `words_for` says."""
        self._dtype, self._capacity, self._to_device = dtype, capacity, to_device
        self._address = words.ctypes.data
        self._count, self._width = _geometry(dtype, capacity)
        self._words = words.data
        self._parts = struct.Struct(f"={self._width}I")
        self._slots = words[_SLOTS:].reshape(self._count, self._width)
        self._next = _FIRST_TICKET
        """The ticket of the next item that the host reads or writes."""
        self._oldest = _FIRST_TICKET
        """The ticket of the oldest item that was written, and that no kernel is known to have
        read."""
        self._limit = 2 * _FIRST_TICKET
        self.raise_limit(0 if to_device else capacity)

    def first_state(self, is_live: bool) -> NDArray[np.uint8]:
        """The bytes of `struct aioze_pipe_state`."""
        ticket = 2 * _FIRST_TICKET & _LOW
        facts = self._dtype.itemsize, self._count - 1, self._to_device, is_live
        state = struct.pack("=2Q6I", self._address, ticket, ticket, ticket, *facts)
        return np.frombuffer(state, np.uint8)

    def raise_limit(self, more: int) -> None:
        self._words[_LIMIT] = self._limit = (self._limit + 2 * more) & _LOW

    def close(self) -> None:
        self._limit |= 1
        self.raise_limit(0)

    def is_closed_by_kernel(self) -> bool:
        return bool(self._words[_END])

    def is_read_to_end(self) -> bool:
        """Whether a kernel has closed the pipe, and `read` has given all that came before that."""
        return self._words[_END] == self._stamp(self._next)

    def fault(self) -> tuple[int, int]:
        """What a kernel did wrong, or zero; and the size of its item."""
        return divmod(self._words[_FAULT], 1 << 32)

    @staticmethod
    def _stamp(ticket: int) -> int:
        return 2 * ticket & _LOW | 1

    def _place(self, ticket: int) -> int:
        """The index of the first word of the ticket's slot."""
        return _SLOTS + ticket % self._count * self._width

    def _is_stamped(self, ticket: int) -> bool:
        """Whether the first word of the ticket's slot has that ticket's stamp."""
        return self._words[self._place(ticket)] >> 32 == self._stamp(ticket)

    def _stretch(self, ticket: int, most: int) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        """Slots in a row from this ticket's on, and their stamps as a column of whole words."""
        first = ticket % self._count
        slots = self._slots[first : first + min(most, _WORDS_AT_ONCE // self._width or 1)]
        start = self._stamp(ticket)
        stamps = np.arange(start, start + 2 * len(slots), 2, dtype=np.uint64) << np.uint64(32)
        return slots, stamps[:, None]

    def has_arrivals(self) -> bool:
        return self._is_stamped(self._next)

    def read(self) -> NDArray[Any]:
        """A copy of the next items that have arrived whole. They count against the limit until
        `raise_limit`."""
        if self._width <= _FEW_WORDS and not self._is_stamped(self._next + 1):
            return self._read_one()
        # Copy little more than has arrived: slots that a kernel has yet to write are of no use.
        most = 16
        while most < self._capacity and self._is_stamped(self._next + most):
            most *= 4
        slots, stamps = self._stretch(self._next, most)
        words = slots ^ stamps
        count = _leading(words <= _LOW)
        self._next += count
        data = words[:count].astype(np.uint32).view(np.uint8)[:, : self._dtype.itemsize]
        items = np.ascontiguousarray(data).view(self._dtype.base)
        return items.reshape(count, *self._dtype.shape)

    def _read_one(self) -> NDArray[Any]:
        place, stamp = self._place(self._next), self._stamp(self._next) << 32
        words = [word ^ stamp for word in self._words[place : place + self._width]]
        if max(words) > _LOW:
            return np.empty(0, self._dtype)
        self._next += 1
        return np.frombuffer(bytearray(self._parts.pack(*words)), self._dtype, 1)

    def room(self, wanted: int) -> int:
        """How many items can be written now. It may say less, but not less than `wanted`."""
        while (room := self._capacity - (self._next - self._oldest)) < wanted:
            if self._oldest == self._next or self._is_stamped(self._oldest):
                break
            if wanted == 1:
                self._oldest += 1
                continue
            slots, _ = self._stretch(self._oldest, self._next - self._oldest)
            self._oldest += _leading(slots[:, :1] == 0)
        return room

    def write(self, items: NDArray[Any]) -> int:
        """Write the first few items, as far as there is room, and return how many."""
        if len(items) == 1 and self._width <= _FEW_WORDS and self.room(1):
            return self._write_one(items.tobytes())
        most = min(len(items), _WORDS_AT_ONCE)
        slots, stamps = self._stretch(self._next, min(most, self.room(most)))
        if count := len(slots):
            data = np.zeros((count, 4 * self._width), np.uint8)
            given = np.ascontiguousarray(items[:count]).reshape(count, -1).view(np.uint8)
            data[:, : self._dtype.itemsize] = given
            np.bitwise_or(data.view(np.uint32), stamps, out=slots)
            self._next += count
            self.raise_limit(count)
        return count

    def _write_one(self, item: bytes) -> int:
        stamp, parts = self._stamp(self._next) << 32, item.ljust(self._parts.size, b"\0")
        for place, part in enumerate(self._parts.unpack(parts), self._place(self._next)):
            self._words[place] = stamp | part
        self._next += 1
        self.raise_limit(1)
        return 1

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
"""The faults that a kernel can report, as `pipe.h` numbers them."""

# Indices of a pipe's pinned words. The host writes the limit, and kernels write the end and the
# fault, so those lie on different cache lines.
_LIMIT, _END, _FAULT, _SLOTS = 0, 16, 17, 32
_LOW_HALF = (1 << 32) - 1
_CLOSED = 1
_FIRST_TICKET = (1 << 31) - 100  # Every pipe wraps around early, so that the wrap is well tried.
# One call moves at most this many words, so that it does not hold up the loop.
_WORDS_AT_ONCE = 1 << 15
_FEW_WORDS = 16  # Up to this size, a lone item costs less in plain Python than through NumPy.


class PipeArgument:
    """The base of `Pipe`, for the layer that binds a launch's arguments and cannot import it."""

    __slots__ = ()

    _C_TYPE = re.compile(r"(?:struct )?aioze_pipe(?:_state)?\b")

    def _bind(self, parameter: Any, allocator: object, label: str) -> tuple[int, Any]:
        """Check the pipe against a parameter. Return the kernel's pointer and the channel."""
        raise NotImplementedError


def _geometry(dtype: np.dtype[Any], capacity: int) -> tuple[int, int]:
    """The number of slots, and the words of each.

    The number is a power of two, so that a ticket keeps its slot when its 32 bits wrap around.
    """
    return 1 << (capacity - 1).bit_length(), (dtype.itemsize + 3) // 4


def words_for(dtype: np.dtype[Any], capacity: int) -> int:
    """How many 64-bit words of pinned memory such a pipe needs."""
    slot_count, slot_words = _geometry(dtype, capacity)
    return _SLOTS + slot_count * slot_words


def _leading_true_rows(matches: NDArray[np.bool_]) -> int:
    """How many rows at the front are true throughout."""
    first = int(matches.argmin())
    return len(matches) if matches.flat[first] else first // matches.shape[1]


class PipeSlots:
    """The host's view of one pipe's circle of slots, which it either reads or writes."""

    def __init__(
        self, words: NDArray[np.uint64], dtype: np.dtype[Any], capacity: int, to_device: bool
    ) -> None:
        """`words` is the pipe's pinned memory: all zero, and as long as `words_for` says."""
        self._dtype, self._capacity, self._to_device = dtype, capacity, to_device
        self._address = words.ctypes.data
        self._slot_count, self._slot_words = _geometry(dtype, capacity)
        self._words = words.data
        self._item_as_words = struct.Struct(f"={self._slot_words}I")
        self._slots = words[_SLOTS:].reshape(self._slot_count, self._slot_words)
        self._next = _FIRST_TICKET
        """The ticket of the next item that the host reads or writes."""
        self._oldest = _FIRST_TICKET
        """The ticket of the oldest item that was written, and that no kernel is known to have
        read."""
        self._limit = 2 * _FIRST_TICKET
        self.raise_limit(0 if to_device else capacity)

    def first_state(self, is_live: bool) -> NDArray[np.uint8]:
        """The first bytes of the pipe's `struct aioze_pipe_state`, which lies in device memory."""
        ticket = 2 * _FIRST_TICKET & _LOW_HALF
        facts = self._dtype.itemsize, self._slot_count - 1, self._to_device, is_live
        state = struct.pack("=2Q6I", self._address, ticket, ticket, ticket, *facts)
        return np.frombuffer(state, np.uint8)

    def raise_limit(self, more: int) -> None:
        """Let kernels draw that many more tickets."""
        self._words[_LIMIT] = self._limit = (self._limit + 2 * more) & _LOW_HALF

    def close(self) -> None:
        self._limit |= _CLOSED
        self.raise_limit(0)

    def is_closed_by_kernel(self) -> bool:
        return bool(self._words[_END])

    def is_read_to_end(self) -> bool:
        """Whether a kernel has closed the pipe, and `read` has given all that came before that."""
        return self._words[_END] == self._stamp(self._next)

    def fault(self) -> tuple[int, int]:
        """The fault that a kernel has reported, or zero; and the size of that kernel's item."""
        return divmod(self._words[_FAULT], 1 << 32)

    @staticmethod
    def _stamp(ticket: int) -> int:
        return 2 * ticket & _LOW_HALF | 1

    def _first_word(self, ticket: int) -> int:
        """The index of the first word of the ticket's slot."""
        return _SLOTS + ticket % self._slot_count * self._slot_words

    def _is_stamped(self, ticket: int) -> bool:
        """Whether the first word of the ticket's slot has that ticket's stamp."""
        return self._words[self._first_word(ticket)] >> 32 == self._stamp(ticket)

    def _slots_from(self, ticket: int, most: int) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        """Up to `most` slots from the ticket's on, as far as the end of the circle; and a column of
        their stamps, each in the high half of a word."""
        first = ticket % self._slot_count
        slots = self._slots[first : first + min(most, _WORDS_AT_ONCE // self._slot_words or 1)]
        start = self._stamp(ticket)
        stamps = np.arange(start, start + 2 * len(slots), 2, dtype=np.uint64) << np.uint64(32)
        return slots, stamps[:, None]

    def has_arrivals(self) -> bool:
        return self._is_stamped(self._next)

    def read(self) -> NDArray[Any]:
        """Return a copy of the next items that have arrived whole.

        They count against the pipe's capacity until the caller passes their number to
        `raise_limit`.
        """
        if self._slot_words <= _FEW_WORDS and not self._is_stamped(self._next + 1):
            return self._read_one()
        # Copy little more than has arrived: slots that a kernel has yet to write are of no use.
        most = 16
        while most < self._capacity and self._is_stamped(self._next + most):
            most *= 4
        slots, stamps = self._slots_from(self._next, most)
        words = slots ^ stamps  # The high half of a word is now zero if it had the right stamp.
        count = _leading_true_rows(words <= _LOW_HALF)
        self._next += count
        data = words[:count].astype(np.uint32).view(np.uint8)[:, : self._dtype.itemsize]
        items = np.ascontiguousarray(data).view(self._dtype.base)
        return items.reshape(count, *self._dtype.shape)

    def _read_one(self) -> NDArray[Any]:
        first, stamp = self._first_word(self._next), self._stamp(self._next) << 32
        words = [word ^ stamp for word in self._words[first : first + self._slot_words]]
        if max(words) > _LOW_HALF:
            return np.empty(0, self._dtype)
        self._next += 1
        return np.frombuffer(bytearray(self._item_as_words.pack(*words)), self._dtype, 1)

    def room(self, wanted: int) -> int:
        """How many items can be written now. It stops counting once it has found `wanted`."""
        while (room := self._capacity - (self._next - self._oldest)) < wanted:
            if self._oldest == self._next or self._is_stamped(self._oldest):
                break
            if wanted == 1:
                self._oldest += 1
                continue
            slots, _ = self._slots_from(self._oldest, self._next - self._oldest)
            self._oldest += _leading_true_rows(slots[:, :1] == 0)
        return room

    def write(self, items: NDArray[Any]) -> int:
        """Write the first few items, as far as there is room, and return how many."""
        if len(items) == 1 and self._slot_words <= _FEW_WORDS and self.room(1):
            return self._write_one(items.tobytes())
        most = min(len(items), _WORDS_AT_ONCE)
        slots, stamps = self._slots_from(self._next, min(most, self.room(most)))
        if count := len(slots):
            data = np.zeros((count, 4 * self._slot_words), np.uint8)
            given = np.ascontiguousarray(items[:count]).reshape(count, -1).view(np.uint8)
            data[:, : self._dtype.itemsize] = given
            np.bitwise_or(data.view(np.uint32), stamps, out=slots)
            self._next += count
            self.raise_limit(count)
        return count

    def _write_one(self, item: bytes) -> int:
        stamp = self._stamp(self._next) << 32
        parts = self._item_as_words.unpack(item.ljust(self._item_as_words.size, b"\0"))
        for index, part in enumerate(parts, self._first_word(self._next)):
            self._words[index] = stamp | part
        self._next += 1
        self.raise_limit(1)
        return 1

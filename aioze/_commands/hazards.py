"""Which pending commands touch which bytes. Each allocation has a ledger; host arrays share one."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Generic, TypeVar

C = TypeVar("C")


class _Segment(Generic[C]):
    """A range, its latest writer, and the readers since then."""

    __slots__ = ("high", "low", "readers", "writer")

    def __init__(self, low: int, high: int, writer: C | None, readers: dict[C, None]) -> None:
        self.low = low
        self.high = high
        self.writer = writer
        self.readers = readers


class Ledger(Generic[C]):
    """Disjoint segments in address order.

    A segment that nothing touches any more stays until most are like it. Deleting each from a long
    list would cost more the longer the backlog, and the next access often fits one exactly.
    """

    __slots__ = ("_emptied", "_lows", "_segments")

    def __init__(self) -> None:
        self._emptied = 0
        self._lows: list[int] = []
        self._segments: list[_Segment[C]] = []

    def _around(self, low: int, high: int) -> tuple[int, int]:
        """The slice of the segments that overlap the range."""
        first = bisect_right(self._lows, low)
        if first and self._segments[first - 1].high > low:
            first -= 1
        return first, bisect_left(self._lows, high, first)

    def conflicts(self, low: int, high: int, writes: bool) -> Iterator[C]:
        """What an access would wait for. Every other conflicting command ends before these."""
        for segment in self._segments[slice(*self._around(low, high))]:
            if segment.writer is not None:
                yield segment.writer
            if writes:
                yield from segment.readers

    def add(self, command: C, low: int, high: int, writes: bool, earlier: list[C]) -> None:
        """Record an access, and append to `earlier` what it must wait for."""
        segments = self._segments
        if not segments:
            self._lows.append(low)
            segments.append(
                _Segment(low, high, command, {})
                if writes
                else _Segment(low, high, None, {command: None})
            )
            return
        segment = segments[bisect_right(self._lows, low) - 1]
        exact = segment.low == low and segment.high == high
        if not exact and len(segments) == 1 and segment.writer is None and not segment.readers:
            self._lows[0] = segment.low = low
            segment.high, exact = high, True
        for segment in (segment,) if exact else self._tile(low, high):  # noqa: B020
            writer = segment.writer
            if writer is not None and writer is not command:
                earlier.append(writer)
            if not writes:
                segment.readers[command] = None
                continue
            segment.writer = command
            if readers := segment.readers:
                readers.pop(command, None)
                earlier += readers
                segment.readers = {}
        if writes and not exact:
            self._replace(*self._around(low, high), [_Segment(low, high, command, {})])

    def _replace(self, first: int, last: int, segments: list[_Segment[C]]) -> None:
        self._segments[first:last] = segments
        self._lows[first:last] = [segment.low for segment in segments]

    def _tile(self, low: int, high: int) -> list[_Segment[C]]:
        """Cut and add segments until some cover exactly the range, and return those."""
        first, last = self._around(low, high)
        before: list[_Segment[C]] = []
        inside: list[_Segment[C]] = []
        after: list[_Segment[C]] = []
        at = low
        for segment in self._segments[first:last]:
            if segment.low < low:
                before.append(_Segment(segment.low, low, segment.writer, segment.readers.copy()))
                segment.low = low
            if segment.high > high:
                after.append(_Segment(high, segment.high, segment.writer, segment.readers.copy()))
                segment.high = high
            if at < segment.low:
                inside.append(_Segment(at, segment.low, None, {}))
            inside.append(segment)
            at = segment.high
        if at < high:
            inside.append(_Segment(at, high, None, {}))
        self._replace(first, last, before + inside + after)
        return inside

    def remove(self, command: C, low: int, high: int) -> None:
        """Forget an access of a command that has ended."""
        segments = self._segments
        if len(segments) == 1:
            segment = segments[0]
            if segment.writer is command:
                segment.writer = None
            if segment.readers:
                segment.readers.pop(command, None)
            return
        for segment in segments[slice(*self._around(low, high))]:
            if segment.writer is command:
                segment.writer = None
            segment.readers.pop(command, None)
            self._emptied += segment.writer is None and not segment.readers
        if 2 * self._emptied > len(segments):
            self._emptied = 0
            self._replace(
                0, len(segments), [s for s in segments if s.writer is not None or s.readers]
            )

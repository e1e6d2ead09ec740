"""Which pending commands touch which bytes. Each allocation has a ledger; host arrays share one."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .command import Command


class _Segment:
    """A range, its latest writer, and the readers since then."""

    def __init__(
        self, low: int, high: int, writer: Command | None, readers: dict[Command, None]
    ) -> None:
        self.low = low
        self.high = high
        self.writer = writer
        self.readers = readers

    def is_empty(self) -> bool:
        return self.writer is None and not self.readers

    def enter(self, command: Command, writes: bool, earlier: list[Command]) -> None:
        if self.writer is not None and self.writer is not command:
            earlier.append(self.writer)
        if not writes:
            self.readers[command] = None
            return
        self.writer = command
        if self.readers:
            self.readers.pop(command, None)
            earlier.extend(self.readers)
            self.readers = {}

    def leave(self, command: Command) -> None:
        if self.writer is command:
            self.writer = None
        if self.readers:
            self.readers.pop(command, None)


class Ledger:
    """Disjoint segments in address order.

    A segment that nothing touches any more stays until most are like it. Deleting each from a long
    list would cost more the longer the backlog, and the next access often fits one exactly.
    """

    def __init__(self) -> None:
        self._emptied = 0
        self._lows: list[int] = []
        self._segments: list[_Segment] = []

    def _around(self, low: int, high: int) -> tuple[int, int]:
        """The slice of the segments that overlap the range."""
        first = bisect_right(self._lows, low)
        if first:
            segment = self._segments[first - 1]
            first -= segment.high > low
        return first, bisect_left(self._lows, high, first)

    def _overlapping(self, low: int, high: int) -> list[_Segment]:
        first, last = self._around(low, high)
        return self._segments[first:last]

    def conflicts(self, low: int, high: int, writes: bool) -> list[Command]:
        """What an access would wait for. Every other conflicting command ends before these."""
        found = []
        for segment in self._overlapping(low, high):
            if segment.writer is not None:
                found.append(segment.writer)
            if writes:
                found.extend(segment.readers)
        return found

    def add(
        self, command: Command, low: int, high: int, writes: bool, earlier: list[Command]
    ) -> None:
        """Record an access, and append to `earlier` what it must wait for."""
        segments = self._segments
        if not segments:
            self._replace(0, 0, [_Segment(low, high, None, {})])
        segment = segments[bisect_right(self._lows, low) - 1 if len(segments) > 1 else 0]
        if len(segments) == 1 and segment.is_empty():
            self._lows[0] = segment.low = low
            segment.high = high
        if segment.low == low and segment.high == high:
            segment.enter(command, writes, earlier)
            return
        for segment in self._tile(low, high):
            segment.enter(command, writes, earlier)
        if writes:
            first, last = self._around(low, high)
            self._replace(first, last, [_Segment(low, high, command, {})])

    def _replace(self, first: int, last: int, segments: list[_Segment]) -> None:
        self._segments[first:last] = segments
        self._lows[first:last] = [segment.low for segment in segments]

    def _tile(self, low: int, high: int) -> list[_Segment]:
        """Cut and add segments until some cover exactly the range, and return those."""
        first, last = self._around(low, high)
        before: list[_Segment] = []
        inside: list[_Segment] = []
        after: list[_Segment] = []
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

    def remove(self, command: Command, low: int, high: int) -> None:
        """Forget an access of a command that has ended."""
        segments = self._segments
        if len(segments) == 1:
            segment = segments[0]
            segment.leave(command)
            return
        for segment in self._overlapping(low, high):
            segment.leave(command)
            self._emptied += segment.is_empty()
        if 2 * self._emptied > len(segments):
            self._emptied = 0
            self._replace(0, len(segments), [each for each in segments if not each.is_empty()])

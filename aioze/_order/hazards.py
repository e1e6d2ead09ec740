"""Which pending commands touch which bytes. Each allocation has a ledger; host arrays share one."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any, TypeAlias

Command: TypeAlias = Any
"""A ledger only tells commands apart, and never looks into one."""

_MOST_INTERVALS = 8
"""A read that covers more intervals than this is kept whole, and is not entered in each."""


class _Interval:
    """A range of bytes, its latest writer, and the readers since that write."""

    def __init__(
        self, low: int, high: int, writer: Command | None, readers: dict[Command, None] | None
    ) -> None:
        self.low = low
        self.high = high
        self.writer = writer
        self.readers = readers
        self.wide_reads_seen = -1
        """`_WideReads.count` when the writer last looked for the wide reads in its way."""

    def is_empty(self) -> bool:
        return self.writer is None and not self.readers

    def enter(self, command: Command, writes: bool, earlier: list[Command]) -> None:
        """Record an access to the whole range, and append to `earlier` what it waits for."""
        if self.writer is not None and self.writer is not command:
            earlier.append(self.writer)
        if not writes:
            if self.readers is None:
                self.readers = {}
            self.readers[command] = None
            return
        self.writer = command
        if self.readers:
            self.readers.pop(command, None)
            earlier.extend(self.readers)
            self.readers = None

    def copy_readers(self) -> dict[Command, None] | None:
        return self.readers.copy() if self.readers else None

    def leave(self, command: Command) -> None:
        if self.writer is command:
            self.writer = None
        if self.readers:
            self.readers.pop(command, None)


class _WideReads:
    """The reads that would cover too many intervals, indexed so that a write finds them quickly.

    A read of under `2**scale` bytes is filed under its scale, and then under the stretch of that
    many bytes in which it begins. So it can overlap only its own stretch and the next.
    """

    def __init__(self) -> None:
        self.count = 0
        """How many reads were ever added."""
        self.by_scale: dict[int, dict[int, dict[tuple[Command, int, int], None]]] = {}

    def add(self, command: Command, low: int, high: int) -> None:
        scale = (high - low).bit_length()
        self.by_scale.setdefault(scale, {}).setdefault(low >> scale, {})[command, low, high] = None
        self.count += 1

    def discard(self, command: Command, low: int, high: int) -> None:
        scale = (high - low).bit_length()
        stretches = self.by_scale.get(scale, {})
        if reads := stretches.get(low >> scale):
            reads.pop((command, low, high), None)
            if not reads:
                del stretches[low >> scale]
            if not stretches:
                del self.by_scale[scale]

    def overlapping(self, low: int, high: int) -> Iterator[tuple[Command, int, int]]:
        for scale, stretches in self.by_scale.items():
            near = range((low >> scale) - 1, (high >> scale) + 1)
            for stretch in near if near.stop - near.start < len(stretches) else stretches:
                for command, read_low, read_high in stretches.get(stretch, ()):
                    if read_low < high and low < read_high:
                        yield command, read_low, read_high


class Ledger:
    """Which pending commands touch which bytes, as disjoint intervals in address order.

    An empty interval stays until half of the intervals are empty. Deleting each from a long list
    would cost more the longer the backlog, and the next access often fits such an interval exactly.
    """

    def __init__(self) -> None:
        self._emptied = 0
        self._lows: list[int] = []
        self._intervals: list[_Interval] = []
        self._wide: _WideReads | None = None

    def _around(self, low: int, high: int) -> tuple[int, int]:
        """Return the bounds of the slice of intervals that overlap the range."""
        first = bisect_right(self._lows, low)
        if first:
            interval = self._intervals[first - 1]
            first -= interval.high > low
        return first, bisect_left(self._lows, high, first)

    def _overlapping(self, low: int, high: int) -> list[_Interval]:
        first, last = self._around(low, high)
        return self._intervals[first:last]

    def conflicts(self, low: int, high: int, writes: bool) -> list[Command]:
        """Return what an access would wait for. Any other conflicting command ends before these."""
        found = []
        for interval in self._overlapping(low, high):
            if interval.writer is not None:
                found.append(interval.writer)
            if writes and interval.readers:
                found.extend(interval.readers)
        if writes and self._wide is not None:
            found.extend([reader for reader, _, _ in self._wide.overlapping(low, high)])
        return found

    def add(
        self, command: Command, low: int, high: int, writes: bool, earlier: list[Command]
    ) -> None:
        """Record an access, and append to `earlier` what it must wait for."""
        intervals = self._intervals
        if not intervals:
            intervals.append(_Interval(low, high, None, None))
            self._lows.append(low)
        interval = intervals[bisect_right(self._lows, low) - 1 if len(intervals) > 1 else 0]
        if len(intervals) == 1 and interval.is_empty():
            self._lows[0] = interval.low = low
            interval.high = high
        if interval.low == low and interval.high == high:
            if writes and self._wide is not None:
                self._follow_wide_reads(command, interval, earlier)
            interval.enter(command, writes, earlier)
            return
        if not writes and self._is_crowded(low, high):
            self._add_wide_read(command, low, high, earlier)
            return
        for interval in self._tile(low, high):
            interval.enter(command, writes, earlier)
        if writes:
            first, last = self._around(low, high)
            interval = _Interval(low, high, command, None)
            self._replace(first, last, [interval])
            if self._wide is not None:
                self._follow_wide_reads(command, interval, earlier)

    def _is_crowded(self, low: int, high: int) -> bool:
        """Whether entering a read would visit many intervals, or copy many readers to cut one."""
        first, last = self._around(low, high)
        if last - first > _MOST_INTERVALS:
            return True
        for interval in self._intervals[first:last]:
            if len(interval.readers or ()) > _MOST_INTERVALS and (
                interval.low < low or interval.high > high
            ):
                return True
        return False

    def _add_wide_read(self, command: Command, low: int, high: int, earlier: list[Command]) -> None:
        for interval in self._overlapping(low, high):
            if interval.writer is not None and interval.writer is not command:
                earlier.append(interval.writer)
        if self._wide is None:
            self._wide = _WideReads()
        self._wide.add(command, low, high)

    def _follow_wide_reads(
        self, command: Command, interval: _Interval, earlier: list[Command]
    ) -> None:
        """Make a write of the interval wait for the wide reads that overlap it."""
        wide = self._wide
        assert wide is not None
        if interval.writer is not None and interval.wide_reads_seen == wide.count:
            return  # The command follows the interval's writer, which waits for all those reads.
        interval.wide_reads_seen = wide.count
        for reader, low, high in list(wide.overlapping(interval.low, interval.high)):
            if reader is not command:
                earlier.append(reader)
            if interval.low <= low and high <= interval.high:
                wide.discard(reader, low, high)

    def _replace(self, first: int, last: int, intervals: list[_Interval]) -> None:
        self._intervals[first:last] = intervals
        self._lows[first:last] = [interval.low for interval in intervals]

    def _tile(self, low: int, high: int) -> list[_Interval]:
        """Cut and add intervals until some cover exactly the range, and return those."""
        first, last = self._around(low, high)
        before: list[_Interval] = []
        inside: list[_Interval] = []
        after: list[_Interval] = []
        at = low
        for interval in self._intervals[first:last]:
            if interval.low < low:
                before.append(
                    _Interval(interval.low, low, interval.writer, interval.copy_readers())
                )
                interval.low = low
            if interval.high > high:
                after.append(
                    _Interval(high, interval.high, interval.writer, interval.copy_readers())
                )
                interval.high = high
            if at < interval.low:
                inside.append(_Interval(at, interval.low, None, None))
            inside.append(interval)
            at = interval.high
        if at < high:
            inside.append(_Interval(at, high, None, None))
        self._replace(first, last, before + inside + after)
        return inside

    def remove(self, command: Command, low: int, high: int) -> None:
        """Forget an access of a command that has ended."""
        if self._wide is not None and self._wide.by_scale:
            self._wide.discard(command, low, high)
        intervals = self._intervals
        if len(intervals) == 1:
            interval = intervals[0]
            interval.leave(command)
            return
        for interval in self._overlapping(low, high):
            interval.leave(command)
            self._emptied += interval.is_empty()
        if 2 * self._emptied > len(intervals):
            self._emptied = 0
            in_use = [interval for interval in intervals if not interval.is_empty()]
            self._replace(0, len(intervals), in_use)


class Domain:
    """The part of the order that all devices of one loop share."""

    def __init__(self) -> None:
        self.host = Ledger()
        """The ledger of all host arrays, by address."""
        self.sequence = 0
        """The sequence number of the latest command."""
        self.host_tasks = 0
        """How many host tasks are running."""
        self.has_cause_to_skip = False
        """Whether commands must check for a reason to be skipped. There can be none until a failure
        has left invalid bytes, or a device closes in haste."""

"""Turns a device's ticks into seconds of `time.monotonic`."""

import time
from typing import NamedTuple

from .._errors import UnsupportedError
from .._loop.workers import Workers
from .._native._binding import ffi
from .._ze.hardware import Hardware
from .dispatcher import Report

_STALE = 1.0  # Two clocks drift apart by some tens of microseconds in this time.


class Profile(NamedTuple):
    """When an operation was submitted, was started and ended, in seconds of `time.monotonic`."""

    submitted: float
    started: float
    ended: float


class Timestamps(NamedTuple):
    """One moment on both clocks."""

    host: float
    """In seconds of `time.monotonic`."""
    ticks: int
    """The device's counter, which wraps around."""
    ticks_per_second: int


def read_clocks(hardware: Hardware) -> Timestamps:
    """Read the host's and the device's clock together. This may wait for the device."""
    has_call = hardware.api.has("zeDeviceGetGlobalTimestamps")
    if not (has_call and hardware.ticks_per_second and hardware.kernel_timestamp_bits):
        raise UnsupportedError(
            f"{hardware.name} has no timestamps, so it can neither be profiled nor traced"
        )
    raw, ticks = ffi.new("uint64_t *"), ffi.new("uint64_t *")
    before = time.monotonic()
    hardware.api.call("zeDeviceGetGlobalTimestamps", hardware.device, raw, ticks)
    after = time.monotonic()
    # Intel's host time is CLOCK_MONOTONIC_RAW. The specification names no clock, hence the bounds.
    host = after - (time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW) - raw[0]) * 1e-9
    return Timestamps(min(max(host, before), after), ticks[0], hardware.ticks_per_second)


class Clock:
    """Pairs one device's counter with the host's time."""

    def __init__(self, hardware: Hardware, threads: Workers) -> None:
        """Reading the clocks blocks, so build this in a thread."""
        self._hardware = hardware
        self._threads = threads
        self._pair = read_clocks(hardware)
        self._asked_at = self._pair.host
        self._period = 1 << min(hardware.timestamp_bits, hardware.kernel_timestamp_bits)
        self._free_since: dict[int, float] = {}
        """For each lane, when its latest step ended."""

    def now(self) -> float:
        """Return the host's time, and have a thread pair the clocks again if that is due."""
        now = time.monotonic()
        if now - self._asked_at > _STALE:
            self._asked_at = now
            self._threads.submit(lambda: read_clocks(self._hardware), self._paired)
        return now

    def _paired(self, pair: Timestamps, error: BaseException | None) -> None:
        # After an error the old pair goes on serving, and the commands will report the fault.
        if error is None:
            self._pair = pair

    def host_time(self, tick: int, near: float) -> float:
        """Return the moment closest to `near` at which the wrapping counter showed this tick."""
        host, origin, rate = self._pair
        expected = origin + round((near - host) * rate)
        half = self._period // 2
        return near + ((tick - expected + half) % self._period - half) / rate

    def complete(
        self, times: list[float], report: Report, is_first_start: bool, events_time_work: bool
    ) -> None:
        """Make a whole profile of `times`, from the dispatcher's report of a step.

        Unless `is_first_start`, the loop started the command earlier, and `times` has that moment.
        """
        earliest, latest = report.started * 1e-9, report.ended * 1e-9
        started, ended = earliest, latest
        if report.lane >= 0:
            self.now()  # This keeps the pairing fresh.
            earliest = min(max(earliest, self._free_since.get(report.lane, 0.0)), latest)
            started = self.host_time(report.first_tick, earliest) if events_time_work else earliest
            ended = self.host_time(report.last_tick, latest)
            # Where drift has moved the span outside what the host saw, move it back whole.
            shift = min(max(0.0, earliest - started), latest - ended)
            self._free_since[report.lane] = ended = max(ended + shift, earliest)
            started = min(max(started + shift, earliest), ended)
        times[1:] = started if is_first_start else times[1], ended

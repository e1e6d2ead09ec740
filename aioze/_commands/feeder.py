"""Hands a long run of launches to a native thread, which appends them.

A driver takes as long over a launch as all of aioze does. The thread takes that off the loop. But
it costs a core and is slow to wake, so it serves only while the host is the slower side.
"""

from __future__ import annotations

from .._cores import usable_cores
from .._native._binding import lib
from .._ze.library import Handle, text

RUN = 128
"""Launches in a row, with none waiting for the device, before the thread takes over."""
CORES = 4
"""With fewer, the thread would compete with the loop."""
_PARTS = 4 * 8  # eight launches in one call


def make_feeder(ring: Handle, driver: Handle) -> Feeder | None:
    return Feeder(ring, driver) if usable_cores() >= CORES else None


class Feeder:
    def __init__(self, ring: Handle, driver: Handle) -> None:
        self._ring, self._driver = ring, driver
        self._needed, self._run = RUN, 0
        self._room = lib.AIOZE_MAX_FED_BYTES
        self._parts: list[bytes] = []
        self._started = self._closed = self._fed = False

    def take(self, kernel: bytes, grid: bytes, layout: bytes, values: bytes) -> bool:
        """Whether the thread will append this launch. Then `send` must follow soon."""
        if self._closed or len(kernel) + len(grid) + len(layout) + len(values) > self._room:
            self._run = 0
            return False
        if self._run < self._needed:
            self._run += 1
            return False
        if not self._started:
            self._started = True
            if not lib.aioze_feeder_start(self._ring, self._driver):
                self._closed = True
                return False
        self._fed = True
        parts = self._parts
        parts.append(kernel)
        parts.append(grid)
        parts.append(layout)
        parts.append(values)
        if len(parts) >= _PARTS:
            self.send()
        return True

    def send(self) -> None:
        if self._parts:
            launches = b"".join(self._parts)
            self._parts.clear()
            lib.aioze_feeder_give(self._ring, launches, len(launches))

    def is_idle(self) -> bool:
        """Whether it has appended all that it took, so that the list is the loop's."""
        if self._fed and not self._parts and lib.aioze_feeder_is_idle(self._ring):
            self._fed = False
        return not self._fed

    def end_run(self) -> None:
        self._run = 0

    def note_empty_list(self) -> None:
        """Short bursts do not add up to a run, but a run goes on if the device catches up."""
        if self._run < self._needed:
            self._run = 0

    def was_refused(self) -> bool:
        """Whether the oldest launch of the list is one that the driver refused."""
        return bool(lib.aioze_feeder_was_refused(self._ring))

    def forget_refused(self) -> None:
        """Drop the refused launch, and all after it."""
        lib.aioze_feeder_forget(self._ring)
        self._parts.clear()
        self._run = 0

    def description(self) -> str:
        """The driver's message about the latest refusal."""
        return text(lib.aioze_feeder_description(self._ring))

    def take_no_more(self) -> None:
        self._closed = True

    def wait(self) -> None:
        """Block until it is done with what was sent."""
        lib.aioze_feeder_wait(self._ring)

    def stop(self) -> None:
        """Drop what it has not appended. This waits for one append at most."""
        self._closed = True
        self._parts.clear()
        lib.aioze_feeder_stop(self._ring)

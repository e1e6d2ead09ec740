"""The CPU driver's test controls. They act on every device of one copy of the driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ._discovery.drivers import bundled_path
from ._native._binding import ffi, lib
from ._ze.library import Library, text

KINDS = {
    "copy": lib.AIOZE_COPY,
    "fill": lib.AIOZE_FILL,
    "launch": lib.AIOZE_LAUNCH,
    "barrier": lib.AIOZE_BARRIER,
    "prefetch": lib.AIOZE_PREFETCH,
    "advise": lib.AIOZE_ADVISE,
}
"""The bit that stands for each kind of command in `cpu/controls.h`."""
_PRIORITIES = "normal", "low", "high"
"""In the order of `ze_command_queue_priority_t`."""
_SPARE_ENTRIES = 1024
"""Room for the commands that arrive between counting the pending ones and listing them."""


class Pending(NamedTuple):
    """A command that the driver was given and has not finished."""

    id: int
    kind: str
    engine: tuple[int, int]
    """The ordinal of the engine's queue group, and its index in that group."""
    nbytes: int
    held: bool
    priority: str
    kernel: str | None
    """The name of a launch's kernel."""


class Counts(NamedTuple):
    """What exists in the driver now, and what the driver has done so far."""

    handles: int
    allocations: int
    nbytes: int
    appended: int
    """Commands given to engines. A recorded one counts each time that its list is executed."""
    executed: int
    """Executions of regular lists."""


class Memory(NamedTuple):
    """What has been asked of one allocation."""

    prefetched: int
    """The bytes of all prefetches that have run."""
    advice: str | None
    """The last advice that has run, such as "SET_READ_MOSTLY"."""
    resident: bool
    imported: bool


class CpuControls:
    """Calls the controls of `cpu/controls.h` in the bundled driver, or in its copy at `path`."""

    def __init__(self, path: str | None = None) -> None:
        self._library = Library(path or bundled_path("cpu"))

    def _call(self, name: str, *args: object) -> Any:
        return self._library.function(f"aiozeCpu{name}", f"aiozeCpu{name}_t")(*args)

    def hold(self, *kinds: str) -> None:
        """Hold commands of these kinds from now on, and no others. Each keeps its engine busy."""
        self._call("Hold", sum({KINDS[kind] for kind in kinds}))

    def release(self, command: Pending | None = None) -> None:
        """Release one held command, or all."""
        self._call("Release", 0 if command is None else command.id)

    @contextmanager
    def holding(self, *kinds: str) -> Iterator[None]:
        """Hold these kinds, or all, to the end of the block."""
        self.hold(*(kinds or KINDS))
        try:
            yield
        finally:
            self.hold()
            self.release()

    def shuffle(self, seed: int) -> None:
        """Run independent commands in a random order from this seed. Zero ends the shuffle."""
        self._call("Shuffle", seed)

    def fail(
        self,
        call: str,
        result: str = "UNKNOWN",
        *,
        skip: int = 0,
        times: int = 1,
        replays: bool = False,
    ) -> None:
        """Make a `ze` function answer `ZE_RESULT_ERROR_<result>`, once `skip` calls have passed.

        With `replays`, executing a command that the function recorded counts as a call of it.
        """
        code = getattr(lib, f"ZE_RESULT_ERROR_{result}")
        if not self._call("Fail", call.encode(), code, skip, times, replays):
            raise MemoryError

    def forget_failures(self) -> None:
        self._call("Fail", ffi.NULL, 0, 0, 0, False)

    def planned(self, call: str) -> int:
        """Return how many calls of this function `fail` has yet to let pass or to fail."""
        return int(self._call("Planned", call.encode()))

    def hang(self) -> None:
        """Hang every open device. Events stay pending, and only the device's status tells."""
        self._call("Hang")

    def limit_memory(self, nbytes: int) -> None:
        """Refuse allocations past this many bytes in all. Zero lifts the limit."""
        self._call("LimitMemory", nbytes)

    def allow_peers(self, allowed: bool) -> None:
        """Set whether different root devices reach each other's memory. At first they do."""
        self._call("AllowPeers", allowed)

    def set_clock(self, ticks: int) -> None:
        """Set the devices' clock, which runs on from there.

        A negative value sets the clock that many ticks before it wraps, whatever its width.
        """
        self._call("SetClock", ticks % 2**64)

    def reset(self) -> None:
        """Undo every control but `hang` and `set_clock`."""
        self.hold()
        self.release()
        self.shuffle(0)
        self.limit_memory(0)
        self.allow_peers(True)
        self.forget_failures()

    def pending(self) -> list[Pending]:
        """Return the unfinished commands, in the order in which they reached their engines."""
        room = self._call("Pending", ffi.NULL, 0) + _SPARE_ENTRIES
        commands = ffi.new("aioze_cpu_command[]", room)
        count = min(self._call("Pending", commands, room), room)
        names = {number: name for name, number in KINDS.items()}
        return sorted(
            Pending(
                id=command.id,
                kind=names[command.kind],
                engine=(command.ordinal, command.index),
                nbytes=command.bytes,
                held=bool(command.held),
                priority=_PRIORITIES[command.priority],
                kernel=text(command.kernel) or None,
            )
            for command in commands[0:count]
        )

    def counts(self) -> Counts:
        out = ffi.new("aioze_cpu_counts *")
        self._call("Count", out)
        return Counts(out.handles, out.allocations, out.bytes, out.appended, out.executed)

    def memory(self, address: int) -> Memory | None:
        """Describe the allocation around an address, or return None if there is none."""
        out = ffi.new("aioze_cpu_memory *")
        if not self._call("Inspect", address, out):
            return None
        name = ffi.typeof("ze_memory_advice_t").elements.get(out.advice)
        advice = name and name.removeprefix("ZE_MEMORY_ADVICE_")
        return Memory(out.prefetched, advice, bool(out.resident), bool(out.imported))

    def take_misuse(self) -> str:
        """Return the first misuse of the API since the last call of this, or an empty string."""
        first = ffi.new("char[512]")
        self._call("TakeMisuses", first, len(first))
        return text(first)

"""`Driver`, and the `Command` tuples that describe what it has been given."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager, ExitStack
from numbers import Real
from typing import NamedTuple, Self

from .. import _environment
from .._cpu_controls import KINDS, CpuControls, Pending
from .._discovery.drivers import standing_in
from .._errors import DriverError, name_given
from .._native._binding import ffi, lib
from .._settings import count as checked
from ._copies import copy_for

SHAPES = ("host", "integrated", "discrete", "tiles", "legacy", "alchemist")
"""The hardware that the CPU driver can imitate."""

_APPENDS = {
    "copy": "zeCommandListAppendMemoryCopy",
    "fill": "zeCommandListAppendMemoryFill",
    "launch": "zeCommandListAppendLaunchKernel",
}
_MOST_CALLS = 2**32 - 1
"""The driver counts the calls of a planned failure in 32 bits."""


class _CommandFields(NamedTuple):
    id: int
    """Counts up in the order in which commands reach the driver."""
    kind: str
    """One of "copy", "fill", "launch", "barrier", "prefetch" and "advise"."""
    nbytes: int
    """The bytes that it moves or sets."""
    held: bool
    """Whether it waits for `Driver.release`."""


class Command(_CommandFields):
    """A command that the driver was given and has not finished.

    It is the tuple `(id, kind, nbytes, held)`, with `kernel` as a further attribute.
    """

    kernel: str | None = None
    """For a launch, the name of its kernel."""

    def __repr__(self) -> str:
        fields = super().__repr__()
        return fields if self.kernel is None else f"{fields[:-1]}, kernel={self.kernel!r})"


def _public_command(pending: Pending) -> Command:
    command = Command(pending.id, pending.kind, pending.nbytes, pending.held)
    command.kernel = pending.kernel
    return command


class Driver:
    """A CPU driver under a test's control. Inside `with`, aioze finds no devices but its own.

    `shape` is one of `SHAPES`. None reads `AIOZE_CPU_SHAPE`, and without that is "host". Any
    other shape raises `ValueError`. Leaving the block raises `DriverError` if the driver was
    misused.

    One driver is in use at a time, and leaving its block undoes every control.
    """

    def __init__(self, shape: str | None = None) -> None:
        chosen = (_environment.word("AIOZE_CPU_SHAPE") or "host") if shape is None else shape
        if chosen not in SHAPES:
            name = "AIOZE_CPU_SHAPE" if shape is None else "shape"
            raise ValueError(f"{name} is one of {', '.join(SHAPES)}, not {chosen!r}")
        self._shape = chosen
        self._controls_in_use: CpuControls | None = None
        self._stand_in = ExitStack()
        self._holds: list[tuple[str, ...]] = []
        """The kinds of each open `hold`. Leaving the driver's block replaces the list."""

    @property
    def shape(self) -> str:
        """The kind of device that it stands in for, which is one of `SHAPES`."""
        return self._shape

    @property
    def _controls(self) -> CpuControls:
        if self._controls_in_use is None:
            raise RuntimeError("a Driver's controls work only inside its `with` block")
        return self._controls_in_use

    def __enter__(self) -> Self:
        path = copy_for(self._shape)
        controls = CpuControls(path)
        settings = {"AIOZE_CPU_SHAPE": self._shape, "ZE_AFFINITY_MASK": ""}
        self._stand_in.enter_context(standing_in(path, settings))
        self._controls_in_use = controls
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        controls = self._controls
        self._controls_in_use = None
        self._holds = []
        controls.reset()
        self._stand_in.close()
        if (misuse := controls.take_misuse()) and error is None:
            raise DriverError(f"the driver was misused: {misuse}")

    def hold(self, *kinds: str) -> AbstractContextManager[object]:
        """Hold the commands of these kinds, or of all, that reach the driver from now on.

        Use it in `with`: leaving the block ends the hold and releases them, as closing needs. It
        raises `ValueError` for an unknown kind, and `RuntimeError` outside the driver's own block.
        """
        for kind in kinds:
            if not isinstance(kind, str) or kind not in KINDS:
                raise ValueError(f"a kind is one of {', '.join(KINDS)}, not {kind!r}")
        kinds = kinds or tuple(KINDS)
        controls, holds = self._controls, self._holds

        def end_hold() -> None:
            # Once the driver's block has been left, its library may be serving another test.
            if holds is self._holds:
                holds.remove(kinds)
                remaining = set().union(*holds)
                controls.hold(*remaining)
                for command in controls.pending():
                    if command.kind not in remaining:
                        controls.release(command)

        holds.append(kinds)
        controls.hold(*set().union(*holds))
        block = ExitStack()
        block.callback(end_hold)
        return block

    def release(self, command: Command | None = None) -> None:
        """Let one held command run, or all that are held now. Later ones are still held.

        It raises `TypeError` for what is no `Command`, and `RuntimeError` outside the `with` block.
        """
        if command is None:
            self._controls.release()
        elif not isinstance(command, Command):
            raise TypeError(f"release() takes a Command, not {name_given(command)}")
        elif found := [each for each in self._controls.pending() if each.id == command.id]:
            self._controls.release(found[0])

    def pending(self) -> list[Command]:
        """The unfinished commands, oldest first. Outside `with`, it raises `RuntimeError`."""
        return [_public_command(each) for each in self._controls.pending()]

    async def wait_held(self, count: int = 1, *, timeout: float = 10) -> list[Command]:
        """Wait until at least `count` commands are held, and return all that are.

        It raises `TimeoutError` after `timeout` seconds. Cancelling ends only the wait.
        """
        import anyio

        if not isinstance(timeout, Real):
            raise TypeError(f"timeout is a number of seconds, not {name_given(timeout)}")
        count = checked(count, "count", 1)
        deadline = time.monotonic() + float(timeout)
        # The dispatcher may keep kernels back so that an urgent one can pass them. Those would
        # never reach the driver and be held, so that rule is off during the wait.
        lib.aioze_allow_deep_lists(1)
        try:
            while len(held := [each for each in self.pending() if each.held]) < count:
                if time.monotonic() >= deadline:
                    raise TimeoutError(
                        f"{len(held)} commands are held after {timeout} s, not {count}; "
                        f"the driver has {self.pending()}"
                    )
                await anyio.sleep(0.001)
        finally:
            lib.aioze_allow_deep_lists(-1)
        return held

    def fail(self, what: str, result: str = "UNKNOWN", *, skip: int = 0, times: int = 1) -> None:
        """Let `skip` calls pass, then answer `times` calls with `ZE_RESULT_ERROR_<result>`.

        `what` is "copy", "fill", "launch", or the name of a Level Zero function. It raises
        `ValueError` for an unknown function or result, and `RuntimeError` outside the `with` block.

        A strided copy is "zeCommandListAppendMemoryCopyRegion".
        """
        function = _APPENDS.get(what, what)
        if function not in dict(ffi.typeof("struct aioze_api").fields):
            raise ValueError(
                f"{what!r} is not {', '.join(_APPENDS)} or a Level Zero function that aioze calls"
            )
        if not hasattr(lib, f"ZE_RESULT_ERROR_{result}"):
            raise ValueError(f"{result!r} is not a Level Zero error, such as 'DEVICE_LOST'")
        skip = checked(skip, "skip", 0, _MOST_CALLS)
        times = checked(times, "times", 1, _MOST_CALLS)
        self._controls.fail(function, result, skip=skip, times=times, replays=what in _APPENDS)

    def hang(self) -> None:
        """Hang every open device, so that it is lost. One that is opened later works.

        It raises `RuntimeError` outside the `with` block.
        """
        self._controls.hang()

    def shuffle(self, seed: int | None) -> None:
        """Finish independent commands in a random order with this seed. None ends that.

        It raises `ValueError` for a negative seed, and `RuntimeError` outside the `with` block.
        """
        # To the driver, a seed of zero means no shuffling.
        self._controls.shuffle(0 if seed is None else checked(seed, "seed", 0, 2**63) + 1)

    def __repr__(self) -> str:
        state = f"{len(self.pending())} pending" if self._controls_in_use else "not in use"
        return f"<aioze.testing.Driver {self._shape}, {state}>"

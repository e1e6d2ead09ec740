"""`apply` checks its `out`, and leaves the rest to the model or the fused function."""

from __future__ import annotations

from typing import Any

from .._engine.phases import rerouted
from .._engine.resources import Route
from .._memory.buffer import Buffer
from .._memory.host import as_array
from .._order.command import Command
from .runtime import Runtime


class Applicable:
    """The base of what `apply` runs: a `Model` or a fused function."""

    __slots__ = ()

    def _plan(
        self, runtime: Runtime, inputs: tuple[Any, ...], outs: tuple[Any, ...] | None
    ) -> Command:
        """Return the command for one call of `apply`.

        The inputs are as the user gave them, and `outs` are writable buffers or arrays.
        Without `outs`, the command's result is a new array, or a tuple of them.
        """
        raise NotImplementedError


class FusedLaunch(Command):
    """A fused function that is one kernel between the user's buffers. A graph may record it."""

    title = "apply"

    def take_priority(self, route: Route) -> None:
        if self.program is not None:
            self.program, self.resources = rerouted(self.program, route.address), (route,)


def _writable(out: object) -> Any:
    value = out if isinstance(out, Buffer) else as_array(out, "out")
    if value._readonly if isinstance(value, Buffer) else not value.flags.writeable:
        raise ValueError("out is read-only; pass a writable buffer or array")
    return value


def plan_apply(
    runtime: Runtime, function: Applicable, inputs: tuple[Any, ...], out: object
) -> Command:
    if not isinstance(function, Applicable):
        message = f"apply takes a Model or a fused function, not {type(function).__name__}"
        if callable(function):
            message += "; use aioze.fuse(function) or await device.capture(function, *examples)"
        raise TypeError(message)
    if out is None:
        return function._plan(runtime, inputs, None)
    outs = out if isinstance(out, tuple) else (out,)
    return function._plan(runtime, inputs, tuple(map(_writable, outs)))

"""`fuse`, and what it returns.

The rest of fusion is imported at its first use, so that `import aioze` stays quick.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._memory.buffer import Buffer
from .._order.command import Command
from .apply import Applicable
from .host_task import is_async
from .runtime import Runtime

if TYPE_CHECKING:
    from .._fusion.cache import TraceCache


class Fused(Applicable):
    """A NumPy function that `apply` runs as kernels. Called directly, it is the plain function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function

    def __call__(self, *args: Any, **options: Any) -> Any:
        try:
            return self._function(*args, **options)
        except (TypeError, AttributeError) as error:
            if any(isinstance(argument, Buffer) for argument in args):
                error.add_note("To run it on buffers, write `await device.apply(function, ...)`.")
            raise

    @functools.cached_property
    def _traces(self) -> TraceCache:
        from .._fusion.cache import TraceCache

        return TraceCache(self._function)

    def source(self, *examples: Any) -> str:
        """The OpenCL C for inputs of these dtypes and ranks. It raises what `apply` would."""
        from .fusing import described

        return self._traces.kernel_set(list(map(described, examples)), on_cpu=False).source

    def _plan(
        self, runtime: Runtime, inputs: tuple[Any, ...], outs: tuple[Any, ...] | None
    ) -> Command:
        if runtime.fusions is None:
            from .fusing import Fusions

            runtime.fusions = Fusions(runtime)
        command: Command = runtime.fusions.repeats.plan(self._traces, inputs, outs)
        return command

    def __repr__(self) -> str:
        return f"<aioze fused function {getattr(self, '__name__', type(self._function).__name__)}>"


def fuse(function: Callable[..., Any]) -> Fused:
    """Make a function of NumPy arrays one that `apply` runs on any device, in few kernels.

    It is traced at the first `apply` with each combination of dtypes and ranks. What it cannot do
    raises `TypeError` there, and names the line.

        softened = aioze.fuse(lambda x, limit: np.tanh(x / limit) * limit)
        device.apply(softened, x, 30.0, out=x)
    """
    if not callable(function):
        raise TypeError(f"fuse takes a plain function, not {type(function).__name__}")
    if is_async(function):
        raise TypeError("fuse takes a plain function, not an async one; define it with def alone")
    return Fused(function)

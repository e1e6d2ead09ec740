"""`Model`, and the host task that applies one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from .._errors import UnsupportedError
from .._loop.share import Share
from .._memory.buffer import Buffer
from .._memory.host import as_array
from .._order.command import Command
from .apply import Applicable
from .host_task import HostTask
from .runtime import Runtime

if TYPE_CHECKING:
    from .._interop.signature import Signature

IN_FLIGHT = 4
"""How many applications of one model run at once."""

Runner: TypeAlias = Callable[[Sequence[Any], Sequence[Any], int | None], None]
"""Given inputs, outs and the size of the batch, it blocks until the outs are written."""


class Model(Applicable):
    """A function of PyTorch, CuPy or NumPy that `apply` runs. It is made by `Device.capture`.

    It belongs to that device, and its memory goes back once nothing refers to it.
    """

    __slots__ = ("__weakref__", "_name", "_recorded", "_run", "_runtime", "_share", "_signature")

    def __init__(
        self, runtime: Runtime, name: str, signature: Signature, run: Runner, recorded: bool
    ) -> None:
        self._runtime, self._name, self._signature = runtime, name, signature
        self._run, self._recorded = run, recorded
        self._share = Share(runtime.task_threads, IN_FLIGHT)

    @property
    def recorded(self) -> bool:
        """Whether it is replayed as a CUDA graph. If not, its function is called each time."""
        return self._recorded

    def _plan(
        self, runtime: Runtime, inputs: tuple[Any, ...], outs: tuple[Any, ...] | None
    ) -> Command:
        if runtime is not self._runtime:
            raise ValueError("apply was given a model of another device")
        sources = tuple(_read_only(each, f"input {at}") for at, each in enumerate(inputs))
        rows = self._signature.rows_of(sources)
        if outs is not None:
            self._signature.check_outs(outs, rows)
        for each in (*sources, *(outs or ())):
            if isinstance(each, Buffer) and each.kind == "device":
                _check_reachable(runtime, each)
        return Application(self, sources, outs, rows)

    def _compute(self, rows: int | None, *operands: Any) -> Any:
        """In a worker thread. The operands are the inputs, and then the outs if there are any."""
        signature = self._signature
        inputs, given = operands[: len(signature.inputs)], operands[len(signature.inputs) :]
        outs = given or tuple(np.empty(*form.with_rows(rows)) for form in signature.results)
        if rows != 0:
            self._run(inputs, outs, rows)
        return None if given else outs if signature.gives_tuple else outs[0]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Model cannot be pickled or copied; capture its function again")

    def __repr__(self) -> str:
        return f"<aioze.Model {self._name}, {'recorded' if self._recorded else 'called each time'}>"


def _read_only(value: object, role: str) -> Any:
    if isinstance(value, Buffer):
        return value.readonly()
    view = as_array(value, role).view()
    view.flags.writeable = False
    return view


def _check_reachable(runtime: Runtime, buffer: Buffer) -> None:
    from .._memory.export import is_only_for_sycl  # Few programs need it.

    buffer._own_region(runtime.allocator, "apply")
    if is_only_for_sycl(buffer._allocation):
        raise UnsupportedError(
            f"a model cannot reach the device memory of {runtime.context.hardware.name}; "
            "give it arrays, or buffers of kind 'shared' or 'host'"
        )


class Application(HostTask):
    """Until one of its model's turns is free, it holds no thread and can be withdrawn."""

    __slots__ = ()

    title = "apply"

    def __init__(
        self, model: Model, inputs: tuple[Any, ...], outs: tuple[Any, ...] | None, rows: int | None
    ) -> None:
        compute = partial(model._compute, rows)
        vars(compute)["__name__"] = model._name  # Traces show it.
        super().__init__(compute, (*inputs, *(outs or ())), model._runtime)
        self.overwrites = True
        self.turns = model._share

"""`Model`, and the host task that applies one which is not a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from .._errors import UnsupportedError
from .._loop.share import Share
from .._memory.buffer import Buffer
from .._memory.host import as_source
from .._order.command import Command
from .apply import Applicable
from .copy.sides import side
from .host_task import HostTask
from .runtime import Runtime
from .slots import ModelReplay, Operands, Slots

if TYPE_CHECKING:
    from .._interop.signature import ModelSignature

IN_FLIGHT = 4
"""How many applications of one model run at once."""

Runner: TypeAlias = Callable[[Sequence[Any], Sequence[Any], int | None], None]
"""Given the inputs, the outs and the number of rows, it blocks until the outs are written."""


class Model(Applicable):
    """A function of PyTorch, CuPy or NumPy that `apply` runs. It is made by `Device.capture`.

    It belongs to that device, and its memory goes back once nothing refers to it.
    """

    __slots__ = ("__weakref__", "_name", "_run", "_runtime", "_signature", "_thread_share")

    def __init__(
        self, runtime: Runtime, name: str, signature: ModelSignature, run: Slots | Runner
    ) -> None:
        self._runtime, self._name, self._signature, self._run = runtime, name, signature, run
        self._thread_share = Share(runtime.task_threads, IN_FLIGHT)

    @property
    def recorded(self) -> bool:
        """Whether it is replayed as a CUDA graph. If not, its function is called each time."""
        return isinstance(self._run, Slots)

    def _plan(
        self, runtime: Runtime, inputs: tuple[Any, ...], outs: tuple[Any, ...] | None
    ) -> Command:
        if runtime is not self._runtime:
            raise ValueError("apply was given a model of another device; capture it on this one")
        sources = [
            each if isinstance(each, Buffer) else as_source(each, f"input {at}")
            for at, each in enumerate(inputs)
        ]
        rows = self._signature.rows_of(sources)
        if outs is not None:
            self._signature.check_outs(outs, rows)
        for each in (*sources, *(outs or ())):
            if isinstance(each, Buffer) and each.kind == "device":
                each._own_region(runtime.allocator, "apply")
                if not self.recorded:
                    _check_reachable(runtime, each)
        if isinstance(self._run, Slots) and rows != 0:
            return self._replay(self._run, sources, outs, rows)
        return ModelTask(self, tuple(map(_read_only, sources)), outs, rows)

    def _new_results(self, rows: int | None) -> tuple[Any, ...]:
        return tuple([np.empty(*form.with_rows(rows)) for form in self._signature.results])

    def _replay(
        self, slots: Slots, inputs: list[Any], outs: tuple[Any, ...] | None, rows: int | None
    ) -> Command:
        runtime, signature = self._runtime, self._signature
        results = outs or self._new_results(rows)
        sources, source_owners = zip(
            *[side(runtime, each, "source") for each in inputs], strict=True
        )
        targets, target_owners = zip(
            *[side(runtime, each, "destination") for each in results], strict=True
        )
        operands = Operands(sources, targets, rows, signature.padded(rows))
        owners = source_owners, target_owners
        command = ModelReplay(runtime, self._name, slots, operands, owners)
        command.reads = tuple([each for each in sources if each.nbytes])
        if outs is None:  # No other command can name the new arrays before this one ends.
            command.writes = ()
            command.value = results if signature.gives_tuple else results[0]
        else:
            command.writes = tuple([each for each in targets if each.nbytes])
        return command

    def _compute(self, rows: int | None, *operands: Any) -> Any:
        """Call the function in a worker thread, and return the operation's result.

        The operands are the inputs, and then the outs if the user gave any.
        """
        count = len(self._signature.inputs)
        inputs, given_outs = operands[:count], operands[count:]
        outs = given_outs or self._new_results(rows)
        if rows != 0:
            assert not isinstance(self._run, Slots)
            self._run(inputs, outs, rows)
        if given_outs:
            return None
        return outs if self._signature.gives_tuple else outs[0]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Model cannot be pickled or copied; capture its function again")

    def __repr__(self) -> str:
        return f"<aioze.Model {self._name}, {'recorded' if self.recorded else 'called each time'}>"


def _read_only(value: Any) -> Any:
    if isinstance(value, Buffer):
        return value.readonly()
    view = value.view()
    view.flags.writeable = False
    return view


def _check_reachable(runtime: Runtime, buffer: Buffer) -> None:
    from .._memory.export import is_only_for_sycl  # Few programs need it.

    if is_only_for_sycl(buffer._allocation):
        raise UnsupportedError(
            f"a model cannot reach the device memory of {runtime.context.hardware.name}; "
            "give it arrays, or buffers of kind 'shared' or 'host'"
        )


class ModelTask(HostTask):
    """The host task that calls a model's function.

    While `IN_FLIGHT` others of its model are running, it holds no thread and can be withdrawn.
    """

    __slots__ = ()

    title = "apply"

    def __init__(
        self, model: Model, inputs: tuple[Any, ...], outs: tuple[Any, ...] | None, rows: int | None
    ) -> None:
        compute = partial(model._compute, rows)
        vars(compute)["__name__"] = model._name  # Traces show it.
        super().__init__(compute, (*inputs, *(outs or ())), model._runtime)
        self.overwrites = True
        self.thread_share = model._thread_share

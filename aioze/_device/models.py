"""Turns a function of another library into a `Model`."""

from __future__ import annotations

import contextvars
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._commands.host_task import is_async
from .._commands.model import IN_FLIGHT, Model
from .._commands.runtime import Runtime
from .._commands.slots import Slot, SlotList, Slots
from .._engine.holds import is_stalled
from .._errors import ClosedError, DeviceLostError, name_given, outside_aioze
from .._interop.calling import Caller, find_signature
from .._interop.capturing import ModelGraphs
from .._interop.libraries import ArrayLibrary, library_named
from .._interop.signature import Form, ModelSignature
from .._interop.streams import mark_default_stream
from .._loop.workers import Workers
from .._memory.buffer import Buffer
from .._memory.cuda import gpu_of
from .._memory.host import as_source
from .._memory.region import plain_dtype
from .._settings import count
from .memory import Allocating

T = TypeVar("T")

_MOST_SIZES = 256
_LARGEST_BATCH = 1 << 20


def _checked_sizes(batch_sizes: Iterable[int] | None) -> tuple[int, ...]:
    if batch_sizes is None:
        return ()
    if not isinstance(batch_sizes, Iterable) or isinstance(batch_sizes, str | bytes):
        raise TypeError(f"batch_sizes is a sequence of ints, not {name_given(batch_sizes)}")
    given = islice(batch_sizes, _MOST_SIZES + 1)
    sizes = [count(each, "a batch size", 1, _LARGEST_BATCH) for each in given]
    if not 0 < len(sizes) <= _MOST_SIZES:
        found = "more" if sizes else "none"
        raise ValueError(f"batch_sizes has from 1 to {_MOST_SIZES} sizes, and this has {found}")
    return tuple(sorted(set(sizes)))


def _checked_example(example: object, role: str, is_batch: bool) -> NDArray[Any]:
    """An example as a host array. A buffer becomes zeros of its shape and dtype."""
    # A buffer's values cannot be read here, since commands may be at work on them.
    if isinstance(example, Buffer):
        array = np.broadcast_to(np.zeros((), example.dtype), example.shape)
    else:
        array = as_source(example, role)
    plain_dtype(array.dtype)
    if is_batch and not array.ndim:
        raise ValueError(f"{role} has no first axis, which batch_sizes needs")
    return array


async def _in_thread(runtime: Runtime, threads: Workers, work: Callable[[], T]) -> T:
    """Run `work` in a copy of the caller's context. Raise if the device has closed meanwhile."""
    result = await threads.run(partial(contextvars.copy_context().run, work))
    runtime.scheduler.check_usable()
    return result


async def _buffers_for_largest_batch(
    device: Allocating, forms: Sequence[Form], signature: ModelSignature
) -> list[Buffer]:
    rows = max(signature.batch_sizes, default=None)
    return [await device.empty(*each.with_rows(rows)) for each in forms]


async def _capture_slot(
    device: Allocating,
    library: ArrayLibrary,
    function: Callable[..., Any],
    signature: ModelSignature,
    examples: Sequence[NDArray[Any]],
) -> Slot:
    """Capture the function as CUDA graphs, one for each batch size, on buffers of a new slot."""
    runtime, gpu = device._runtime, library.gpu
    assert gpu is not None
    inputs = await _buffers_for_largest_batch(device, signature.inputs, signature)
    results = await _buffers_for_largest_batch(device, signature.results, signature)

    def capture_graphs() -> ModelGraphs:
        graphs = ModelGraphs(library, function, signature)
        graphs.capture(examples, inputs, results)
        return graphs

    graphs = await _in_thread(runtime, runtime.task_threads, capture_graphs)

    def as_list(graph: int) -> SlotList:
        return SlotList(runtime, lambda native: gpu.close_as_graph(native.handle, graph))

    def make_slot() -> Slot:
        lists = {rows: as_list(each.handle) for rows, each in graphs.by_size.items()}
        return Slot(runtime, inputs, results, lists, graphs)

    # Making lists calls the driver, so it runs on the threads that closing waits for.
    return await _in_thread(runtime, runtime.threads, make_slot)


async def capture(
    device: Allocating,
    function: Callable[..., Any],
    examples: Sequence[object],
    library_name: str,
    batch_sizes: Iterable[int] | None,
) -> Model:
    """`Device.capture`."""
    runtime = device._runtime
    runtime.poller.check_loop()
    runtime.scheduler.check_usable()
    if not callable(function) or is_async(function):
        kind = "a coroutine function" if callable(function) else type(function).__name__
        raise TypeError(f"capture takes a plain function, not {kind}")
    sizes = _checked_sizes(batch_sizes)
    if not examples:
        raise TypeError("capture takes an example of each of the function's inputs")
    arrays = [_checked_example(x, f"example {at}", bool(sizes)) for at, x in enumerate(examples)]
    name = str(getattr(function, "__name__", type(function).__name__))

    async def in_thread(work: Callable[[], T]) -> T:
        return await _in_thread(runtime, runtime.task_threads, work)

    gpu = await in_thread(partial(gpu_of, runtime.context.hardware))
    library = await in_thread(partial(library_named(library_name, gpu is not None), gpu))
    signature = await in_thread(partial(find_signature, library, function, arrays, sizes))
    if gpu is not None:
        capture_slot = partial(_capture_slot, device, library, function, signature, arrays)
        try:
            mark_weights = partial(mark_default_stream, gpu)
            captured = [await capture_slot() for _ in range(IN_FLIGHT)]
            slots = Slots(captured, mark_weights, is_stalled)
            return Model(runtime, name, signature, slots)
        except (ClosedError, DeviceLostError):
            raise
        except Exception as error:  # Keep only its text: the traceback holds the GPU's memory.
            cause = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"{name} cannot be recorded as a CUDA graph, so it is called each time ({cause})",
            RuntimeWarning,
            stacklevel=outside_aioze(),
        )
    return Model(runtime, name, signature, Caller(library, function, signature))

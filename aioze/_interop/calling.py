"""Runs a model by calling its function each time. All of this blocks, so worker threads run it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._errors import name_given
from .._memory.buffer import Buffer
from .._memory.small_floats import bits_of, is_small_float
from .libraries import ArrayLibrary
from .signature import Form, ModelSignature
from .streams import streams_of
from .sycl import wait_for_sycl

Operand: TypeAlias = Buffer | NDArray[Any]


def _as_host_array(library: ArrayLibrary, value: Operand) -> NDArray[Any] | None:
    """Return the value's memory as a NumPy array, or None if only the GPU can reach it."""
    if not isinstance(value, Buffer):
        return value
    if value.kind != "device":
        return value.numpy()
    if library.gpu is not None:
        return None
    if is_small_float(value.dtype):  # NumPy imports only its own types.
        return np.from_dlpack(value.view(bits_of(value.dtype))).view(value.dtype)
    return np.from_dlpack(value)


def _forward_view(library: ArrayLibrary, buffer: Buffer) -> tuple[Any, tuple[int, ...]]:
    """Return the library's view of a buffer, and the axes along which that view is reversed.

    PyTorch takes no negative strides, so every axis of the view runs forwards.
    """
    steps = buffer._region.full_strides()
    axes = tuple(axis for axis, step in enumerate(steps) if step < 0)
    if axes:
        buffer = buffer[tuple(slice(None, None, -1 if step < 0 else 1) for step in steps)]
    return library.module.from_dlpack(buffer), axes


def _read_buffer(library: ArrayLibrary, buffer: Buffer) -> Any:
    """Return a GPU buffer's values as the library's array, perhaps in the buffer's own memory."""
    view, axes = _forward_view(library, buffer)
    return library.module.flip(view, axes) if axes else view


def _write_buffer(library: ArrayLibrary, buffer: Buffer, values: Any) -> None:
    view, axes = _forward_view(library, buffer)
    view[...] = library.module.flip(values, axes) if axes else values


def results_of(library: ArrayLibrary, returned: Any) -> tuple[list[Any], list[Form]]:
    """Check what a model's function has returned, and return the arrays and their forms."""
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    for each in results or [returned]:
        if not library.is_array(each):
            raise TypeError(
                f"the function must return an array of {library.name} or a tuple of them, "
                f"not {name_given(each)}"
            )
    forms = [Form(tuple(each.shape), library.dtype_of(each)) for each in results]
    if any(form.dtype.hasobject for form in forms):
        raise TypeError("the function returned an array of Python objects; give it a numeric dtype")
    return results, forms


def sample(example: NDArray[Any], rows: int | None) -> NDArray[Any]:
    """Return a batch made of the example's own rows, which are sure to suit the function."""
    return example if rows is None else np.resize(example, (rows, *example.shape[1:]))


@contextmanager
def _running(library: ArrayLibrary) -> Iterator[None]:
    """Run the block with gradients off, and on NVIDIA with a stream of aioze's.

    However the block is left, the work that it has queued has ended by then.
    """
    if library.gpu is None:
        try:
            with library.inference():
                yield
        finally:
            wait_for_sycl(None)
        return
    pool = streams_of(library.gpu)
    stream = pool.take()
    try:
        with stream, library.inference():
            yield
    finally:
        try:
            stream.wait()
        finally:
            pool.give_back(stream)


def find_signature(
    library: ArrayLibrary,
    function: Callable[..., Any],
    examples: Sequence[NDArray[Any]],
    batch_sizes: tuple[int, ...],
) -> ModelSignature:
    """Call the function on the examples, to learn the forms of its results.

    Two batch sizes are enough to show whether the results follow the number of rows.
    """
    inputs = tuple(Form(each.shape, each.dtype) for each in examples)
    signature: ModelSignature | None = None
    for rows in batch_sizes[:2] or (None,):
        with _running(library):
            returned = function(*(library.from_numpy(sample(each, rows)) for each in examples))
            _, forms = results_of(library, returned)
        if signature is None:
            gives_tuple = isinstance(returned, tuple | list)
            signature = ModelSignature(inputs, tuple(forms), gives_tuple, batch_sizes)
        signature.check_results(forms, rows)
    assert signature is not None
    return signature


class Caller:
    """Runs a model by calling its function. Unlike a CUDA graph, that needs no padded rows."""

    def __init__(
        self, library: ArrayLibrary, function: Callable[..., Any], signature: ModelSignature
    ) -> None:
        self._library, self._function, self._signature = library, function, signature

    def __call__(
        self, inputs: Sequence[Operand], outs: Sequence[Operand], rows: int | None
    ) -> None:
        library = self._library
        with _running(library):
            results, forms = results_of(library, self._function(*map(self._copy_of, inputs)))
            self._signature.check_results(forms, rows)
            for out, result in zip(outs, results, strict=True):
                if (array := _as_host_array(library, out)) is not None:
                    array[...] = library.to_numpy(result)
                elif isinstance(out, Buffer) and out.size:
                    _write_buffer(library, out, library.packed(result))

    def _copy_of(self, value: Operand) -> Any:
        """Copy an input, since it counts only as read and the function may work in place."""
        library = self._library
        if (array := _as_host_array(library, value)) is not None:
            return library.from_numpy(array)
        assert isinstance(value, Buffer)
        values = _read_buffer(library, value)
        copy = library.module.empty_like(values)
        copy[...] = values
        return library.packed(copy)

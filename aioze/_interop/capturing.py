"""Captures a model's function as CUDA graphs between fixed buffers. All of this blocks."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from .._loop.exiting import delaying_exit, finalizer
from .._loop.workers import in_background
from .._memory.buffer import Buffer
from .._memory.cuda import Gpu
from .calling import results_of, sample
from .cuda_graphs import CudaGraph, capture_lock
from .libraries import ArrayLibrary
from .signature import ModelSignature
from .streams import Stream

_TRIALS = 3
"""How often the function is called before the conclusion that it draws random numbers."""

_spare_streams: defaultdict[Gpu, deque[Stream]] = defaultdict(deque)
"""The streams whose graphs have been destroyed, for later captures."""


def _first_rows(array: Any, rows: int | None) -> Any:
    return array if rows is None else array[:rows]


def _destroy(graphs: dict[int | None, CudaGraph], stream: Stream) -> None:
    with capture_lock, delaying_exit():
        # The stream is spare only after this, since PyTorch frees its workspace with a graph.
        while graphs:
            graphs.popitem()
            time.sleep(0)  # The libraries destroy a graph under the GIL, so give the loop a turn.
    _spare_streams[stream.gpu].append(stream)


class ModelGraphs:
    """A model's CUDA graphs, one for each batch size. They share memory, so one runs at a time.

    No other graph is captured on their stream, because PyTorch keeps cuBLAS's workspace by stream.
    """

    def __init__(
        self, library: ArrayLibrary, function: Callable[..., Any], signature: ModelSignature
    ) -> None:
        assert library.gpu is not None
        self._library, self._signature = library, signature
        self._function = function  # The graphs read its weights.
        self.by_size: dict[int | None, CudaGraph] = {}
        try:
            self._stream = _spare_streams[library.gpu].pop()
        except IndexError:
            self._stream = Stream(library.gpu)

    @finalizer
    def __del__(self) -> None:
        if hasattr(self, "_stream"):  # Destroying takes milliseconds, and this may be the loop.
            in_background(partial(_destroy, self.by_size, self._stream))

    def capture(
        self, examples: Sequence[NDArray[Any]], inputs: Sequence[Buffer], results: Sequence[Buffer]
    ) -> None:
        """Capture the function, or raise why that fails. The buffers hold the largest batch."""
        try:
            with self._stream, self._library.inference():
                view = self._library.module.from_dlpack
                self._capture(examples, list(map(view, inputs)), list(map(view, results)))
        finally:
            self._stream.wait()

    def _capture(
        self, examples: Sequence[NDArray[Any]], inputs: list[Any], results: list[Any]
    ) -> None:
        library = self._library
        # The largest comes first, so that the others fit into its memory.
        sizes: Sequence[int | None] = self._signature.batch_sizes[::-1] or (None,)
        originals = [library.from_numpy(sample(each, sizes[0])) for each in examples]
        capturer = library.capturer()
        for rows in sizes:
            work = partial(self._call_function, inputs, results, rows)
            # Whatever the function builds, tunes or caches must not end up in the graph, so it is
            # called first. Another thread may draw random numbers too, but hardly every time.
            for _ in range(_TRIALS):
                for view, original in zip(inputs, originals, strict=True):
                    view[...] = original
                state = library.random_state()
                work()
                if library.random_state() == state:
                    break
            else:
                raise RuntimeError("it draws random numbers, and a replay would repeat them")
            self._stream.wait()
            self.by_size[rows] = capturer(work)

    def _call_function(self, inputs: list[Any], results: list[Any], rows: int | None) -> None:
        returned = self._function(*(_first_rows(each, rows) for each in inputs))
        arrays, forms = results_of(self._library, returned)
        self._signature.check_results(forms, rows)
        for view, array in zip(results, arrays, strict=True):
            _first_rows(view, rows)[...] = array

"""Runs a model as CUDA graphs. All of this blocks, in a worker thread."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .._loop.exiting import finalizer
from .._memory.buffer import Buffer
from .._memory.cuda import Gpu
from .._memory.host import address_of
from .calling import Operand, on_host, read_buffer, results_of, sample, write_buffer
from .libraries import Library
from .signature import Signature
from .streams import Stream

_spare_streams: defaultdict[Gpu, deque[Stream]] = defaultdict(deque)
"""Those of slots that are gone."""


class Staging(NamedTuple):
    """A slot's pinned arrays, each large enough for the largest batch."""

    inputs: list[NDArray[Any]]
    results: list[NDArray[Any]]


class _Graph(NamedTuple):
    replay: Callable[[], object]
    results: list[Any]


def _head(array: Any, rows: int | None) -> Any:
    return array if rows is None else array[:rows]


class Slot:
    """All that one replay needs to itself: a stream, memory, and a graph for each batch size.

    No other graph is recorded on its stream, because PyTorch keeps cuBLAS's workspace by stream.
    """

    def __init__(self, library: Library, signature: Signature, staging: Staging) -> None:
        assert library.gpu is not None
        self._library, self._signature, self._staging = library, signature, staging
        self._graphs: dict[int | None, _Graph] = {}
        self._inputs: list[Any] = []
        self._spare = _spare_streams[library.gpu]
        try:
            self._stream = self._spare.pop()
        except IndexError:
            self._stream = Stream(library.gpu)

    @finalizer
    def __del__(self) -> None:
        self._graphs.clear()  # First, since PyTorch frees the stream's workspace with a graph.
        if hasattr(self, "_stream"):
            self._spare.append(self._stream)

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with self._stream.current():
                yield
        finally:
            self._stream.wait()

    def record(self, function: Callable[..., Any], examples: Sequence[NDArray[Any]]) -> None:
        library = self._library
        # The largest comes first, so that the others fit into its memory.
        sizes: Sequence[int | None] = self._signature.batch_sizes[::-1] or (None,)
        with self._running(), library.inference():
            originals = [library.from_numpy(sample(each, sizes[0])) for each in examples]
            self._inputs = [library.module.empty_like(each) for each in originals]
            recorder = library.recorder()
            for rows in sizes:
                work = partial(self._call, function, rows)
                self._restore(originals)
                work()  # Whatever it builds, tunes or caches must not end up in the graph.
                self._restore(originals)
                self._stream.wait()
                self._graphs[rows] = graph = _Graph(*recorder(work))
                graph.replay()  # The first replay uploads the graph.

    def _restore(self, originals: list[Any]) -> None:
        """The function may have changed its inputs."""
        for own, original in zip(self._inputs, originals, strict=True):
            own[...] = original

    def _call(self, function: Callable[..., Any], rows: int | None) -> list[Any]:
        returned = function(*(_head(each, rows) for each in self._inputs))
        results, forms = results_of(self._library, returned)
        self._signature.check_results(forms, rows)
        return [self._library.packed(each) for each in results]

    def run(self, inputs: Sequence[Operand], outs: Sequence[Operand], rows: int | None) -> None:
        size = self._signature.padded(rows)
        graph = self._graphs[size]
        downloads = []
        with self._running():
            for value, own, pinned in zip(inputs, self._inputs, self._staging.inputs, strict=True):
                self._load(value, own, _head(pinned, rows), rows)
                if size != rows:  # Or else an earlier request's rows would be there.
                    own[rows:size] = 0
            graph.replay()
            for out, own, pinned in zip(outs, graph.results, self._staging.results, strict=True):
                if (array := on_host(self._library, out)) is not None:
                    self._copy(address_of(pinned), self._library.address_of(own), array.nbytes)
                    downloads.append((array, _head(pinned, rows)))
                elif isinstance(out, Buffer) and out.size:
                    write_buffer(self._library, out, _head(own, rows))
        for array, pinned in downloads:
            array[...] = pinned

    def _load(self, value: Operand, own: Any, pinned: NDArray[Any], rows: int | None) -> None:
        if (array := on_host(self._library, value)) is not None:
            pinned[...] = array
            self._copy(self._library.address_of(own), address_of(pinned), pinned.nbytes)
        elif isinstance(value, Buffer) and value.size:
            _head(own, rows)[...] = read_buffer(self._library, value)

    def _copy(self, dst: int, src: int, nbytes: int) -> None:
        self._stream.gpu.copy(self._stream.handle, dst, src, nbytes)


class Replayer:
    """As many threads as it has slots may call it at once."""

    def __init__(
        self,
        library: Library,
        function: Callable[..., Any],
        signature: Signature,
        examples: Sequence[NDArray[Any]],
        stagings: Sequence[Staging],
    ) -> None:
        """It records a slot for each staging, and raises whatever keeps it from that."""
        self._function = function  # The graphs read its weights.
        self._free: SimpleQueue[Slot] = SimpleQueue()
        for staging in stagings:
            slot = Slot(library, signature, staging)
            slot.record(function, examples)
            self._free.put(slot)

    def __call__(
        self, inputs: Sequence[Operand], outs: Sequence[Operand], rows: int | None
    ) -> None:
        slot = self._free.get()
        try:
            slot.run(inputs, outs, rows)
        finally:
            self._free.put(slot)

"""Records CUDA graphs through PyTorch and CuPy, whose allocators must know of the recording."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias


class Recorded(NamedTuple):
    handle: int
    """CUDA's, for a graph that has yet to be instantiated."""
    owner: object
    """What keeps the graph and its memory."""


Recorder: TypeAlias = Callable[[Callable[[], object]], Recorded]
"""Records a function's work on the current stream."""

one_at_a_time = threading.Lock()
"""PyTorch allows one capture in a process, and no graph to be destroyed meanwhile."""
_unfinished: list[object] = []
"""PyTorch's graphs whose capture has failed. Its allocators may still point to them."""


def torch_recorder(torch: Any) -> Recorder:
    return partial(_record_torch, torch, torch.cuda.graph_pool_handle())


def _record_torch(torch: Any, pool: object, work: Callable[[], object]) -> Recorded:
    # `torch.cuda.graph` would synchronize the device, and the global mode would forbid other
    # threads to allocate. Either would hold up or fail the requests that are in flight.
    if not hasattr(torch.cuda.CUDAGraph, "raw_cuda_graph"):
        raise RuntimeError(f"that needs PyTorch 2.8 or later, and this is {torch.__version__}")
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with one_at_a_time:
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):  # The function's own error tells the cause.
                _end_torch_capture(torch, graph, pool)
            raise
        _end_torch_capture(torch, graph, pool)
    return Recorded(graph.raw_cuda_graph(), graph)


def _end_torch_capture(torch: Any, graph: Any, pool: object) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # Some releases stop halfway here. Their allocator then still serves the capture, and their
        # random generator refuses all work until some capture has ended well.
        _unfinished.append(graph)
        with suppress(AttributeError, RuntimeError):  # The other releases have done this.
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        scratch, trivial = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        trivial.capture_begin(capture_error_mode="thread_local")
        try:
            scratch.zero_()
        finally:
            trivial.capture_end()
        raise


def cupy_recorder(cupy: Any) -> Recorder:
    return partial(_record_cupy, cupy)


def _record_cupy(cupy: Any, work: Callable[[], object]) -> Recorded:
    # The default pool would give the graph's temporary arrays to other work between replays.
    pool, stream = cupy.cuda.MemoryPool(), cupy.cuda.get_current_stream()
    with one_at_a_time, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()  # Its mode is relaxed, which lets the pool grow.
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):  # The function's own error tells the cause.
                stream.end_capture()
            raise
        graph = stream.end_capture()
    return Recorded(graph.graph, (graph, pool))

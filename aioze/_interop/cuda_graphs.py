"""Captures CUDA graphs through PyTorch and CuPy, whose allocators must know of the capture."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias


class CudaGraph(NamedTuple):
    handle: int
    """CUDA's handle of the graph, which has yet to be instantiated."""
    owner: object
    """What keeps the graph and its memory alive."""


Capturer: TypeAlias = Callable[[Callable[[], object]], CudaGraph]
"""Captures the work that a function queues on the current stream."""

capture_lock = threading.Lock()
"""PyTorch allows one capture in a process, and no graph to be destroyed meanwhile."""
_failed_graphs: list[object] = []
"""PyTorch's graphs whose capture has failed. They are kept, as its allocators may point to them."""


def torch_capturer(torch: Any) -> Capturer:
    return partial(_capture_torch, torch, torch.cuda.graph_pool_handle())


def _capture_torch(torch: Any, pool: object, work: Callable[[], object]) -> CudaGraph:
    # `torch.cuda.graph` would synchronize the device, and the global mode would forbid other
    # threads to allocate. Either would hold up or fail the requests that are in flight.
    if not hasattr(torch.cuda.CUDAGraph, "raw_cuda_graph"):
        raise RuntimeError(f"that needs PyTorch 2.8 or later, and this is {torch.__version__}")
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with capture_lock:
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):  # The function's own error tells the cause.
                _end_torch_capture(torch, graph, pool)
            raise
        _end_torch_capture(torch, graph, pool)
    return CudaGraph(graph.raw_cuda_graph(), graph)


def _end_torch_capture(torch: Any, graph: Any, pool: object) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # Some releases of PyTorch stop halfway here. Their allocator then still serves the capture,
        # and their random generator refuses all work until some capture has succeeded.
        _failed_graphs.append(graph)
        with suppress(AttributeError, RuntimeError):  # The other releases have done this.
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        scratch, trivial = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        trivial.capture_begin(capture_error_mode="thread_local")
        try:
            scratch.zero_()
        finally:
            trivial.capture_end()
        raise


def cupy_capturer(cupy: Any) -> Capturer:
    return partial(_capture_cupy, cupy)


def _capture_cupy(cupy: Any, work: Callable[[], object]) -> CudaGraph:
    # The default pool would give the graph's temporary arrays to other work between replays.
    pool, stream = cupy.cuda.MemoryPool(), cupy.cuda.get_current_stream()
    with capture_lock, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()  # Its mode is relaxed, which lets the pool grow.
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):  # The function's own error tells the cause.
                stream.end_capture()
            raise
        graph = stream.end_capture()
    return CudaGraph(graph.graph, (graph, pool))

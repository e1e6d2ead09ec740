"""The search service on CuPy with `to_thread`: the same routes, batcher and kernels.

python benchmarks/search_peer.py embeddings.npy MAX_BATCH MAX_IN_FLIGHT
"""

import asyncio
import re
import sys
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "examples" / "search_service"))

import embeddings
import numpy as np
from embeddings import BLOCK, GROUP, TILE, Hits, Query
from routes import Limits
from server import run, serve

AS_CUDA = {
    r"\bkernel void": 'extern "C" __global__ void',
    r"\bstatic void": "__device__ void",
    r"\blocal (?=\w+ \w+\[)": "__shared__ ",
    r"\b(global|local) ": "",
    r"get_local_id\(0\)": "threadIdx.x",
    r"get_group_id\(0\)": "blockIdx.x",
    r"barrier\(.*?\)": "__syncthreads()",
}


def cuda_source() -> str:
    """Return the example's OpenCL C kernels, rewritten as CUDA C."""
    source = embeddings.KERNELS
    for pattern, replacement in AS_CUDA.items():
        source = re.sub(pattern, replacement, source)
    return source


class CuPyIndex:
    """Stands in for the example's `DeviceIndex`. Each worker thread has its own stream."""

    name = "CuPy"

    def __init__(self, path: Path, max_batch: int) -> None:
        import cupy

        self._cupy = cupy
        self._max_batch = max_batch
        self._thread = threading.local()
        source = embeddings.load(path)
        self.rows, self.dims = source.shape
        module = cupy.RawModule(code=cuda_source(), options=embeddings.OPTIONS)
        self._kernels = [module.get_function(name) for name in ("score", "find_peaks", "top_k")]
        blocks = embeddings.divide_up(self.rows, BLOCK)
        self._matrix = cupy.empty((blocks, self.dims, BLOCK), np.float32)
        for block in range(blocks):
            self._matrix[block].set(embeddings.read_block(source, block))
        cupy.cuda.Device().synchronize()

    def is_lost(self) -> bool:
        return False

    def device_bytes(self) -> int:
        return int(self._cupy.get_default_memory_pool().total_bytes())

    async def search(self, queries: list[Query]) -> list[Hits]:
        return await asyncio.to_thread(self._search, queries)

    def _search(self, queries: list[Query]) -> list[Hits]:
        cupy = self._cupy
        score, find_peaks, top_k = self._kernels
        count = len(queries)
        k = max(query.k for query in queries)
        blocks = len(self._matrix)
        if not hasattr(self._thread, "stream"):
            self._thread.stream = cupy.cuda.Stream(non_blocking=True)
        with self._thread.stream:
            vectors = cupy.asarray(embeddings.pack(queries))
            scores = cupy.empty((self._max_batch, blocks, BLOCK), np.float32)
            peaks = cupy.empty((self._max_batch, blocks), np.float32)
            ids, best = cupy.empty((count, k), np.int32), cupy.empty((count, k), np.float32)
            groups = len(vectors) // TILE * blocks
            sizes = map(np.int32, (self.rows, blocks, self.dims, count))
            score((groups,), (GROUP,), (self._matrix, vectors, scores, *sizes))
            find_peaks((count * blocks,), (GROUP,), (scores, peaks))
            top_k((count,), (GROUP,), (scores, peaks, ids, best, np.int32(blocks), np.int32(k)))
            self._thread.stream.synchronize()  # This wait is known to release the GIL.
            return embeddings.unpack(queries, ids.get(), best.get())


if __name__ == "__main__":
    limits = Limits(max_batch=int(sys.argv[2]), max_in_flight=int(sys.argv[3]))
    run(serve(CuPyIndex(Path(sys.argv[1]), limits.max_batch), limits, "127.0.0.1", 0))

"""The matrix on a device, and the search of a batch of queries."""

import asyncio
from pathlib import Path
from typing import NamedTuple

import numpy as np
from embeddings import (
    BLOCK,
    GROUP,
    KERNELS,
    OPTIONS,
    TILE,
    Hits,
    Query,
    divide_up,
    load,
    pack,
    read_block,
    unpack,
)

import aioze
from aioze.serving import pipeline


class SharedMatrix(NamedTuple):
    """What another process needs in order to search the same copy."""

    handle: aioze.SharedHandle[aioze.Buffer]
    rows: int


class DeviceIndex:
    """A matrix on a device, as [block][dimension][row], and the kernels that search it."""

    def __init__(
        self,
        device: aioze.Device,
        kernels: aioze.Module,
        matrix: aioze.Buffer,
        rows: int,
        max_batch: int,
    ) -> None:
        self.name = device.info.name
        self.rows, self.dims = rows, matrix.shape[1]
        self._device, self._matrix, self._max_batch = device, matrix, max_batch
        self._kernels = kernels["score"], kernels["find_peaks"], kernels["top_k"]

    @classmethod
    async def load(
        cls, device: aioze.Device, path: Path, max_batch: int, shareable: bool = False
    ) -> "DeviceIndex":
        source = await asyncio.to_thread(load, path)
        rows, dims = source.shape
        blocks = divide_up(rows, BLOCK)
        matrix = await device.empty((blocks, dims, BLOCK), np.float32, shareable=shareable)

        async def upload(block: int) -> None:
            await device.memcpy(matrix[block], await asyncio.to_thread(read_block, source, block))

        async with pipeline(upload, range(blocks)) as uploads:
            async for _ in uploads:
                pass
        kernels = await device.compile(KERNELS, options=OPTIONS)
        return cls(device, kernels, matrix, rows, max_batch)

    @classmethod
    async def attach(
        cls, device: aioze.Device, shared: SharedMatrix, max_batch: int
    ) -> "DeviceIndex":
        matrix = await device.attach(shared.handle)
        kernels = await device.compile(KERNELS, options=OPTIONS)
        return cls(device, kernels, matrix, shared.rows, max_batch)

    def share(self) -> SharedMatrix:
        return SharedMatrix(self._matrix.share(), self.rows)

    def is_lost(self) -> bool:
        return self._device.stats().lost

    def device_bytes(self) -> int:
        stats = self._device.stats()
        return stats.bytes_in_use + stats.bytes_cached

    async def search(self, queries: list[Query]) -> list[Hits]:
        device, blocks = self._device, self._matrix.shape[0]
        score, find_peaks, top_k = self._kernels
        count, k = len(queries), max(query.k for query in queries)
        packed = pack(queries)
        with (
            await device.empty(packed.shape, np.float32) as vectors,
            # These two are sized for a full batch, so that every batch reuses the pool's memory.
            await device.empty((self._max_batch, blocks, BLOCK), np.float32) as scores,
            await device.empty((self._max_batch, blocks), np.float32) as peaks,
            await device.empty((count, k), np.int32) as ids,
            await device.empty((count, k), np.float32) as best,
        ):
            queue = device.queue(ordered=True)
            queue.memcpy(vectors, packed)
            groups = len(packed) // TILE * blocks
            sizes = self.rows, blocks, self.dims, count
            queue.launch(score, groups * GROUP, self._matrix, vectors, scores, *sizes, group=GROUP)
            queue.launch(find_peaks, count * blocks * GROUP, scores, peaks, group=GROUP)
            queue.launch(top_k, count * GROUP, scores, peaks, ids, best, blocks, k, group=GROUP)
            found, similarities = queue.to_host(ids), queue.to_host(best)
            try:
                await queue.drain()
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None  # The later failures follow from it.
        return unpack(queries, found.result(), similarities.result())

"""What every library in the benchmark must be able to do, and how aioze does it."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._device.device import Device
from .._memory.buffer import Buffer
from .._programs.module import Module

Words: TypeAlias = NDArray[np.uint32]
Role: TypeAlias = Literal["aioze", "floor", "peer", "spinning", "blocking"]
"""A spinning poll and a blocking wait are references: neither is a way to share a loop."""

# `work` counts its launches in x[0]. The chain of multiplications cannot be optimized away.
_KERNELS = """
KERNEL void empty() {}
KERNEL void work(GLOBAL unsigned *x, long rounds) {
    unsigned state = x[1];
    for (long i = 0; i < rounds; i++) state = state * state + 12345u;
    x[0] += 1;
    x[1] = state;
}
KERNEL void twice(GLOBAL unsigned *x) { x[INDEX] *= 2; }
"""
OPENCL = (
    _KERNELS.replace("KERNEL", "kernel")
    .replace("GLOBAL", "global")
    .replace("INDEX", "get_global_id(0)")
)
CUDA = (
    _KERNELS.replace("KERNEL", 'extern "C" __global__')
    .replace("GLOBAL", "")
    .replace("INDEX", "blockIdx.x * blockDim.x + threadIdx.x")
)
GROUP = 256
"""The work-items in a group of `twice`."""


class Channel(Protocol):
    """One task's way to a device. What two channels do is unrelated."""

    def empty(self) -> Awaitable[object]: ...
    def work(self, buffer: Any, rounds: int) -> Awaitable[object]: ...

    def work_often(self, buffer: Any, count: int) -> Awaitable[object]:
        """Launch many times in order, with one wait."""

    def graph(self, buffer: Any, count: int) -> Callable[[], Awaitable[object]] | None:
        """Record that many launches, and return what replays them; None if it has no graphs."""

    def upload(self, buffer: Any, array: Words, pinned: bool) -> Awaitable[object]: ...
    def download(self, array: Words, buffer: Any, pinned: bool) -> Awaitable[object]: ...

    def chain(self, buffer: Any, source: Words, target: Words, rounds: int) -> Awaitable[object]:
        """Submit an upload, `work` and a download, all before this returns."""


class Named(Protocol):
    name: str
    role: Role


class Requester(Named, Protocol):
    def request(self, data: Words) -> Awaitable[Words]:
        """Allocate, upload, launch `twice`, download to a new array, and free."""


class Contender(Named, Protocol):
    polls: bool
    """Whether it hears of an end by asking the device from the loop."""
    runs_long: bool
    """Whether its `work` takes any number of rounds."""
    max_pageable: int

    def channel(self, apart: bool = False) -> Channel:
        """With `apart`, it has a queue of its own even where tasks usually share one."""

    async def zeros(self, nbytes: int) -> Any: ...
    async def pinned(self, nbytes: int) -> Words: ...


class Aioze:
    """With default settings, through the public API alone."""

    name = "aioze"
    role: Role = "aioze"
    polls = runs_long = True
    max_pageable = 1 << 62

    def __init__(self, device: Device, module: Module) -> None:
        self.device = device
        self.empty_kernel, self.work_kernel = module["empty"], module["work"]
        self.module, self._twice = module, module["twice"]

    def channel(self, apart: bool = False) -> Channel:
        return self

    async def zeros(self, nbytes: int) -> Buffer:
        return await self.device.zeros(nbytes // 4, np.uint32)

    async def pinned(self, nbytes: int) -> Words:
        return (await self.device.empty(nbytes // 4, np.uint32, kind="host")).numpy()

    def empty(self) -> Awaitable[object]:
        return self.device.launch(self.empty_kernel, 1)

    def work(self, buffer: Buffer, rounds: int) -> Awaitable[object]:
        return self.device.launch(self.work_kernel, 1, buffer, rounds)

    def work_often(self, buffer: Buffer, count: int) -> Awaitable[object]:
        queue, kernel = self.device.queue(ordered=True), self.work_kernel
        for _ in range(count - 1):
            queue.launch(kernel, 1, buffer, 0)
        return queue.launch(kernel, 1, buffer, 0)

    def graph(self, buffer: Buffer, count: int) -> Callable[[], Awaitable[object]]:
        graph = self.device.graph()
        for _ in range(count):
            graph.launch(self.work_kernel, 1, buffer, 0)
        return graph.replay

    def upload(self, buffer: Buffer, array: Words, pinned: bool) -> Awaitable[object]:
        return self.device.memcpy(buffer, array)

    def download(self, array: Words, buffer: Buffer, pinned: bool) -> Awaitable[object]:
        return self.device.memcpy(array, buffer)

    def chain(self, buffer: Buffer, source: Words, target: Words, rounds: int) -> Awaitable[object]:
        queue = self.device.queue()
        queue.memcpy(buffer, source)
        queue.launch(self.work_kernel, 1, buffer, rounds)
        return queue.memcpy(target, buffer)

    async def request(self, data: Words) -> Words:
        device = self.device
        with await device.from_host(data) as x:
            device.launch(self._twice, x.size, x, group=GROUP)
            return await device.to_host(x)

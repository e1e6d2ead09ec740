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
"""What a row stands for. A peer that spins or blocks is only a reference, since an application
could not share its loop with it."""

NO_LIMIT = 1 << 62

# `work` counts its launches in x[0], and takes a time in proportion to its iterations, because no
# compiler can shorten its chain of multiplications.
_KERNELS = """
KERNEL void empty() {}
KERNEL void work(GLOBAL unsigned *x, long iterations) {
    unsigned state = x[1];
    for (long i = 0; i < iterations; i++) state = state * state + 12345u;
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
COUNTER_BYTES = 8
"""The size of the buffer that `work` takes."""
GROUP = 256
"""The work-items in a group of `twice`."""


class Client(Protocol):
    """One task's way to submit work. The work of two clients is unrelated.

    Each method returns something to await, which ends when the work has. `empty` and `work` launch
    one work-item of the kernels of those names.
    """

    def empty(self) -> Awaitable[object]: ...
    def work(self, buffer: Any, iterations: int) -> Awaitable[object]: ...

    def work_many(self, buffer: Any, count: int) -> Awaitable[object]:
        """Launch `work` that many times in order, with one wait for all."""

    def graph(self, buffer: Any, count: int) -> Callable[[], Awaitable[object]] | None:
        """Record that many launches of `work`, and return a function that replays them.

        The result is None if the library has no graphs.
        """

    def upload(self, buffer: Any, array: Words, pinned: bool) -> Awaitable[object]: ...
    def download(self, array: Words, buffer: Any, pinned: bool) -> Awaitable[object]: ...

    def chain(
        self, buffer: Any, source: Words, target: Words, iterations: int
    ) -> Awaitable[object]:
        """Submit an upload, `work` and a download, all before this returns."""


class Named(Protocol):
    """Whatever gets a row in the results."""

    name: str
    role: Role


class Requester(Named, Protocol):
    """A library that serves whole requests, written as its users would write them."""

    def request(self, data: Words) -> Awaitable[Words]:
        """Allocate, upload, launch `twice`, download to a new array, and free."""


class Contender(Named, Protocol):
    """A library with one way to wait for its device."""

    polls: bool
    """Whether it learns that work has ended by asking the device from the loop."""
    takes_iterations: bool
    """Whether its `work` obeys the number of iterations, and so can stand for a long kernel."""
    max_pageable: int
    """The most bytes that it can copy to or from pageable memory."""

    def client(self, own_queue: bool = False) -> Client:
        """Return a client. With `own_queue`, its queue is not shared even where that is usual."""

    async def zeros(self, nbytes: int) -> Any: ...
    async def pinned(self, nbytes: int) -> Words: ...


class Aioze:
    """aioze as a contender, with default settings and through the public API alone.

    It is also its own `Client` and `Requester`.
    """

    name = "aioze"
    role: Role = "aioze"
    polls = takes_iterations = True
    max_pageable = NO_LIMIT

    def __init__(self, device: Device, module: Module) -> None:
        self.device = device
        self.module = module
        self.empty_kernel = module["empty"]
        self.work_kernel = module["work"]
        self._twice = module["twice"]

    def client(self, own_queue: bool = False) -> Client:
        return self

    async def zeros(self, nbytes: int) -> Buffer:
        return await self.device.zeros(nbytes // 4, np.uint32)

    async def pinned(self, nbytes: int) -> Words:
        return (await self.device.empty(nbytes // 4, np.uint32, kind="host")).numpy()

    def empty(self) -> Awaitable[object]:
        return self.device.launch(self.empty_kernel, 1)

    def work(self, buffer: Buffer, iterations: int) -> Awaitable[object]:
        return self.device.launch(self.work_kernel, 1, buffer, iterations)

    def work_many(self, buffer: Buffer, count: int) -> Awaitable[object]:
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

    def chain(
        self, buffer: Buffer, source: Words, target: Words, iterations: int
    ) -> Awaitable[object]:
        queue = self.device.queue()
        queue.memcpy(buffer, source)
        queue.launch(self.work_kernel, 1, buffer, iterations)
        return queue.memcpy(target, buffer)

    async def request(self, data: Words) -> Words:
        device = self.device
        with await device.from_host(data) as x:
            device.launch(self._twice, x.size, x, group=GROUP)
            return await device.to_host(x)

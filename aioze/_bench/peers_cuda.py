"""The peers on an NVIDIA GPU. Each has one stream for each task, and reuses its events."""

import asyncio
import copy
import ctypes
from collections.abc import Awaitable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._discovery.info import DeviceInfo
from .contender import CUDA, GROUP, Words
from .peers import WaysToWait, from_callback

_ONE = (1,)
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2  # values of cudaMemcpyKind


def _ordinal(info: DeviceInfo) -> int:
    return int(info.id.partition(":")[2])


class _CudaLibrary:
    """The defaults of a `PeerLibrary` on CUDA."""

    takes_iterations = True
    stages_downloads = True

    def synchronize(self, stream: Any) -> None:
        stream.synchronize()

    def waits(self) -> WaysToWait:
        return {"to_thread": ("peer", None)}


class CuPyPeer(_CudaLibrary):
    """CuPy as a `JobLibrary`. It is the only peer that also has graphs."""

    def __init__(self, info: DeviceInfo) -> None:
        import cupy

        self.name = "CuPy"
        self._cupy = cupy
        self._ordinal = _ordinal(info)
        cupy.cuda.Device(self._ordinal).use()
        module = cupy.RawModule(code=CUDA)
        # These are the bare functions, which skip the argument handling of a RawKernel.
        self._empty, self._work = (module.get_function(n).kernel for n in ("empty", "work"))
        self._twice = module.get_function("twice")
        self._copy = cupy.cuda.runtime.memcpyAsync
        self._events: dict[int, Any] = {}

    def stream(self) -> Any:
        stream = self._cupy.cuda.Stream(non_blocking=True)
        self._events[stream.ptr] = self._cupy.cuda.Event(disable_timing=True)
        return stream

    def zeros(self, nbytes: int) -> Any:
        array = self._cupy.zeros(nbytes // 4, np.uint32)
        self._cupy.cuda.Device().synchronize()
        return array

    def pinned(self, nbytes: int) -> Words:
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(nbytes), np.uint32, nbytes // 4)

    def empty(self, stream: Any) -> None:
        self._empty(_ONE, _ONE, (), 0, stream)

    def work(self, stream: Any, buffer: Any, iterations: int) -> None:
        self._work(_ONE, _ONE, (buffer, iterations), 0, stream)

    def capture(self, stream: Any, buffer: Any, count: int) -> Any:
        """Record that many launches in a CUDA graph, and return its `launch` method."""
        stream.begin_capture()
        for _ in range(count):
            self.work(stream, buffer, 0)
        graph = stream.end_capture()
        graph.upload(stream)
        return graph.launch

    def upload(self, stream: Any, buffer: Any, array: Words) -> None:
        self._copy(buffer.data.ptr, array.ctypes.data, array.nbytes, _HOST_TO_DEVICE, stream.ptr)

    def download(self, stream: Any, array: Words, buffer: Any) -> None:
        self._copy(array.ctypes.data, buffer.data.ptr, array.nbytes, _DEVICE_TO_HOST, stream.ptr)

    def own_stream(self) -> Any:
        return self.stream()

    def chain(
        self, stream: Any, buffer: Any, source: Words, target: Words, iterations: int
    ) -> None:
        self.upload(stream, buffer, source)
        self.work(stream, buffer, iterations)
        self.download(stream, target, buffer)

    def request(self, data: Words) -> Words:
        cupy = self._cupy
        if self._ordinal:  # A new thread starts on the first GPU.
            cupy.cuda.Device(self._ordinal).use()
        with cupy.cuda.Stream.ptds:  # each thread's own stream
            x = cupy.asarray(data)
            self._twice((x.size // GROUP,), (GROUP,), (x,))
            result: Words = x.get()
        return result

    async def _poll(self, pause: float, stream: Any) -> None:
        event = self._events[stream.ptr]
        event.record(stream)
        while not event.done:
            await asyncio.sleep(pause)

    async def _block(self, stream: Any) -> None:
        stream.synchronize()

    def waits(self) -> WaysToWait:
        def callback(stream: Any) -> Awaitable[object]:
            return from_callback(lambda resolve: stream.launch_host_func(resolve, None))

        return {
            "to_thread": ("peer", None),
            "host callback": ("peer", callback),
            "event polling": ("peer", partial(self._poll, 50e-6)),
            "sleep(0) poll": ("spinning", partial(self._poll, 0)),
            "blocking synchronize": ("blocking", self._block),
        }


class _NumbaStream(NamedTuple):
    """The two kernels as configured for one stream, and the function that awaits that stream."""

    empty: Any
    work: Any
    async_done: Any


class NumbaPeer(_CudaLibrary):
    """Numba as a peer. Its kernels are Python functions, and its `work` only counts."""

    def __init__(self, info: DeviceInfo) -> None:
        if not hasattr(np, "row_stack"):  # NumPy 2.5 dropped this alias, and Numba looks it up.
            vars(np)["row_stack"] = np.vstack
        from numba import config, cuda

        def empty() -> None:
            pass

        def work(x: Any, iterations: int) -> None:
            x[0] += 1

        self.name = "Numba"
        self.takes_iterations = False
        self._cuda = cuda
        config.CUDA_LOW_OCCUPANCY_WARNINGS = 0
        cuda.select_device(_ordinal(info))
        self._kernels = cuda.jit("void()")(empty), cuda.jit("void(uint32[::1], int64)")(work)
        self._of_stream: dict[int, _NumbaStream] = {}
        """By the `id` of the stream."""

    def stream(self) -> Any:
        stream = self._cuda.stream()
        waiter = copy.copy(stream)
        if not hasattr(stream.handle, "value"):  # In some releases, async_done fails without it.
            waiter.handle = ctypes.c_void_p(int(stream.handle))
        empty, work = (kernel[1, 1, stream] for kernel in self._kernels)
        self._of_stream[id(stream)] = _NumbaStream(empty, work, waiter.async_done)
        return stream

    def zeros(self, nbytes: int) -> Any:
        return self._cuda.to_device(np.zeros(nbytes // 4, np.uint32))

    def pinned(self, nbytes: int) -> Words:
        array: Words = self._cuda.pinned_array(nbytes // 4, np.uint32)
        return array

    def empty(self, stream: Any) -> None:
        self._of_stream[id(stream)].empty()

    def work(self, stream: Any, buffer: Any, iterations: int) -> None:
        self._of_stream[id(stream)].work(buffer, iterations)

    def upload(self, stream: Any, buffer: Any, array: Words) -> None:
        self._cuda.driver.host_to_device(buffer, array, array.nbytes, stream)

    def download(self, stream: Any, array: Words, buffer: Any) -> None:
        self._cuda.driver.device_to_host(array, buffer, array.nbytes, stream)

    def waits(self) -> WaysToWait:
        return {"async_done": ("peer", lambda stream: self._of_stream[id(stream)].async_done())}


class PyTorchPeer(_CudaLibrary):
    """PyTorch as a peer. It runs no kernel of ours, so its own smallest ones stand in."""

    def __init__(self, info: DeviceInfo) -> None:
        import torch

        self.name = "PyTorch"
        self.takes_iterations = False
        self._torch = torch
        self._device = torch.device("cuda", _ordinal(info))
        torch.cuda.set_device(self._device)

    def stream(self) -> Any:
        return self._torch.cuda.Stream()

    def zeros(self, nbytes: int) -> Any:
        tensor = self._torch.zeros(nbytes // 4, dtype=self._torch.int32, device=self._device)
        self._torch.cuda.synchronize()
        return tensor

    def pinned(self, nbytes: int) -> Words:
        tensor = self._torch.empty(nbytes // 4, dtype=self._torch.int32, pin_memory=True)
        array: Words = tensor.numpy().view(np.uint32)
        return array

    def empty(self, stream: Any) -> None:
        self._torch.cuda.set_stream(stream)
        self._torch.cuda._sleep(0)

    def work(self, stream: Any, buffer: Any, iterations: int) -> None:
        self._torch.cuda.set_stream(stream)
        buffer.add_(1)

    def upload(self, stream: Any, buffer: Any, array: Words) -> None:
        self._torch.cuda.set_stream(stream)
        buffer.copy_(self._torch.from_numpy(array.view(np.int32)), non_blocking=True)

    def download(self, stream: Any, array: Words, buffer: Any) -> None:
        self._torch.cuda.set_stream(stream)
        self._torch.from_numpy(array.view(np.int32)).copy_(buffer, non_blocking=True)


class CudaCorePeer(_CudaLibrary):
    """NVIDIA's cuda.core as a peer."""

    def __init__(self, info: DeviceInfo) -> None:
        from cuda import core
        from cuda.bindings import driver

        self.name = "cuda.core"
        self._core, self._driver = core, driver
        self._device = core.Device(_ordinal(info))
        self._device.set_current()
        options = core.ProgramOptions(arch=f"sm_{self._device.arch}")
        code = core.Program(CUDA, "c++", options).compile("cubin")
        self._empty, self._work = code.get_kernel("empty"), code.get_kernel("work")
        self._config = core.LaunchConfig(grid=1, block=1)
        self._setup = self.stream()

    def stream(self) -> Any:
        return self._device.create_stream()

    def zeros(self, nbytes: int) -> Any:
        buffer = self._device.allocate(nbytes, stream=self._setup)
        buffer.fill(0, stream=self._setup)
        self._setup.sync()
        return buffer

    def pinned(self, nbytes: int) -> Words:
        buffer = self._core.LegacyPinnedMemoryResource().allocate(nbytes)
        memory: Any = (ctypes.c_uint32 * (nbytes // 4)).from_address(int(buffer.handle))
        memory.owner = buffer  # The array then keeps the buffer alive.
        return np.frombuffer(memory, np.uint32)

    def empty(self, stream: Any) -> None:
        self._core.launch(stream, self._config, self._empty)

    def work(self, stream: Any, buffer: Any, iterations: int) -> None:
        self._core.launch(stream, self._config, self._work, buffer, np.int64(iterations))

    def upload(self, stream: Any, buffer: Any, array: Words) -> None:
        self._driver.cuMemcpyAsync(
            int(buffer.handle), array.ctypes.data, array.nbytes, stream.handle
        )

    def download(self, stream: Any, array: Words, buffer: Any) -> None:
        self._driver.cuMemcpyAsync(
            array.ctypes.data, int(buffer.handle), array.nbytes, stream.handle
        )

    def synchronize(self, stream: Any) -> None:
        stream.sync()


LIBRARIES = {
    "cupy": CuPyPeer,
    "numba": NumbaPeer,
    "torch": PyTorchPeer,
    "cuda.core": CudaCorePeer,
}

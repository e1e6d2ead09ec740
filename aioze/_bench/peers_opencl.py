"""The peers on the CPU and on an Intel GPU. On the CPU they use the runtime that aioze does."""

import asyncio
import ctypes
import os
import threading
import warnings
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _environment
from .._discovery.info import DeviceInfo
from .._programs import toolchain
from .contender import GROUP, OPENCL, Words
from .peers import WaysToWait, from_callback

_ONE = (1,)


@dataclass(slots=True)
class _OpenCLStream:
    """A queue, and the latest event that one task has put in it.

    Both libraries wait on events, so tasks can share one queue.
    """

    queue: Any
    event: Any = None
    upload: Any = None
    """The event of a chain's upload. If it were dropped, PyOpenCL would wait for that copy."""


def _use_our_cpu_runtime(info: DeviceInfo) -> None:
    """On the CPU, make the peers load the OpenCL runtime that aioze's driver uses."""
    runtime = _environment.path("AIOZE_OPENCL_RUNTIME") or toolchain.cpu_runtime()
    if runtime and info.id.startswith("cpu"):
        os.environ["OCL_ICD_VENDORS"] = os.environ["OCL_ICD_FILENAMES"] = runtime


class _OpenCLLibrary:
    """The defaults of a `PeerLibrary` on OpenCL."""

    takes_iterations = True
    stages_downloads = False
    _queue: Any

    def stream(self) -> _OpenCLStream:
        return _OpenCLStream(self._queue)

    def synchronize(self, stream: _OpenCLStream) -> None:
        stream.event.wait()


class PyOpenCLPeer(_OpenCLLibrary):
    """PyOpenCL as a `JobLibrary`."""

    def __init__(self, info: DeviceInfo) -> None:
        _use_our_cpu_runtime(info)
        import pyopencl as cl

        self.name = "PyOpenCL"
        self._cl = cl
        kind = cl.device_type.CPU if info.id.startswith("cpu") else cl.device_type.GPU
        found = [d for p in cl.get_platforms() for d in p.get_devices() if d.type & kind]
        self._context = cl.Context(found[:1])
        self._queue = cl.CommandQueue(self._context)
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            self._program = program = cl.Program(self._context, OPENCL).build()
        self._empty, self._work = cl.Kernel(program, "empty"), cl.Kernel(program, "work")
        self._work.set_scalar_arg_dtypes([None, np.int64])
        self._of_thread = threading.local()

    def zeros(self, nbytes: int) -> Any:
        flags = self._cl.mem_flags.READ_WRITE | self._cl.mem_flags.COPY_HOST_PTR
        return self._cl.Buffer(self._context, flags, hostbuf=np.zeros(nbytes, np.uint8))

    def pinned(self, nbytes: int) -> Words:
        cl = self._cl
        buffer = cl.Buffer(self._context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        array: Words = cl.enqueue_map_buffer(self._queue, buffer, flags, 0, nbytes // 4, "u4")[0]
        return array

    def empty(self, stream: _OpenCLStream) -> None:
        stream.event = self._cl.enqueue_nd_range_kernel(stream.queue, self._empty, _ONE, _ONE)

    def work(self, stream: _OpenCLStream, buffer: Any, iterations: int) -> None:
        stream.event = self._work(stream.queue, _ONE, _ONE, buffer, iterations)

    def upload(self, stream: _OpenCLStream, buffer: Any, array: Words) -> None:
        stream.event = self._cl.enqueue_copy(stream.queue, buffer, array, is_blocking=False)

    def download(self, stream: _OpenCLStream, array: Words, buffer: Any) -> None:
        stream.event = self._cl.enqueue_copy(stream.queue, array, buffer, is_blocking=False)

    def own_stream(self) -> _OpenCLStream:
        return _OpenCLStream(self._cl.CommandQueue(self._context))

    def chain(
        self, stream: _OpenCLStream, buffer: Any, source: Words, target: Words, iterations: int
    ) -> None:
        self.upload(stream, buffer, source)
        stream.upload = stream.event
        self.work(stream, buffer, iterations)
        self.download(stream, target, buffer)
        stream.queue.flush()

    def request(self, data: Words) -> Words:
        cl, local = self._cl, self._of_thread
        if not hasattr(local, "queue"):
            local.queue = cl.CommandQueue(self._context)
            # A kernel object holds its arguments, so each thread needs its own.
            local.twice = cl.Kernel(self._program, "twice")
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        x, result = cl.Buffer(self._context, flags, hostbuf=data), np.empty_like(data)
        local.twice(local.queue, data.shape, (GROUP,), x)
        cl.enqueue_copy(local.queue, result, x)
        return result

    def waits(self) -> WaysToWait:
        complete = self._cl.command_execution_status.COMPLETE

        def callback(stream: _OpenCLStream) -> Awaitable[object]:
            stream.queue.flush()
            return from_callback(lambda resolve: stream.event.set_callback(complete, resolve))

        async def poll(stream: _OpenCLStream) -> None:
            stream.queue.flush()
            while stream.event.command_execution_status != complete:
                await asyncio.sleep(0)

        async def block(stream: _OpenCLStream) -> None:
            stream.event.wait()

        return {
            "event callback": ("peer", callback),
            "sleep(0) poll": ("spinning", poll),
            "blocking wait": ("blocking", block),
        }


class DpctlPeer(_OpenCLLibrary):
    """dpctl as a peer, on SYCL's OpenCL backend."""

    def __init__(self, info: DeviceInfo) -> None:
        _use_our_cpu_runtime(info)
        import dpctl
        import dpctl.memory
        import dpctl.program

        self.name = "dpctl"
        self._memory = dpctl.memory
        kind = "cpu" if info.id.startswith("cpu") else "gpu"
        self._queue = dpctl.SyclQueue(f"opencl:{kind}", property="in_order")
        build = getattr(dpctl.program, "create_kernel_bundle_from_source", None)
        program = (build or dpctl.program.create_program_from_source)(self._queue, OPENCL)
        self._empty, self._work = program.get_sycl_kernel("empty"), program.get_sycl_kernel("work")

    def zeros(self, nbytes: int) -> Any:
        memory = self._memory.MemoryUSMDevice(nbytes, queue=self._queue)
        memory.memset(0)
        return memory

    def pinned(self, nbytes: int) -> Words:
        return np.frombuffer(self._memory.MemoryUSMHost(nbytes, queue=self._queue), np.uint32)

    def empty(self, stream: _OpenCLStream) -> None:
        stream.event = self._queue.submit_async(self._empty, [], [1])

    def work(self, stream: _OpenCLStream, buffer: Any, iterations: int) -> None:
        stream.event = self._queue.submit_async(
            self._work, [buffer, ctypes.c_int64(iterations)], [1]
        )

    def upload(self, stream: _OpenCLStream, buffer: Any, array: Words) -> None:
        stream.event = self._queue.memcpy_async(buffer, array, array.nbytes)

    def download(self, stream: _OpenCLStream, array: Words, buffer: Any) -> None:
        stream.event = self._queue.memcpy_async(array, buffer, array.nbytes)

    def waits(self) -> WaysToWait:
        return {"to_thread": ("peer", None)}


LIBRARIES = {"pyopencl": PyOpenCLPeer, "dpctl": DpctlPeer}

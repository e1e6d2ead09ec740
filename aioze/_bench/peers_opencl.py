"""The peers on the CPU and on an Intel GPU. On the CPU they use the runtime that aioze does."""

import asyncio
import ctypes
import os
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._discovery.info import DeviceInfo
from .._programs import toolchain
from .contender import OPENCL, Words
from .peers import Waits, from_callback

_ONE = (1,)


@dataclass(slots=True)
class _Stream:
    """Both libraries wait on events, so tasks share one queue and remember their latest event."""

    event: Any = None


def _share_runtime(info: DeviceInfo) -> None:
    runtime = os.environ.get("AIOZE_OPENCL_RUNTIME") or toolchain.cpu_runtime()
    if runtime and info.id.startswith("cpu"):
        os.environ["OCL_ICD_VENDORS"] = os.environ["OCL_ICD_FILENAMES"] = runtime


class _Base:
    runs_long = True
    stages_downloads = False

    def stream(self) -> _Stream:
        return _Stream()

    def synchronize(self, stream: _Stream) -> None:
        stream.event.wait()


class PyOpenCL(_Base):
    def __init__(self, info: DeviceInfo) -> None:
        _share_runtime(info)
        import pyopencl as cl

        self.name = "PyOpenCL"
        self._cl = cl
        kind = cl.device_type.CPU if info.id.startswith("cpu") else cl.device_type.GPU
        found = [d for p in cl.get_platforms() for d in p.get_devices() if d.type & kind]
        self._context = cl.Context(found[:1])
        self._queue = cl.CommandQueue(self._context)
        program = cl.Program(self._context, OPENCL).build()
        self._empty, self._work = cl.Kernel(program, "empty"), cl.Kernel(program, "work")
        self._work.set_scalar_arg_dtypes([None, np.int64])

    def zeros(self, nbytes: int) -> Any:
        flags = self._cl.mem_flags.READ_WRITE | self._cl.mem_flags.COPY_HOST_PTR
        return self._cl.Buffer(self._context, flags, hostbuf=np.zeros(nbytes, np.uint8))

    def pinned(self, nbytes: int) -> Words:
        cl = self._cl
        buffer = cl.Buffer(self._context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        array: Words = cl.enqueue_map_buffer(self._queue, buffer, flags, 0, nbytes // 4, "u4")[0]
        return array

    def empty(self, stream: _Stream) -> None:
        stream.event = self._cl.enqueue_nd_range_kernel(self._queue, self._empty, _ONE, _ONE)

    def work(self, stream: _Stream, buffer: Any, rounds: int) -> None:
        stream.event = self._work(self._queue, _ONE, _ONE, buffer, rounds)

    def upload(self, stream: _Stream, buffer: Any, array: Words) -> None:
        stream.event = self._cl.enqueue_copy(self._queue, buffer, array, is_blocking=False)

    def download(self, stream: _Stream, array: Words, buffer: Any) -> None:
        stream.event = self._cl.enqueue_copy(self._queue, array, buffer, is_blocking=False)

    def waits(self) -> Waits:
        complete = self._cl.command_execution_status.COMPLETE

        def callback(stream: _Stream) -> Awaitable[object]:
            self._queue.flush()
            return from_callback(lambda resolve: stream.event.set_callback(complete, resolve))

        async def poll(stream: _Stream) -> None:
            self._queue.flush()
            while stream.event.command_execution_status != complete:
                await asyncio.sleep(0)

        async def block(stream: _Stream) -> None:
            stream.event.wait()

        return {
            "event callback": ("peer", callback),
            "sleep(0) poll": ("spinning", poll),
            "blocking wait": ("blocking", block),
        }


class Dpctl(_Base):
    def __init__(self, info: DeviceInfo) -> None:
        _share_runtime(info)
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

    def empty(self, stream: _Stream) -> None:
        stream.event = self._queue.submit_async(self._empty, [], [1])

    def work(self, stream: _Stream, buffer: Any, rounds: int) -> None:
        stream.event = self._queue.submit_async(self._work, [buffer, ctypes.c_int64(rounds)], [1])

    def upload(self, stream: _Stream, buffer: Any, array: Words) -> None:
        stream.event = self._queue.memcpy_async(buffer, array, array.nbytes)

    def download(self, stream: _Stream, array: Words, buffer: Any) -> None:
        stream.event = self._queue.memcpy_async(array, buffer, array.nbytes)

    def waits(self) -> Waits:
        return {"to_thread": ("peer", None)}


LIBRARIES = {"pyopencl": PyOpenCL, "dpctl": Dpctl}

"""The bridge beside another user of CUDA in the process."""

import asyncio
import ctypes
import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, require, until

from aioze._memory.cuda import gpu_of

pytestmark = [pytest.mark.asyncio, pytest.mark.gpu]

GLOBAL_MODE, NON_BLOCKING, STACK_SIZE = 0, 1, 0


async def test_an_allocation_spoils_no_capture(device):
    cuda = ctypes.CDLL("libcuda.so.1")
    context, stream, graph = (ctypes.c_void_p() for _ in range(3))
    with ThreadPoolExecutor(1) as neighbour:

        def call(name, *args):
            assert neighbour.submit(getattr(cuda, name), *args).result() == 0, name

        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        call("cuCtxSetCurrent", context)
        call("cuStreamCreate", ctypes.byref(stream), NON_BLOCKING)
        call("cuStreamBeginCapture_v2", stream, GLOBAL_MODE)
        try:
            await device.empty(64 << 20, np.uint8)
        finally:
            call("cuStreamEndCapture", stream, ctypes.byref(graph))
        call("cuGraphDestroy", graph)
        call("cuStreamDestroy_v2", stream)
        call("cuDevicePrimaryCtxRelease_v2", 0)


@pytest.mark.once
@pytest.mark.filterwarnings("default")
async def test_polling_while_pytorch_captures_a_graph_in_another_thread(device, kernels):
    require(importlib.util.find_spec("torch"), "torch")
    import torch

    tensor, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    tensor += 1  # Its kernel is loaded before the capture.
    x = await device.zeros(4, np.int32)
    await device.launch(kernels["add"], 4, x, 0)
    began, may_end = threading.Event(), threading.Event()

    def capture():
        with torch.cuda.graph(graph):
            tensor.add_(1)
            began.set()
            may_end.wait(PATIENCE)

    capturing = asyncio.ensure_future(asyncio.to_thread(capture))
    try:
        await until(lambda: began.is_set() or capturing.done())
        for _ in range(100):
            await device.launch(kernels["add"], 4, x, 1)
        assert (await device.to_host(x)).tolist() == [100] * 4
        assert not capturing.done()
    finally:
        may_end.set()
        await capturing
    graph.replay()
    assert tensor.tolist() == [2] * 4


async def test_loading_a_kernel_makes_room_for_its_stack(device):
    source = """kernel void deep(global int *x) {
        volatile int own[1024];
        for (int i = 0; i < 1024; i++) own[i] = i;
        x[0] = own[x[0] + 7];
    }"""
    deep, x = (await device.compile(source))["deep"], await device.zeros(1, np.int32)
    limit = ctypes.c_size_t()
    with gpu_of(device.info._hardware).current():
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetLimit(ctypes.byref(limit), STACK_SIZE) == 0
    assert limit.value >= 4096
    await device.launch(deep, 1, x)
    assert (await device.to_host(x)).tolist() == [7]

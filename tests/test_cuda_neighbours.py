"""The bridge beside another user of CUDA in the process."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytestmark = [pytest.mark.asyncio, pytest.mark.gpu]

GLOBAL_MODE, NON_BLOCKING = 0, 1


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

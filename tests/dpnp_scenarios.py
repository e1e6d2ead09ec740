"""aioze beside real dpnp, on the CPU driver. test_dpctl.py runs each `main_*` in a process.

The driver holds the kernels of both, which is how dpnp's work is kept pending.
"""

import asyncio
import ctypes
import gc
import os
import sys
import types
import weakref

import numpy as np
import pytest
from support import BoomError, turns, until

import aioze
from aioze._cpu_controls import CpuControls
from aioze._programs import toolchain
from aioze._ze import sycl

GRID = np.arange(24, dtype=np.int32).reshape(4, 6)
ADD = "kernel void add(global int *x, int n) { x[get_global_id(0)] += n; }"

toolchain.offer_cpu_runtime()
driver = CpuControls()


def address_of(array):
    return array.get_array()._pointer


def is_holding():
    return any(each.held for each in driver.pending())


async def stays_pending(future):
    """Whether it still is after the device has had time for other commands."""
    await until(is_holding)
    done, _ = await asyncio.wait([future], timeout=0.05)
    return not done


async def exports_share_memory(device, dpnp):
    x = await device.from_host(GRID)
    for index in (), np.s_[1:, ::2], np.s_[::-1, ::-2], np.s_[2, 3], np.s_[:0]:
        array = dpnp.from_dlpack(x[index])
        assert np.array_equal(array.asnumpy(), GRID[index]), index
        assert not array.size or address_of(array) == x[index].address
    assert dpnp.from_dlpack(await device.empty((0, 3), "f4")).shape == (0, 3)
    assert not dpnp.from_dlpack(x.readonly()).flags.writable
    array = dpnp.from_dlpack(x)
    assert (array.usm_type, array.__dlpack_device__()) == ("device", x.__dlpack_device__())
    array += 1
    array.sycl_queue.wait()
    assert (await device.to_host(x) == GRID + 1).all()
    x.free()
    await device.fill(await device.empty(GRID.shape, GRID.dtype), 0)
    assert (array.asnumpy() == GRID + 1).all()
    for kind in "host", "shared":
        y = await device.from_host(GRID, kind=kind)
        assert y.__dlpack_device__() == (1, 0)
        seen = dpnp.from_dlpack(y, device=array.__dlpack_device__())
        assert (seen.usm_type, address_of(seen)) == (kind, y.address)


async def imports_share_memory(device, dpnp):
    add = (await device.compile(ADD))["add"]
    for kind in "device", "host", "shared":
        array = dpnp.asarray(GRID, usm_type=kind)
        x = await device.from_dlpack(array)
        assert (x.kind, x.address) == (kind, address_of(array))
        await device.launch(add, GRID.size, x, 100)
        assert (array.asnumpy() == GRID + 100).all()
        view = await device.from_dlpack(array[::-1, 1::2])
        del array, x
        gc.collect()
        assert (await device.to_host(view) == GRID[::-1, 1::2] + 100).all()
    assert (await device.from_dlpack(dpnp.empty((2, 0)))).shape == (2, 0)
    own = await device.from_host(GRID)
    again = await device.from_dlpack(dpnp.from_dlpack(own)[1])
    assert again._allocation is own._allocation


async def an_import_waits_for_its_producer(device, dpnp):
    import dpctl

    for queue in None, dpctl.SyclQueue():
        array = dpnp.asarray(GRID, sycl_queue=queue)
        with driver.holding("launch"):
            array += 1
            importing, given_up = (asyncio.create_task(device.from_dlpack(array)) for _ in "ab")
            assert await stays_pending(importing)
            given_up.cancel()
            await asyncio.wait([given_up])
        assert (await device.to_host(await importing) == GRID + 1).all()


async def enqueue_orders_both_ways(device, dpnp):
    def double(x, y):  # It returns no array, so only dpnp's usual queue tells of its work.
        dpnp.add(*[dpnp.from_dlpack(x)] * 2, out=dpnp.from_dlpack(y))

    def fail(x, y):
        double(x, y)
        raise BoomError

    x, y = [await device.zeros(GRID.shape, GRID.dtype) for _ in "xy"]
    with driver.holding("launch"):
        device.memcpy(x, GRID)
        device.enqueue(double, x.readonly(), y)
        result = asyncio.ensure_future(device.to_host(y))
        assert await stays_pending(result)
    assert (await result == 2 * GRID).all()
    with driver.holding("launch"):
        failing = asyncio.ensure_future(device.enqueue(fail, x.readonly(), y))
        assert await stays_pending(failing)
    with pytest.raises(BoomError):
        await failing


async def enqueue_waits_for_the_queue_of_a_result(device, dpnp):
    import dpctl

    array = dpnp.asarray(GRID, sycl_queue=dpctl.SyclQueue())
    with driver.holding("launch"):
        result = asyncio.ensure_future(device.enqueue(lambda: (array + array, 1)))
        assert await stays_pending(result)
    assert ((await result)[0].asnumpy() == 2 * GRID).all()


async def memory_outlasts_work_that_does_not_hold_it(device, dpnp):
    """PyTorch lets go of a tensor once its kernels are queued, as this does of the export."""
    other = dpnp.asarray(GRID)
    for closes in False, True:
        x = await device.from_host(GRID)
        capsule, allocation = x.__dlpack__(), weakref.ref(x._allocation)
        address = x.address
        with driver.holding("launch"):
            other += 1
            del x, capsule
            await until(is_holding)
            await turns()
            if closes:
                closing = asyncio.create_task(device.aclose())
                assert await stays_pending(closing)
                assert driver.memory(address) is not None
            else:
                assert (await device.empty(GRID.shape, GRID.dtype)).address != address
        await (closing if closes else until(lambda gone=allocation: gone() is None))
    assert driver.memory(address) is None


async def a_model_still_refuses_device_memory(device):
    model = await device.capture(np.negative, GRID, library="numpy")
    with pytest.raises(aioze.UnsupportedError, match="cannot reach the device memory"):
        device.apply(model, await device.from_host(GRID))


async def main_imported_first():
    import dpnp

    async with aioze.open_device() as device:
        await exports_share_memory(device, dpnp)
        await imports_share_memory(device, dpnp)
        await an_import_waits_for_its_producer(device, dpnp)
        await enqueue_orders_both_ways(device, dpnp)
        await enqueue_waits_for_the_queue_of_a_result(device, dpnp)
        await a_model_still_refuses_device_memory(device)
        survivor = dpnp.from_dlpack(x := await device.from_host(GRID))
        address = x.address
    assert ((survivor + survivor).asnumpy() == 2 * GRID).all()  # The context is still there.
    survivor.sycl_queue.wait()
    del survivor
    await until(lambda: driver.memory(address) is None)
    await memory_outlasts_work_that_does_not_hold_it(await aioze.open_device(), dpnp)


async def main_tiles():
    import dpnp

    arrays = [dpnp.asarray(GRID, device=f"level_zero:gpu:{number}") for number in (0, 1)]
    async with aioze.open_device("cpu:1.1") as tile:
        x = await tile.from_host(GRID)
        assert x.__dlpack_device__() == arrays[1].__dlpack_device__()
        with driver.holding("fill"):
            done = asyncio.ensure_future(tile.enqueue(lambda x: dpnp.from_dlpack(x).fill(0), x))
            assert await stays_pending(done)
        assert (await tile.to_host(x) == 0).all()
        assert (await tile.to_host(await tile.from_dlpack(arrays[1])) == GRID).all()
        with pytest.raises(ValueError, match="on another GPU"):
            await tile.from_dlpack(arrays[0])


async def main_imported_late():
    """The device opens in the driver's default context, which SYCL's older adapter does not use."""
    async with aioze.open_device() as device:
        async with aioze.open_device() as other:
            assert other._lifetime.context.handle == device._lifetime.context.handle
        x = await device.from_host(GRID)
        with pytest.raises(BufferError, match="neither dpnp nor PyTorch XPU is imported"):
            x.__dlpack__()
        import dpnp

        with pytest.raises(BufferError, match="dpnp was not imported before open_device"):
            dpnp.from_dlpack(x)
        with pytest.raises(BufferError, match="dpnp was not imported before open_device"):
            await device.from_dlpack(dpnp.asarray(GRID))
    with aioze.blocking.open_device() as device:
        x = device.from_dlpack(dpnp.from_dlpack(device.from_host(GRID)) + 1)
        assert (device.to_host(x) == GRID + 1).all()


def imitate_torch(path, queue):
    """What aioze uses of PyTorch XPU, over a dpctl queue. `path` has its two C++ functions."""
    library = ctypes.CDLL(path)
    ctypes.c_size_t.in_dll(library, "the_context").value = queue.sycl_context.addressof_ref()
    ctypes.c_size_t.in_dll(library, "the_device").value = queue.sycl_device.addressof_ref()

    class Event:
        def record(self, stream):
            event = stream.submit_barrier()
            self.query = lambda: event.execution_status.name == "complete"
            self.synchronize = event.wait

    torch = sys.modules["torch"] = types.ModuleType("torch")
    torch._C = types.SimpleNamespace(__file__=path)
    torch.xpu = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        init=lambda: None,
        device_count=lambda: 1,
        current_stream=lambda number: [queue][number],
        Event=Event,
    )


async def main_like_torch(path):
    import dpnp

    imitate_torch(path, dpnp.empty(1).sycl_queue)
    del os.environ["ONEAPI_DEVICE_SELECTOR"]  # SYCL has read it, and it hides aioze's "cpu".
    del sycl._FINDERS["dpctl"]  # aioze must find the context through PyTorch.
    async with aioze.open_device() as device:
        await imports_share_memory(device, dpnp)
        await enqueue_orders_both_ways(device, dpnp)


if __name__ == "__main__":
    try:
        asyncio.run(globals()[f"main_{sys.argv[1]}"](*sys.argv[2:]))
    finally:
        assert not (misuse := driver.take_misuse()), misuse

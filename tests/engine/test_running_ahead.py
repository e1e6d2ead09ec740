"""On an idle NVIDIA GPU, `from_host` returns before its copy has ended. Nothing can tell."""

import asyncio

import numpy as np
import pytest
import pytest_asyncio
from support import KERNELS

import aioze

LARGEST = 256 << 10

pytestmark = [pytest.mark.asyncio, pytest.mark.once]


@pytest_asyncio.fixture
async def device(driver):
    async with aioze.open_device(lists="immediate") as device:
        device._runtime.engines.runs_ahead = True  # The CPU imitates it.
        yield device
        driver.reset()


async def arriving(device, data):
    """A buffer whose copy has not been heard of. It needs a cached block, and a little luck."""
    for _ in range(1000):
        buffer = await device.from_host(data)
        if device._runtime.arrival is not None:
            return buffer
        buffer.free()
    raise AssertionError("from_host never ran ahead")


@pytest.mark.parametrize("nbytes", [4, 4096, LARGEST])
async def test_a_request_sees_the_array_as_it_was(device, nbytes):
    add = (await device.compile(KERNELS))["add"]
    for value in range(20):
        data = np.full(nbytes // 4, value, np.int32)
        with await arriving(device, data) as x:
            data[:] = -1
            device.launch(add, x.size, x, 5)
            assert (await device.to_host(x) == value + 5).all()


@pytest.mark.parametrize("in_thread", [False, True])
async def test_it_can_be_exported_at_once(device, in_thread):
    def read(buffer):
        if device.info.type == "cpu":
            return np.from_dlpack(buffer).copy()
        return pytest.importorskip("cupy").from_dlpack(buffer).get()

    for value in range(20):
        with await arriving(device, np.full(LARGEST // 4, value, np.int32)) as x:
            found = await asyncio.to_thread(read, x) if in_thread else read(x)
            assert (found == value).all()


async def test_a_command_behind_it_still_refuses_an_export(device):
    x, gate = await arriving(device, np.arange(4)), device.event()
    device.fill(x, 0, after=[gate])
    with pytest.raises(BufferError, match="pending"):
        x.__dlpack__()
    gate.set()


async def test_nothing_counts_as_pending_or_in_use(device):
    (await arriving(device, np.arange(4))).free()
    assert (device.stats().pending, device.stats().bytes_in_use) == (0, 0)


@pytest.mark.cpu_driver
async def test_a_refused_copy_is_raised_by_from_host(device, driver):
    (await arriving(device, np.arange(4))).free()
    await device.drain()
    driver.fail("zeCommandListAppendMemoryCopy")
    with pytest.raises(aioze.DriverError):
        await device.from_host(np.arange(4))


@pytest.mark.cpu_driver
async def test_a_loss_on_its_way_is_raised_once_by_the_next_command(device, driver):
    (await arriving(device, np.arange(4))).free()
    await device.drain()
    with driver.holding():
        x = await device.from_host(np.arange(4))
        driver.fail("zeEventQueryStatus", "DEVICE_LOST", times=1000)
        with pytest.raises(aioze.DeviceLostError):
            await device.to_host(x)
    await device.aclose()

"""Submitted work advances while the loop is blocked. `wait_until` blocks it."""

import numpy as np
import pytest
import pytest_asyncio
from support import MIB, wait_until

import aioze

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture(params=[{}, {"profile": True}, {"serial": True}], ids=str)
async def device(request, driver):
    async with aioze.open_device(**request.param) as device:
        await device.to_host(await device.from_host(np.zeros(MIB, np.uint8)))  # makes the staging
        yield device


@pytest.mark.parametrize("size", [8, 30_000, 3 * MIB])
@pytest.mark.parametrize("pinned", [False, True])
async def test_an_upload_a_kernel_and_a_download(device, kernels, size, pinned):
    x, data, out = (
        await device.empty(size, np.int32),
        np.arange(size, dtype="i4"),
        np.zeros(size, "i4"),
    )
    if pinned:
        data, out = [(await device.from_host(each, kind="host")).numpy() for each in (data, out)]
    device.memcpy(x, data)
    device.launch(kernels["add"], size, x, 5)
    last = device.memcpy(out, x)
    wait_until(lambda: np.array_equal(out, data + 5))
    await last


async def test_strided_copies_fills_barriers_and_host_copies(device, kernels):
    x, queue = await device.empty((600, 1000), np.int32), device.queue()
    first, second = np.zeros((300, 1000), np.int32), np.zeros((1000, 300), np.int32)
    queue.fill(x, 1)
    queue.fill(x[:, ::2], 2)
    device.barrier()
    launch = device.launch(kernels["add"], x.size, x.reshape(-1), 10)
    queue.memcpy(first, x[::2], after=[launch])
    last = device.memcpy(second, first.T)
    wait_until(lambda: (second[::2] == 12).all() and (second[1::2] == 11).all())
    await last


async def test_more_commands_than_a_list_takes(device, kernels):
    x, out = await device.zeros(1, np.int32), np.zeros(1, np.int32)
    for _ in range(1000):
        device.launch(kernels["add"], 1, x, 1)
    last = device.memcpy(out, x)
    wait_until(lambda: out[0] == 1000)
    await last


async def test_a_replay_and_what_follows_it(device, kernels):
    x, y = await device.zeros(4, np.int32), await device.zeros(4, np.int32)
    graph, data, out = device.graph(), np.ones(4, np.int32), np.zeros(4, np.int32)
    graph.memcpy(x, data)
    for _ in range(3):
        graph.launch(kernels["add"], 4, x, 2)
    for _ in range(2):  # The first records its list, and the second opens a lane for that.
        await graph.replay()
    device.fill(y, 9, after=[graph.replay()])
    last = device.memcpy(out, y)
    wait_until(lambda: (out == 9).all())
    await last
    assert (await device.to_host(x) == 7).all()


async def test_a_chain_over_two_devices(device, kernels):
    async with aioze.open_device() as other:
        x, y, out = (
            await device.zeros(8, np.int32),
            await other.zeros(8, np.int32),
            np.zeros(8, "i4"),
        )
        device.launch(kernels["add"], 8, x, 3)
        other.memcpy(y, x)
        last = other.memcpy(out, y)
        wait_until(lambda: (out == 3).all())
        await last


@pytest.mark.once
async def test_a_wait_ends_behind_more_waits_than_one_look_asks_about(driver):
    async with aioze.open_device() as device:
        semaphore, x = await device.semaphore(), await device.zeros(1, np.int32, kind="host")
        flag, others = x.numpy(), [device.wait_semaphore(semaphore, 2) for _ in range(1000)]
        device.fill(x, 7, after=[device.wait_semaphore(semaphore, 1)])
        device.signal_semaphore(semaphore, 1)
        wait_until(lambda: flag[0] == 7)
        assert not any(other.done() for other in others)
        await aioze.gather(device.signal_semaphore(semaphore, 2), *others)

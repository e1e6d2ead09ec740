"""Commands that the dispatcher sends back, behind a failure or a withdrawal, keep their order."""

import asyncio

import numpy as np
import pytest
from support import turns

import aioze

pytestmark = [pytest.mark.asyncio, pytest.mark.cpu_driver]


async def held_fill(device, x):
    """A fill that is in the dispatcher and has not started, while the driver holds copies."""
    other = await device.empty(1 << 20, np.uint8, kind="host")
    big = await device.empty(1 << 20, np.uint8)
    gate = device.queue().barrier([device.memcpy(big, other)])
    return device.fill(x, 5, after=[gate])


async def test_a_command_after_a_seen_failure_does_not_start_those_before_it(
    device, kernels, driver
):
    x, queue = await device.zeros(1, np.int32), device.queue()
    driver.fail("zeCommandListAppendLaunchKernel")
    with driver.holding():
        first = queue.launch(kernels["empty"], 1)
        behind = [queue.launch(kernels["empty"], 1) for _ in range(1000)]
    with pytest.raises(aioze.DriverError):
        await first
    await queue.launch(kernels["add"], 1, x, 1)
    assert {type(each.exception()) for each in behind} == {aioze.DependencyError}


async def test_a_later_overwrite_does_not_make_an_earlier_read_valid(device, driver):
    x = await device.zeros(4, np.int32)
    with driver.holding("copy"):
        write = await held_fill(device, x)
        read = device.to_host(x)
        assert write.withdraw()
        device.fill(x, 9)
    with pytest.raises(aioze.DependencyError):
        await read
    assert (await device.to_host(x) == 9).all()


async def test_an_earlier_overwrite_makes_a_later_read_valid(device, driver):
    x = await device.zeros(4, np.int32)
    with driver.holding("copy"):
        write = await held_fill(device, x)
        device.fill(x, 9)
        assert write.withdraw()
        read = device.to_host(x)
    assert (await read == 9).all()


async def test_a_backlog_is_not_published_again_whole(device, kernels, driver):
    x, dispatcher = await device.zeros(1, np.int32), device._scheduler.dispatcher
    with driver.holding():
        read = device.to_host(x, after=[await held_fill(device, await device.empty(1, np.int32))])
        chain = [device.launch(kernels["add"], 1, x, 1) for _ in range(3000)]
        assert dispatcher.unfinished > 3000
        assert read.withdraw()
        while any(each._command.state.name == "PUBLISHED" for each in chain[-1:]):
            await asyncio.sleep(0)
        await turns(100)
        assert 200 < dispatcher.unfinished < 300
    assert await device.to_host(x) == 3000

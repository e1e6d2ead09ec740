"""Long runs of launches, which the dispatcher's own thread appends where cores are to spare."""

import asyncio

import numpy as np
import pytest
import pytest_asyncio
from support import BoomError, Gate, until

import aioze
from aioze._engine import dispatcher

pytestmark = [pytest.mark.asyncio, pytest.mark.once]
LAUNCH = "zeCommandListAppendLaunchKernel"


@pytest_asyncio.fixture
async def device(driver, monkeypatch):
    monkeypatch.setattr(dispatcher, "SPARE_CORES", 0)
    # With one lane, the launches reach the driver in the order of the calls.
    async with aioze.open_device(lists="immediate", concurrent_kernels=1) as device:
        yield device
        driver.reset()


async def outcomes(operations):
    for operation in operations:
        try:
            await operation
        except aioze.Error:
            pass
    return [type(each.exception()).__name__ for each in operations]


async def test_a_run_keeps_its_arguments_and_its_order_among_copies(device, kernels):
    x, expected, reads = await device.zeros(4, np.int32), 0, []
    for i in range(2000):
        device.launch(kernels["add"], 4, x, i)
        expected += i
        if i % 97 == 0:
            reads.append((device.to_host(x), expected))
        if i % 301 == 0:
            device.fill(x, expected := -i)
    reads.append((device.to_host(x), expected))
    for read, value in reads:
        assert (await read).tolist() == [value] * 4


async def test_a_queue_with_a_priority_shares_a_kernel_with_a_run(device, kernels):
    x, y = await device.zeros(1, np.int32), await device.zeros(1, np.int32)
    for _ in range(200):
        device.launch(kernels["add"], 1, x, 1)
    urgent = device.queue(priority="high")
    for _ in range(200):
        urgent.launch(kernels["add"], 1, y, 1000)
        device.launch(kernels["add"], 1, x, 1)
    assert (await device.to_host(x), await device.to_host(y)) == (400, 200_000)


@pytest.mark.cpu_driver
@pytest.mark.parametrize("behind", [0, 300])
async def test_a_late_refusal_fails_one_launch_and_skips_what_needs_it(
    device, kernels, driver, behind
):
    add = kernels["add"]
    good, bad, named, lined, late = [await device.zeros(1, np.int32) for _ in range(5)]
    queue = device.queue(ordered=True)
    driver.fail(LAUNCH, "OUT_OF_DEVICE_MEMORY", skip=300)
    before = [device.launch(add, 1, good, 1) for _ in range(300)]
    refused = queue.launch(add, 1, bad, 1, after=before[-1:])
    gate = Gate(device, late)
    skipped = [
        device.launch(add, 1, bad, 1),
        device.launch(add, 1, named, 1, after=[refused]),
        queue.launch(add, 1, lined, 1),
        device.launch(add, 1, late, 1, after=[refused]),
        device.to_host(bad),
    ]
    await until(lambda: not driver.planned(LAUNCH))
    after = [device.launch(add, 1, good, 1) for _ in range(10 + behind)]
    await aioze.gather(*before, *after)
    gate.open()
    assert await outcomes(skipped) == ["DependencyError"] * 5
    assert isinstance(refused.exception(), aioze.OutOfMemoryError)
    assert all(each.exception().__cause__ is refused.exception() for each in skipped)
    await aioze.gather(*(device.launch(add, 1, good, 1) for _ in range(300)))
    assert await device.to_host(good) == 610 + behind


@pytest.mark.cpu_driver
async def test_a_loss_in_the_thread_fails_the_whole_run(device, kernels, driver):
    x = await device.zeros(1, np.int32)
    driver.fail(LAUNCH, "DEVICE_LOST", skip=150)
    with driver.holding():
        run = [device.launch(kernels["add"], 1, x, 1) for _ in range(250)]
    assert (await outcomes(run))[150:] == ["DeviceLostError"] * 100
    assert device.stats().lost


@pytest.mark.cpu_driver
async def test_a_late_refusal_during_an_aborted_close_runs_nothing_that_needs_it(
    device, kernels, driver
):
    good, bad = await device.zeros(1, np.int32), await device.zeros(1, np.int32)
    driver.fail(LAUNCH, skip=10)
    with pytest.raises(BoomError):
        async with device:
            with driver.holding():
                for _ in range(10):
                    device.launch(kernels["add"], 1, good, 1)
                refused = device.launch(kernels["add"], 1, bad, 1)
                behind = [device.launch(kernels["add"], 1, bad, 1) for _ in range(5)]
            raise BoomError
    assert await outcomes([refused, *behind]) == ["DriverError"] + ["WithdrawnError"] * 5


@pytest.mark.cpu_driver
async def test_a_late_refusal_skips_a_long_line_over_many_turns(device, kernels, driver):
    empty, queue = kernels["empty"], device.queue()
    driver.fail(LAUNCH, skip=300)
    with driver.holding():
        refused = [queue.launch(empty, 1) for _ in range(301)][-1]
        behind = [device.launch(empty, 1, after=[refused]) for _ in range(1000)]
    assert await outcomes([refused]) == ["DriverError"]
    assert not behind[-1].done()
    assert await outcomes(behind) == ["DependencyError"] * 1000


@pytest.mark.cpu_driver
async def test_a_late_refusal_has_the_drivers_message(device, driver):
    async def refuse():
        async with aioze.open_device(lists="immediate", concurrent_kernels=1) as other:
            empty = (await other.compile("kernel void empty(void) {}"))["empty"]
            driver.fail(LAUNCH, skip=200)
            with driver.holding():
                refused = [other.launch(empty, 1) for _ in range(201)][-1]
            with pytest.raises(aioze.DriverError, match="last message: an injected failure"):
                await refused

    await asyncio.to_thread(asyncio.run, refuse())  # This thread may have such a message left.

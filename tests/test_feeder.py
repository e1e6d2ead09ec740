"""Long runs of launches, which a native thread appends."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
import pytest_asyncio
from support import BoomError, Gate, until

import aioze
from aioze._commands import feeder

pytestmark = [pytest.mark.asyncio, pytest.mark.once]
LAUNCH = "zeCommandListAppendLaunchKernel"


@pytest_asyncio.fixture
async def device(driver, monkeypatch):
    monkeypatch.setattr(feeder, "RUN", 2)
    monkeypatch.setattr(feeder, "CORES", 0)
    async with aioze.open_device(lists="immediate") as device:
        yield device
        driver.reset()


def feeders():
    count = 0
    for task in Path("/proc/self/task").iterdir():
        try:
            count += (task / "comm").read_text() == "aioze-feeder\n"
        except OSError:  # The thread has ended.
            pass
    return count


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
    assert feeders() == 1
    await device.aclose()
    await until(lambda: feeders() == 0)


async def test_a_launch_too_large_for_the_thread_keeps_its_place(device, kernels):
    parameters = ", ".join(f"long a{i}" for i in range(40))
    source = f"kernel void wide(global long *x, {parameters}) {{ x[0] = x[0] * 10 + a39; }}"
    wide, x = (await device.compile(source))["wide"], await device.zeros(1, np.int64)
    for digit in (1, 2, 3, 4, 5, 6):
        device.launch(kernels["push"], 1, x, digit)
    device.launch(wide, 1, x, *[7] * 40)
    device.launch(kernels["push"], 1, x, 8)
    assert await device.to_host(x) == 12345678


async def test_a_queue_with_a_priority_shares_a_kernel_with_a_run(device, kernels):
    x, y = await device.zeros(1, np.int32), await device.zeros(1, np.int32)
    for _ in range(200):
        device.launch(kernels["add"], 1, x, 1)
    urgent = device.queue(priority="high")
    for _ in range(200):
        urgent.launch(kernels["add"], 1, y, 1000)
        device.launch(kernels["add"], 1, x, 1)
    assert (await device.to_host(x), await device.to_host(y)) == (400, 200_000)


@pytest.mark.parametrize(("cores", "threads"), [(3, 0), (4, 1)])
async def test_the_thread_needs_a_long_run_and_spare_cores(monkeypatch, cores, threads):
    monkeypatch.setattr(feeder, "RUN", 128)
    monkeypatch.setattr(feeder, "CORES", 4)
    monkeypatch.setattr(feeder, "usable_cores", lambda: cores)
    async with aioze.open_device(lists="immediate") as device:
        empty = (await device.compile("kernel void empty(void) {}"))["empty"]
        await aioze.gather(*(device.launch(empty, 1) for _ in range(100)))
        assert feeders() == 0
        await aioze.gather(*(device.launch(empty, 1) for _ in range(200)))
        assert feeders() == threads


@pytest.mark.cpu_driver
@pytest.mark.parametrize("behind", [0, 300])
async def test_a_late_refusal_fails_one_launch_and_skips_what_needs_it(
    device, kernels, driver, behind
):
    add = kernels["add"]
    good, bad, named, lined, late = [await device.zeros(1, np.int32) for _ in range(5)]
    queue = device.queue(ordered=True)
    driver.fail(LAUNCH, "OUT_OF_DEVICE_MEMORY", skip=10)
    before = [device.launch(add, 1, good, 1) for _ in range(10)]
    refused = queue.launch(add, 1, bad, 1)
    after = [device.launch(add, 1, good, 1) for _ in range(behind)]
    gate = Gate(device, late)
    skipped = [
        device.launch(add, 1, bad, 1),
        device.launch(add, 1, named, 1, after=[refused]),
        queue.launch(add, 1, lined, 1),
        device.launch(add, 1, late, 1, after=[refused]),
        device.to_host(bad),
    ]
    after += [device.launch(add, 1, good, 1) for _ in range(10)]
    await aioze.gather(*before, *after)
    gate.open()
    assert await outcomes(skipped) == ["DependencyError"] * 5
    assert isinstance(refused.exception(), aioze.OutOfMemoryError)
    assert all(each.exception().__cause__ is refused.exception() for each in skipped)
    await aioze.gather(*(device.launch(add, 1, good, 1) for _ in range(300)))
    assert await device.to_host(good) == 320 + behind


@pytest.mark.cpu_driver
async def test_a_loss_in_the_thread_fails_the_whole_run(device, kernels, driver):
    x = await device.zeros(1, np.int32)
    driver.fail(LAUNCH, "DEVICE_LOST", skip=10)
    with driver.holding():
        run = [device.launch(kernels["add"], 1, x, 1) for _ in range(400)]
    assert (await outcomes(run))[10:] == ["DeviceLostError"] * 390
    assert device.stats().lost
    await until(lambda: feeders() == 0)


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
    empty = kernels["empty"]
    driver.fail(LAUNCH, skip=10)
    with driver.holding():
        refused = [device.launch(empty, 1) for _ in range(11)][-1]
        behind = [device.launch(empty, 1, after=[refused]) for _ in range(1000)]
    assert await outcomes([refused]) == ["DriverError"]
    assert not behind[-1].done()
    assert await outcomes(behind) == ["DependencyError"] * 1000


@pytest.mark.cpu_driver
async def test_a_late_refusal_has_the_drivers_message(device, driver):
    async def refuse():
        async with aioze.open_device(lists="immediate") as other:
            empty = (await other.compile("kernel void empty(void) {}"))["empty"]
            driver.fail(LAUNCH, skip=10)
            with driver.holding():
                refused = [other.launch(empty, 1) for _ in range(11)][-1]
            with pytest.raises(aioze.DriverError, match="last message: an injected failure"):
                await refused

    await asyncio.to_thread(asyncio.run, refuse())  # This thread may have such a message left.

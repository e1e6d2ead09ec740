"""Unrelated kernels run at once where they can, and nothing small waits for something large."""

import asyncio
import threading

import numpy as np
import pytest
from support import KERNELS, MIB, PATIENCE, require, spin_bound, turns, until

import aioze
from aioze._engine.resources import Route
from aioze.testing import Driver

pytestmark = pytest.mark.asyncio


def on_cpu(test):
    """For a test that chooses its own shape of the CPU driver."""
    return pytest.mark.once(pytest.mark.cpu_driver(test))


async def queues_used(driver, count):
    """The engines of the driver's pending commands, once it has that many."""
    await driver.wait_held(count)
    return [each.engine for each in driver._controls.pending()]


@pytest.mark.beyond_pocl
async def test_a_short_kernel_ends_while_a_long_one_runs(device, kernels):
    if device.info._hardware.groups[0].engines == 1:
        assert device._runtime.engines.compute.indices == range(1)
        return
    flags, x = await device.zeros(3, np.int32, kind="host"), await device.zeros(1, np.int32)
    go, started, saw_go = (flags.numpy()[i : i + 1] for i in range(3))
    long = device.launch(kernels["spin"], 1, flags, spin_bound(device))
    try:
        await until(lambda: started[0])
        await device.launch(kernels["add"], 1, x, 1)
    finally:
        go[0] = 1
    await long
    assert saw_go[0] == 1


@on_cpu
@pytest.mark.parametrize(
    ("shape", "asked", "lanes"),
    [("host", None, 4), ("tiles", None, 4), ("host", 2, 2), ("host", 1, 1), ("discrete", 8, 1)],
)
async def test_unrelated_kernels_take_as_many_queues_as_they_may(shape, asked, lanes):
    with Driver(shape) as driver:
        async with aioze.open_device(concurrent_kernels=asked) as device:
            empty = (await device.compile("kernel void k() {}"))["k"]
            with driver.hold("launch"):
                launches = [device.launch(empty, 1) for _ in range(8)]
                assert len(set(await queues_used(driver, 8))) == lanes
            await aioze.gather(*launches)


@on_cpu
async def test_the_setting_is_read_and_checked(monkeypatch):
    for text, lanes in ("2", 2), (" Off", 1), ("auto", 4):
        monkeypatch.setenv("AIOZE_CONCURRENT_KERNELS", text)
        with Driver("host"):
            async with aioze.open_device() as device:
                assert len(device._runtime.engines.compute.indices) == lanes
    monkeypatch.setenv("AIOZE_CONCURRENT_KERNELS", "many")
    with pytest.raises(ValueError, match="AIOZE_CONCURRENT_KERNELS is a whole number"):
        aioze.open_device()
    with pytest.raises(ValueError, match="concurrent_kernels is at least 1"):
        aioze.open_device(concurrent_kernels=0)


@on_cpu
async def test_a_chain_stays_on_its_lane():
    with Driver("host") as driver:
        async with aioze.open_device() as device:
            add = (await device.compile(KERNELS))["add"]
            x, y = await device.zeros(1, np.int32), await device.zeros(1, np.int32)
            with driver.hold("launch"):
                for _ in range(5):
                    device.launch(add, 1, x, 1)
                    device.launch(add, 1, y, 2)
                engines = await queues_used(driver, 10)
                assert sorted(map(engines.count, set(engines))) == [5, 5]
            assert (await device.to_host(x), await device.to_host(y)) == (5, 10)


@on_cpu
@pytest.mark.parametrize(
    "source",
    [
        "global int n; kernel void k(int i) { n += i; }",
        "kernel void k(int i) { static volatile global int n; n += i; }",
        'kernel void k(int i) { if (i < 0) printf("%d", i); }',
    ],
)
async def test_kernels_that_share_globals_or_print_run_one_at_a_time(source):
    with Driver("host") as driver:
        async with aioze.open_device() as device:
            kernel = (await device.compile(source, options=["-cl-std=CL2.0"]))["k"]
            with driver.hold("launch"):
                launches = [device.launch(kernel, 1, i) for i in range(4)]
                assert len(set(await queues_used(driver, 4))) == 1
            await aioze.gather(*launches)


@on_cpu
@pytest.mark.parametrize("kind", ["cooperative", "native"])
async def test_no_kernel_runs_beside_an_exclusive_command(kind):
    with Driver("tiles") as driver:
        async with aioze.open_device() as device:
            require(device.info.has("cooperative_launch"), "cooperative launches")
            empty = (await device.compile("kernel void k() {}"))["k"]
            with driver.hold("launch", "barrier"):
                before = [device.launch(empty, 1) for _ in range(2)]
                first, second = await driver.wait_held(2)
                if kind == "native":
                    alone = device.native(lambda commands: None)
                else:
                    alone = device.launch(empty, 1, cooperative=True)
                await until(lambda: alone._command.number >= 0)
                await turns()
                assert driver.pending() == [first, second]
                driver.release(second)
                await driver.wait_held(2)
                later = [device.launch(empty, 1) for _ in range(3)]
                await until(lambda: sum(each.kind == "launch" for each in driver.pending()) >= 4)
                assert len({each.engine for each in driver._controls.pending()}) == 1
            await aioze.gather(*before, alone, *later)


@on_cpu
async def test_kernels_wait_for_the_lanes_there_are_if_no_more_can_be_opened(caplog):
    with Driver("host") as driver:
        async with aioze.open_device() as device:
            empty = (await device.compile("kernel void k() {}"))["k"]
            driver.fail("zeEventPoolCreate", "OUT_OF_HOST_MEMORY")
            with driver.hold("launch"):
                launches = [device.launch(empty, 1) for _ in range(3)]
                assert len(set(await queues_used(driver, 3))) == 1
            await aioze.gather(*launches)
    assert "at most 1 kernels will run at once" in caplog.text


@on_cpu
async def test_an_urgent_kernel_passes_queued_ones_on_one_engine():
    with Driver("discrete") as driver:
        async with aioze.open_device() as device:
            module, urgent = await device.compile(KERNELS), device.queue(priority="high")
            await urgent.launch(module["empty"], 1)
            x = await device.zeros(1, np.int32)
            with driver.hold("launch"):
                queued = [device.launch(module["add"], 1, x, n) for n in range(50)]
                passing = urgent.launch(module["empty"], 1)
                await turns()
                assert [each.priority for each in driver._controls.pending()] == ["normal", "high"]
                assert queued[-1].withdraw()
                assert len(await driver.wait_held(50)) == 50  # A test can still ask for them all.
            await aioze.gather(passing, *queued[:-1])


@on_cpu
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("small", [16, MIB])
async def test_a_small_upload_passes_a_bulk_one(pinned, small):
    with Driver("discrete") as driver:
        async with aioze.open_device() as device:
            bulk, x = await device.empty(128 * MIB, np.uint8), await device.empty(small, np.uint8)
            source = np.zeros(128 * MIB, np.uint8)
            if pinned:
                source = await device.empty(128 * MIB, np.uint8, kind="host")
            with driver.hold("copy"):
                large, seen = device.memcpy(bulk, source), {}
                await driver.wait_held(3 if pinned else 16)
                passing = device.memcpy(x, np.ones(small, np.uint8))

                def has_arrived():
                    seen.update((each.id, each.nbytes) for each in driver.pending())
                    return sum(n for n in seen.values() if n < MIB) == small

                while small == MIB and not pinned and not has_arrived():
                    # Both need chunks of staging, and take turns at those that come free.
                    oldest = driver.pending()[0]
                    driver.release(oldest)
                    await until(lambda: oldest not in driver.pending())  # noqa: B023
                    await driver.wait_held(16)
                await until(has_arrived)
                assert sum(seen.values()) < 64 * MIB
            await aioze.gather(large, passing)


@on_cpu
@pytest.mark.parametrize("why", ["its source", "its engine"])
async def test_a_copy_that_waits_for_a_kernel_leaves_staging_for_others(why):
    with Driver("discrete") as driver:
        async with aioze.open_device(staging_chunks=2) as device:
            add = (await device.compile(KERNELS))["add"]
            x, wide = await device.zeros(4 * MIB, np.int32), await device.zeros((32, MIB), "u1")
            other = await device.from_host(np.arange(MIB))
            with driver.hold("launch"):
                device.launch(add, 1, x, 1)
                # A copy engine cannot take rows this far apart.
                waiting = device.to_host(x if why == "its source" else wide[:, : MIB // 8])
                await turns()
                assert np.array_equal(await device.to_host(other), np.arange(MIB))
                assert not waiting.done()
            assert (await waiting).sum() == (why == "its source")


@on_cpu
async def test_a_lane_that_is_wanted_too_late_is_not_opened(monkeypatch):
    open_lane, opened, go = Route.open_lane, [], threading.Event()

    def slowly(route):
        open_lane(route)
        opened.append(route)
        assert go.wait(PATIENCE)

    with Driver("host") as driver:
        device = await aioze.open_device()
        empty = (await device.compile("kernel void k() {}"))["k"]
        monkeypatch.setattr(Route, "open_lane", slowly)
        with driver.hold("launch"):
            launches = [device.launch(empty, 1) for _ in range(3)]
            await driver.wait_held(2)
        await aioze.gather(*launches)
        closing = asyncio.create_task(device.aclose())
        await until(lambda: device._lifetime.state.name == "RELEASING")
        go.set()
        await closing
        await turns()
    assert len(opened) == 1 and not opened[0]._is_growing

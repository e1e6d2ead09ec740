"""aioze keeps within the limits that Intel's driver has and does not report."""

import numpy as np
import pytest
from support import TESTS, require, run_script

import aioze

pytestmark = [pytest.mark.asyncio, pytest.mark.cpu_driver]


@pytest.mark.parametrize(
    ("shape", "key"),
    [
        ((3, 1 << 18), np.s_[:, :300]),
        ((3, 1 << 15), np.s_[:, :300]),
        ((3, 30000), np.s_[:, :20000]),
        ((1100, 3, 8), np.s_[:, :2, :4]),
    ],
)
async def test_regions_that_a_copy_engine_would_get_wrong(device, shape, key):
    data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    x, y = await device.empty(shape, np.uint8), await device.zeros(shape, np.uint8)
    device.memcpy(x[key], data[key])
    device.fill(y[key][0], 0)  # A short copy may follow this on its engine.
    device.memcpy(y[key], x[key])
    assert np.array_equal(await device.to_host(y[key]), data[key])
    await device.fill(y[key], 7)
    expected = np.zeros(shape, np.uint8)
    expected[key] = 7
    assert np.array_equal(await device.to_host(y), expected)


@pytest.mark.once
async def test_a_region_far_into_its_allocation():
    require(aioze.devices("cpu")[0].total_memory > 5 << 30, "over 5 GiB of memory")
    script = """
    async def main():
        async with aioze.open_device() as device:
            x = await device.empty((5 << 20, 1024), "u1")
            data = np.arange(8 * 300).reshape(8, 300).astype("u1")
            await device.memcpy(x[-16:-8, :300], data)
            await device.memcpy(x[-8:, :300], x[-16:-8, :300])
            print(np.array_equal(await device.to_host(x[-8:, :300]), data))

    asyncio.run(main())
    """
    assert run_script(script, AIOZE_CPU_SHAPE="legacy") == "True"


async def test_a_launch_that_reaches_shared_memory_keeps_its_place(device, kernels):
    x, shared = await device.zeros(1, np.int64), await device.zeros(1, np.int32, kind="shared")
    for digit in range(1, 6):
        device.launch(kernels["push"], 1, x, digit, reaches=[shared] * (digit % 2))
    assert (await device.to_host(x))[0] == 12345


async def test_read_mostly_reaches_only_a_driver_that_keeps_the_values(device, driver):
    x = await device.zeros(64, np.int32, kind="shared")
    await device.advise(x, "prefer_device")
    await device.advise(x, "read_mostly")
    passed_on = driver.memory(x.address).advice == "SET_READ_MOSTLY"
    assert passed_on == device.info._hardware.concurrent_shared


@pytest.mark.once
async def test_host_memory_beside_a_device_with_a_lower_limit():
    require(aioze.devices("cpu")[0].total_memory > 5 << 30, "over 5 GiB of memory")
    script = """
    from aioze._ze.context import Context

    hardware = aioze.devices("cpu")[0]._hardware
    hardware.max_allocation *= 2  # as if the driver's first device were another
    context = Context(hardware)
    address = context.allocate("host", 5 << 30)
    print(*(context.lies_past_4_gib(address + at) for at in (2**32 - 1, 2**32, 5 << 30)))
    context.free(address)
    print(context.lies_past_4_gib(address + 2**32))
    """
    printed = run_script(script, TESTS, AIOZE_CPU_SHAPE="legacy")
    assert printed.split() == ["False", "True", "False", "False"]

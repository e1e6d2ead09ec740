"""aioze keeps within the limits that Intel's driver has and does not report."""

from pathlib import Path

import numpy as np
import pytest
from support import require, run_script

import aioze

pytestmark = [pytest.mark.asyncio, pytest.mark.cpu_driver]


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
    print(*(context.lies_far(address + at) for at in (2**32 - 1, 2**32, 5 << 30)))
    context.free(address)
    print(context.lies_far(address + 2**32))
    """
    printed = run_script(script, Path(__file__).parent, AIOZE_CPU_SHAPE="legacy")
    assert printed.split() == ["False", "True", "False", "False"]

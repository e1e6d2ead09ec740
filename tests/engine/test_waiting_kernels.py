"""Which lane a kernel gets when it may wait for the host."""

import numpy as np
import pytest
from commands.test_pipes import build
from support import turns, until

import aioze
from aioze.testing import Driver

pytestmark = pytest.mark.asyncio


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.parametrize("obstacle", ["a longer line", "a cooperative launch"])
async def test_a_waiting_kernel_leaves_the_first_lane_free_on_a_busy_device(binaries, obstacle):
    """Kernels with a writable global can run nowhere else."""
    with Driver("host") as driver:
        async with aioze.open_device(concurrent_kernels=2) as device:
            module = await build(device, binaries)
            counting = (await device.compile("global int n; kernel void k() { n++; }"))["k"]
            x, answers = await device.zeros(64, np.int32), await device.pipe("i4", 2)
            async with await device.pipe("i4", 2, to="device") as empty:
                pass
            # From now on both lanes are open, and no launch waits for a variant of its kernel.
            await device.launch(module["square"], 1, empty, answers)
            await device.launch(module["add"], 1, x, 1, cooperative=True)
            async with await device.pipe("i4", 2, to="device") as questions:
                with driver.hold("launch"):
                    if obstacle == "a longer line":
                        device.launch(counting, 1)
                        for number in range(40):
                            device.launch(module["add"], 64, x, number)
                        await driver.wait_held(41)
                    else:
                        device.launch(module["add"], 1, x, 1, cooperative=True)
                        await driver.wait_held(1)
                    waiting = device.launch(module["square"], 1, questions, answers)
                    await turns(20)
                await questions.send(3)
                assert await answers.receive() == 9
                passing = device.launch(counting, 1)
                await until(passing.done)
                assert not waiting.done()

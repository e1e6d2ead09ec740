"""The names that the CPU driver reports for kernels."""

import ctypes.util

import pytest
from support import TESTS, require, run_script

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]


def test_a_held_launch_has_the_name_in_its_source_although_pocl_renames_it():
    require(ctypes.util.find_library("pocl"), "pocl-opencl-icd")
    script = """
        from aioze._cpu_controls import CpuControls
        from support import until

        async def main():
            driver = CpuControls()
            async with aioze.open_device("cpu") as device:
                module = await device.compile("kernel void mix(global int *x) { x[0] = 1; }")
                x = await device.empty(1, "i4")
                with driver.holding("launch"):
                    device.launch(module["mix"], 1, x)
                    await until(driver.pending)
                    print(driver.pending()[0].kernel)
        asyncio.run(main())
    """
    settings = {"AIOZE_OPENCL_RUNTIME": "libpocl.so.2", "AIOZE_CPU_SHAPE": "host"}
    assert run_script(script, cwd=TESTS, **settings).split() == ["mix"]

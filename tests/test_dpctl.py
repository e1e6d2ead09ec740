"""A client that we did not write, dpctl on Intel's SYCL runtime, runs on the CPU driver.

AIOZE_TEST_LOADER names the folder of a current Level Zero loader, which that runtime needs.
"""

import os
from importlib.util import find_spec

import pytest
from support import require, run_script

import aioze
from aioze._discovery.drivers import bundled_path
from aioze._programs import compilers

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]

SCRIPT = """
    import ctypes, dpctl, dpctl.memory as usm, dpctl.program
    from aioze._cpu_controls import CpuControls
    from aioze._programs import toolchain

    toolchain.offer_cpu_runtime()
    device, driver = dpctl.SyclDevice("level_zero:gpu:0"), CpuControls()
    print(device.name)
    program = None
    for properties in (), ("in_order", "enable_profiling"):
        queue = dpctl.SyclQueue(device, property=properties)
        if program is None:
            program = dpctl.program.create_program_from_spirv(queue, open("add.spv", "rb").read())
        add = program.get_sycl_kernel("add")
        for kind in usm.MemoryUSMDevice, usm.MemoryUSMHost, usm.MemoryUSMShared:
            x, y = kind(1024, queue=queue), usm.MemoryUSMDevice(1024, queue=queue)
            x.copy_from_host(np.arange(256, dtype="i4").view("u1"))
            y.memset(0xFF)
            first = queue.submit(add, [x, ctypes.c_int(1000)], [256], [64])
            second = queue.submit(add, [x, ctypes.c_int(20)], [100], dEvents=[first])
            queue.submit_barrier([queue.memcpy_async(y, x, 512, [second])]).wait()
            queue.wait()
            print(x.get_usm_type(), *y.copy_to_host().view("i4")[[0, 99, 100, 127, 128]])
    assert first.profiling_info_end != first.profiling_info_start
    assert driver.counts().appended > 30
    print(driver.take_misuse())
"""


@pytest.mark.parametrize(("shape", "immediate"), [("discrete", "0"), ("tiles", "1")])
def test_dpctl_allocates_copies_and_launches(tmp_path, shape, immediate):
    loader = os.environ.get("AIOZE_TEST_LOADER")
    require(loader, "a current Level Zero loader, in the folder that AIOZE_TEST_LOADER names")
    require(find_spec("dpctl"), "dpctl")
    compiler = next(compilers.for_opencl(aioze.devices("cpu")[0]._hardware))
    source = "kernel void add(global int *x, int n) { x[get_global_id(0)] += n; }"
    (tmp_path / "add.spv").write_bytes(compiler.compile(source, ["-cl-std=CL2.0"]))
    printed = run_script(
        SCRIPT,
        tmp_path,
        AIOZE_CPU_SHAPE=shape,
        AIOZE_CPU_LENIENT="1",
        LD_LIBRARY_PATH=loader,
        ZE_ENABLE_ALT_DRIVERS=bundled_path("cpu"),
        ONEAPI_DEVICE_SELECTOR="level_zero:*",
        UR_L0_USE_IMMEDIATE_COMMANDLISTS=immediate,
    )
    values = [f"{kind} 1020 1119 1100 1127 -1" for kind in ("device", "host", "shared")]
    assert printed.splitlines() == [f"CPU driver in the {shape} shape", *values, *values]

"""Clients that we did not write, dpctl and dpnp on Intel's SYCL runtime, run on the CPU driver.

AIOZE_TEST_LOADER names the folder of a current Level Zero loader, which that runtime needs.
"""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import TESTS, require, run_python, run_script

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


# The compiler makes the symbols, from the declarations in PyTorch's c10/xpu/XPUFunctions.h.
LIKE_TORCH = """
    namespace sycl { struct context; struct device; }
    extern "C" { sycl::context *the_context; sycl::device *the_device; }
    namespace c10::xpu {
    sycl::context &get_device_context() { return *the_context; }
    sycl::device &get_raw_device(signed char index) { return *the_device; }
    }
"""

# For tests/current_intel.py, where nothing executes and so no wait for dpnp would end.
ON_INTELS_DRIVER = """
    import ctypes
    from aioze._memory.offers import take_offer
    from aioze._memory.sycl import locate_loan
    from aioze._ze.library import as_number
    {}

    # SYCL's newer adapter needs zeContextMakeMemoryResident, which fails in recording mode. The
    # driver's handle leads to its tables; the tenth is the context's, and its fifth call is that.
    word, succeed = ctypes.c_size_t.from_address, ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    tables = word(as_number(aioze.devices()[0]._hardware.driver)).value
    word(word(tables + 80).value + 32).value = ctypes.cast(succeed, ctypes.c_void_p).value

    async def main():
        async with open_played() as device:
            import dpnp

            x, context = await device.empty((4, 6), "i4"), device._lifetime.context
            try:
                offset = dpnp.from_dlpack(x[1:]).get_array()._pointer - x.address
                offer = take_offer(context.hardware, dpnp.empty(9, dtype="i4")[2:])
                print(offset, locate_loan(context, offer.region).kind, flush=True)
            except BufferError:
                print("refused", flush=True)
            os._exit(0)

    asyncio.run(main())
"""


def behind_a_loader(shape, package):
    """The variables that put the CPU driver where SYCL finds it."""
    loader = os.environ.get("AIOZE_TEST_LOADER")
    require(loader, "a current Level Zero loader, in the folder that AIOZE_TEST_LOADER names")
    require(find_spec(package), package)
    return {
        "AIOZE_CPU_SHAPE": shape,
        "AIOZE_CPU_LENIENT": "1",
        "AIOZE_LISTS": None,
        "LD_LIBRARY_PATH": loader,
        "ZE_ENABLE_ALT_DRIVERS": bundled_path("cpu"),
        "ONEAPI_DEVICE_SELECTOR": None,
        "SYCL_UR_USE_LEVEL_ZERO_V2": "0",  # The newer adapter needs Intel's own extensions.
    }


def run_scenario(shape, *arguments, **changes):
    variables = behind_a_loader(shape, "dpnp") | changes
    done = run_python(TESTS / "dpnp_scenarios.py", *arguments, **variables)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("shape", "scenario"),
    [("discrete", "imported_first"), ("discrete", "imported_late"), ("tiles", "tiles")],
)
def test_memory_is_shared_with_dpnp(shape, scenario):
    run_scenario(shape, scenario)


@pytest.mark.parametrize(
    "layers",
    [
        {"ZE_ENABLE_LOADER_INTERCEPT": "1"},
        {"ZE_ENABLE_VALIDATION_LAYER": "1", "ZE_ENABLE_HANDLE_LIFETIME": "1"},
    ],
)
def test_a_device_opens_where_the_loader_spoils_the_default_context(layers):
    script = """
        with aioze.blocking.open_device() as device:
            print(device.to_host(device.from_host(np.arange(3))))
    """
    assert run_script(script, **behind_a_loader("discrete", "aioze") | layers) == "[0 1 2]"


def test_sycl_is_found_through_a_stand_in_for_pytorch_xpu(tmp_path):
    """That build of PyTorch is not on PyPI. Like its extension module, this one links to SYCL."""
    require(spec := find_spec("dpctl"), "dpctl")
    sycl, path = Path(spec.origin).with_name("libDPCTLSyclInterface.so"), tmp_path / "c10_xpu.so"
    command = ["cc", "-shared", "-fPIC", "-o", path, "-Wl,--no-as-needed", sycl, "-xc++", "-"]
    subprocess.run(command, input=LIKE_TORCH, text=True, check=True)
    # dpnp plays the tensors, and with no other devices it numbers this one as PyTorch does.
    run_scenario("integrated", "like_torch", path, ONEAPI_DEVICE_SELECTOR="level_zero:*")


@pytest.mark.parametrize(("shape", "immediate"), [("discrete", "0"), ("tiles", "1")])
def test_dpctl_allocates_copies_and_launches(tmp_path, shape, immediate):
    variables = behind_a_loader(shape, "dpctl") | {"ONEAPI_DEVICE_SELECTOR": "level_zero:*"}
    compiler = next(compilers.for_opencl(aioze.devices("cpu")[0]._hardware))
    source = "kernel void add(global int *x, int n) { x[get_global_id(0)] += n; }"
    (tmp_path / "add.spv").write_bytes(compiler.compile(source, ["-cl-std=CL2.0"]))
    printed = run_script(SCRIPT, tmp_path, UR_L0_USE_IMMEDIATE_COMMANDLISTS=immediate, **variables)
    values = [f"{kind} 1020 1119 1100 1127 -1" for kind in ("device", "host", "shared")]
    assert printed.splitlines() == [f"CPU driver in the {shape} shape", *values, *values]

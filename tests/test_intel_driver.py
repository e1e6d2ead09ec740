"""Intel's real GPU driver, in its recording mode, accepts aioze's calls.

Nothing executes in that mode, so this checks result codes and no data.
"""

import shutil
from ctypes.util import find_library

import pytest
from support import require, run_script

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]

SCRIPT = """
    from aioze._programs import toolchain
    toolchain.wheel_file = lambda *args: None  # as if the [cpu] extra were not installed

    SOURCE = '''
    kernel void k(global const float *x, global float *y, global int *none, local float *tile,
                  float a) {
        tile[get_local_id(0)] = a * x[get_global_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        y[get_global_id(0)] = tile[0];
    }'''

    async def play_the_gpu(context):
        # No event ever fires by itself here.
        while not device._scheduler.closing:
            for event in list(context.lists._made["Event"]):
                context.api.call("zeEventHostSignal", event)
            await asyncio.sleep(0.001)

    async def main():
        global device
        async with aioze.open_device("intel") as device:
            gpu = asyncio.create_task(play_the_gpu(device._lifetime.context))
            kernel = (await device.compile(SOURCE))["k"]
            small = await device.empty(4, np.int32)  # Enough fills to make a list recycle patterns.
            await aioze.gather(*[device.fill(small, value) for value in range(1, 140)])
            data = np.ones((256, 1024), np.float32)
            for kind in ("device", "host", "shared"):
                x, y = await device.from_host(data, kind=kind), await device.zeros(data.shape, "f4")
                await aioze.gather(
                    device.fill(y, 1.5),
                    device.fill(y.view(np.complex128), 1 + 2j),
                    device.launch(kernel, x.size, x, y, None, aioze.Local(4096), 2.0),
                    device.memcpy(y[:8, :100], x[8:16, 100:200]),
                    device.memcpy(y[0], data[0]),
                    device.to_host(y[0]),
                    device.to_host(y.reshape(16, 16, 1024)[::2, ::2, :64]),
                    device.to_host(y),
                )
            graph = device.graph()
            graph.fill(y, 2.5)
            graph.launch(kernel, y.size, y, y, None, aioze.Local(4096), 2.0)
            graph.memcpy(y[0], y[1])
            for _ in range(3):
                await graph.replay()
            await aioze.gather(device.prefetch(x), device.advise(x, "read_mostly"))
            for priority in ("low", "high"):
                queue = device.queue(priority=priority)
                await queue.launch(kernel, y.size, y, y, None, aioze.Local(4096), 2.0)
            engines = device._scheduler.engines
            print(device.info.id, device.info.discrete, engines.up is not engines.compute)
        await gpu
    asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("chip", "compiler", "lists", "expected"),
    [
        ("tgllp", "ocloc", "auto", "intel:0 False"),
        ("dg1", "ocloc", "regular", "intel:0 True True"),
        ("dg1", "ocloc", "immediate", "intel:0 True True"),
        ("tgllp", "opencl-clang", "immediate", "intel:0 False"),
    ],
)
def test_recording_mode(tmp_path, chip, compiler, lists, expected):
    found = find_library("ze_intel_gpu") and find_library("ze_loader") and shutil.which("ocloc")
    require(found, "Intel's GPU driver and the loader (intel-opencl-icd, libze1)")
    printed = run_script(
        SCRIPT,
        tmp_path,
        AIOZE_LISTS=lists,
        NEOReadDebugKeys="1",
        SetCommandStreamReceiver="1",
        ProductFamilyOverride=chip,
        AUBDumpCaptureFileName="/dev/null",  # The recording would take a gigabyte.
        ZE_ENABLE_VALIDATION_LAYER="1",
        ZE_ENABLE_PARAMETER_VALIDATION="1",
        **({} if compiler == "ocloc" else {"PATH": str(tmp_path)}),
    )
    assert printed.splitlines()[-1].startswith(expected)

"""Intel's real GPU driver, in its recording mode, accepts aioze's calls on memory.

Nothing executes in that mode, so this checks result codes and no data.
"""

from ctypes.util import find_library

import pytest
from support import require, run_script

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]

SCRIPT = """
    async def play_the_gpu(devices):
        # No event ever fires by itself here.
        while True:
            for device in devices:
                context = device._lifetime.context
                for event in list(context.lists._made["Event"]):
                    context.api.call("zeEventHostSignal", event)
            await asyncio.sleep(0.001)

    async def main():
        async with aioze.open_device("intel") as a, aioze.open_device("intel") as b:
            gpu = asyncio.create_task(play_the_gpu([a, b]))
            x, y = await a.empty((16, 32, 64), "i4"), await b.empty((16, 32, 64), "i4")
            await a.memcpy(y, x)
            await a.memcpy(y[:, :, :9], x[::-1, :, 9:18])
            await a.memcpy(y.view(">i4"), x)
            await a.memcpy(x[1:], x[:-1])
            await a.memcpy(x[:, 0], x[::-1, 1])
            await b.fill(x[::2, 1:9, 4:20], 0x01020304)
            assert a._lifetime.context.can_access(b.info._hardware.device)
            for kind in ("device", "host", "shared"):
                assert (await a.empty(9, "u1", kind=kind, alignment=1 << 24)).address % 2**24 == 0
            # The driver takes the descriptor for a size that does not need it, too.
            hardware = a.info._hardware
            hardware.max_allocation = 1 << 20
            for kind in ("device", "host", "shared"):
                (await a.empty(2 << 20, "u1", kind=kind)).free()
            assert await a.trim() >= 6 << 20
            print(a._lifetime.context.hardware.relaxes_limits)
            gpu.cancel()
    asyncio.run(main())
"""


@pytest.mark.parametrize("chip", ["tgllp", "dg1"])
def test_recording_mode(tmp_path, chip):
    found = find_library("ze_intel_gpu") and find_library("ze_loader")
    require(found, "Intel's GPU driver and the loader (intel-opencl-icd, libze1)")
    printed = run_script(
        SCRIPT,
        tmp_path,
        NEOReadDebugKeys="1",
        SetCommandStreamReceiver="1",
        ProductFamilyOverride=chip,
        AUBDumpCaptureFileName="/dev/null",
        ZE_ENABLE_VALIDATION_LAYER="1",
        ZE_ENABLE_PARAMETER_VALIDATION="1",
    )
    assert printed.splitlines()[-1] == "True"

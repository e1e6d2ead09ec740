"""Every call that we declare is made on Intel's real driver, unless it is too new for it."""

import json
import subprocess
from pathlib import Path

import pytest
from recording import run_recorded

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]

SCRIPT = """
    import contextlib, json
    from aioze._engine import timing
    from aioze._discovery import drivers
    from aioze._native._binding import ffi, lib
    from aioze._ze.library import Library, result_name

    os.dup2(os.open("memory", os.O_RDWR | os.O_CREAT), 0)  # Recording exports descriptor 0.
    os.ftruncate(0, 1 << 20)
    drivers.LOADER = os.path.abspath("spy.so")
    SOURCE = '''
    global int total = 5;
    kernel void k(global int *x, local int *tile) { x[0] = total += tile[x[1]]; printf("."); }
    kernel void own(global int *x, local int *given) {
        local int tile[25];
        tile[x[0]] = given[x[1]] = 1;
        barrier(CLK_LOCAL_MEM_FENCE);
        x[2] = tile[x[3]] + given[x[4]];
    }
    kernel void look(global float4 *x, read_only image2d_t image, sampler_t sampler) {
        *x = read_imagef(image, sampler, (float2)0);
    }'''

    async def memory(device, other):
        x, y = await device.empty((64, 64), "i4"), await other.empty((64, 64), "i4")
        host = await device.empty((64, 64), "i4", kind="host")
        shared = await device.empty(64, "i4", kind="shared")
        await aioze.gather(
            device.fill(x, 3),
            device.memcpy(host, x),
            device.memcpy(x[:8, :9], x[8:16, 9:18]),
            device.memcpy(y, x),
            device.prefetch(shared),
            device.advise(shared, "prefer_device"),
        )
        for _ in range(lib.AIOZE_BATCHES):  # until a list and its fence are used again
            await device.fill(x, 0)
        context = device._lifetime.context
        context.can_access(other.info._hardware.device)
        # aioze itself makes none of these. They are for code that borrows its handles.
        context.api.call("zeContextGetStatus", context.handle)
        where = context.handle, context.hardware.device, ffi.cast("void *", x.address), x.nbytes
        context.api.table.zeContextMakeMemoryResident(*where)
        context.api.table.zeContextEvictMemory(*where)

    async def programs(device):
        module, x = await device.compile(SOURCE), await device.empty(4, "i4")
        await module.native_binary()
        launch = module["k"], 8, x, aioze.Local(64)
        await device.launch(*launch, offset=8, cache="data", reaches=[x])
        await device.launch(*launch, cooperative=True)
        # This driver aborts the process if the arguments, in whole kibibytes, do not fit.
        for nbytes in range(64 << 10, 0, -128):
            with contextlib.suppress(ValueError):
                await device.launch(module["own"], 1, x, aioze.Local(nbytes))
                break
        assert nbytes == 63 << 10
        await images(device, module["look"])

    async def images(device, look):
        a, b = [await device.image((8, 8, 4), "f4") for _ in range(2)]
        x = await device.empty((8, 8, 4), "f4", shareable=True)
        x.share().close()
        await aioze.gather(
            device.memcpy(a, x),
            device.memcpy(b, a),
            device.memcpy(x, b),
            device.launch(look, 1, x, a, aioze.Sampler()),
        )

    async def watchdog(device):
        context = device._lifetime.context
        event = context.lists.create_events(1)[0]
        del context.lists._handles["Event"][event]  # so that play_the_gpu does not signal it
        watched = device.watch(int(ffi.cast("uintptr_t", event)))
        while result_of("zeDeviceGetStatus") is None:
            await asyncio.sleep(0.01)
        context.lists._handles["Event"][event] = None
        await watched

    def result_of(name):
        result = spy.function(f"{name}_result", "int32_t *")[0]
        return None if result < 0 else result_name(result)

    async def main():
        async with open_played(lists="regular") as device, open_played(lists="immediate") as other:
            await memory(device, other)
            await memory(other, device)
            await programs(device)
            await watchdog(device)
            while result_of("zeEventHostReset") is None:  # until an event is used again
                x = await other.empty(4, "i4")
                await aioze.gather(*[other.memcpy(x[:2], x[2:]) for _ in range(100)])
            with contextlib.suppress(aioze.DeviceLostError):
                await device.timestamps()
        timing.read_clocks = lambda _: timing.Timestamps(0.0, 0, 10**9)
        async with open_played(profile=True) as device:
            await device.fill(await device.empty(4, "i4"), 1)
        return device.info.api_version

    spy = Library(drivers.LOADER)
    version = asyncio.run(main())
    names = [name for name, _ in ffi.typeof("struct aioze_api").fields]
    known = [name for name in names if (1, lib.aioze_function_since(name.encode())) <= version]
    print("\\n" + json.dumps({name: result_of(name) for name in known}))
"""

# The calls that aioze can do without, and what the recording driver may answer to them.
DECLINED = {
    "zeDeviceGetStatus": "ZE_RESULT_ERROR_UNSUPPORTED_FEATURE",  # at API 1.3
    "zeContextMakeMemoryResident": "ZE_RESULT_ERROR_UNINITIALIZED",  # There is no memory.
    "zeContextEvictMemory": "ZE_RESULT_ERROR_INVALID_ARGUMENT",
    "zeDeviceGetGlobalTimestamps": "ZE_RESULT_ERROR_DEVICE_LOST",  # There is no clock.
    "zeDevicePciGetPropertiesExt": "ZE_RESULT_ERROR_UNINITIALIZED",  # There is no bus.
}
SUCCESS = "ZE_RESULT_SUCCESS"
FOR_NVIDIA = ["zeImageViewCreateExp"]
"""aioze makes views for CUDA's texture and surface objects alone."""


def test_every_call_is_made_or_too_new(tmp_path):
    source = Path(__file__).with_name("intel_spy.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "spy.so", source], check=True)
    results = json.loads(run_recorded(SCRIPT, tmp_path, "dg1").splitlines()[-1])
    assert len(results) > 70
    assert [name for name, result in results.items() if result is None] == FOR_NVIDIA
    failed = {name: result for name, result in results.items() if result not in (SUCCESS, None)}
    assert dict(failed.items() - DECLINED.items()) == {}

"""Intel's real GPU driver, in its recording mode, accepts aioze's calls."""

import pytest
from recording import run_recorded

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

    async def main():
        async with open_played() as device:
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
    path = {} if compiler == "ocloc" else {"PATH": str(tmp_path)}
    printed = run_recorded(SCRIPT, tmp_path, chip, AIOZE_LISTS=lists, **path)
    assert printed.splitlines()[-1].startswith(expected)

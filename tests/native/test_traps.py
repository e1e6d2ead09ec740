"""A kernel that traps on an NVIDIA GPU. A trap ends CUDA for good, so each test has a process."""

import pytest
from support import run_script

pytestmark = pytest.mark.gpu

SCRIPT = """
    SOURCE = 'extern "C" __global__ void k(int *x) { x[0] = 1; __trap(); }'

    async def ending(start):
        try:
            await asyncio.wait_for(start(), 30)
        except aioze.Error as error:
            lost = error.__cause__ if isinstance(error, aioze.DependencyError) else error
            return type(lost).__name__
        return "success"

    async def main():
        device = await aioze.open_device(lists=os.environ["LISTS"])
        trap = (await device.compile(SOURCE, language="cuda"))["k"]
        x, never = await device.zeros(1 << 20, "i4"), device.event()
        go = device.event()  # Without it, a later submission could already meet the loss.
        pending = [device.launch(trap, 1, x, after=[go]) for _ in range(300)]
        pending += device.to_host(x), device.to_host(x[:4]), device.call(int, after=pending), never
        go.set()
        print(*{await ending(each.wait) for each in pending}, device.stats().lost)
        later = lambda: device.fill(x, 0), lambda: device.empty(1, "i4")
        print(*{await ending(each) for each in later}, device.stats().pending)
        print(await ending(device.aclose))

        async def reopen():
            async with aioze.open_device() as again:
                await again.to_host(await again.zeros(4, "i4"))
        print(await ending(reopen))

    asyncio.run(main())
"""


@pytest.mark.parametrize("lists", ["immediate", "regular"])
def test_a_trap_fails_every_await_and_the_device_closes(lists):
    *lines, reopening = run_script(SCRIPT, LISTS=lists).splitlines()
    assert lines == ["DeviceLostError True", "DeviceLostError 0", "success"]
    assert reopening in ("DeviceLostError", "success")  # It is the driver's to allow.

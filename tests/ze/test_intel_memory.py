"""Intel's real GPU driver, in its recording mode, accepts aioze's calls on memory."""

import pytest
from recording import run_recorded

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]

SCRIPT = """
    async def main():
        async with open_played() as a, open_played() as b:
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
            # With the limit lowered, aioze asks the driver to relax it for small sizes too.
            hardware = a._lifetime.context.hardware
            assert hardware.relaxes_limit_for(5 << 30) == (hardware.version >= (1, 5))
            hardware.max_allocation = 1 << 20
            for kind in ("device", "host", "shared"):
                (await a.empty(2 << 20, "u1", kind=kind)).free()
            assert await a.trim() >= 6 << 20
            print(hardware.relaxes_limit_for(2 << 20))
    asyncio.run(main())
"""


@pytest.mark.parametrize("chip", ["tgllp", "dg1"])
def test_recording_mode(tmp_path, chip):
    printed = run_recorded(SCRIPT, tmp_path, chip)
    assert printed.splitlines()[-1] == "True"

"""Builds of Python that lack something."""

import pytest
from support import run_script


@pytest.mark.once
def test_the_test_driver_needs_no_memfd_create():
    script = """
        vars(os).pop("memfd_create", None)

        async def main():
            for shape in "discrete", "tiles":
                with aioze.testing.Driver(shape):
                    async with aioze.open_device() as device:
                        x = await device.from_host(np.arange(2))
                        print(len(aioze.devices()), await device.to_host(x))

        asyncio.run(main())
    """
    assert run_script(script).splitlines() == ["1 [0 1]", "2 [0 1]"]

"""The driver's log of a failed build."""

import pytest

import aioze


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.asyncio
async def test_a_log_that_cannot_be_read_does_not_hide_the_failed_build(device, driver):
    driver.fail("zeModuleBuildLogGetString")
    with pytest.raises(aioze.BuildError, match="the build log cannot be read"):
        await device.load(b"no binary of any kind")

"""A sample of `faults.py`, and the faults that its workload does not reach."""

import faults
import pytest
from support import ROOT, run_python, run_script

from aioze._discovery import drivers

pytestmark = pytest.mark.cpu_driver


@pytest.mark.asyncio
async def test_a_failed_call_gives_the_right_error_and_leaks_nothing(driver):
    functions = [each for each in faults.FUNCTIONS if each not in faults.KEPT]
    assert len(set(await faults.sweep(driver, functions, sample=1))) > 25


@pytest.mark.asyncio
@pytest.mark.once
@pytest.mark.parametrize("function", ["zeFenceReset", "zeCommandListReset"])
async def test_closing_ends_after_a_batch_could_not_be_reset(driver, monkeypatch, function):
    monkeypatch.setenv("AIOZE_LISTS", "regular")
    parts = [faults.odds_and_ends]
    assert await faults.fail_one(driver, function, "OUT_OF_DEVICE_MEMORY", 0, parts)


@pytest.mark.once
def test_a_refused_release_keeps_nothing_else():
    """In a process of its own, because what was refused stays in the driver."""
    done = run_python(faults.__file__, "--sample", 1, *faults.KEPT, AIOZE_LISTS="regular")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith(f"of {len(faults.KEPT)} functions\n"), done.stdout


@pytest.mark.once
def test_closing_is_quiet_when_a_lost_device_refuses_every_call():
    script = """
        import faults
        async def main():
            async with aioze.open_device() as device:
                x, driver = await device.zeros(4, int), faults.CpuControls()
                for function in faults.FUNCTIONS:
                    driver.fail(function, "DEVICE_LOST", times=10_000)
                try:
                    await device.to_host(x)
                except aioze.DeviceLostError:
                    print("lost")
            driver.reset()
            print(await faults.run([faults.copies]))
        asyncio.run(main())
    """
    assert run_script(script, cwd=ROOT / "tests").split() == ["lost", "[]"]


@pytest.mark.once
@pytest.mark.parametrize("result", faults.ERRORS)
def test_a_failed_call_of_discovery_is_explained(driver, result):
    def start():
        return drivers._start(lambda: drivers.bundled_path("cpu"))

    for function in faults.FUNCTIONS:
        driver.fail(function, skip=faults.NEVER)
    assert start().devices
    counts = {each: faults.NEVER + 1 - driver.planned(each) for each in faults.FUNCTIONS}
    explained = set()
    for function, count in counts.items():
        for skip in range(count):
            driver.reset()
            driver.fail(function, result, skip=skip)
            source = start()
            if not source.devices:
                assert f"{function} failed with ZE_RESULT_ERROR_{result}" in source.problems[0]
                explained.add(function)
    assert {"zeDeviceGet", "zeDeviceGetProperties"} <= explained

"""`aioze.testing`, by itself and as the plugin of a user's test suite."""

import asyncio
import os
import re

import numpy as np
import pytest
from support import ROOT, run_python, run_script

import aioze
from aioze._native._binding import ffi
from aioze.testing import Driver

pytestmark = pytest.mark.once

CONFTEST = """
import aioze.testing
pytest_plugins = ["aioze.testing"]
"""

SUITE = """
import aioze, aioze.testing, pytest
{header}

@fixture
async def device(aioze_driver):
    async with aioze.open_device() as device:
        yield device

@pytest.mark.parametrize("aioze_shape", aioze.testing.SHAPES)
async def test_holding(aioze_driver, aioze_shape, device):
    assert (aioze_shape in device.info.name) == (aioze_shape != "host")
    x = await device.empty(8, "int32")
    with aioze_driver.hold():
        fill = device.fill(x, 3)
        await aioze_driver.wait_held()
        assert not fill.done()
    assert (await device.to_host(x) == 3).all()

async def test_that_fails_while_it_holds(aioze_driver, device):
    x = await device.empty(8, "int32")
    aioze_driver.fail("copy", times=1000)
    with aioze_driver.hold():
        device.fill(x, 3)
        assert not await aioze_driver.wait_held()

async def test_the_next_one_starts_afresh(aioze_driver, device):
    assert aioze_driver.shape == "host"
    assert not (await device.to_host(await device.zeros(8, "int32"))).any()
"""
HEADERS = {
    "asyncio": "from pytest_asyncio import fixture\npytestmark = pytest.mark.asyncio",
    "anyio": "from pytest import fixture\npytestmark = pytest.mark.anyio",
}


@pytest.mark.parametrize(("plugin", "passed"), [("asyncio", 7), ("anyio", 14 + 2)])
def test_a_users_suite(tmp_path, plugin, passed):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_app.py").write_text(SUITE.format(header=HEADERS[plugin]))
    if plugin == "anyio":
        page = (ROOT / "docs" / "testing.md").read_text()
        example = re.search(r"```python\n(import pytest.*?)```", page, re.S)[1]
        (tmp_path / "test_docs.py").write_text(example.replace("SHAPES", "SHAPES[2:3]"))
    options = {
        "asyncio": "-p pytest_asyncio.plugin -o asyncio_default_fixture_loop_scope=function",
        "anyio": "-p anyio.pytest_plugin",
    }
    done = run_python(
        *("-m", "pytest", "-q", "-W", "error", *options[plugin].split()),
        cwd=tmp_path,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        AIOZE_DEVICE="cuda",
        AIOZE_CPU_SHAPE=None,
    )
    assert re.search(rf"\b[12] failed, {passed} passed in ", done.stdout), done.stdout + done.stderr
    assert set(re.findall(r"FAILED \S+::(\w+)", done.stdout)) == {"test_that_fails_while_it_holds"}


def test_it_needs_no_pytest_runs_kernels_and_exits_cleanly_under_a_held_one():
    script = """
        sys.modules["pytest"] = None
        from aioze.testing import Driver
        async def main():
            global device
            with Driver("legacy") as driver:
                async with aioze.open_device("gpu") as device:
                    module = await device.compile("kernel void k(global int *x) { *x += 5; }")
                    x = await device.zeros(1, "int32")
                    driver.fail("launch", skip=1)
                    await device.launch(module["k"], 1, x)
                    print(await device.to_host(x))
                    try:
                        await device.launch(module["k"], 1, x)
                    except aioze.DriverError as error:
                        print(error.call)
            driver = Driver().__enter__()
            device = await aioze.open_device()
            driver.hold()
            device.launch((await device.compile("kernel void k() {}"))["k"], 1)
            await driver.wait_held()
        asyncio.run(main())
    """
    assert run_script(script).split() == ["[5]", "zeCommandListAppendLaunchKernel"]


@pytest.mark.asyncio
async def test_any_number_of_failures_can_be_planned():
    with Driver() as driver:
        async with aioze.open_device() as device:
            x, outcomes = await device.empty(4, np.int32), []
            for plan in range(12):
                driver.fail("fill", skip=1 + plan)
            for _ in range(30):
                outcomes += await asyncio.gather(device.fill(x, 1), return_exceptions=True)
    assert sum(isinstance(each, aioze.DriverError) for each in outcomes) == 12


def test_it_is_the_only_driver_and_only_inside_its_block(monkeypatch):
    before = aioze.devices()
    with monkeypatch.context() as patch:
        patch.setenv("ONEAPI_DEVICE_SELECTOR", "level_zero:*")
        patch.setenv("ZE_AFFINITY_MASK", "1")
        environment = dict(os.environ)
        with Driver("tiles") as driver:
            assert dict(os.environ) == environment
            first, second = aioze.devices()
            assert aioze.devices("gpu") == aioze.devices("cpu") == [first, second]
            assert aioze.devices("cpu:1.0") == second.partition(by="numa")[:1]
            assert aioze.devices("intel") == []
            with pytest.raises(RuntimeError, match="only one at a time"), Driver("host"):
                pass
            assert aioze.devices(first) == [first]
    with Driver("legacy"):
        assert aioze.devices(first) == []
    assert aioze.devices() == before
    with pytest.raises(RuntimeError, match="inside its `with` block"):
        driver.pending()


@pytest.mark.asyncio
async def test_holds_nest_and_commands_are_released_one_by_one(device):
    outside = await device.empty(4, "int32")
    with Driver("host") as driver:
        async with aioze.open_device() as inner:
            x, y = await inner.empty(4, "int32"), await inner.zeros(8, "int32")
            with driver.hold("fill"):
                await device.fill(outside, 1)
                fills = [inner.fill(x, 1), inner.fill(x, 2)]
                with driver.hold("copy"):
                    download = inner.to_host(y)
                    held = await driver.wait_held(3)
                    assert repr(driver) == "<aioze.testing.Driver host, 3 pending>"
                await download
                assert [each[1:3] for each in held] == [("fill", 16), ("fill", 16), ("copy", 32)]
                driver.release(held[0])
                await fills[0]
                assert driver.pending() == [held[1]]
                with pytest.raises(TimeoutError, match="1 commands are held"):
                    await driver.wait_held(2, timeout=0)
                driver.release()
                await fills[1]


@pytest.mark.asyncio
async def test_a_shuffle_changes_the_order():
    orders = set()
    with Driver("host") as driver:
        async with aioze.open_device(profile=True) as device:
            x, y = await device.zeros(4, "int32"), await device.zeros(4, "int32")
            for seed in range(16):
                driver.shuffle(seed)
                with driver.hold():
                    fill, download = device.fill(x, 1), device.to_host(y)
                    await driver.wait_held(2)
                    driver.release()
                await aioze.gather(fill, download)
                orders.add(fill.profile().started < download.profile().started)
    assert orders == {False, True}


def test_a_misuse_is_raised_at_the_end():
    with pytest.raises(aioze.DriverError, match="misused"), Driver("host"):
        aioze.devices()[0]._hardware.api.table.zeDeviceGetStatus(ffi.NULL)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda driver: Driver("round"), ValueError, "one of host, integrated"),
        (lambda driver: driver.hold("kernel"), ValueError, "one of copy, fill, launch"),
        (lambda driver: driver.hold(["copy"]), ValueError, "one of copy, fill, launch"),
        (lambda driver: driver.wait_held(timeout=None).send(None), TypeError, "timeout is"),
        (lambda driver: driver.fail("zeNothing"), ValueError, "'zeNothing' is not copy"),
        (lambda driver: driver.fail("copy", "SAD"), ValueError, "'SAD' is not"),
        (lambda driver: driver.fail("copy", times=0), ValueError, "times"),
        (lambda driver: driver.release(1), TypeError, "takes a Command"),
        (lambda driver: driver.shuffle(0.5), TypeError, "seed"),
    ],
)
def test_bad_input(mistake, error, message):
    with Driver("host") as driver, pytest.raises(error, match=message):
        mistake(driver)


@pytest.mark.cpu_driver
@pytest.mark.asyncio
async def test_a_kernel_takes_an_imported_array():
    array = np.zeros(4, np.int32)
    with Driver("host"):
        async with aioze.open_device() as device:
            module = await device.compile("kernel void k(global int *x) { x[1] = 7; }")
            await device.launch(module["k"], 1, await device.from_dlpack(array))
    assert array.tolist() == [0, 7, 0, 0]


@pytest.mark.asyncio
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", aioze.testing.SHAPES)
async def test_an_import_that_only_the_imitation_takes_warns(shape):
    with Driver(shape):
        async with aioze.open_device() as device:
            own = await device.zeros(4, np.int32, kind="host")
            await device.from_dlpack(own.numpy())
            if shape == "host":
                await device.from_dlpack(np.arange(4))
                return
            with pytest.warns(RuntimeWarning, match="pageable.*from_host") as caught:
                buffer = await device.from_dlpack(np.arange(4))
            assert caught[0].filename == __file__
            assert (await device.to_host(buffer)).tolist() == [0, 1, 2, 3]


@pytest.mark.asyncio
@pytest.mark.parametrize("shape", ["discrete", "legacy"])
@pytest.mark.parametrize("kind", ["launch", "fill", "copy"])
async def test_a_planned_failure_counts_the_commands_of_each_replay(shape, kind):
    with Driver(shape) as driver:
        async with aioze.open_device() as device:
            kernel = (await device.compile("kernel void k(global int *x) { x[0] = 1; }"))["k"]
            x, graph = await device.empty(4, np.int32), device.graph()
            graph.fill(x, 0)
            graph.launch(kernel, 1, x)
            graph.memcpy(x[2:], x[:2])
            for _ in range(3):  # By then, the driver executes a list that it has recorded.
                await graph.replay()
            driver.fail(kind, skip=2)
            await graph.replay()
            await graph.replay()
            with pytest.raises(aioze.DriverError, match="ERROR_UNKNOWN"):
                await graph.replay()
            await graph.replay()
            assert (await device.to_host(x)).tolist() == [1, 0, 1, 0]

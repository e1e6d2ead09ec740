"""`open_device(guard=True)`. Every stray write here stays within the margins."""

import numpy as np
import pytest
import pytest_asyncio

import aioze

pytestmark = pytest.mark.asyncio

SOURCE = """
kernel void put(global const int *unused, global int *target, long at) { target[at] = 7; }
kernel void copy(global int *to, global const int *from) {
    to[get_global_id(0)] = from[get_global_id(0)];
}
kernel void add(global float *x, long at) { x[at] += 1.0f; }
"""


@pytest_asyncio.fixture
async def device(driver):
    async with aioze.open_device(guard=True, profile=True) as device:
        yield device
        driver.reset()


@pytest_asyncio.fixture
async def module(device, binaries):
    if device.info.id.startswith("cpu") and SOURCE in binaries:
        return await device.load(binaries[SOURCE])
    module = await device.compile(SOURCE)
    binaries[SOURCE] = await module.native_binary()
    return module


async def test_a_write_on_either_side_fails_the_launch(device, module):
    other = await device.zeros(1, "i4")
    for kind in ("device", "host", *["shared"] * device.info.has("shared_memory")):
        x = await device.zeros(5, "i4", kind=kind)
        for at in (5, 5 + 1023, -1, -1024):
            side = "before the start" if at < 0 else "past the end"
            message = f"target\\) of put was written {side}.* 20 bytes.* {4 * at} to {4 * at + 3}"
            with pytest.raises(aioze.Error, match=message):
                await device.launch(module["put"], 1, other, x, at)
            device.fill(x, 0)  # The buffer is good again once it has been overwritten.
        for at in (0, 4):
            launch = device.launch(module["put"], 1, other, x, at)
        assert (await device.to_host(x)).tolist() == [7, 0, 0, 0, 7]
        submitted, started, ended = launch.profile()
        assert submitted <= started <= ended


@pytest.mark.once
async def test_copying_a_margin_and_adding_to_one_show(device, module):
    x, y, z = [await device.zeros(3, dtype, alignment=1 << 16) for dtype in ("i4", "i4", "f4")]
    assert not x.address % (1 << 16)
    with pytest.raises(aioze.Error, match=r"argument 0 .* of copy .* bytes 12 to 15"):
        await device.launch(module["copy"], 4, x, y)
    with pytest.raises(aioze.Error, match="of add was written past the end"):
        await device.launch(module["add"], 1, z, 3)


@pytest.mark.once
async def test_nothing_that_follows_a_stray_write_runs(device, module):
    x, y = await device.zeros(4, "i4"), await device.zeros(4, "i4", kind="host")
    stray = device.launch(module["put"], 1, None, x, 4)
    following = device.fill(y, 1, after=[stray])
    with pytest.raises(aioze.DependencyError, match="stray write"):
        await following
    assert not y.numpy().any()
    assert type(stray.exception()) is aioze.Error


@pytest.mark.once
async def test_launches_that_share_an_allocation_get_the_right_blame(device, module):
    x = await device.zeros(8, "i4")
    launches = [device.launch(module["put"], 1, None, x[i : i + 1], 5 * (i == 3)) for i in range(8)]
    await device.settled(x)
    assert [each.exception() is not None for each in launches] == [i == 3 for i in range(8)]


@pytest.mark.once
async def test_every_replay_of_a_graph_is_guarded(device, module):
    x, graph = await device.zeros(4, "i4"), device.graph()
    graph.fill(x, 0)
    graph.launch(module["put"], 1, None, x, 4)
    for _ in range(3):
        with pytest.raises(aioze.Error, match="stray write"):
            await graph.replay()


@pytest.mark.once
async def test_a_launch_that_waits_can_be_withdrawn(device, module):
    x, event = await device.zeros(4, "i4"), device.event()
    launch = device.launch(module["put"], 1, None, x, 0, after=[event])
    assert launch.withdraw()
    event.set()
    device.fill(x, 0)
    device.launch(module["put"], 1, None, x, 1)
    assert (await device.to_host(x)).tolist() == [0, 7, 0, 0]


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.parametrize("skip", [0, 3])
async def test_a_check_that_fails_fails_the_launch(device, module, driver, skip):
    x = await device.zeros(4, "i4")
    driver.fail("zeCommandListAppendMemoryCopy", skip=skip)
    with pytest.raises(aioze.DriverError):
        await device.launch(module["put"], 1, None, x, 0)
    device.fill(x, 0)
    await device.launch(module["put"], 1, None, x, 0)


@pytest.mark.once
async def test_the_variable_turns_it_on(monkeypatch):
    monkeypatch.setenv("AIOZE_GUARD", "1")
    async with aioze.open_device() as device:
        module, x = await device.compile(SOURCE), await device.from_host(np.zeros(4, "i4"))
        with pytest.raises(aioze.Error, match="stray write"):
            await device.launch(module["put"], 1, None, x, 4)

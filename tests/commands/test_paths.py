"""Which way strided, reversed, overlapping and very large copies and fills go."""

import numpy as np
import pytest
from support import MIB, TESTS, require, run_script, until
from test_copies import noise, random_view

import aioze
from aioze._commands.copy.planner import Planner
from aioze._memory import layout

pytestmark = [pytest.mark.asyncio, pytest.mark.cpu_driver]

SHAPE = 400, 8, 256


@pytest.fixture
def trace(driver, monkeypatch):
    """Runs a command, and gives its number of appends and whether it went through staging."""
    staged, trips = Planner.staged, []
    monkeypatch.setattr(Planner, "staged", lambda *a, **k: trips.append(1) or staged(*a, **k))

    async def run(command, *args):
        trips.clear()
        before = driver.counts().appended
        await command(*args)
        return driver.counts().appended - before, bool(trips)

    return run


@pytest.mark.parametrize(
    ("to", "origin", "apart", "within"),
    [
        (np.s_[1:], np.s_[:-1], 1, 2),
        (np.s_[:, 0, :100], np.s_[:, 0, 50:150], 1, 2),
        (np.s_[:9, :3, :5], np.s_[1:10, 2:5, 7:12], 1, 2),
        (np.s_[::-1, ::-1], np.s_[::-1, ::-1], 1, 0),
        (np.s_[:, :], np.s_[:, ::-1], 8, 9),
        (np.s_[..., 2::-1], np.s_[..., :3], 3, 4),
        (np.s_[:], np.s_[::-1], 40, 41),
        (np.s_[:381], np.s_[380::-1], 40, 41),
    ],
)
async def test_copies_stay_on_the_device(device, trace, to, origin, apart, within):
    data = noise(SHAPE)
    x, y = await device.from_host(data), await device.zeros(SHAPE, "i4")
    assert await trace(device.memcpy, y[to], x[origin]) == (apart, False)
    assert np.array_equal(await device.to_host(y[to]), data[origin])
    assert await trace(device.memcpy, x[to], x[origin]) == (within, False)
    data[to] = data[origin].copy()
    assert np.array_equal(await device.to_host(x), data)
    assert device.stats().bytes_in_use == 2 * data.nbytes


async def test_short_inner_axes_do_not_take_an_append_each(device, trace):
    """A slice is not a whole number of rows here, so no box has three dimensions."""
    data, view = noise((5000, 5, 4)), np.s_[:, ::2, :3]
    x, y = await device.from_host(data), await device.empty(data[view].shape, "i4")
    out = np.empty(y.shape, "i4")
    for dst, src in (y, x[view]), (out, x[view]), (x[view], noise(y.shape, seed=1)):
        assert (await trace(device.memcpy, dst, src))[0] == 3
    assert np.array_equal(await device.to_host(y), out)
    assert np.array_equal(out, data[view])
    assert np.array_equal(await device.to_host(x[view]), noise(y.shape, seed=1))
    assert (await trace(device.fill, x[view], 7))[0] < 100
    data[view] = 7
    assert np.array_equal(await device.to_host(x), data)


async def test_a_long_reversal_of_single_elements_goes_through_the_host(device, trace):
    x, y = await device.from_host(np.arange(9999)), await device.empty(9999, int)
    assert await trace(device.memcpy, y, x[::-1]) == (2, True)


@pytest.mark.parametrize("short_of", ["limit", "driver"])
async def test_an_overlap_without_room_goes_through_the_host(driver, trace, short_of):
    data = noise(MIB)
    async with aioze.open_device(memory_limit=5 * MIB if short_of == "limit" else None) as device:
        x = await device.from_host(data)
        driver.fail("zeMemAllocDevice", "OUT_OF_DEVICE_MEMORY", times=short_of == "driver")
        assert (await trace(device.memcpy, x[1:], x[:-1]))[1]
        assert np.array_equal(await device.to_host(x[1:]), data[:-1])
        assert device.stats().bytes_in_use == x.nbytes


async def test_an_allocation_waits_for_scratch_memory(driver):
    async with aioze.open_device(memory_limit=2 * MIB) as device:
        x = await device.zeros(MIB, "u1")
        with driver.holding():
            copy = device.memcpy(x[1:], x[:-1])
            await until(driver.pending)
            assert device.stats().bytes_in_use == 2 * MIB - 1
        await device.empty(MIB, "u1")
        await copy


@pytest.mark.parametrize(
    ("view", "appends"),
    [
        (np.s_[:3, 0], 3),
        (np.s_[:, 3, 5:9], 1 + 9),
        (np.s_[::-1, 1:5, 8:], 1 + 2 + 9),
        (np.s_[:4, :2, :16:2], 1 + 3 + 1 + 3),
    ],
)
@pytest.mark.parametrize("value", [0, 0x01020304])
async def test_strided_fills_stay_on_the_device(device, trace, view, appends, value):
    data = noise(SHAPE)
    x = await device.from_host(data)
    assert await trace(device.fill, x[view], value) == (appends, False)
    data[view] = value
    assert np.array_equal(await device.to_host(x), data)


@pytest.mark.parametrize("size", [3, 32, 1000])
async def test_a_pattern_that_no_engine_takes_is_uploaded_for_one_row(device, trace, size):
    data, value = np.zeros((64, 10), f"S{size}"), bytes(1 + i % 251 for i in range(size))
    x = await device.from_host(data)
    assert await trace(device.fill, x[:, 2:7], value) == (1 + 6, True)
    data[:, 2:7] = value
    assert np.array_equal(await device.to_host(x), data)


async def test_a_pattern_goes_to_an_engine_that_takes_it(device, driver):
    x, groups = await device.empty(MIB, "i8"), device.info._hardware.groups
    copiers = [group for group in groups if not group.computes]
    for value, size in (0, 1), (0x0102030405060708, 8):
        with driver.holding():
            fill = device.fill(x, value)
            await until(driver.pending)
            group = groups[driver.pending()[0].engine[0]]
        like_intel = device.info._hardware.chip is not None  # There, it is faster on compute.
        assert group.computes == (like_intel or all(each.max_pattern < size for each in copiers))
        await fill


@pytest.mark.parametrize("extents", [(9000,), (40, 300), (20, 6, 40)])
async def test_no_append_covers_more_than_the_limit(device, monkeypatch, extents):
    """The limit is lowered, so that the test touches little memory."""
    monkeypatch.setattr(layout, "MAX_SPAN", 4000)
    rng, model = np.random.default_rng(0), noise((2, *extents))
    x = await device.from_host(model)
    for value in range(0x01020304, 0x01020304 + 20):
        shape = [n if rng.random() < 0.5 else int(rng.integers(1, n + 1)) for n in extents]
        there, here = (0, *random_view(rng, extents, shape)), (1, *random_view(rng, extents, shape))
        axes = layout.align(x[there]._region, x[here]._region)[2]
        box = layout.boxes(axes, 4).box
        for pitch, slice_pitch in (box[3::2], box[4::2]):
            assert (box.depth - 1) * slice_pitch + (box.height - 1) * pitch + box.width <= 4000
        device.memcpy(x[there], x[here])
        device.fill(x[here], value)
        model[there], model[here] = model[here].copy(), value
    assert np.array_equal(await device.to_host(x), model)


@pytest.mark.once
async def test_buffers_over_the_allocation_limit():
    require(aioze.devices("cpu")[0].total_memory > 10 << 30, "over 10 GiB of memory")
    script = """
    from aioze._cpu_controls import CpuControls
    from support import until

    GIB, driver = 1 << 30, CpuControls()

    async def main():
        device = await aioze.open_device()
        assert device.info.has("large_buffers") and device.info.max_allocation < 4 * GIB
        # Nothing is touched but the first bytes of each row.
        data = np.arange(9 * 300).reshape(9, 300).astype("u1")
        for kind in "host", "shared", "device":
            x = await device.empty((9, GIB // 2), "u1", kind=kind)
            await device.memcpy(x[:, :300], await device.from_host(data))
            await device.fill(x[:, 300:400], 7)
            found = await device.to_host(x[:, :400])
            assert (found[:, :300] == data).all() and (found[:, 300:] == 7).all()
            if kind != "device":
                x.free()
                await device.trim()

        x = x.reshape(-1)
        for submit, count in [
            (lambda: device.fill(x, 1), 3),
            (lambda: device.memcpy(x[: 9 * GIB // 4], x[9 * GIB // 4 :]), 2),
        ]:
            driver.hold("copy", "fill")
            known = len(driver.pending())
            submit()
            await until(lambda: len(driver.pending()) == known + count)
            print([each.nbytes / GIB for each in driver.pending()[known:]], driver.take_misuse())
            x = await device.empty(9 * GIB // 2, "u1")
        sys.stdout.flush()
        os._exit(0)  # Running those would take gigabytes.

    asyncio.run(main())
    """
    printed = run_script(script, cwd=TESTS, AIOZE_CPU_SHAPE="legacy")
    assert printed.split() == ["[2.0,", "2.0,", "0.5]", "[2.0,", "0.25]"]


async def test_a_driver_that_cannot_relax_its_limit(device, monkeypatch):
    monkeypatch.setattr(device._lifetime.context.hardware, "max_allocation", MIB)
    monkeypatch.setattr(type(device.info._hardware), "relaxes_limit_for", lambda *args: False)
    await device.empty(MIB, "u1")
    with pytest.raises(aioze.UnsupportedError, match=f"at most {MIB} in one allocation"):
        await device.empty(MIB + 1, "u1")


@pytest.mark.parametrize(("chunk", "chunks"), [(256 << 10, 1), (300_001, 3)])
async def test_staging_settings(driver, chunk, chunks):
    data = noise(MIB)
    async with aioze.open_device(staging_chunk=chunk, staging_chunks=chunks) as device:
        x = await device.empty(MIB, "i4")
        before = driver.counts().nbytes
        with driver.holding():
            device.memcpy(x, data)
            await until(lambda: len(driver.pending()) == chunks)
            assert {each.nbytes for each in driver.pending()} == {chunk // 4 * 4}
        assert driver.counts().nbytes - before == chunk * chunks
        assert np.array_equal(await device.to_host(x), data)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"staging_chunk": 4096}, ValueError),
        ({"staging_chunk": 2 << 30}, ValueError),
        ({"staging_chunk": 1e6}, TypeError),
        ({"staging_chunks": 0}, ValueError),
        ({"staging_chunks": None}, TypeError),
    ],
)
async def test_bad_staging_settings(options, error):
    with pytest.raises(error, match=next(iter(options))):
        aioze.open_device(**options)

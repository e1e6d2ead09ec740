"""Alignment, trimming, finding buffers by address, and pinning arrays."""

import asyncio
import gc
import mmap
import weakref

import numpy as np
import pytest
from support import MIB, BoomError, Gate, boom, turns, until

import aioze
from aioze._native._binding import ffi
from aioze._ze.context import Context

pytestmark = pytest.mark.asyncio

KINDS = ["device", "host", "shared"]
PAGE = mmap.PAGESIZE


@pytest.mark.parametrize("kind", KINDS)
async def test_alignment(device, kind):
    for alignment in 1, 256, PAGE, 2 * MIB:
        (await device.empty(3, "u1", kind=kind)).free()  # A cached block that may not do.
        options = {"kind": kind, "alignment": alignment}
        for make in device.empty(3, "u1", **options), device.zeros(3, "u1", **options):
            assert (await make).address % max(alignment, 128) == 0
        x = await device.from_host([1, 2], **options)
        assert (x.address % alignment, (await device.to_host(x)).tolist()) == (0, [1, 2])


async def test_alignment_on_a_driver_that_ignores_it(device, monkeypatch):
    allocate = Context._allocate
    monkeypatch.setattr(Context, "_allocate", lambda *args: allocate(*args[:3], 0, *args[4:]))
    x = await device.from_host(np.arange(64), alignment=16 * MIB)
    assert (x.address % (16 * MIB), (await device.to_host(x)).sum()) == (0, 2016)


@pytest.mark.parametrize(
    ("alignment", "error"),
    [(0, ValueError), (48, ValueError), (1 << 40, ValueError), (64.0, TypeError)],
)
async def test_bad_alignment(device, alignment, error):
    with pytest.raises(error, match="alignment"):
        await device.zeros(4, int, alignment=alignment)


@pytest.mark.cpu_driver
async def test_trim(device, driver):
    live, before = await device.zeros(8, int), driver.counts()[1:3]
    for kind in KINDS:
        (await device.empty(MIB, "u1", kind=kind)).free()
    assert await device.trim() == 3 * MIB
    assert (driver.counts()[1:3], device.stats().bytes_cached) == (before, 0)
    assert (await device.trim(), (await device.to_host(live)).sum()) == (0, 0)
    await device.aclose()
    with pytest.raises(aioze.ClosedError):
        await device.trim()


@pytest.mark.parametrize("kind", KINDS)
async def test_buffer_at(device, kind):
    x = await device.empty((4, 5), "i2", kind=kind)
    start, view = x.address, x[2:]
    assert device.buffer_at(start) is device.buffer_at(np.uint64(start + 39)) is x
    assert device.buffer_at(start + 40) is device.buffer_at(0) is None
    assert device.buffer_at(np.zeros(3)) is device.buffer_at(np.zeros(3, object)) is None
    if kind != "device":
        assert device.buffer_at(view.numpy()[::-1]) is x
    async with aioze.open_device() as other:
        assert other.buffer_at(start) is None
    del x
    again = device.buffer_at(view.address)
    assert (again.address, again.shape, again.dtype, again.kind) == (start, (4, 5), "i2", kind)
    again.free()
    assert device.buffer_at(start) is None
    recycled = await device.empty(3, "f4", kind=kind)
    assert device.buffer_at(recycled.address) is recycled


async def test_buffer_at_refuses_other_things(device):
    for where, error in (-1, ValueError), (1.5, TypeError), (await device.empty(1, int), TypeError):
        with pytest.raises(error, match="address"):
            device.buffer_at(where)


def pages(count=4):
    """An array that shares no page with anything else."""
    whole = np.zeros((count + 1) * PAGE, np.uint8)
    start = -whole.ctypes.data % PAGE
    return whole[start : start + count * PAGE].view(np.int32)


def pinning(test):
    """Mark a test of pinning. On a driver that cannot pin, check the refusal instead."""

    async def run(device, driver):
        if device.info.has("pinning"):
            await test(device, driver)
            return
        with pytest.raises(aioze.UnsupportedError, match="lacks pinning"):
            await device.pin(pages())

    return pytest.mark.cpu_driver(run)


@pinning
async def test_a_pinned_array_goes_direct(device, driver):
    array = pages(300)[7:-9]
    array[:] = np.arange(array.size)
    x, pinned = await device.empty(array.shape, "i4"), await device.pin(array)
    assert (pinned.kind, pinned.shape, pinned.address) == ("host", array.shape, array.ctypes.data)
    assert device.buffer_at(array[5:]) is pinned
    assert driver.memory(pinned.address).imported
    before = driver.counts()
    device.memcpy(x, array)
    await aioze.gather(device.memcpy(array[:9], x[-9:]), device.memcpy(pinned[9:], x[:-9]))
    assert driver.counts()[1:4] == (*before[1:3], before.appended + 3)
    assert np.array_equal(array, np.roll(np.arange(array.size), 9))
    assert device.stats().bytes_in_use == x.nbytes


@pinning
async def test_kernels_and_other_layouts_on_pinned_memory(device, driver):
    source = "kernel void one(global int *x) { x[get_global_id(0)] = 1; }"
    array, columns, raw = pages()[3:], pages().reshape(8, -1).T, mmap.mmap(-1, 48)
    await device.launch((await device.compile(source))["one"], 9, await device.pin(array))
    assert array[:10].tolist() == [1] * 9 + [0]
    await device.fill((await device.pin(columns))[:, 2], 5)
    assert (columns[:, 2] == 5).all()
    assert columns.sum() == 5 * len(columns)
    with await device.pin(raw):
        await device.memcpy(raw, await device.from_host(np.full((2, 3), 1.5)))
    await device.trim()
    assert raw[:] == np.full(6, 1.5).tobytes()
    raw.close()  # This raises if aioze still has a view of it.
    assert (await device.pin(np.empty((0, 3)))).shape == (0, 3)


@pinning
async def test_the_array_lives_until_the_driver_lets_go(device, driver):
    array, x = pages(), await device.zeros(PAGE, "i4")
    pinned, alive, address = await device.pin(array), weakref.ref(array.base), array.ctypes.data
    with driver.holding():
        copy = device.memcpy(array, x)
        del array, pinned
        await device.trim()
        assert alive() is not None
        assert driver.memory(address).imported
    await copy
    await device.trim()
    assert alive() is driver.memory(address) is None


@pinning
async def test_neighbours_and_larger_arrays_stay_pageable_and_in_order(device, driver):
    whole, x = pages(), await device.from_host(np.arange(PAGE, dtype="i4"))
    pinned, y = await device.pin(whole[100:200]), await device.zeros(100, "i4")
    assert device.buffer_at(whole[:100]) is device.buffer_at(whole[150:]) is None
    with pytest.raises(ValueError, match="shares a page"):
        await device.pin(whole[200:300])
    with pytest.raises(ValueError, match="pinned already"):
        await device.pin(whole)
    with driver.holding():
        device.memcpy(whole, x)
        device.memcpy(y, pinned)
        device.memcpy(whole[90:190], pinned)
    await device.drain()
    assert (await device.to_host(y)).tolist() == whole[90:190].tolist() == list(range(100, 200))


@pytest.mark.beyond_pocl
@pinning
async def test_a_global_may_lie_on_a_pinned_page(device, driver):
    module = await device.compile("global int n = 5; kernel void k() { n++; }")
    total = module.variable("n", "i4")
    beside = np.frombuffer(ffi.buffer(ffi.cast("char *", total.address ^ 64), 4), "i4")
    with await device.pin(beside):
        assert (await device.to_host(total))[0] == 5
    await device.trim()
    assert not driver.memory(total.address).imported


@pinning
async def test_an_array_is_pageable_as_soon_as_its_pin_is_freed(device, driver):
    def after():
        device.stats()  # Here the allocator hears of the freeing, in the middle of a submission.
        yield from ()

    array, x = pages(), await device.from_host(np.arange(PAGE, dtype="i4"))
    (await device.pin(array)).free()
    await device.memcpy(array, x, after=after())
    assert array.tolist() == list(range(PAGE))


@pinning
async def test_a_failure_does_not_keep_a_pinned_array_past_closing(device, driver):
    async def fail(other, array):
        shown = (await other.pin(array)).numpy()
        with pytest.raises(BoomError):
            await other.call(boom, shown)

    array = pages()
    alive = weakref.ref(array.base)
    async with aioze.open_device() as other:
        await fail(other, array)
    del array

    def collected():
        gc.collect()
        return alive() is None

    await until(collected)


@pinning
async def test_pinning_waits_for_pending_commands(device, driver):
    array, x = pages(), await device.from_host(np.arange(PAGE, dtype="i4"))
    gate, y = Gate(device, x), await device.zeros(PAGE, "i4")
    device.memcpy(array, x)
    task = asyncio.create_task(device.pin(array))
    await turns()
    device.memcpy(y, array)
    assert not task.done()
    gate.open()
    await device.fill(await task, 0)
    assert (await device.to_host(y)).tolist() == list(range(PAGE))
    assert not array.any()


@pinning
async def test_pinning_again_after_freeing(device, driver):
    array, x = pages(), await device.zeros(8, "i4")
    async with aioze.open_device() as other:
        for each in device, device, other, device:
            (await each.pin(array)).free()
        with await device.pin(array[:8]) as pinned:
            gate = Gate(device, pinned)
        task = asyncio.create_task(other.pin(array[8:]))
        await turns()
        copy = device.memcpy(x, array[:8], after=[gate.operation])
        assert not task.done()
        gate.open()
        await copy
        assert (await task).size == PAGE - 8


@pinning
async def test_a_cancelled_or_failed_pin_leaves_nothing(device, driver):
    array = pages()
    gate, task = Gate(device, array), asyncio.create_task(device.pin(array))
    await turns()
    task.cancel()
    await asyncio.wait([task])
    gate.open()
    driver.fail("zeMemAllocHost")
    with pytest.raises(aioze.DriverError):
        await device.pin(array)
    with pytest.raises(RuntimeError, match=r"pin\(\) would wait for the host task"):
        await device.call(device.pin, array)
    assert (await device.pin(array)).size == PAGE


@pinning
async def test_closing_unpins(device, driver):
    array, x = pages(), await device.empty(PAGE, "i4")
    alive, address = weakref.ref(array.base), array.ctypes.data
    async with aioze.open_device() as other:
        pinned, gate = await other.pin(array), Gate(device)
        shown = pinned.numpy()
        other.fill(pinned, 4)
        device.memcpy(x, array, after=[gate.operation])
        del array
    assert driver.memory(address) is None
    gate.open()
    assert (await device.to_host(x) == shown).all()
    assert shown[0] == 4
    del shown
    await until(lambda: alive() is None)


@pinning
async def test_a_graph_outlives_the_pin_of_its_array(device, driver):
    array, x, graph = pages(), await device.empty(PAGE, "i4"), device.graph()
    with await device.pin(array):
        graph.fill(x, 6)
        graph.memcpy(array, x)
        for _ in range(2):
            await graph.replay()
    await device.trim()
    array[:] = 0
    await graph.replay()
    assert (array == 6).all()


async def test_bad_pins(device):
    frozen, x = pages(), await device.empty(4, int, kind="host")
    frozen.flags.writeable = False
    for value, error, text in [
        (frozen, ValueError, "read-only"),
        (b"bytes", ValueError, "read-only"),
        (pages()[::2], ValueError, "strided"),
        (np.zeros(3, object), TypeError, "Python objects"),
        ([1], TypeError, "buffer protocol"),
        (x, TypeError, "not a Buffer"),
        (x.numpy(), (ValueError, aioze.UnsupportedError), "buffer's memory|lacks pinning"),
    ]:
        with pytest.raises(error, match=text):
            await device.pin(value)

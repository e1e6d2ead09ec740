"""A buffer's attributes and views, and how long its memory lives."""

import asyncio
import copy
import gc

import numpy as np
import pytest
from support import until

import aioze

pytestmark = pytest.mark.asyncio


async def test_attributes(device):
    x = await device.zeros((2, 3), "f8", kind="host")
    assert (x.shape, x.dtype, x.size, x.nbytes, x.kind) == ((2, 3), np.float64, 6, 48, "host")
    assert (await device.empty(5, ("i2", 3))).shape == (5, 3)
    assert (await device.zeros((), int)).size == 1
    assert repr(x.readonly()) == "<aioze.Buffer host float64 (2, 3) readonly>"


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[1],
        lambda a: a[-1, ::-2, 1:],
        lambda a: a[..., 2],
        lambda a: a[None, 1, ..., None],
        lambda a: a[1, 2, np.int64(3), ...],
        lambda a: a[5:],
        lambda a: a[:, 100::-1][::2, :2],
        lambda a: a.reshape(-1, 4),
        lambda a: a.reshape((6, 1, 12))[2:],
        lambda a: a[:, :, ::2].reshape(3, 2, 6),
        lambda a: a[::2].reshape(2, 24),
        lambda a: a.view(np.float32),
        lambda a: a[:, ::2].view(np.uint8)[..., 1::4],
        lambda a: a.view(np.int64),
    ],
)
async def test_views_match_numpy(device, view):
    model = np.arange(72, dtype=np.int32).reshape(3, 4, 6)
    expected = view(model)
    assert np.array_equal(await device.to_host(view(await device.from_host(model))), expected)
    assert np.array_equal(view(await device.from_host(model, kind="host")).numpy(), expected)


@pytest.mark.parametrize(
    ("view", "error"),
    [
        (lambda x: x[4], IndexError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x[..., ...], IndexError),
        (lambda x: x[[0, 1]], TypeError),
        (lambda x: x[True], TypeError),
        (lambda x: x[1.0], TypeError),
        (lambda x: x[::0], ValueError),
        (lambda x: x.reshape(5, -1), ValueError),
        (lambda x: x.reshape(-1, -1), ValueError),
        (lambda x: x[:, :4].reshape(16), ValueError),
        (lambda x: x[:, ::2].view(np.uint8), ValueError),
        (lambda x: x[:, :3].view(np.int64), ValueError),
        (lambda x: x.view(object), TypeError),
        (lambda x: x.numpy(), TypeError),
        (np.asarray, TypeError),
        (copy.copy, TypeError),
    ],
)
async def test_impossible_views_are_refused(device, view, error):
    with pytest.raises(error):
        view(await device.empty((4, 6), np.int32))


@pytest.mark.parametrize(
    ("shape", "dtype", "kind", "error"),
    [
        (-1, "f4", "device", ValueError),
        (2.0, "f4", "device", TypeError),
        ((0, 1 << 70), "f4", "device", OverflowError),
        (1 << 60, "f4", "device", aioze.OutOfMemoryError),
        (1, object, "device", TypeError),
        (1, "S", "device", ValueError),
        (1, "f4", "pinned", ValueError),
    ],
)
async def test_impossible_allocations_are_refused(device, shape, dtype, kind, error):
    with pytest.raises(error):
        await device.empty(shape, dtype, kind=kind)


@pytest.mark.parametrize("kind", ["host", "shared"])
async def test_numpy_shows_the_memory_itself(device, kernels, kind):
    x = await device.zeros(8, np.int32, kind=kind)
    shown = x.numpy()
    shown[:] = 5
    await device.launch(kernels["add"], 8, x, 1)
    assert (shown == 6).all()
    frozen = x.readonly()[2:].numpy()
    with pytest.raises(ValueError, match="WRITEABLE"):
        frozen.flags.writeable = True


async def test_an_array_keeps_its_memory_after_free_and_after_closing():
    async with aioze.open_device() as device:
        x = await device.from_host(np.arange(1000), kind="host")
        shown = x.numpy()[10:]
        x.free()
        assert device.stats().bytes_in_use == 8000
        await device.zeros(1000, int, kind="host")
        other = await device.zeros(4, int, kind="host")
    assert np.array_equal(shown, np.arange(10, 1000))
    with pytest.raises(aioze.ClosedError, match="device is closed"):
        other.numpy()


async def test_freeing_closes_views_and_a_freed_view_closes_only_itself(device):
    x = await device.zeros(8, np.int32)
    first, second = x[:4], x[4:]
    inner = first[:2]
    first.free()
    with pytest.raises(aioze.ClosedError, match="freed"):
        device.fill(first, 1)
    await aioze.gather(device.fill(inner, 1), device.fill(second, 2))
    with x:
        assert (await device.to_host(x)).tolist() == [1, 1, 0, 0, 2, 2, 2, 2]
    x.free()
    assert device.stats().bytes_in_use == 0
    for use in (lambda: device.to_host(second), lambda: x[0], lambda: device.call(print, inner)):
        with pytest.raises(aioze.ClosedError):
            use()


async def test_a_view_keeps_the_memory_until_it_is_dropped(device):
    view = (await device.from_host(np.arange(100)))[90:]
    assert device.stats().bytes_in_use == 800
    assert (await device.to_host(view))[0] == 90
    del view
    assert device.stats().bytes_in_use == 0


async def test_a_buffer_can_be_used_and_freed_from_another_thread(device):
    x = await device.from_host(np.arange(4), kind="host")

    def use():
        total = x[1:].numpy().sum()
        x.free()
        return total, device.stats().pending, device.info.name

    assert await asyncio.to_thread(use) == (6, 0, device.info.name)
    assert device.stats().bytes_in_use == 0


async def test_a_stored_failure_does_not_keep_its_buffer(device):
    async def request():
        x = await device.zeros(100, np.int32, kind="host")
        with pytest.raises(ZeroDivisionError):
            await device.call(lambda _: 1 / 0, x)

    await request()
    await until(lambda: gc.collect() >= 0 and device.stats().bytes_in_use == 0)


async def test_address(device):
    x = await device.empty((4, 6), np.int32, kind="host")
    assert x.address == x.numpy().ctypes.data
    view = x[::-1, 2:]
    assert view.address == view.numpy().ctypes.data == x.address + 3 * 24 + 8
    x.free()
    for closed in x, view:
        with pytest.raises(aioze.ClosedError, match="freed"):
            _ = closed.address


@pytest.mark.once
async def test_a_test_of_a_buffers_value_warns(device):
    flag = await device.zeros(1, np.int32)
    with pytest.warns(RuntimeWarning, match="always true.*to_host") as caught:
        assert flag[0]
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match="never equals a number"):
        assert flag[0] != 0
    assert flag == flag != flag[:]
    assert flag in {flag} and flag not in [None, "flag"]


async def test_a_readonly_export_waits_for_writers_only(device):
    x, held = await device.from_host(np.arange(3), kind="host"), device.event()
    device.to_host(x, after=[held])
    assert np.from_dlpack(x.readonly()).tolist() == np.from_dlpack(x, copy=True).tolist()
    with pytest.raises(BufferError, match="pending"):
        np.from_dlpack(x)
    device.fill(x, 1)
    with pytest.raises(BufferError, match="pending"):
        np.from_dlpack(x.readonly())
    held.set()

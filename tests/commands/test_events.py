"""User events, other code's events and lists, and hints about shared memory."""

import asyncio
import ctypes
import os
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from support import MIB, BoomError, Gate, boom, has_handed_over, turns, until

import aioze
from aioze._native._binding import ffi, lib
from aioze._ze.library import Api, Library, structure

pytestmark = pytest.mark.asyncio


async def test_an_event_holds_what_names_it_and_nothing_else(device):
    event, x = device.event(), await device.zeros(4, int)
    await device.barrier()
    await device.drain()
    fill = device.fill(x, 7, after=[event])
    await turns()
    assert not event.done()
    assert not fill.done()
    event.set()
    event.fail(BoomError())
    assert event.done()
    assert await aioze.gather(event, fill) == [None, None]
    assert (await device.to_host(x) == 7).all()


async def test_an_event_is_set_behind_a_barrier_and_from_a_thread(device):
    gate, _, event = Gate(device), device.barrier(), device.event()
    threading.Thread(target=event.set).start()
    await event
    gate.open()
    await device.drain()


async def test_a_failed_event_skips_its_dependents(device):
    event, error = device.event(), BoomError()
    later = device.call(int, after=[event])
    for wrong in (BoomError, KeyboardInterrupt(), None):
        with pytest.raises(TypeError, match="instance of Exception"):
            event.fail(wrong)
    event.fail(error)
    with pytest.raises(aioze.DependencyError) as caught:
        await later
    assert caught.value.__cause__ is event.exception() is error


async def test_a_failed_event_that_nothing_sees_is_reported():
    reported = []
    async with aioze.open_device(on_error=reported.append) as device:
        device.event().fail(BoomError())
    assert [*map(type, reported)] == [BoomError]


async def test_an_event_that_can_no_longer_be_set_fails(device):
    with pytest.raises(aioze.DependencyError, match="dropped without being set"):
        await device.barrier([device.event()])
    assert device.stats().pending == 0


async def test_closing_fails_unset_events():
    async with aioze.open_device() as device:
        event = device.event()
        waiter = asyncio.create_task(event.wait())
    with pytest.raises(aioze.ClosedError, match="before the event was set"):
        await waiter
    event.set()
    with pytest.raises(aioze.ClosedError):
        device.event()


@pytest.mark.cpu_driver
async def test_a_lost_device_fails_unset_events(driver):
    async with aioze.open_device() as device:
        event = device.event()
        driver.fail("zeMemAllocDevice", "DEVICE_LOST")
        for step in (device.empty(MIB, int), event):
            with pytest.raises(aioze.DeviceLostError):
                await step


@contextmanager
def foreign_event(device):
    """Yield an event's handle and a function that signals it, made from the public handles."""
    handles = device.native_handles
    api, context = Api(Library(handles.library)), ffi.cast("ze_context_handle_t", handles.context)
    desc = structure("event_pool_desc", flags=lib.ZE_EVENT_POOL_FLAG_HOST_VISIBLE, count=1)
    hardware = [ffi.cast("ze_device_handle_t", handles.device)]
    pool = api.create("zeEventPoolCreate", "event_pool", context, desc, 1, hardware)
    event = api.create("zeEventCreate", "event", pool, structure("event_desc"))
    yield int(ffi.cast("uintptr_t", event)), lambda: api.call("zeEventHostSignal", event)
    api.call("zeEventDestroy", event)
    api.call("zeEventPoolDestroy", pool)


async def test_watching_an_event_of_other_code(device):
    with foreign_event(device) as (handle, signal):
        watched, given_up = device.watch(handle), device.watch(handle)
        later = device.call(watched.done, after=[watched])
        await until(lambda: has_handed_over(device))
        assert given_up.withdraw()
        assert not watched.done()
        threading.Thread(target=signal).start()
        assert await later
    assert isinstance(given_up.exception(), aioze.WithdrawnError)
    for wrong, error in ((0, ValueError), (2**64, ValueError), ("event", TypeError)):
        with pytest.raises(error, match="the event's handle"):
            device.watch(wrong)


@pytest.mark.cpu_driver
async def test_a_watched_event_whose_query_fails(device, driver):
    with foreign_event(device) as (handle, _):
        driver.fail("zeEventQueryStatus", times=1000)
        with pytest.raises(aioze.DriverError, match="zeEventQueryStatus"):
            await device.watch(handle)
    assert not device.stats().lost


@pytest.mark.parametrize("kind", ["device", "shared"])
async def test_other_code_appends_to_a_fresh_list(device, kind):
    x, y = await device.empty(MIB, np.uint8, kind=kind), await device.empty(MIB, np.uint8)
    copy = ctypes.CDLL(device.native_handles.library).zeCommandListAppendMemoryCopy
    copy.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_uint32, ctypes.c_void_p]

    def append(commands):
        return copy(commands, y.address, x.address, MIB, None, 0, None)

    device.fill(x, 5)
    operation = device.native(append, x.readonly(), y)
    device.fill(x, 6)
    assert (await device.to_host(y) == 5).all()
    assert operation.result() == lib.ZE_RESULT_SUCCESS
    with pytest.raises(BoomError):
        await device.native(boom, y)
    with pytest.raises(aioze.DependencyError):
        await device.to_host(y)


async def test_bad_native_arguments(device):
    with pytest.raises(TypeError, match="takes a function"):
        device.native(1)
    with pytest.raises(TypeError, match="a plain function"):
        device.native(asyncio.sleep)
    with pytest.raises(TypeError, match="not ndarray"):
        device.native(print, np.zeros(1))
    async with aioze.open_device() as other:
        with pytest.raises(ValueError, match="another device"):
            device.native(print, await other.empty(1, int))
    with pytest.raises(aioze.ClosedError):
        _ = other.native_handles


async def test_hints_keep_the_values(device):
    x = await device.from_host(np.arange(MIB), kind="shared")
    await device.advise(x, "read_mostly")
    await aioze.gather(device.prefetch(x[::2]), device.prefetch(x[:0]))
    await device.advise(x, "clear_read_mostly")
    assert np.array_equal(await device.to_host(x), np.arange(MIB))


@pytest.mark.cpu_driver
async def test_hints_reach_the_driver(device, driver):
    x = await device.zeros(MIB, np.uint8, kind="shared")
    with driver.holding("prefetch"):
        operation = device.prefetch(x[1024:])
        await until(driver.pending)
        assert driver.pending()[0][1:4:2] == ("prefetch", MIB - 1024)
        await turns()
        assert not operation.done()
    await device.advise(x, "prefer_device")
    assert driver.memory(x.address).advice == "SET_PREFERRED_LOCATION"
    if device.info.api_version < (1, 7):
        with pytest.raises(aioze.UnsupportedError, match=r"Level Zero 1\.7"):
            device.advise(x, "prefer_host")
    elif not os.environ.get("ZE_ENABLE_VALIDATION_LAYER"):  # An old layer refuses newer advice.
        await device.advise(x, "prefer_host")
        assert driver.memory(x.address).advice == "SET_SYSTEM_MEMORY_PREFERRED_LOCATION"


async def test_bad_hints(device):
    x = await device.empty(4, int, kind="shared")
    with pytest.raises(ValueError, match="one of read_mostly"):
        device.advise(x, "fast")
    with pytest.raises(ValueError, match="device memory never moves"):
        device.prefetch(await device.empty(4, int))
    with pytest.raises(TypeError, match="takes a Buffer"):
        device.prefetch(np.zeros(4))
    x.free()
    with pytest.raises(aioze.ClosedError):
        device.prefetch(x)


async def test_an_event_that_a_thread_has_set_survives_the_closing():
    async with aioze.open_device() as device:
        event = device.event()
        later = device.call(int, "4", after=[event])
        (thread := threading.Thread(target=event.set)).start()
        thread.join()
    assert later.result() == 4

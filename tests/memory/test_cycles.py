"""The collector cannot see through an array, so no cycle may lead through one."""

import asyncio
import gc
import mmap
import types
import weakref
from contextlib import suppress

import numpy as np
import pytest
from support import MIB, BoomError, boom, turns, until

import aioze
from aioze._order.failures import Failure, FailureLog
from aioze._order.scheduler import Scheduler

pytestmark = [pytest.mark.asyncio, pytest.mark.once]


def fail_with_an_array(buffer):
    array = buffer.numpy()
    raise BoomError(array.size)


async def host(device):
    """Return a buffer, and a weak reference that dies with its memory. So do the next two."""
    buffer = await device.empty(mmap.PAGESIZE, np.uint8, kind="host")
    return buffer, weakref.ref(buffer._lease.claim)


async def pinned(device):
    if not device.info.has("pinning"):
        pytest.skip("needs a device that pins arrays")
    array = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    return await device.pin(array), weakref.ref(array)


async def imported(device):
    array = np.zeros(mmap.PAGESIZE, np.uint8)
    return await device.from_dlpack(array), weakref.ref(array)


KINDS = host, pinned, pytest.param(imported, marks=pytest.mark.cpu_driver)


def alive(references):
    gc.collect()
    return sum(each() is not None for each in references)


@pytest.mark.parametrize("make", KINDS)
async def test_failures_keep_only_the_latest_memory_and_none_after_closing(make):
    async def fail(device):
        buffer, reference = await make(device)
        with buffer, suppress(BoomError):
            await device.call(fail_with_an_array, buffer)
        return reference

    async with aioze.open_device() as device:
        references = [await fail(device) for _ in range(200)]
        await until(lambda: not alive(references[:-64]))
        assert alive(references[-1:])  # Else the test makes no cycle.
    await until(lambda: not alive(references))


async def test_the_latest_tracebacks_are_left_for_the_user_to_log(device):
    buffers = [(await host(device))[0] for _ in range(32)]
    calls = (device.call(fail_with_an_array, buffer).wait() for buffer in buffers)
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert all(error.__traceback__ for error in errors)


@pytest.mark.parametrize("handled", [False, True])
@pytest.mark.parametrize("make", KINDS)
async def test_an_array_of_a_closed_device_leads_to_nothing_of_the_users(make, handled, caplog):
    def on_error(error):
        pass

    with suppress(KeyError):
        async with aioze.open_device(on_error=on_error if handled else None) as device:
            buffer, _ = await make(device)
            array = buffer.numpy()
            device.call(fail_with_an_array, buffer)
            await device.settled(buffer)
            raise KeyError
    assert bool(caplog.records) != handled
    caplog.clear()
    # Walk all that the array refers to. Stop at the running loop, which leads to this test, and at
    # classes and modules, which lead to everything.
    ends = asyncio.AbstractEventLoop, type, types.ModuleType
    seen, unread = set(), [array.base.base]
    while unread:
        each = unread.pop()
        assert each is not on_error and not isinstance(each, Scheduler | Failure | FailureLog)
        if id(each) not in seen and not isinstance(each, ends):
            seen.add(id(each))
            is_function = isinstance(each, types.FunctionType)
            unread += each.__closure__ or () if is_function else gc.get_referents(each)
    assert id(buffer._allocation.owner) in seen


async def test_a_failure_whose_traceback_holds_an_array_of_its_buffer_leaks_no_memory():
    async def fail_once(device):
        array = (await device.empty(MIB, np.uint8, kind="host")).numpy()
        with pytest.raises(BoomError):
            await device.call(boom, array)

    async with aioze.open_device(memory_limit=MIB) as device:
        for _ in range(3):
            await fail_once(device)
            await turns()


async def test_a_failure_that_a_replay_raised_for_another_command_leaks_no_memory():
    async def fail_once(device):
        array = (await device.empty(MIB, np.uint8, kind="host")).numpy()
        graph = device.graph()
        graph.call(boom, array[:8], array[8:16])
        graph.memcpy(array[16:24], array[:8])
        with pytest.raises(BoomError):
            await graph.replay()
        await device.fill(array[:16], 0)  # Only the bytes of the skipped copy stay invalid.

    async with aioze.open_device(memory_limit=MIB) as device:
        for _ in range(3):
            await fail_once(device)
            await turns()


async def test_a_failure_that_was_seen_only_after_memory_ran_short_leaks_no_memory():
    async with aioze.open_device(memory_limit=MIB) as device:
        failed = device.call(boom, (await device.empty(MIB, np.uint8, kind="host")).numpy())
        await until(failed.done)
        with pytest.raises(aioze.OutOfMemoryError):
            await device.empty(MIB, np.uint8)
        assert failed.exception().__traceback__ is not None
        del failed
        await device.empty(MIB, np.uint8)
